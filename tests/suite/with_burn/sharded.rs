//! The sharded optimizer, against the same optimizer unsharded.

use std::path::Path;

use burn::grad_clipping::GradientClippingConfig;
use burn::module::{Param, ParamGroup};
use burn::nn::Linear;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::{
    AdafactorConfig, AdamConfig, GradientsParams, LambConfig, ModuleOptimizer, MuonConfig,
    SgdConfig,
};
use burn::tensor::Tensor;
use burn_ccl::Communicator;
use burn_ccl::train::{DataParallel, ShardedOptimizer};

use crate::harness::{Links, assert_mentions, on_each};
use crate::with_burn::backend::{backend, device};
use crate::with_burn::models::{Given, Mlp, Net, Transformer, adam_config, assert_agree, weights};

fn tolerance() -> f32 {
    if backend() == "cpu" { 1e-6 } else { 1e-3 }
}

fn gradients(model: &Mlp) -> GradientsParams {
    GradientsParams::from_grads(model.loss(&[1, 2, 3]).0.backward(), model)
}

#[test]
fn a_sharded_optimizer_gives_the_same_weights_from_a_share_of_the_state() {
    let folder = tempfile::tempdir().unwrap();
    let (path, whole) = (folder.path().join("adam"), folder.path().join("whole.bpk"));
    let ranks = on_each(Links::Tcp, 3, |comm| {
        let (mut parallel, mut model) =
            DataParallel::new(&comm, Transformer::new(&device().autodiff())).unwrap();
        let (mut plain, mut twin) = (adam_config().init(), model.clone());
        let new = || ShardedOptimizer::new(&comm, &adam_config()).unwrap();
        let mut sharded = new();
        for step in 0..4 {
            let mut gradients = |model: &Transformer| {
                parallel
                    .step(model, Some(&[step, comm.rank()][..]), Transformer::loss)
                    .unwrap()
                    .unwrap()
            };
            let (for_model, for_twin) = (gradients(&model), gradients(&twin));
            (model, twin) =
                (sharded.step(0.05, model, for_model).unwrap(), plain.step(0.05, twin, for_twin));
            sharded.save(&path).unwrap();
            sharded = new().load(&path).unwrap();
        }
        if comm.rank() == 0 {
            plain.save(&whole).unwrap();
        }
        assert_agree(&[weights(&model)], &weights(&twin), tolerance());
        weights(&model)
    });
    assert_agree(&ranks, &ranks[0], 0.0);
    let bytes = |name: &str| std::fs::metadata(folder.path().join(name)).unwrap().len();
    assert!(bytes("adam-1-of-3.bpk") < bytes("whole.bpk"));
    let alone =
        ShardedOptimizer::new(&Communicator::threads(1).unwrap()[0], &adam_config()).unwrap();
    assert_mentions(&alone.load(&path), &["a group of 1"]);
}

#[test]
fn groups_and_rates_may_go_by_id() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    on_each(Links::Tcp, 3, |comm| {
        let (_, mut model) = DataParallel::new(&comm, Mlp::new(&device().autodiff())).unwrap();
        let group = |layer: usize| ParamGroup::ids_from_module(model.layers[layer].clone());
        let mut whole = SgdConfig::new().init().with_group(group(1), adam_config().build(), None);
        let mut rates = ModuleLrScheduler::new(0.01).with_group(group(2), 0.5);
        let (config, mut twin) = (Given(whole.clone()), model.clone());
        let mut sharded = ShardedOptimizer::new(&comm, &config).unwrap();
        for _ in 0..3 {
            let (rate, for_model, for_twin) = (rates.step(), gradients(&model), gradients(&twin));
            model = sharded.step(rate.clone(), model, for_model).unwrap();
            twin = whole.step(rate, twin, for_twin);
            // The second time, the state has met no model yet.
            for _ in 0..2 {
                sharded.save(&path).unwrap();
                sharded = ShardedOptimizer::new(&comm, &config).unwrap().load(&path).unwrap();
            }
        }
        assert_agree(&[weights(&model)], &weights(&twin), tolerance());
    });
}

#[test]
fn groups_that_need_whole_tensors_are_refused_by_name() {
    fn group() -> ParamGroup {
        ParamGroup::from_path("layers.2.weight")
    }
    fn clipped(base: ModuleOptimizer, norm: f32) -> ModuleOptimizer {
        let clipping = GradientClippingConfig::Norm(norm).init();
        base.with_group(group(), AdamConfig::new().build(), Some(clipping))
    }
    let cases: [fn(ModuleOptimizer) -> ModuleOptimizer; 5] = [
        |base| base.with_group(group(), MuonConfig::new().build(), None),
        |base| base.with_group(group(), LambConfig::new().build(), None),
        |base| base.with_group(group(), AdafactorConfig::new().build(), None),
        |base| clipped(base, 0.01),
        |base| clipped(base, 1000.0),
    ];
    for add_group in cases {
        let outcomes = on_each(Links::Threads, 2, |comm| {
            let (_, model) = DataParallel::new(&comm, Mlp::new(&device().autodiff()))?;
            let config = Given(add_group(adam_config().init()));
            ShardedOptimizer::new(&comm, &config)?.step(0.1, model.clone(), gradients(&model))
        });
        outcomes.iter().for_each(|it| assert_mentions(it, &["`layers.2.weight`", "each element"]));
    }
}

#[test]
fn each_of_burns_elementwise_optimizers_passes_the_trial() {
    use burn::optim::{AdaGradConfig, AdamWConfig, AdanConfig, LionConfig, RmsPropConfig};
    let by_value = Some(GradientClippingConfig::Value(0.01));
    let optimizers = [
        AdamConfig::new().with_amsgrad(true).init(),
        AdamWConfig::new().with_cautious_weight_decay(true).init(),
        AdaGradConfig::new().init(),
        AdanConfig::new().init(),
        LionConfig::new().init(),
        RmsPropConfig::new().with_centered(true).init(),
        SgdConfig::new().with_gradient_clipping(by_value).init(),
    ];
    on_each(Links::Threads, 2, |comm| {
        let (_, model) = DataParallel::new(&comm, Mlp::new(&device().autodiff())).unwrap();
        for mut whole in optimizers.clone() {
            let mut sharded = ShardedOptimizer::new(&comm, &Given(whole.clone())).unwrap();
            let found = sharded.step(0.01, model.clone(), gradients(&model)).unwrap();
            let expected = whole.step(0.01, model.clone(), gradients(&model));
            assert_agree(&[weights(&found)], &weights(&expected), tolerance());
        }
    });
}

#[test]
fn ranks_must_agree_on_rates_and_groups() {
    for (differs_in_rate, words) in [(true, "learning rates"), (false, "`layers.1.weight`")] {
        let outcomes = on_each(Links::Threads, 2, |comm| {
            let own = Mlp::new(&device().autodiff());
            // Rank 1 is about to get other ids.
            let stale = ParamGroup::ids_from_module(own.layers[1].clone());
            let config = SgdConfig::new().init().with_group(stale, adam_config().build(), None);
            let (_, model) = DataParallel::new(&comm, own)?;
            let rate = if differs_in_rate { [0.1, 0.2][comm.rank()] } else { 0.1 };
            let mut sharded = ShardedOptimizer::new(&comm, &Given(config))?;
            sharded.step(rate, model.clone(), gradients(&model))
        });
        outcomes.iter().for_each(|outcome| assert_mentions(outcome, &["rank 1", words]));
    }
}

/// Version 0.1.0 wrote the files, after the first two of these steps.
#[test]
fn stored_shares_still_load() {
    let device = device().autodiff();
    let gradients = |model: &Linear| {
        let output = model.forward(Tensor::<2>::from_data([[1.0, -2.0, 0.5]], &device));
        GradientsParams::from_grads(output.square().sum().backward(), model)
    };
    let mut model = Linear {
        weight: Param::from_data([[0.5, -0.25], [1.0, 2.0], [-1.5, 0.75]], &device),
        bias: Some(Param::from_data([0.25, -0.5], &device)),
    };
    let mut whole = AdamConfig::new().init();
    let mut step = |model: &Linear| whole.step(0.5, model.clone(), gradients(model));
    for _ in 0..2 {
        model = step(&model);
    }
    let ranks = on_each(Links::Threads, 2, |comm| {
        let path = Path::new("tests/stored/sharded");
        let sharded = ShardedOptimizer::new(&comm, &AdamConfig::new()).unwrap().load(path);
        let (_, model) = DataParallel::new(&comm, model.clone()).unwrap();
        weights(&sharded.unwrap().step(0.5, model.clone(), gradients(&model)).unwrap())
    });
    assert_agree(&ranks, &weights(&step(&model)), 10.0 * tolerance());
}

#[test]
fn the_all_gather_does_not_hide_ranks_that_have_parted() {
    let folder = tempfile::tempdir().unwrap();
    for (has_old_weights, words) in [(true, "replicas differ"), (false, "taken 2 steps")] {
        let outcomes = on_each(Links::Threads, 2, |comm| {
            let (_, mut model) = DataParallel::new(&comm, Mlp::new(&device().autodiff()))?;
            let (old, path) = (model.clone(), folder.path().join("state"));
            let mut sharded = ShardedOptimizer::new(&comm, &adam_config())?;
            for step in 0..5 {
                if step == 2 {
                    sharded.save(&path)?;
                }
                model = sharded.step(0.1, model.clone(), gradients(&model)).unwrap();
            }
            match comm.rank() {
                1 if has_old_weights => model = old,
                1 => sharded = sharded.load(&path)?,
                _ => {}
            }
            sharded.step(0.1, model.clone(), gradients(&model))
        });
        outcomes.iter().for_each(|outcome| assert_mentions(outcome, &["rank 1", words]));
    }
}
