//! What a rank can tell of its training loader, for the ranks to compare.
//!
//! A loader exposes neither its seed nor its data. But if the model's output is one of Burn's
//! types, the targets of a few batches reveal both. Targets are compared by their digests.

use std::any::Any;
use std::collections::HashMap;

use burn::data::dataloader::{BatchDataLoader, DataLoader};
use burn::tensor::Device;
use burn::train::{InferenceStep, LearnerModel, TrainStep};
use serde::{Deserialize, Serialize};

use super::outputs::target_digests;

const SAMPLES: usize = 64;
/// Random targets among few classes often agree twice, but hardly this often.
const REPEATS: usize = 3;
/// Fewer targets than this may differ by chance, or agree by chance.
const TELLING_TARGETS: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct LoaderProbe {
    pub address: usize,
    pub batch_size: usize,
    pub has_fixed_order: bool,
    /// The first targets that the loader yields, if its order is fixed.
    pub order: Option<Vec<u32>>,
    /// The targets at the start of its data set, sorted within each batch. `None` if they are
    /// random.
    pub data: Option<Vec<u32>>,
}

impl LoaderProbe {
    /// `model` may be changed by its forward passes.
    pub fn of<M: LearnerModel>(
        given: &dyn DataLoader<<M as TrainStep>::Input>,
        model: &M,
        device: &Device,
    ) -> Self {
        let copy = given.to_device(device);
        let batch_size = largest_batch(&*copy).max(1);
        // A range of one batch has the same samples, and the same padding, under any shuffle.
        let sorted_batch = |start: usize| {
            let range = copy.slice(start, copy.num_items().min(start + batch_size));
            let mut targets = first_targets(model, &*range)?;
            targets.sort_unstable();
            Some(targets)
        };
        let starts = || (0..SAMPLES.min(copy.num_items())).step_by(batch_size);
        let passes = [(); REPEATS].map(|()| starts().map(sorted_batch).collect::<Option<Vec<_>>>());
        let is_repeatable = passes.iter().all(|pass| *pass == passes[0]);
        // Workers deliver batches in whatever order they finish them. Behind `dyn`, only
        // `size_of_val` tells Burn's loader without workers from the others.
        let has_fixed_order = size_of_val(given) == size_of::<BatchDataLoader<(), ()>>();
        Self {
            address: std::ptr::from_ref(given).addr(),
            batch_size,
            has_fixed_order,
            order: has_fixed_order.then(|| first_targets(model, &*copy)).flatten(),
            data: passes[0].as_ref().filter(|_| is_repeatable).map(|batches| batches.concat()),
        }
    }

    pub fn has_other_data_than(&self, other: &Self) -> bool {
        let Some((own, others)) = self.data.as_ref().zip(other.data.as_ref()) else { return false };
        let differing = own.iter().zip(others).filter(|(a, b)| a != b).count();
        self.batch_size == other.batch_size && differing >= TELLING_TARGETS
    }

    /// Whether another shuffle would show in [`order`](Self::order).
    pub fn has_varied_targets(&self) -> bool {
        let mut counts = HashMap::<u32, usize>::new();
        self.order.iter().flatten().for_each(|&target| *counts.entry(target).or_default() += 1);
        let commonest = counts.values().max().copied().unwrap_or(0);
        counts.values().sum::<usize>() - commonest >= TELLING_TARGETS
    }
}

/// The size of the largest among the first few batches.
fn largest_batch<B>(loader: &dyn DataLoader<B>) -> usize {
    let (mut batches, mut seen, mut sizes) = (loader.iter(), 0, Vec::new());
    // Workers may hand in the one short batch first.
    while sizes.len() < 2 && batches.next().is_some_and(|batch| batch.is_ok()) {
        let before = std::mem::replace(&mut seen, batches.progress().items_processed);
        sizes.push(seen.saturating_sub(before));
    }
    sizes.into_iter().max().unwrap_or(0)
}

/// `None` unless the model can validate on a training batch, and its output can be read.
fn first_targets<M: LearnerModel>(
    model: &M,
    loader: &dyn DataLoader<<M as TrainStep>::Input>,
) -> Option<Vec<u32>> {
    let (mut batches, mut targets) = (loader.iter(), Vec::new());
    while batches.progress().items_processed < SAMPLES
        && let Some(batch) = batches.next()
    {
        let batch: Box<dyn Any> = Box::new(batch.ok()?);
        targets.extend(target_digests(&InferenceStep::step(model, *batch.downcast().ok()?))?);
    }
    Some(targets)
}
