//! Replicas that could drift apart: they do not, or it is an error that says where.

use burn::module::{Lora, Module, Param, ParamId};
use burn::nn::{BatchNormConfig, DropoutConfig, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams, SgdConfig};
use burn::tensor::{Bytes, DType, Device, Int, Tensor};
use burn_ccl::train::{DataParallel, Elastic};
use burn_ccl::{CollectiveError, Communicator};

use crate::harness::{Links, Result, assert_mentions, on_each};
use crate::with_burn::backend::{backend, device};
use crate::with_burn::models::{FEATURES, Mlp, Net, assert_agree, weights};

fn start(comm: &Communicator) -> (DataParallel, Mlp) {
    DataParallel::new(comm, Mlp::new(&device().autodiff())).unwrap()
}

fn gradients(parallel: &mut DataParallel, model: &Mlp, sample: usize) -> Result<GradientsParams> {
    Ok(parallel.step(model, Some(&[sample][..]), Mlp::loss)?.unwrap())
}

/// Moves one element by its last bit on the CPU, and by more than rounding elsewhere.
fn nudge(model: &mut Mlp) {
    model.layers[2].weight = model.layers[2].weight.clone().map(|weight| {
        let mut data = weight.to_data();
        let element = &mut data.as_mut_slice::<f32>().unwrap()[77];
        *element = if backend() == "cpu" { element.next_up() } else { *element + 1e-3 };
        Tensor::from_data(data, &weight.device()).require_grad()
    });
}

#[test]
fn a_drift_is_named_within_10_steps_of_the_start_and_100_after() {
    for (drifts_at, found_at) in [(0, 1), (2, 9), (10, 109), (110, 209)] {
        let outcomes = on_each(Links::Tcp, 4, |comm| {
            let (mut parallel, mut model) = start(&comm);
            (0..300).find_map(|step| {
                if step == drifts_at && comm.rank() % 2 == 1 {
                    nudge(&mut model);
                }
                let error = parallel.average(&model, [(GradientsParams::new(), 1)]).err()?;
                Some((step, error))
            })
        });
        let (parameter, ranks) = ("layers.2.weight".into(), vec![1, 3]);
        let expected = Some((found_at, CollectiveError::ReplicasDiffer { parameter, ranks }));
        assert_eq!(outcomes, vec![expected; 4]);
    }
}

#[test]
fn a_drift_is_found_at_the_end_of_an_epoch_and_soon_after_freezing() {
    for freezes in [false, true] {
        let outcomes = on_each(Links::Threads, 2, |comm| {
            let (mut parallel, mut model) = start(&comm);
            let mut step = |model: &Mlp, samples| {
                parallel.average(model, [(GradientsParams::new(), samples)]).map(drop)
            };
            (0..40).try_for_each(|_| step(&model, 1)).unwrap();
            if comm.rank() == 1 {
                nudge(&mut model);
            }
            if !freezes {
                return step(&model, 0);
            }
            model.layers[0] = model.layers[0].clone().no_grad();
            (0..10).try_for_each(|_| step(&model, 1))
        });
        outcomes.iter().for_each(|it| assert_mentions(it, &["`layers.2.weight`", "rank 1"]));
    }
}

#[derive(Module, Debug)]
struct Mixed {
    net: Mlp,
    counts: Param<Tensor<1, Int>>,
}

#[test]
fn ranks_on_different_devices_agree_and_integers_are_compared_too() {
    let outcomes = on_each(Links::Threads, 2, |comm| {
        let device = if comm.rank() == 0 { Device::flex() } else { device() }.autodiff();
        let counts = |last: i32| {
            let values: Vec<_> = (0..50_000).chain([last]).collect();
            Tensor::from_data(&values[..], (&device, DType::I32))
        };
        let model =
            Mixed { net: Mlp::new(&device), counts: Param::initialized(ParamId::new(), counts(3)) };
        let (mut parallel, mut model) = DataParallel::new(&comm, model).unwrap();
        let mut step = |model: &Mixed| parallel.average(model, [(GradientsParams::new(), 1)]);
        (0..3).try_for_each(|_| step(&model).map(drop)).unwrap();
        model.counts = model.counts.map(|_| counts(3 + comm.rank() as i32));
        (0..10).try_for_each(|_| step(&model).map(drop))
    });
    outcomes.iter().for_each(|outcome| assert_mentions(outcome, &["`counts`", "rank 1"]));
}

#[test]
fn resuming_needs_the_weights_on_rank_0_and_the_optimizer_on_all() {
    let adam = || AdamConfig::new().with_epsilon(1e-3).init();
    let (mut saved, mut optimizer) = (Mlp::new(&device().autodiff()), adam());
    let mut step = |model: Mlp, samples: &[usize]| {
        let gradients = GradientsParams::from_grads(model.loss(samples).0.backward(), &model);
        let model = optimizer.step(0.05, model, gradients);
        (model, optimizer.into_bytes().unwrap().to_vec())
    };
    let state;
    (saved, state) = step(saved, &[7, 8]);
    let expected = (0..3).fold(saved.clone(), |model, _| step(model, &[0, 1]).0);

    let resume = |loaders: usize| {
        on_each(Links::Tcp, 2, |comm| {
            let own = if comm.rank() == 0 { saved.clone() } else { Mlp::new(&device().autodiff()) };
            let (mut parallel, mut model) = DataParallel::new(&comm, own)?;
            let mut optimizer = adam();
            if comm.rank() < loaders {
                optimizer = optimizer.from_bytes(Bytes::from_bytes_vec(state.clone())).unwrap();
            }
            for _ in 0..3 {
                let gradients = gradients(&mut parallel, &model, comm.rank())?;
                model = optimizer.step(0.05, model, gradients);
            }
            Ok(weights(&model))
        })
    };
    let ranks: Vec<_> = resume(2).into_iter().map(Result::unwrap).collect();
    assert_agree(&ranks, &weights(&expected), if backend() == "cpu" { 1e-5 } else { 1e-2 });
    resume(1)
        .iter()
        .for_each(|outcome| assert_mentions(outcome, &["replicas differ", "optimizer"]));
}

#[test]
fn late_parameters_take_no_step_until_they_are_synchronized() {
    type Change = fn(Mlp) -> Mlp;
    let adapters: Change = |model| model.apply_lora(Lora::new(2, 4.0));
    let head: Change = |mut model| {
        model.layers[3] = LinearConfig::new(FEATURES, FEATURES).init(&device().autodiff());
        model
    };
    for (change, name) in [(adapters, "`layers.0.weight.lora.a`"), (head, "`layers.3.weight`")] {
        let run = |synchronizes: bool| {
            on_each(Links::Threads, 3, |comm| {
                let (mut parallel, mut model) = start(&comm);
                for step in 0..15 {
                    if step == 14 {
                        model = change(model);
                    }
                    if step == 14 && synchronizes {
                        model = parallel.synchronize(model)?;
                    }
                    let gradients = gradients(&mut parallel, &model, comm.rank())?;
                    model = SgdConfig::new().init().step(0.1, model, gradients);
                }
                Ok(weights(&model))
            })
        };
        run(false).iter().for_each(|it| assert_mentions(it, &[name, "rank 2", "synchronize"]));
        let ranks: Vec<_> = run(true).into_iter().map(Result::unwrap).collect();
        assert_agree(&ranks, &ranks[0], 0.0);
    }
}

#[test]
fn a_copy_keeps_what_a_mapper_has_frozen_or_thawed() {
    on_each(Links::Threads, 2, |comm| {
        let mut model = Mlp::new(&device().autodiff());
        let [frozen, thawed] = [0, 1].map(|at| model.layers[at].weight.clone());
        model.layers[0].weight = frozen.map(|weight| weight.set_require_grad(false));
        model.layers[1].weight = thawed.set_require_grad(false).map(Tensor::require_grad);
        // As a teacher does, it has the id of a parameter that is trained.
        model.layers[3].weight =
            model.layers[2].weight.clone().map(|it| it.set_require_grad(false));
        let (_, model) = DataParallel::new(&comm, model).unwrap();
        let is_trained = [0, 1, 2, 3].map(|at| model.layers[at].weight.is_require_grad());
        assert_eq!(is_trained, [false, true, true, false]);
    });
}

#[test]
fn clones_that_share_running_statistics_are_not_parted() {
    for is_shared in [true, false] {
        on_each(Links::Threads, 2, |comm| {
            let norm = BatchNormConfig::new(2).init(&device().autodiff());
            let twin = if is_shared { norm.clone() } else { norm.valid().train() };
            let outcome = DataParallel::new(&comm, vec![norm, twin]);
            match is_shared {
                true => assert_mentions(&outcome, &["`0.running_mean` and `1.running_mean`"]),
                false => assert!(outcome.is_ok()),
            }
        });
    }
}

#[test]
fn elastic_ranks_must_pass_one_rate() {
    let outcomes = on_each(Links::Tcp, 3, |comm| {
        let is_restarted = comm.rank() == 2;
        let mut run = Elastic::new(comm, Mlp::new(&device().autodiff()), SgdConfig::new().init())?;
        let before = (0..12).try_for_each(|_| run.step(0.1, &[0, 1, 2], |it, own| it.loss(own).0));
        let rate = if is_restarted { 0.1 } else { 0.05 };
        before.and_then(|()| run.step(rate, &[0, 1, 2], |model, own| model.loss(own).0))
    });
    outcomes
        .iter()
        .for_each(|it| assert_mentions(it, &["rank 2", "0.1", "0.05", "Elastic::steps"]));
}

#[test]
fn an_elastic_run_does_not_finish_with_different_models() {
    let outcomes = on_each(Links::Tcp, 2, |comm| {
        let optimizer = AdamConfig::new().with_epsilon([1e-3, 1.0][comm.rank()]).init();
        let mut run = Elastic::new(comm, Mlp::new(&device().autodiff()), optimizer).unwrap();
        run.step(0.1, &[0, 1], |model, own| model.loss(own).0).unwrap();
        run.finish()
    });
    outcomes.iter().for_each(|outcome| assert_mentions(outcome, &["replicas differ"]));
}

#[test]
#[ignore = "a rank of another test"]
fn rank_with_dropout() {
    let (comm, device) = (Communicator::from_env().unwrap(), device().autodiff());
    let mask = || {
        let kept = DropoutConfig::new(0.5).init().forward(Tensor::<1>::ones([256], &device));
        kept.into_data().iter::<f32>().map(|value| value > 0.0).collect::<Vec<_>>()
    };
    let run = |seed: u64| {
        device.seed(seed);
        let (mut parallel, model) = start(&comm);
        let mut masks = vec![mask()];
        for step in 0..3 {
            // As at the start of an epoch.
            if step == 2 {
                device.seed(seed + 100);
            }
            let loss = |model: &Mlp, batch| {
                masks.push(mask());
                model.loss(batch)
            };
            parallel.step(&model, Some(&[0][..]), loss).unwrap();
        }
        comm.all_gather_value(&masks).unwrap().concat()
    };
    let (first, again, other) = (run(42), run(42), run(43));
    assert!(first == again, "a seed does not repeat");
    let distinct: std::collections::HashSet<_> = first.iter().chain(&other).collect();
    assert_eq!(distinct.len(), 2 * 4 * comm.size());
}

#[cfg(all(feature = "cli", unix))]
#[test]
fn processes_seeded_alike_draw_other_masks_and_the_same_on_a_rerun() {
    crate::with_burn::routes::pass_on_each_route("with_burn::replicas::rank_with_dropout", 3);
}
