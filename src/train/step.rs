//! One rank's batches of a training step, whichever loop they come from.

use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use parking_lot::Mutex;

use super::buckets::Buckets;
use super::reducer::GradientReducer;
use super::statistics::{Snapshot, Statistics};
use super::{graph, parameters, weighting};

/// What stays the same from step to step, until parameters are added, frozen or unfrozen.
pub struct StepSetup {
    pub buckets: Arc<Buckets>,
    pub statistics: Statistics,
    /// Set if gradients travel during the backward pass.
    pub anchors: Option<Vec<Tensor<1>>>,
}

pub struct OpenStep {
    pub setup: Arc<StepSetup>,
    pub reducer: Arc<Mutex<GradientReducer>>,
    /// The running statistics before the step.
    pub before: Snapshot,
    /// The running statistics after the last batch that had samples.
    pub after: Snapshot,
}

impl OpenStep {
    pub fn new(model: &impl Module, setup: Arc<StepSetup>, reducer: GradientReducer) -> Self {
        let before = setup.statistics.peek(model);
        Self { setup, reducer: Arc::new(Mutex::new(reducer)), after: before.clone(), before }
    }

    /// Runs the forward and backward pass of a batch. In the step's last batch, buckets may be sent
    /// during the backward pass.
    pub fn run<M: Module>(
        &mut self,
        model: &M,
        is_last: bool,
        loss: impl FnOnce(&M) -> (Tensor<1>, usize),
    ) {
        let hooked = self.setup.anchors.as_ref().filter(|_| is_last).map(|anchors| {
            let (buckets, reducer) = (&self.setup.buckets, &self.reducer);
            model.clone().map(&mut Hooks { at: 0, buckets, anchors, reducer })
        });
        let (mean, samples) = loss(hooked.as_ref().unwrap_or(model));
        let weight = samples as f64;
        self.add(model, weight, || {
            // A loss that no weight went into has no gradients.
            if !mean.is_tracked() {
                return GradientsParams::new();
            }
            let (gradients, _) = weighting::with_weight(weight, || mean.backward());
            GradientsParams::from_grads(gradients, model)
        });
    }

    /// Adds a batch whose forward pass has run. A batch of zero weight is undone instead: its mean
    /// is NaN, and so is its update of the running statistics.
    pub fn add(
        &mut self,
        model: &impl Module,
        weight: f64,
        gradients: impl FnOnce() -> GradientsParams,
    ) {
        if weight == 0.0 {
            return self.setup.statistics.write(model, self.after.clone());
        }
        self.reducer.lock().begin_batch(weight);
        let gradients = gradients();
        let mut reducer = self.reducer.lock();
        parameters::drain(model, gradients, |at, gradient| reducer.add(at, gradient));
        reducer.end_batch();
        self.after = self.setup.statistics.read(model);
    }
}

/// Puts an autodiff node after each parameter, which hands its gradient to the reducer.
struct Hooks<'a> {
    at: usize,
    buckets: &'a Buckets,
    anchors: &'a [Tensor<1>],
    reducer: &'a Arc<Mutex<GradientReducer>>,
}

impl ModuleMapper for Hooks<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (at, reducer) = (self.at, Arc::downgrade(self.reducer));
        self.at += 1;
        let Some(bucket) = self.buckets.bucket_of[at].filter(|_| !self.buckets.is_tied[at]) else {
            return param;
        };
        param.map(|weights| {
            let hook = move |gradient| {
                reducer.upgrade()?.lock().complete(at, parameters::flatten(gradient));
                None
            };
            graph::attach(&weights, &self.anchors[bucket], weights.clone().inner(), hook)
                .unwrap_or(weights)
        })
    }
}
