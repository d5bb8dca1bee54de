//! A model's running statistics, such as those of batch normalisation.

use burn::module::Module;
use burn::tensor::{DType, Shape, Tensor};

use super::parameters::{self, Parameter};
use super::precision::{cast, widen};
use crate::communicator::Communicator;
use crate::element::ReduceOperation::Mean;
use crate::error::Result;

/// Which of a model's parameters are running statistics.
#[derive(Clone)]
pub struct Statistics {
    shapes: Vec<Option<Shape>>,
}

/// The values of the running statistics, in order.
#[derive(Clone)]
pub struct Snapshot(Vec<Tensor<1>>);

impl Statistics {
    /// To a visitor, running statistics look like frozen parameters. But only they are shared
    /// between clones, so replacing one in a clone shows in the original.
    pub fn find(model: &impl Module, all: &[Parameter]) -> Self {
        let is_candidate = |at: usize| !all[at].is_trainable && all[at].dtype.is_float();
        if !(0..all.len()).any(is_candidate) {
            return Self { shapes: Vec::new() };
        }
        let mut held = parameters::values(model, is_candidate);
        parameters::replace(model.clone(), |at| {
            let length = if all[at].length() == 1 { 2 } else { 1 };
            let mark = || Tensor::empty([length], &all[at].device);
            is_candidate(at).then(|| (mark(), all[at].shape_of_part(length)))
        });
        let marked = parameters::list(model);
        parameters::replace(model.clone(), |at| Some((held[at].take()?, all[at].shape.clone())));
        let shape_if_marked = |(own, marked): (&Parameter, Parameter)| {
            (own.shape != marked.shape).then(|| own.shape.clone())
        };
        Self { shapes: all.iter().zip(marked).map(shape_if_marked).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.shapes.iter().all(Option::is_none)
    }

    pub fn contains(&self, position: usize) -> bool {
        matches!(self.shapes.get(position), Some(Some(_)))
    }

    /// Burn defers each update until the next use. This returns the values without the pending
    /// update.
    pub fn peek(&self, model: &impl Module) -> Snapshot {
        if self.is_empty() {
            return Snapshot(Vec::new());
        }
        Snapshot(parameters::values(model, |at| self.contains(at)).into_iter().flatten().collect())
    }

    pub fn read(&self, model: &impl Module) -> Snapshot {
        self.apply_updates(model);
        self.peek(model)
    }

    pub fn write(&self, model: &impl Module, snapshot: Snapshot) {
        if self.is_empty() {
            return;
        }
        self.apply_updates(model);
        let mut values = snapshot.0.into_iter();
        parameters::replace(model.clone(), |at| {
            let shape = self.shapes[at].clone()?;
            Some((values.next()?, shape))
        });
    }

    fn apply_updates(&self, model: &impl Module) {
        if !self.is_empty() {
            drop(model.valid());
        }
    }
}

impl Snapshot {
    /// The mean over the ranks, in which this rank counts `weight` times.
    pub fn average(self, comm: &Communicator, weight: f64) -> Result<Self> {
        if self.0.is_empty() {
            return Ok(self);
        }
        let dtypes: Vec<_> = self.0.iter().map(Tensor::dtype).collect();
        let terms = self.0.into_iter().map(widen).map(|values| match weight {
            // The values may be NaN, which multiplying by zero would not remove.
            0.0 => values.zeros_like(),
            1.0 => values,
            _ => values * weight,
        });
        let means = comm.all_reduce_many(terms.collect(), Mean)?;
        Ok(Self(means.into_iter().zip(dtypes).map(|(mean, dtype)| cast(mean, dtype)).collect()))
    }

    /// Waits for the device.
    pub fn is_finite(&self) -> bool {
        // `x - x` is zero only for a finite `x`.
        !self.differs_from(self)
    }

    /// Waits for the device.
    pub fn differs_from(&self, other: &Self) -> bool {
        let gaps = self.0.iter().zip(&other.0).filter(|(own, _)| own.dims() != [0]);
        let gaps =
            gaps.map(|(own, other)| cast(own.clone() - other.clone(), DType::F32).abs().sum());
        gaps.reduce(|sum, gap| gap.to_device(&sum.device()) + sum)
            .is_some_and(|sum| sum.into_scalar::<f32>() != 0.0)
    }
}
