//! Batches of different sizes, where a mean over them is easy to get wrong.

use burn::module::{Module, Param};
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Tensor};
use burn_ccl::Communicator;
use burn_ccl::train::DataParallel;

use crate::harness::{Links, assert_mentions, on_each};
use crate::with_burn::backend::{backend, device};
use crate::with_burn::models::{FEATURES, Mlp, Net, assert_agree, rows, weights};

#[derive(Module, Debug)]
struct Single {
    weight: Param<Tensor<1>>,
}

#[test]
fn f16_gradients_neither_overflow_nor_vanish() {
    if !device().supports_dtype(DType::F16) {
        return;
    }
    const SMALLEST: f32 = 1.0 / (1 << 24) as f32;
    // Each rank's batches, as their gradient and their size, and the mean.
    type Batches<'a> = &'a [(f32, usize)];
    let cases: [([Batches; 4], f32); 6] = [
        ([&[(20000.0, 8)], &[], &[], &[]], 20000.0),
        ([&[(60000.0, 100)], &[(60000.0, 1)], &[(60000.0, 2)], &[]], 60000.0),
        ([&[(60000.0, 2), (60000.0, 2)]; 4], 60000.0),
        ([&[(4096.0, 1), (4096.0, 500)]; 4], 4096.0),
        ([&[(SMALLEST, 1)], &[(SMALLEST, 9)], &[(SMALLEST, 3)], &[(SMALLEST, 3)]], SMALLEST),
        ([&[(SMALLEST, 50), (SMALLEST, 1)]; 4], SMALLEST),
    ];
    for (batches, mean) in cases {
        on_each(Links::Threads, 4, |comm| {
            let device = device().autodiff();
            let weight = Param::from_tensor(Tensor::zeros([1], (&device, DType::F16)));
            let (mut parallel, model) = DataParallel::new(&comm, Single { weight }).unwrap();
            let gradients = parallel.step(&model, batches[comm.rank()], |model, &(slope, size)| {
                (model.weight.val() * Tensor::from_data([slope], (&device, DType::F16)), size)
            });
            let gradient = gradients.unwrap().unwrap().get::<1>(model.weight.id).unwrap();
            assert_eq!(gradient.dtype(), DType::F16);
            assert_eq!(gradient.into_scalar::<f32>(), mean, "{batches:?}");
        });
    }
}

#[test]
fn a_batch_of_no_samples_leaves_the_running_statistics_alone() {
    let new = || BatchNormConfig::new(FEATURES).init(&device().autodiff());
    // As a batch that is dropped for its NaN, or the mean of an empty one.
    let loss = |norm: &BatchNorm, batch: &[usize]| {
        let rows = match batch {
            [] => Tensor::full([2, FEATURES], f32::NAN, &device().autodiff()),
            _ => rows(batch, &device().autodiff()),
        };
        (norm.forward(rows).tanh().mean(), batch.len())
    };
    let (a, b, none): (&[usize], &[usize], &[usize]) = (&[0, 1, 2], &[3, 4], &[]);
    let cases: [[&[&[usize]]; 2]; 4] =
        [[&[a], &[none]], [&[none, a, none, b], &[]], [&[none], &[a, none]], [&[none], &[none]]];
    for (batches, is_own_backward) in cases.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let ranks = on_each(Links::Threads, 2, |comm| {
            let (mut parallel, norm) = DataParallel::new(&comm, new()).unwrap();
            let own = batches[comm.rank()].iter().copied();
            let backward = |(mean, samples): (Tensor<1>, usize)| {
                (GradientsParams::from_grads(mean.backward(), &norm), samples)
            };
            match is_own_backward {
                true => parallel.average(&norm, own.map(|batch| backward(loss(&norm, batch)))),
                false => parallel.step(&norm, own, loss),
            }
            .unwrap();
            weights(&norm.valid())
        });
        let alone = new();
        batches.concat().iter().filter(|it| !it.is_empty()).for_each(|it| drop(loss(&alone, it)));
        assert_agree(&ranks, &weights(&alone.valid()), 1e-6);
    }
}

#[test]
fn statistics_survive_a_failed_step_and_are_not_taken_from_an_earlier_empty_batch() {
    let new = || BatchNormConfig::new(FEATURES).init(&device().autodiff());
    let forward = |norm: &BatchNorm, factor: f32| {
        norm.forward(rows(&[0, 1], &device().autodiff()) * factor).tanh().mean()
    };
    on_each(Links::Threads, 2, |comm| {
        let (mut parallel, norm) = DataParallel::new(&comm, new()).unwrap();
        if comm.rank() == 0 {
            let outcome = parallel.step(&norm, Some(()), |norm, ()| (forward(norm, 1.0), 2));
            assert_mentions(&outcome, &["rank 1", "finished"]);
            assert_eq!(weights(&norm.valid()), weights(&new()));
        }
    });
    on_each(Links::Threads, 2, |comm| {
        let (mut parallel, norm) = DataParallel::new(&comm, new()).unwrap();
        let batches = [(1.0, 2), (f32::NAN, 0)].map(|(factor, samples)| {
            (GradientsParams::from_grads(forward(&norm, factor).backward(), &norm), samples)
        });
        assert_mentions(&parallel.average(&norm, batches), &["no samples", "`step`"]);
    });
}

#[test]
fn a_rank_without_a_batch_is_named_as_why_a_gather_fails() {
    let outcomes = on_each(Links::Threads, 2, |comm| {
        let (mut parallel, model) = DataParallel::new(&comm, Mlp::new(&device().autodiff()))?;
        match comm.rank() {
            0 => comm.differentiable().all_gather(features(&model, &[0]), 0).map(drop),
            _ => parallel.average(&model, []).map(drop),
        }
    });
    outcomes.iter().for_each(|it| assert_mentions(it, &["samples on every rank in every step"]));
}

/// A loss in which each of the `own` samples is set against `all`.
fn contrastive(own: Tensor<2>, all: Tensor<2>) -> Tensor<1> {
    own.matmul(all.transpose()).exp().sum_dim(1).log().mean()
}

fn features(model: &Mlp, samples: &[usize]) -> Tensor<2> {
    model.layers[0].forward(rows(samples, &device().autodiff())).tanh()
}

fn gathered(comm: &Communicator, model: &Mlp, samples: &[usize]) -> (Tensor<1>, usize) {
    let own = features(model, samples);
    (contrastive(own.clone(), comm.differentiable().all_gather(own, 0).unwrap()), samples.len())
}

fn first_layer(model: &Mlp, gradients: &GradientsParams) -> Vec<f32> {
    gradients.get::<2>(model.layers[0].weight.id).unwrap().into_data().iter().collect()
}

#[test]
fn losses_count_by_their_samples_across_a_differentiable_collective() {
    let start = Mlp::new(&device().autodiff());
    // Two batches of the group, as each rank's part of them.
    let batches: [[&[usize]; 3]; 2] =
        [[&[0, 1, 2, 3, 4, 5], &[6, 7], &[8]], [&[9], &[10], &[11, 12]]];
    let losses = batches.map(|batch| {
        let all = features(&start, &batch.concat());
        contrastive(all.clone(), all) * (batch.concat().len() as f64 / 13.0)
    });
    let sum = losses.into_iter().reduce(|a, b| a + b).unwrap();
    let expected = first_layer(&start, &GradientsParams::from_grads(sum.backward(), &start));

    for (overlaps, has_own_group) in [(false, false), (true, false), (true, true)] {
        let ranks = on_each(Links::Threads, 3, |comm| {
            let (parallel, model) = DataParallel::new(&comm, start.clone()).unwrap();
            let group = if has_own_group { comm.split(0, 0).unwrap() } else { comm.clone() };
            let gradients = parallel.with_overlap(overlaps).with_bucket_bytes(1).step(
                &model,
                batches.map(|batch| batch[comm.rank()]),
                |model, own| gathered(&group, model, own),
            );
            first_layer(&model, &gradients.unwrap().unwrap())
        });
        assert_agree(&ranks, &expected, if backend() == "cpu" { 1e-5 } else { 5e-3 });
    }

    let average = |batch: [&[usize]; 3]| {
        on_each(Links::Threads, 3, |comm| {
            let (mut parallel, model) = DataParallel::new(&comm, start.clone()).unwrap();
            let (mean, samples) = gathered(&comm, &model, batch[comm.rank()]);
            let gradients = GradientsParams::from_grads(mean.backward(), &model);
            parallel.average(&model, [(gradients, samples)]).map(drop)
        })
    };
    average(batches[0]).iter().for_each(|it| assert_mentions(it, &["`DataParallel::step`"]));
    assert!(average([&[0], &[1], &[2]]).iter().all(Result::is_ok));
}

#[test]
fn the_ranks_of_a_split_layer_are_not_weighted_against_each_other() {
    // Ranks 0 and 1 are one replica, and count 1 and 3 samples. Ranks 2 and 3 count twice as many.
    let gradients = on_each(Links::Threads, 4, |comm| {
        let (replica, part) = (comm.rank() / 2, comm.rank() % 2);
        let (layer, data) = (comm.split(replica, 0).unwrap(), comm.split(part, 0).unwrap());
        let weight = Param::from_tensor(Tensor::ones([1], &device().autodiff()));
        let (mut parallel, model) = DataParallel::new(&data, Single { weight }).unwrap();
        let gradients = parallel.step(&model, Some(()), |model, ()| {
            let sum = layer.differentiable().all_reduce(model.weight.val()).unwrap();
            (sum * [[1.0, 2.0], [4.0, 5.0]][replica][part], (1 + 2 * part) * (1 + replica))
        });
        gradients.unwrap().unwrap().get::<1>(model.weight.id).unwrap().into_scalar::<f32>()
    });
    assert_agree(&[gradients], &[(3.0 + 2.0 * 9.0) / 3.0; 4], 1e-5);
}

#[test]
fn a_backward_pass_within_the_loss_is_not_taken_for_the_steps() {
    let outcomes = on_each(Links::Threads, 2, |comm| {
        let (parallel, model) = DataParallel::new(&comm, Mlp::new(&device().autodiff())).unwrap();
        parallel.with_overlap(true).with_bucket_bytes(1).step(&model, Some(()), |model, ()| {
            let rows = || rows(&[comm.rank()], &device().autodiff());
            drop(model.through(&[3], rows()).mean().backward());
            (model.through(&[0], rows()).mean(), 1)
        })
    });
    outcomes.iter().for_each(|outcome| assert_mentions(outcome, &["with_overlap(false)"]));
}
