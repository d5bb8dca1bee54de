//! What a training program does, drawn from a seed.

use burn::grad_clipping::GradientClippingConfig;
use burn::module::ParamGroup;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::tensor::DType;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::model::Model;
use crate::with_burn::backend::{backend, device};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    Step,
    Average,
    Sharded,
    Elastic,
    Learner,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Optimizer {
    Sgd,
    /// With weight decay, which tells a gradient of zeros from none.
    Momentum,
    Adam,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clipping {
    None,
    ByValue,
    EachNorm,
    WholeNorm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loader {
    Plain,
    Shuffled,
    /// Over the data set, with workers.
    Built,
    /// A loader with workers. Their order is not fixed, so each epoch is one batch.
    Workers,
}

/// The samples of each batch of each rank.
pub type Step = Vec<Vec<Vec<usize>>>;

#[derive(Debug)]
pub struct Program {
    pub seed: u64,
    pub size: usize,
    pub entry: Entry,

    pub is_tied: bool,
    pub has_frozen_layer: bool,
    pub has_empty_parameter: bool,
    pub half_parameter: Option<DType>,
    /// The steps before which these are added.
    pub adapters_at: Option<usize>,
    pub new_head_at: Option<usize>,

    pub optimizer: Optimizer,
    pub has_group_by_id: bool,
    pub clipping: Clipping,
    pub overlaps: bool,
    pub bucket_bytes: usize,
    /// The step, or the `Learner`'s epoch, before which all is saved and loaded again.
    pub resume_at: Option<usize>,

    pub steps: Vec<Step>,
    /// These are for the `Learner`, which takes an epoch for each of the steps.
    pub loader: Loader,
    pub samples: usize,
    pub batch_size: usize,
    pub accumulation: usize,
}

pub const MAX_NORM: f64 = 0.3;

impl Program {
    pub fn generate(seed: u64, size: usize) -> Self {
        use self::{Entry::*, Optimizer::*};
        let rng = &mut SmallRng::seed_from_u64(seed);
        let entry = pick(rng, &[Step, Step, Average, Sharded, Elastic, Learner, Learner]);
        let is_own_loop = !matches!(entry, Elastic | Learner);
        let count = rng.random_range(2..=if entry == Learner { 3 } else { 5 });
        let optimizer = pick(rng, &[Sgd, Sgd, Momentum, Adam]);
        let half = pick(rng, &[None, None, Some(DType::F16), Some(DType::BF16)]);
        let clipping = match pick(rng, &[0, 0, 0, 1, 2, 3]) {
            1 => Clipping::ByValue,
            2 if entry != Sharded => Clipping::EachNorm,
            3 if entry != Learner => Clipping::WholeNorm,
            _ => Clipping::None,
        };
        let mut maybe_at = |steps: std::ops::Range<usize>| {
            let at = rng.random_range(steps);
            rng.random_bool(0.3).then_some(at)
        };
        let adapters_at = maybe_at(0..if is_own_loop { count } else { 1 });
        let new_head_at = maybe_at(1..count).filter(|_| is_own_loop);
        let resume_at = maybe_at(1..count).filter(|_| entry != Elastic);
        // Adam's squares of small gradients vanish in a half type, and Burn loads all state as f32.
        let takes_halves = optimizer == Sgd || optimizer == Momentum && resume_at.is_none();
        Self {
            seed,
            size,
            entry,
            is_tied: rng.random_bool(0.3),
            has_frozen_layer: rng.random_bool(0.3),
            // Burn cannot compute with one that it has loaded.
            has_empty_parameter: rng.random_bool(0.3) && resume_at.is_none(),
            half_parameter: half.filter(|&it| takes_halves && device().supports_dtype(it)),
            adapters_at,
            new_head_at,
            optimizer,
            has_group_by_id: rng.random_bool(0.3),
            clipping,
            overlaps: rng.random(),
            bucket_bytes: pick(rng, &[1, 300, 2 << 20]),
            resume_at,
            steps: steps(rng, count, size),
            loader: pick(rng, &[Loader::Plain, Loader::Shuffled, Loader::Built, Loader::Workers]),
            samples: rng.random_range(1..40),
            batch_size: rng.random_range(1..6),
            accumulation: pick(rng, &[1, 1, 2, 3]),
        }
    }

    pub fn rate(&self, step: usize) -> f64 {
        let first = if self.optimizer == Optimizer::Adam { 0.02 } else { 0.1 };
        first * 0.8_f64.powi(step as i32)
    }

    pub fn optimizer(&self, model: &Model) -> ModuleOptimizer {
        let momentum = |decay| {
            SgdConfig::new()
                .with_momentum(Some(MomentumConfig::new()))
                .with_weight_decay(Some(WeightDecayConfig::new(decay)))
        };
        let mut optimizer = match self.optimizer {
            Optimizer::Sgd => SgdConfig::new().init(),
            Optimizer::Momentum => momentum(0.1).init(),
            // With the usual epsilon, rounding in a gradient near zero decides a whole step's sign.
            Optimizer::Adam => AdamConfig::new().with_epsilon(1e-2).init(),
        };
        if self.has_group_by_id {
            let group = ParamGroup::ids_from_module(model.input.clone());
            optimizer = optimizer.with_group(group, momentum(0.5).build(), None);
        }
        match self.clipping {
            Clipping::ByValue => {
                optimizer.with_grad_clipping(GradientClippingConfig::Value(0.05).init())
            }
            Clipping::EachNorm => {
                optimizer.with_grad_clipping(GradientClippingConfig::Norm(0.1).init())
            }
            Clipping::None | Clipping::WholeNorm => optimizer,
        }
    }

    /// A step moves the weights by some 0.05.
    pub fn tolerance(&self) -> f32 {
        let of_types: f32 = match self.half_parameter {
            Some(DType::BF16) => 5e-3,
            Some(_) => 1e-3,
            None => 1e-5,
        };
        // A GPU may multiply matrices in less precision, and in a way that depends on their size.
        if backend() == "cpu" { of_types } else { of_types.max(2e-3) }
    }
}

fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(rng).unwrap()
}

/// Even steps and ragged ones, with empty batches and idle ranks, over sorted or shuffled samples.
fn steps(rng: &mut SmallRng, count: usize, size: usize) -> Vec<Step> {
    let mut samples: Vec<_> = (0..count * size * 20).collect();
    if rng.random() {
        samples.shuffle(rng);
    }
    let mut samples = samples.into_iter();
    let step = |_| {
        let even =
            rng.random_bool(0.3).then(|| vec![rng.random_range(1..6); rng.random_range(1..3)]);
        let mut ragged = || (0..rng.random_range(0..4)).map(|_| rng.random_range(0..6)).collect();
        let mut sizes: Vec<Vec<usize>> =
            (0..size).map(|_| even.clone().unwrap_or_else(&mut ragged)).collect();
        if sizes.iter().flatten().sum::<usize>() == 0 {
            sizes[size - 1].push(3);
        }
        let mut batch = |&length: &usize| samples.by_ref().take(length).collect();
        sizes.iter().map(|rank| rank.iter().map(&mut batch).collect()).collect()
    };
    (0..count).map(step).collect()
}
