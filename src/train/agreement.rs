//! Checks now and then that the ranks still hold the same weights.

use std::collections::HashSet;
use std::env::consts::{ARCH, OS};

use burn::module::{Module, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Tensor};

use super::parameters::{self, Parameter};
use super::paths::{self, PathVisitor};
use super::precision::widen;
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};
use crate::tensor::{PendingChecksum, start_checksum};

/// The steps between the first checks. The first update reveals most differences between
/// optimizers. The later check is for a warm-up that starts at a learning rate of zero.
const FIRST_INTERVALS: [u32; 2] = [1, 8];
/// The steps between all later checks.
pub const INTERVAL: u32 = 100;
/// The end of an epoch is checked only if at least this many steps have passed since the last
/// check, which bounds the cost.
const INTERVAL_AT_END: u32 = 25;

/// When the next check is due.
pub struct CheckSchedule {
    /// The parameters that have been copied or checked.
    known: HashSet<ParamId>,
    since_check: u32,
    until_check: u32,
    next_intervals: &'static [u32],
}

impl CheckSchedule {
    /// For parameters that have just been made equal.
    pub fn new(all: &[Parameter]) -> Self {
        Self {
            known: all.iter().map(|parameter| parameter.id).collect(),
            since_check: 0,
            until_check: FIRST_INTERVALS[0],
            next_intervals: &FIRST_INTERVALS[1..],
        }
    }

    /// New parameters are checked at once. Freezing or unfreezing may happen in every step, so it
    /// only brings the next check forward.
    pub fn note_change(&mut self, all: &[Parameter]) {
        if all.iter().all(|parameter| self.known.contains(&parameter.id)) {
            self.until_check = self.until_check.min(FIRST_INTERVALS.iter().sum());
        } else {
            self.known.extend(all.iter().map(|parameter| parameter.id));
            (self.until_check, self.next_intervals) = (0, &FIRST_INTERVALS);
        }
    }

    pub fn is_due(&self) -> bool {
        self.until_check == 0
    }

    pub fn is_due_at_end(&self) -> bool {
        self.since_check >= INTERVAL_AT_END
    }

    pub fn note_check(&mut self) {
        self.since_check = 0;
        self.until_check = self.next_intervals.split_off_first().copied().unwrap_or(INTERVAL);
    }

    pub fn note_step(&mut self) {
        self.since_check += 1;
        self.until_check = self.until_check.saturating_sub(1);
    }
}

/// Fails on every rank, with the first parameter whose values differ between ranks. The models must
/// have the same structure. Floats count only at the positions that `is_checked` picks.
pub fn check(
    comm: &Communicator,
    model: &impl Module,
    is_checked: impl Fn(usize) -> bool,
) -> Result<()> {
    if comm.size() == 1 {
        return Ok(());
    }
    let mut visitor = Checksums { comm, is_checked: &is_checked, floats: 0, all: Vec::new() };
    paths::visit(model, &mut visitor);
    let (entries, pending): (Vec<_>, Vec<_>) = visitor.all.into_iter().unzip();
    let own = pending.into_iter().map(|checksum| checksum?()).collect::<Result<Vec<_>>>()?;

    let mut first = own.clone();
    comm.broadcast(&mut first, 0)?;
    let differing: Vec<_> = (0..own.len()).filter(|&at| own[at] != first[at]).collect();
    let all = comm.all_gather_value(&(differing, kind_of_cpu(model)))?;

    // Another kind of CPU, or a GPU's tuning, may sum an optimizer's norms in another order.
    let may_round = all.iter().any(|(_, cpu)| cpu.is_none() || *cpu != all[0].1);
    for (at, entry) in entries.into_iter().enumerate() {
        let mut differs: Vec<_> = all.iter().map(|it| it.0.binary_search(&at).is_ok()).collect();
        if let Some(values) = entry.floats.filter(|_| may_round && differs.contains(&true)) {
            let first = comm.broadcast(values.clone(), 0)?;
            let is_far = differs[comm.rank()] && !is_within_rounding(values, first);
            differs = comm.all_gather_value(&is_far)?;
        }
        let ranks: Vec<_> = (0..comm.size()).filter(|&rank| differs[rank]).collect();
        if !ranks.is_empty() {
            return Err(comm
                .endpoint
                .fail(CollectiveError::ReplicasDiffer { parameter: entry.path, ranks }));
        }
    }
    Ok(())
}

/// The properties of the CPU that affect rounding. `None` if the model is on another device.
fn kind_of_cpu(model: &impl Module) -> Option<String> {
    let is_on_cpu = model.devices().into_iter().all(|it| it.without_autodiff() == Device::flex());
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let vectors = std::mem::discriminant(&fearless_simd::Level::new());
    is_on_cpu.then(|| format!("{ARCH} {OS} {vectors:?} {threads}"))
}

fn is_within_rounding(own: Tensor<1>, first: Tensor<1>) -> bool {
    let fraction = match own.dtype() {
        DType::BF16 => 4.0 * half::bf16::EPSILON.to_f64(),
        DType::F16 => 4.0 * half::f16::EPSILON.to_f64(),
        _ => 1e-5,
    };
    let (own, first) = (widen(own), widen(first));
    let finite = first.clone().mask_fill(first.clone().is_finite().bool_not(), 0.0);
    let largest = finite.abs().max().into_scalar::<f64>();
    own.all_close(first, Some(0.0), Some(fraction * largest))
}

struct CheckedParameter {
    path: String,
    floats: Option<Tensor<1>>,
}

struct Checksums<'a> {
    comm: &'a Communicator,
    is_checked: &'a dyn Fn(usize) -> bool,
    /// How many float parameters have been visited.
    floats: usize,
    all: Vec<(CheckedParameter, Result<PendingChecksum<'a>>)>,
}

impl PathVisitor for Checksums<'_> {
    fn visit_float<const D: usize>(&mut self, path: String, param: &Param<Tensor<D>>) {
        if (self.is_checked)(self.floats) {
            let floats = param.dtype().is_float().then(|| parameters::flatten(param.base()));
            self.all
                .push((CheckedParameter { path, floats }, start_checksum(param.base(), self.comm)));
        }
        self.floats += 1;
    }

    fn visit_other<const D: usize, K: Basic>(
        &mut self,
        path: String,
        _: ParamId,
        tensor: &Tensor<D, K>,
    ) {
        self.all.push((
            CheckedParameter { path, floats: None },
            start_checksum(tensor.clone(), self.comm),
        ));
    }
}
