//! Divides a `Learner`'s training loader among the ranks.
//!
//! | The loader | A rank |
//! |---|---|
//! | Is this rank's part already | Runs it |
//! | Has the same batches in the same order on every rank | Runs it all, and keeps every n-th |
//! | Is any other over the whole set | Runs one range of it, an error with running statistics |

use std::collections::HashSet;

use burn::tensor::Device;
use burn::train::{LearnerModel, TrainLoader, TrainStep};

use super::inspection::LoaderProbe;
use crate::communicator::Communicator;
use crate::error::Result;
use crate::rank::Rank;
use crate::train::statistics::Statistics;
use crate::train::{Sharding, loader, parameters, replica};

pub struct Division<B> {
    pub loader: loader::Loader<B>,
    /// Whether every rank reads all batches and keeps every n-th.
    pub is_round_robin: bool,
    /// This rank's range of the data, if the batches do not divide evenly among the ranks. It is
    /// used instead if the training step calls collectives, since every rank then needs a batch.
    pub fallback: Option<loader::Loader<B>>,
}

impl<B> Division<B> {
    pub fn of_part(loader: loader::Loader<B>) -> Self {
        Self { loader, is_round_robin: false, fallback: None }
    }
}

pub fn divide<M: LearnerModel>(
    comm: &Communicator,
    model: &M,
    given: TrainLoader<M>,
    device: &Device,
) -> Result<Division<<M as TrainStep>::Input>> {
    // Each copy of a loader has a different shuffle, and Burn's own loop uses the first copy.
    let own = given.to_device(device);
    let passes = comm.all_gather_value(&loader::next_pass_of_part(&*given))?;
    if passes[comm.rank()] != passes[0] {
        return Err(comm.endpoint.invalid(
            "its training loader is not at the epoch of rank 0's: each pass over a loader from \
             `Sharding` is an epoch, so all ranks must make the same",
        ));
    }
    if passes[0].is_some() {
        return Ok(Division::of_part(own));
    }

    let sharding = Sharding::new(comm, given.num_items(), 0)?;
    let model = replica::unshare(model);
    let all = comm.all_gather_value(&LoaderProbe::of(&*given, &model, device))?;
    if all[comm.rank()].has_other_data_than(&all[0]) {
        return Err(comm.endpoint.invalid(
            "its training loader has other data than rank 0's: pass one over the whole set, or \
             make it with `Sharding::build_loader`",
        ));
    }
    let range = || sharding.loader(&*given.to_device(device));
    let batches = given.num_items().div_ceil(all[0].batch_size);
    // With at most one batch for each rank, ranges give the same step and leave no rank idle.
    let prefers_ranges =
        batches < comm.size() && Statistics::find(&model, &parameters::list(&model)).is_empty();
    if prefers_ranges || !are_in_step(comm, &all) {
        return Ok(Division::of_part(range()));
    }
    let fallback = (!batches.is_multiple_of(comm.size())).then(range);
    Ok(Division { loader: own, is_round_robin: true, fallback })
}

/// Whether all ranks' loaders give the same batches, as far as that can be told.
fn are_in_step(comm: &Communicator, all: &[LoaderProbe]) -> bool {
    if !all.iter().all(|it| it.has_fixed_order && it.batch_size == all[0].batch_size) {
        return false;
    }
    let has_fixed_targets = all.iter().all(|it| it.data.is_some());
    if has_fixed_targets && all.iter().any(|it| it.order != all[0].order) {
        return false;
    }
    // Threads that share one loader each get another shuffle from it, if it shuffles.
    let process = |rank: usize| comm.endpoint.topology().location(Rank::new(rank)).process;
    let loaders: HashSet<_> =
        all.iter().enumerate().map(|(rank, it)| (process(rank), it.address)).collect();
    loaders.len() == all.len() || has_fixed_targets && all[0].has_varied_targets()
}
