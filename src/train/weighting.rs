//! Weights each rank's loss correctly when gradients cross ranks in a differentiable collective.
//!
//! A rank runs the backward pass of its batch's mean loss, and weights the gradients afterwards.
//! Gradients that reach it from other ranks' losses must have those ranks' weights, and not its
//! own. The user's code lies between the step and the collective, so the weight is passed in a
//! thread-local.

use std::cell::Cell;
use std::collections::HashSet;

use burn::tensor::Tensor;

use super::precision::{cast, scale};
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};
use crate::group::values;
use crate::signature::Signature;

thread_local! {
    /// Names the data-parallel group in which this thread has last trained.
    static GROUP: Cell<Option<u64>> = const { Cell::new(None) };
    /// The weight of the batch whose backward pass is running.
    static WEIGHT: Cell<Option<f64>> = const { Cell::new(None) };
    static IS_UNWEIGHTED: Cell<bool> = const { Cell::new(false) };
}

pub fn set_group(group: u64) {
    GROUP.set(Some(group));
}

/// Runs the backward pass of a batch, and also returns the weight that it has ended with.
pub fn with_weight<T>(weight: f64, backward: impl FnOnce() -> T) -> (T, f64) {
    struct Reset;

    impl Drop for Reset {
        fn drop(&mut self) {
            WEIGHT.set(None);
        }
    }

    let _reset = Reset;
    WEIGHT.set(Some(weight));
    (backward(), WEIGHT.get().unwrap_or(weight))
}

/// Does nothing outside [`with_weight`].
#[cfg(feature = "train")]
pub fn change_weight(weight: f64) {
    WEIGHT.set(WEIGHT.get().map(|_| weight));
}

/// Whether gradients have crossed the group's ranks with unknown weights, since this was last
/// called.
pub fn take_unweighted() -> bool {
    IS_UNWEIGHTED.take()
}

/// Passes `gradient` through `collective`, as part of the call that `signature` names.
pub fn exchange<const D: usize>(
    comm: &Communicator,
    signature: Signature,
    gradient: Tensor<D>,
    collective: impl FnOnce(&Communicator, Tensor<D>) -> Result<Tensor<D>>,
) -> Result<Tensor<D>> {
    let all = values::all_gather(&comm.endpoint, signature, &(GROUP.get(), WEIGHT.get()))?;
    // The ranks of a tensor-parallel layer are each in another group, and share one batch.
    let mut groups = HashSet::new();
    if all.iter().filter_map(|&(group, _)| group).all(|group| groups.insert(group)) {
        return collective(comm, gradient);
    }
    let Some(weights) = all.iter().map(|&(_, weight)| weight).collect::<Option<Vec<_>>>() else {
        IS_UNWEIGHTED.set(true);
        return collective(comm, gradient);
    };
    if let Some(rank) = weights.iter().position(|&weight| weight == 0.0) {
        let reason = "its batch has no weight, but takes part in a differentiable collective";
        return Err(comm
            .endpoint
            .fail(CollectiveError::InvalidCall { rank, reason: reason.into() }));
    }
    let share = weights[comm.rank()] / weights.iter().copied().fold(0.0, f64::max);
    let dtype = gradient.dtype();
    let joined = collective(comm, cast(scale(gradient, share), dtype))?;
    Ok(cast(scale(joined, share.recip()), dtype))
}
