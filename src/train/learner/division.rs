//! Divides a `Learner`'s training loader among the ranks.
//!
//! | The loader | A rank |
//! |---|---|
//! | Is this rank's part already | Runs it |
//! | Has the same batches in the same order on every rank | Runs it all, and keeps every n-th |
//! | Is any other over the whole set | Runs one range of it, which running statistics refuse |
//!
//! A loader shows neither its seed nor its data. But where the model's output is one of Burn's, the
//! targets of a few batches tell whether the ranks have the same.

use std::any::Any;
use std::collections::HashSet;

use burn::data::dataloader::{BatchDataLoader, DataLoader};
use burn::tensor::Device;
use burn::train::{InferenceStep, LearnerModel, TrainLoader, TrainStep};
use serde::{Deserialize, Serialize};

use super::outputs::Portable;
use crate::communicator::Communicator;
use crate::error::Result;
use crate::rank::Rank;
use crate::train::{Sharding, loader};

/// Enough that two shuffles do not start with the same targets by chance.
const COMPARED_SAMPLES: usize = 64;

pub struct Division<B> {
    pub loader: loader::Loader<B>,
    /// Whether the ranks take turns at its batches.
    pub takes_turns: bool,
    /// This rank's range, if the last turn leaves some rank without a batch. A training step that
    /// calls collectives needs it.
    pub fallback: Option<loader::Loader<B>>,
}

impl<B> Division<B> {
    pub fn of_part(loader: loader::Loader<B>) -> Self {
        Self { loader, takes_turns: false, fallback: None }
    }
}

/// What a rank can tell of its loader. A target is known by its digest.
#[derive(Serialize, Deserialize)]
struct Findings {
    address: usize,
    batch_size: usize,
    /// The targets that it gives first.
    order: Option<Vec<u32>>,
    /// Those at the start of its data set, sorted.
    data: Option<Vec<u32>>,
    has_fixed_order: bool,
}

pub fn divide<M: LearnerModel>(
    comm: &Communicator,
    model: &M,
    given: TrainLoader<M>,
    device: &Device,
) -> Result<Division<<M as TrainStep>::Input>> {
    // Each copy of a loader has another shuffle, and Burn's own loop takes the first.
    let own = given.to_device(device);
    let passes = comm.all_gather_value(&loader::next_pass_of_part(&*given))?;
    if passes[comm.rank()] != passes[0] {
        return Err(comm.invalid(
            "its training loader is not at the epoch of rank 0's: each pass over a loader from \
             `Sharding` is an epoch, so all ranks must make the same",
        ));
    }
    if passes[0].is_some() {
        return Ok(Division::of_part(own));
    }

    let sharding = Sharding::new(comm, given.num_items(), 0)?;
    let all = comm.all_gather_value(&examine(&model.valid(), &*given, device))?;
    let (findings, first) = (&all[comm.rank()], &all[0]);
    let is_comparable = all.iter().all(|it| it.data.is_some() && it.batch_size == first.batch_size);
    if is_comparable && findings.data != first.data {
        return Err(comm.invalid(
            "its training loader has other data than rank 0's: pass one over the whole set, or \
             make it with `Sharding::build_loader`",
        ));
    }
    let range = || sharding.loader(&*given.to_device(device));
    if !are_in_step(comm, &all) {
        return Ok(Division::of_part(range()));
    }
    let batches = given.num_items().div_ceil(first.batch_size.max(1));
    let fallback = (!batches.is_multiple_of(comm.size())).then(range);
    Ok(Division { loader: own, takes_turns: true, fallback })
}

fn are_in_step(comm: &Communicator, all: &[Findings]) -> bool {
    // Threads that share one loader each get another shuffle from it.
    let mut loaders = HashSet::new();
    let process = |rank: usize| comm.topology().place(Rank::new(rank)).process;
    let is_shared =
        !all.iter().enumerate().all(|(rank, it)| loaders.insert((process(rank), it.address)));
    let is_as_first =
        |it: &Findings| it.batch_size == all[0].batch_size && it.order == all[0].order;
    all.iter().all(|it| it.has_fixed_order && is_as_first(it))
        && (all[0].order.is_some() || !is_shared)
}

fn examine<M: LearnerModel>(
    model: &M,
    given: &dyn DataLoader<<M as TrainStep>::Input>,
    device: &Device,
) -> Findings {
    let copy = given.to_device(&device.clone().inner());
    let start = copy.slice(0, COMPARED_SAMPLES.min(copy.num_items()));
    let sorted_start = || {
        let mut targets = first_targets(model, &*start)?;
        targets.sort_unstable();
        Some(targets)
    };
    // Targets may be drawn at random, and then say nothing.
    let data = sorted_start().filter(|data| Some(data) == sorted_start().as_ref());
    // Workers hand in their batches in whatever order they finish them. Of a loader behind `dyn`,
    // only its size tells Burn's loader without workers from the rest.
    let has_fixed_order = size_of_val(given) == size_of::<BatchDataLoader<(), ()>>();
    let order = has_fixed_order.then(|| first_targets(model, &*copy)).flatten();
    Findings {
        address: std::ptr::from_ref(given).addr(),
        batch_size: largest_batch(if has_fixed_order { &*copy } else { &*start }),
        order,
        data,
        has_fixed_order,
    }
}

/// Among the first few.
fn largest_batch<B>(loader: &dyn DataLoader<B>) -> usize {
    let (mut batches, mut seen, mut largest) = (loader.iter(), 0, 0);
    while seen < COMPARED_SAMPLES && batches.next().is_some_and(|batch| batch.is_ok()) {
        let samples = batches.progress().items_processed.saturating_sub(seen).max(1);
        (seen, largest) = (seen + samples, largest.max(samples));
    }
    largest
}

/// `None` unless the model can validate on a training batch, and its output can be read.
fn first_targets<M: LearnerModel>(
    model: &M,
    loader: &dyn DataLoader<<M as TrainStep>::Input>,
) -> Option<Vec<u32>> {
    let (mut batches, mut targets) = (loader.iter(), Vec::new());
    while batches.progress().items_processed < COMPARED_SAMPLES
        && let Some(batch) = batches.next()
    {
        let batch: Box<dyn Any> = Box::new(batch.ok()?);
        let output = InferenceStep::step(model, *batch.downcast().ok()?);
        targets.extend(Portable::of(&output, usize::MAX).ok()??.target_digests());
    }
    Some(targets)
}
