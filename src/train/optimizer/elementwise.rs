//! Optimizers that can work on a share of a tensor, and a trial that finds out whether one can.

use std::ops::Range;

use burn::module::Module;
use burn::optim::{self, ModuleOptimizer};
use burn::tensor::{DType, Device, Shape, Tensor, TensorData};

use crate::train::parameters::{self, Gradient, Parameter};

/// The configuration of an optimizer that updates each element from its own history alone, so that
/// a share of a tensor comes out as it would within the whole. LAMB, Muon and Adafactor do not.
///
/// Implement it to shard an optimizer with parameter groups. The claim is tried out on each
/// parameter's group before its first step.
pub trait Elementwise {
    /// A new optimizer, with no state.
    fn optimizer(&self) -> ModuleOptimizer;
}

macro_rules! elementwise {
    ($($config:ident),*) => {$(
        impl Elementwise for optim::$config {
            fn optimizer(&self) -> ModuleOptimizer {
                self.init()
            }
        }
    )*};
}

elementwise!(
    AdamConfig,
    AdamWConfig,
    AdaGradConfig,
    AdanConfig,
    LionConfig,
    RmsPropConfig,
    SgdConfig
);

/// The elements of a stand-in for a parameter: 4 rows of 3.
const ELEMENTS: usize = 12;
const SHARES: [Range<usize>; 2] = [0..5, 5..ELEMENTS];
/// The magnitude of the gradients in each step. Two of them exceed any clipping threshold, since a
/// single step of Adam would not reveal that they were scaled.
const MAGNITUDES: [f32; 3] = [1e8, 1e8, 1.0];

/// How an optimizer moves a stand-in's elements, in each step.
pub type Updates = Vec<Vec<f32>>;

pub enum TrialResult {
    Elementwise(Updates),
    NotElementwise,
    /// It draws random numbers, so nothing can be compared.
    Random,
}

/// Burn does not expose an optimizer's groups. So this runs it on small stand-ins for the
/// parameters at `positions`, under their ids and paths, once whole and once in shares.
pub fn try_out(
    optimizer: &ModuleOptimizer,
    model: &impl Module,
    all: &[Parameter],
    positions: &[usize],
) -> Vec<TrialResult> {
    let run = |elements: Range<usize>| updates(optimizer.clone(), model, all, positions, elements);
    let [whole, again] = [0..ELEMENTS, 0..ELEMENTS].map(run);
    let [first, second] = SHARES.map(run);
    let judge = |(at, whole): (usize, Updates)| {
        let joined = first[at].iter().zip(&second[at]).map(|(a, b)| [&a[..], b].concat());
        if !are_alike(&whole, &again[at]) {
            TrialResult::Random
        } else if are_alike(&whole, &joined.collect()) {
            TrialResult::Elementwise(whole)
        } else {
            TrialResult::NotElementwise
        }
    };
    whole.into_iter().enumerate().map(judge).collect()
}

pub fn are_alike(own: &Updates, other: &Updates) -> bool {
    own.iter().zip(other).all(|(own, other)| {
        let largest = own.iter().fold(0.0, |largest, update| update.abs().max(largest));
        own.iter().zip(other).all(|(a, b)| (a - b).abs() <= 1e-3 * largest + 1e-8)
    })
}

fn updates(
    mut optimizer: ModuleOptimizer,
    model: &impl Module,
    all: &[Parameter],
    positions: &[usize],
    elements: Range<usize>,
) -> Vec<Updates> {
    let pattern = |phase: usize, magnitude: f32| {
        let value = |at: usize| magnitude * ((at * at + 1) as f32 * (phase + 1) as f32).sin();
        let data = TensorData::new(elements.clone().map(value).collect(), [elements.len()]);
        Tensor::<1>::from_data(data, (&Device::flex(), DType::F32))
    };
    let shape = |parameter: &Parameter| {
        let mut dims = parameter.shape_of_part(elements.len()).to_vec();
        if let ([rows, .., columns], ELEMENTS) = (&mut dims[..], elements.len()) {
            (*rows, *columns) = (4, 3);
        }
        Shape::from(dims)
    };
    let is_tried = |at: usize| positions.binary_search(&at).is_ok();
    let weights = pattern(0, 0.01);
    let stand_in = parameters::replace(model.clone(), |at| {
        is_tried(at).then(|| (weights.clone(), shape(&all[at])))
    });

    let mut updates = vec![Vec::new(); positions.len()];
    for (step, magnitude) in MAGNITUDES.into_iter().enumerate() {
        let gradient = Gradient::flat(pattern(step + 1, magnitude));
        let gradients = parameters::gather(&stand_in, |at| is_tried(at).then(|| gradient.clone()));
        let moved = parameters::values(&optimizer.step(1.0, stand_in.clone(), gradients), is_tried);
        for (updates, moved) in updates.iter_mut().zip(moved.into_iter().flatten()) {
            updates.push((moved - weights.clone()).into_data().iter().collect());
        }
    }
    updates
}
