//! What the ranks tell each other before the gradients of a step travel.

use bytemuck::{Pod, Zeroable};

use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};
use crate::group::control;
use crate::signature::{Purpose, Signature};

/// What one rank says. Each flag is 0 or 1.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Report {
    /// The sum of its batches' weights, which are usually their numbers of samples.
    pub weight: f64,
    /// A digest of those weights, in order.
    pub batches: u64,
    /// A digest of its buckets.
    pub buckets: u64,
    /// The learning rate, where that is known.
    pub rate: f64,
    pub wants_to_stop: u64,
    pub wants_check: u64,
    /// Whether other ranks' gradients have flowed into its own, with weights unknown.
    pub is_unweighted: u64,
    pub has_device_buckets: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Step,
    NoSamples,
    Stop,
    ModelsDiffer,
}

/// The summary of all reports, the same on every rank.
#[derive(Clone, Copy)]
pub struct Tally {
    pub verdict: Verdict,
    /// The mean of the ranks' weights.
    pub mean_weight: f64,
    /// Whether all ranks have that weight.
    pub is_even: bool,
    pub wants_check: bool,
    /// Whether any rank has them.
    pub has_device_buckets: bool,
}

pub fn roll_call(comm: &Communicator, own: Report) -> Result<Tally> {
    // An all-reduce over zeros does the gathering, since an all-gather would connect every pair of
    // ranks.
    let mut all = vec![Report::zeroed(); comm.size()];
    all[comm.rank()] = own;
    let words = bytemuck::cast_slice_mut::<_, u64>(&mut all);
    control::maximum(&comm.endpoint, Signature::new(Purpose::RollCall), words)?;

    let total: f64 = all.iter().map(|report| report.weight).sum();
    let verdict = if all.iter().any(|report| report.buckets != own.buckets) {
        Verdict::ModelsDiffer
    } else if all.iter().any(|report| report.wants_to_stop != 0) {
        Verdict::Stop
    } else if total == 0.0 {
        Verdict::NoSamples
    } else {
        Verdict::Step
    };
    if let Some((rank, reason)) = find_mismatch(&all).filter(|_| verdict == Verdict::Step) {
        return Err(comm.endpoint.fail(CollectiveError::InvalidCall { rank, reason }));
    }
    Ok(Tally {
        verdict,
        mean_weight: total / comm.size() as f64,
        is_even: all.iter().all(|report| report.weight == own.weight),
        wants_check: all.iter().any(|report| report.wants_check != 0),
        has_device_buckets: all.iter().any(|report| report.has_device_buckets != 0),
    })
}

/// A rank that would make the step wrong, and why.
fn find_mismatch(all: &[Report]) -> Option<(usize, String)> {
    // The last bits of a schedule's cosine may differ from one system to another.
    let rate = |report: &Report| (report.rate as f32).to_bits();
    if let Some(rank) = all.iter().position(|report| rate(report) != rate(&all[0])) {
        let reason = format!(
            "its learning rate is {}, but rank 0 has {}; a scheduler starts anew on a restarted \
             rank, so work the rate out from `Elastic::steps`",
            all[rank].rate, all[0].rate
        );
        return Some((rank, reason));
    }
    let rank = all.iter().position(|report| report.is_unweighted != 0)?;
    all.iter().any(|report| report.batches != all[0].batches).then(|| {
        let reason = "its backward pass ran through a differentiable collective, and the ranks' \
                      batches differ in size: call `DataParallel::step` in place of `average`";
        (rank, reason.into())
    })
}
