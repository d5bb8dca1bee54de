//! Data-parallel training against one process on the joined batches.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::Module;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::{DType, Device, Tensor};
use burn_ccl::train::DataParallel;

use crate::harness::{Links, assert_mentions, on_each};
use crate::with_burn::backend::{backend, device};
use crate::with_burn::models::{
    Cnn, FEATURES, Mlp, Net, Transformer, adam_config, assert_agree, rows, weights,
};

/// The samples of each batch, of each rank, in each step.
type Schedule = Vec<Vec<Vec<Vec<usize>>>>;

/// From the size of each batch.
fn schedule(sizes: &[&[&[usize]]]) -> Schedule {
    let mut samples = 0..;
    let mut batch = |&size: &usize| Vec::from_iter(samples.by_ref().take(size));
    sizes
        .iter()
        .map(|step| step.iter().map(|rank| rank.iter().map(&mut batch).collect()).collect())
        .collect()
}

/// Even steps, accumulation, uneven batches, and ranks that run out.
fn ragged() -> Schedule {
    schedule(&[
        &[&[4], &[4], &[4]],
        &[&[3, 5], &[2], &[1, 1, 6]],
        &[&[], &[7], &[2]],
        &[&[5], &[], &[]],
    ])
}

fn sgd() -> ModuleOptimizer {
    SgdConfig::new().init()
}

struct Case<M> {
    links: Links,
    build: fn(&Device) -> M,
    optimizer: fn() -> ModuleOptimizer,
    options: fn(DataParallel) -> DataParallel,
    loss: fn(&M, &[usize]) -> (Tensor<1>, usize),
    tolerance: f32,
}

impl<M: Net> Default for Case<M> {
    fn default() -> Self {
        // A GPU may multiply matrices in less precision, and in a way that depends on their size.
        let tolerance = if backend() == "cpu" { 2e-5 } else { 1e-3 };
        Self {
            links: Links::Threads,
            build: M::new,
            optimizer: sgd,
            options: |it| it,
            loss: M::loss,
            tolerance,
        }
    }
}

impl<M: Module + Sync> Case<M> {
    /// Returns the weights before and after.
    fn run(&self, schedule: &Schedule, overlaps: bool) -> (M, Vec<Vec<f32>>) {
        let mut ranks = on_each(self.links, 3, |comm| {
            let (parallel, mut model) =
                DataParallel::new(&comm, (self.build)(&device().autodiff())).unwrap();
            let mut parallel =
                (self.options)(parallel.with_bucket_bytes(600).with_overlap(overlaps));
            let (first, mut optimizer, mut steps) =
                (model.clone(), (self.optimizer)(), schedule.iter());
            let mut batches = || steps.next().into_iter().flat_map(|step| &step[comm.rank()]);
            while let Some(gradients) =
                parallel.step(&model, batches(), |model, batch| (self.loss)(model, batch)).unwrap()
            {
                model = optimizer.step(0.05, model, gradients);
            }
            (first, weights(&model))
        });
        let after = ranks.iter().map(|rank| rank.1.clone()).collect();
        (ranks.remove(0).0, after)
    }

    /// One process, with `adjust` applied to each step's loss and gradients.
    fn alone(
        &self,
        mut model: M,
        schedule: &Schedule,
        rate: impl Fn(&M, Tensor<1>) -> f64,
    ) -> Vec<f32> {
        let mut optimizer = (self.optimizer)();
        for step in schedule {
            let loss = |model: &M| {
                let total = step.iter().flatten().flatten().count() as f64;
                let losses = step
                    .iter()
                    .flatten()
                    .map(|batch| (self.loss)(model, batch).0 * (batch.len() as f64 / total));
                losses.reduce(|a, b| a + b).unwrap()
            };
            let gradients = GradientsParams::from_grads(loss(&model).backward(), &model);
            model = optimizer.step(rate(&model, loss(&model)), model, gradients);
        }
        weights(&model)
    }

    #[track_caller]
    fn check(&self) {
        for overlaps in [false, true] {
            let (first, ranks) = self.run(&ragged(), overlaps);
            assert_ne!(ranks[0], weights(&first));
            assert_agree(&ranks, &self.alone(first, &ragged(), |_, _| 0.05), self.tolerance);
        }
    }
}

fn under_both_optimizers<M: Net>(links: Links) {
    Case::<M> { links, ..Case::default() }.check();
    Case::<M> { links, optimizer: || adam_config().init(), ..Case::default() }.check();
}

#[test]
fn an_mlp_matches_one_process() {
    crate::harness::ALL_LINKS.into_iter().for_each(under_both_optimizers::<Mlp>);
}

#[test]
fn a_cnn_matches_one_process() {
    under_both_optimizers::<Cnn>(Links::Tcp);
}

#[test]
fn a_transformer_with_tied_embeddings_matches_one_process() {
    under_both_optimizers::<Transformer>(Links::Threads);
}

#[test]
fn layers_may_be_unused_frozen_or_tied() {
    // Layer 3 is never used, and which others are depends on the batch.
    let loss = |model: &Mlp, batch: &[usize]| {
        let layers: &[usize] = [&[0, 1][..], &[2], &[2, 0, 0]][batch[0] % 3];
        (model.through(layers, rows(batch, &device().autodiff())).mean(), batch.len())
    };
    let frozen = |device: &Device| {
        let mut model = Mlp::new(device);
        model.layers[1] = model.layers[1].clone().no_grad();
        model
    };
    let tied = |device: &Device| {
        let mut model = Mlp::new(device);
        model.layers[2].weight = model.layers[0].weight.clone();
        model
    };
    // Weight decay would move a layer that got a gradient of zeros in place of none.
    let optimizer = || {
        adam_config()
            .with_weight_decay(Some(burn::optim::decay::WeightDecayConfig::new(0.1)))
            .init()
    };
    Case { loss, optimizer, ..Case::default() }.check();
    Case { loss, optimizer, build: frozen, ..Case::default() }.check();
    Case::<Mlp> { build: tied, ..Case::default() }.check();
}

#[test]
fn clipping_applies_to_the_averaged_gradients() {
    let optimizer =
        || SgdConfig::new().with_gradient_clipping(Some(GradientClippingConfig::Norm(0.01))).init();
    Case::<Mlp> { optimizer, ..Case::default() }.check();

    let case = Case::<Mlp> { options: |it| it.with_max_norm(0.05), ..Case::default() };
    let (first, ranks) = case.run(&ragged(), true);
    // One step of SGD at rate 1 moves the weights by the gradient.
    let clipped_rate = |model: &Mlp, loss: Tensor<1>| {
        let moved =
            sgd().step(1.0, model.clone(), GradientsParams::from_grads(loss.backward(), model));
        let norm = weights(model)
            .iter()
            .zip(weights(&moved))
            .map(|(a, b)| (a - b).powi(2))
            .sum::<f32>()
            .sqrt();
        assert!(norm > 0.05);
        0.05 * 0.05 / f64::from(norm)
    };
    assert_agree(&ranks, &case.alone(first, &ragged(), clipped_rate), case.tolerance);
}

#[test]
fn types_may_be_mixed_and_narrowed_on_the_wire() {
    if !device().supports_dtype(DType::BF16) || !device().supports_dtype(DType::F64) {
        return;
    }
    Case::<Mlp> {
        options: DataParallel::with_bf16_on_the_wire,
        tolerance: 1e-3,
        ..Case::default()
    }
    .check();
    let build = |device: &Device| {
        let mut model = Mlp::new(device);
        let wide = |bias: Tensor<1>| bias.cast(DType::F64).detach().require_grad();
        model.layers[3].bias = model.layers[3].bias.take().map(|bias| bias.map(wide));
        model
    };
    let loss = |model: &Mlp, batch: &[usize]| {
        let wide = model.layers[3].bias.as_ref().unwrap().val().square().mean().cast(DType::F32);
        (model.through(&[0, 1], rows(batch, &device().autodiff())).mean() + wide, batch.len())
    };
    Case { build, loss, ..Case::default() }.check();
}

#[test]
fn different_models_are_named() {
    type Change = fn(&mut Mlp);
    let cases: [(Change, &[&str]); 3] = [
        (
            |it| it.layers[2] = LinearConfig::new(FEATURES, 5).init(&device().autodiff()),
            &["`layers.2.weight`", "[16, 16]", "[16, 5]"],
        ),
        (|it| drop(it.layers.pop()), &["`layers.3.weight`", "no more parameters"]),
        (|it| it.layers[1] = it.layers[1].clone().no_grad(), &["`layers.1.weight`", "frozen"]),
    ];
    for ((change, words), later) in cases.into_iter().flat_map(|case| [(case, false), (case, true)])
    {
        let outcomes = on_each(Links::Tcp, 3, |comm| {
            let changed = |mut model: Mlp, now: bool| {
                if now && comm.rank() == 2 {
                    change(&mut model);
                }
                model
            };
            let (mut parallel, model) =
                DataParallel::new(&comm, changed(Mlp::new(&device().autodiff()), !later))?;
            parallel.average(&changed(model, later), [])
        });
        outcomes
            .iter()
            .for_each(|outcome| assert_mentions(outcome, &[&["rank 2"], words].concat()));
    }
}

#[derive(Module, Debug)]
struct Normalised {
    frozen: Linear,
    norm: BatchNorm,
}

#[test]
fn running_statistics_are_those_of_the_joined_batch() {
    let device = device().autodiff();
    // The ranks start from clones of one model, which share their statistics.
    let start = Normalised {
        frozen: LinearConfig::new(FEATURES, 4).init(&device).no_grad(),
        norm: BatchNormConfig::new(4).init(&device),
    };
    let frozen = weights(&start.frozen);
    let loss = |model: &Normalised, batch: &[usize]| {
        (
            model.norm.forward(model.frozen.forward(rows(batch, &device))).square().mean(),
            batch.len(),
        )
    };
    let batches: [&[usize]; 3] = [&[0, 1, 2, 3, 4], &[5, 6], &[]];
    let ranks = on_each(Links::Threads, 3, |comm| {
        let (mut parallel, model) = DataParallel::new(&comm, start.clone()).unwrap();
        let batch = Some(batches[comm.rank()]).filter(|batch| !batch.is_empty());
        parallel.step(&model, batch, loss).unwrap().unwrap();
        assert_eq!(weights(&model.frozen), frozen);
        weights(&model.valid().norm)
    });
    drop(loss(&start, &batches.concat()));
    assert!(ranks.iter().all(|rank| *rank == ranks[0]));
    // The scale, the shift and the running mean. Each rank's variance is about its own mean.
    assert_agree(&[ranks[0][..12].into()], &weights(&start.valid().norm)[..12], 1e-3);
    assert!(ranks[0][8..].iter().all(|&value| value != 0.0 && value != 1.0));
}

#[test]
fn one_rank_stops_all_at_the_same_step() {
    for overlaps in [false, true] {
        let steps = on_each(Links::Mixed, 5, |comm| {
            let (parallel, model) =
                DataParallel::new(&comm, Mlp::new(&device().autodiff())).unwrap();
            let (mut parallel, mut steps) =
                (parallel.with_bucket_bytes(1).with_overlap(overlaps), 0);
            while parallel.step(&model, Some(&[1, 2][..]), Mlp::loss).unwrap().is_some() {
                steps += 1;
                if (comm.rank(), steps) == (3, 2) {
                    parallel.stop();
                }
            }
            (steps, parallel.has_stopped())
        });
        assert_eq!(steps, [(2, true); 5]);
    }
}
