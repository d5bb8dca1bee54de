//! Checks before a sharded step. Its all-gather makes the replicas equal whatever each rank has done
//! to its shares, so no later check would show these mistakes.

use std::collections::HashSet;

use burn::module::{Module, ParamId};
use burn::optim::ModuleOptimizer;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use serde::{Deserialize, Serialize};

use super::elementwise::{self, TrialResult};
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};
use crate::signature::digest;
use crate::train::agreement;
use crate::train::parameters::{self, Parameter};

pub struct UpdateGuard {
    comm: Communicator,
    /// The optimizer, with no state.
    blank: ModuleOptimizer,
    /// The parameters on which it has been tried out.
    tried: HashSet<ParamId>,
    /// The autodiff nodes of the model that the last step returned.
    nodes: Vec<Option<u64>>,
    /// How many steps in a row were given weights other than those that the previous step returned.
    changes: u32,
}

/// A step that is about to be taken.
pub struct Update<'a> {
    pub parameters: &'a [Parameter],
    pub paths: &'a [String],
    /// The positions of the parameters that it updates, in rising order.
    pub positions: &'a [usize],
    pub rate: &'a ModuleLearningRate,
    /// How many steps have come before it.
    pub steps: u64,
}

#[derive(Serialize, Deserialize)]
struct UpdateReport {
    /// A digest of the updated positions and their rates.
    rates: u64,
    steps: u64,
    has_changed: bool,
    has_new: bool,
}

impl UpdateGuard {
    pub fn new(comm: Communicator, blank: ModuleOptimizer) -> Self {
        Self { comm, blank, tried: HashSet::new(), nodes: Vec::new(), changes: 0 }
    }

    pub fn check(&mut self, model: &impl Module, update: &Update) -> Result<()> {
        if self.comm.size() == 1 {
            return Ok(());
        }
        let all = self.comm.all_gather_value(&self.report(model, update))?;
        if let Some((rank, reason)) = find_mismatch(&all) {
            return Err(self.comm.endpoint.fail(CollectiveError::InvalidCall { rank, reason }));
        }
        // A loop that changes its weights in every step is checked only at the usual interval.
        self.changes = if all.iter().any(|it| it.has_changed) { self.changes + 1 } else { 0 };
        if self.changes % agreement::INTERVAL == 1 {
            agreement::check(&self.comm, model, |at| update.positions.binary_search(&at).is_ok())?;
        }
        if all.iter().any(|report| report.has_new) {
            self.try_out(model, update)?;
        }
        Ok(())
    }

    pub fn note_result(&mut self, model: &impl Module) {
        self.nodes = parameters::nodes(model);
    }

    fn report(&self, model: &impl Module, update: &Update) -> UpdateReport {
        let (nodes, positions) = (parameters::nodes(model), || update.positions.iter().copied());
        let id = |at: usize| update.parameters[at].id;
        let rate = |at: usize| update.rate.lr_from_param(id(at), Some(&update.paths[at])) as f32;
        UpdateReport {
            rates: digest(positions().flat_map(|at| [at as u64, rate(at).to_bits().into()])),
            steps: update.steps,
            has_changed: positions().any(|at| self.nodes.get(at) != Some(&nodes[at])),
            has_new: positions().any(|at| !self.tried.contains(&id(at))),
        }
    }

    fn try_out(&mut self, model: &impl Module, update: &Update) -> Result<()> {
        let Update { parameters, paths, positions, .. } = *update;
        let results = elementwise::try_out(&self.blank, model, parameters, positions);
        let mut own = Vec::new();
        for (result, &at) in results.into_iter().zip(positions) {
            own.push(match result {
                TrialResult::Elementwise(updates) => updates,
                TrialResult::Random => Vec::new(),
                TrialResult::NotElementwise => {
                    return Err(self.comm.endpoint.invalid(format!(
                        "the optimizer of `{}` does not treat each element alone, so it cannot be \
                         sharded: step it unsharded, and clip with `DataParallel::with_max_norm`",
                        paths[at]
                    )));
                }
            });
        }
        let first = self.comm.broadcast_value(Some(&own), 0)?;
        let differs = |(own, first)| !elementwise::are_alike(own, first);
        if let Some(index) = own.iter().zip(&first).position(differs) {
            return Err(self.comm.endpoint.invalid(format!(
                "its optimizer for `{}` is not that of rank 0; take a group's ids from the model \
                 that `DataParallel::new` returns",
                paths[positions[index]]
            )));
        }
        self.tried.extend(positions.iter().map(|&at| parameters[at].id));
        Ok(())
    }
}

/// A rank that would make the step wrong, and why.
fn find_mismatch(all: &[UpdateReport]) -> Option<(usize, String)> {
    if let Some(rank) = all.iter().position(|report| report.steps != all[0].steps) {
        let reason = format!(
            "its sharded optimizer has taken {} steps, but that of rank 0 {}: every rank must load \
             its file of one save",
            all[rank].steps, all[0].steps
        );
        return Some((rank, reason));
    }
    let rank = all.iter().position(|report| report.rates != all[0].rates)?;
    let reason =
        "its learning rates, or the parameters that have gradients, are not those of rank 0";
    Some((rank, reason.into()))
}
