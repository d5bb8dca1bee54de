//! ZeRO stage 1: each rank updates one share of every parameter, and keeps the state of that alone.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use burn::grad_clipping::GradientClipping;
use burn::module::{Module, ParamId};
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};
use burn::tensor::{Bytes, Tensor};

use super::elementwise::{self, Elementwise, Finding};
use super::parameters::{self, Parameter};
use super::records;
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};
use crate::signature::digest;

/// An optimizer whose state is spread evenly over the ranks. The weights come out as they would
/// without it, for one more all-gather of them in each step.
///
/// ```
/// use burn::optim::AdamConfig;
/// use burn_ccl::{Communicator, train::ShardedOptimizer};
///
/// let optimizer = ShardedOptimizer::new(&Communicator::from_env()?, &AdamConfig::new())?;
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
pub struct ShardedOptimizer {
    comm: Communicator,
    /// As it was made, with no state.
    blank: ModuleOptimizer,
    shares: ModuleOptimizer,
    /// What a file held. Only the next step's model can give it its ids.
    loaded: Option<Bytes>,
    /// Of the last step's model.
    parameters: Vec<Parameter>,
    paths: Vec<String>,
    /// The parameters on which the optimizer has been tried out.
    tried: HashSet<ParamId>,
}

impl ShardedOptimizer {
    /// Clipping by norm needs whole tensors, so leave that to
    /// [`DataParallel::with_max_norm`](super::DataParallel::with_max_norm).
    pub fn new(comm: &Communicator, config: &impl Elementwise) -> Result<Self> {
        let blank = config.optimizer();
        if let Some(GradientClipping::Norm(_)) = blank.grad_clipping() {
            let reason =
                "a sharded optimizer cannot clip by norm: use `DataParallel::with_max_norm`";
            return Err(CollectiveError::Config(reason.into()));
        }
        Ok(Self {
            comm: comm.clone(),
            shares: blank.clone(),
            blank,
            loaded: None,
            parameters: Vec::new(),
            paths: Vec::new(),
            tried: HashSet::new(),
        })
    }

    /// Takes a step with gradients that are the same on every rank, as those of
    /// [`DataParallel`](super::DataParallel) are.
    ///
    /// It is an error if a parameter's optimizer is not [elementwise](Elementwise), or if the ranks
    /// differ in that optimizer or its rate.
    pub fn step<M: Module>(
        &mut self,
        rate: impl Into<ModuleLearningRate>,
        model: M,
        gradients: GradientsParams,
    ) -> Result<M> {
        let rate = rate.into();
        self.adopt(&model)?;
        let mut whole = vec![None; self.parameters.len()];
        parameters::drain(&model, gradients, |at, gradient| whole[at] = Some(gradient));
        let is_updated = |&at: &usize| whole[at].is_some() && self.parameters[at].length() > 0;
        let updated: Vec<_> = (0..whole.len()).filter(is_updated).collect();
        self.check(&model, &rate, &updated)?;

        let all = &self.parameters;
        let own = |at: usize| share(all[at].length(), self.comm.rank(), self.comm.size());
        let is_own = |at: usize| updated.binary_search(&at).is_ok() && !own(at).is_empty();
        let mut weights = parameters::values(&model, is_own);
        let shares = parameters::replace(model.clone(), |at| {
            Some((weights[at].take()?.slice(own(at)), all[at].shape_of_part(own(at).len())))
        });
        let gradients = parameters::gather(&shares, |at| {
            Some(whole[at].take().filter(|_| is_own(at))?.slice(own(at)))
        });
        let shares = parameters::values(&self.shares.step(rate, shares, gradients), is_own);

        let mut wholes = self.gather(shares, updated)?;
        Ok(parameters::replace(model, |at| {
            Some((wholes[at].take()?, self.parameters[at].shape.clone()))
        }))
    }

    fn adopt(&mut self, model: &impl Module) -> Result<()> {
        let all = parameters::list(model);
        if all != self.parameters {
            (self.parameters, self.paths) = (all, parameters::paths(model));
        }
        if let Some(loaded) = self.loaded.take() {
            let record = records::from_file(loaded, &self.parameters).map_err(|error| {
                self.comm.abort(CollectiveError::system("load the optimizer's state", error))
            })?;
            self.shares = self.blank.clone().load_record(record);
        }
        Ok(())
    }

    /// The all-gather makes the replicas equal whatever each rank does to its shares, so no later
    /// check would show these mistakes.
    fn check(
        &mut self,
        model: &impl Module,
        rate: &ModuleLearningRate,
        updated: &[usize],
    ) -> Result<()> {
        if self.comm.size() == 1 {
            return Ok(());
        }
        let rate = |at: usize| rate.lr_from_param(self.parameters[at].id, Some(&self.paths[at]));
        let facts = updated.iter().flat_map(|&at| [at as u64, (rate(at) as f32).to_bits().into()]);
        let own = digest(facts);
        let has_new = updated.iter().any(|&at| !self.tried.contains(&self.parameters[at].id));
        let all = self.comm.all_gather_value(&(own, has_new))?;
        if let Some(rank) = all.iter().position(|other| other.0 != all[0].0) {
            let reason = "its learning rates, or the parameters that have gradients, are not those \
                          of rank 0";
            return Err(self
                .comm
                .abort(CollectiveError::InvalidCall { rank, reason: reason.into() }));
        }
        if all.iter().any(|&(_, has_new)| has_new) {
            self.try_out(model, updated)?;
        }
        Ok(())
    }

    fn try_out(&mut self, model: &impl Module, positions: &[usize]) -> Result<()> {
        let findings = elementwise::try_out(&self.blank, model, &self.parameters, positions);
        let mut own = Vec::new();
        for (finding, &at) in findings.into_iter().zip(positions) {
            own.push(match finding {
                Finding::Elementwise(updates) => updates,
                Finding::Random => Vec::new(),
                Finding::NotElementwise => {
                    return Err(self.comm.invalid(format!(
                        "the optimizer of `{}` does not treat each element alone, so it cannot be \
                         sharded: step it unsharded, and clip with `DataParallel::with_max_norm`",
                        self.paths[at]
                    )));
                }
            });
        }
        let first = self.comm.broadcast_value(Some(&own), 0)?;
        let is_alike = own.iter().zip(&first).map(|(a, b)| elementwise::are_alike(a, b));
        if let Some((_, &at)) = is_alike.zip(positions).find(|&(is_alike, _)| !is_alike) {
            return Err(self.comm.invalid(format!(
                "its optimizer for `{}` is not that of rank 0; take a group's ids from the model \
                 that `DataParallel::new` returns",
                self.paths[at]
            )));
        }
        self.tried.extend(positions.iter().map(|&at| self.parameters[at].id));
        Ok(())
    }

    /// Joins all ranks' `shares` of the parameters at `positions`, in one call for each type.
    fn gather(
        &self,
        mut shares: Vec<Option<Tensor<1>>>,
        mut positions: Vec<usize>,
    ) -> Result<Vec<Option<Tensor<1>>>> {
        let (all, size) = (&self.parameters, self.comm.size());
        let mut parts = vec![Vec::new(); all.len()];
        while let Some(first) = positions.first().map(|&at| &all[at]) {
            let group: Vec<_> =
                positions.extract_if(.., |at| all[*at].dtype == first.dtype).collect();
            let own: Vec<_> = group.iter().filter_map(|&at| shares[at].take()).collect();
            let none = || Tensor::empty([0], (&first.device, first.dtype));
            let own = if own.is_empty() { none() } else { Tensor::cat(own, 0) };
            let (gathered, mut start) = (self.comm.all_gather(own, 0)?, 0);
            for (rank, &at) in (0..size).flat_map(|rank| group.iter().map(move |at| (rank, at))) {
                let end = start + share(all[at].length(), rank, size).len();
                parts[at].extend((start < end).then(|| gathered.clone().slice(start..end)));
                start = end;
            }
        }
        Ok(parts.into_iter().map(|it| (!it.is_empty()).then(|| Tensor::cat(it, 0))).collect())
    }

    /// Writes this rank's share of the state, to a file whose name starts with `path`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = self.file(path.as_ref());
        let current = || records::to_file(self.shares.to_record(), &self.parameters);
        let bytes = self.loaded.clone().map_or_else(current, Ok);
        bytes
            .and_then(|bytes| OptimizerRecord::from_bytes(bytes)?.save(&path))
            .map_err(|error| CollectiveError::system(format!("write {}", path.display()), error))
    }

    /// Reads what [`save`](Self::save) wrote in a group of the same size.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = self.file(path.as_ref());
        let action =
            format!("read {}, which only a group of {} writes", path.display(), self.comm.size());
        let loaded = OptimizerRecord::load(&path)
            .and_then(OptimizerRecord::into_bytes)
            .map_err(|error| CollectiveError::system(action, error))?;
        Ok(Self { loaded: Some(loaded), ..self })
    }

    fn file(&self, path: &Path) -> PathBuf {
        let mut name = path.as_os_str().to_owned();
        name.push(format!("-{}-of-{}.bpk", self.comm.rank(), self.comm.size()));
        name.into()
    }
}

fn share(length: usize, rank: usize, size: usize) -> Range<usize> {
    length * rank / size..length * (rank + 1) / size
}
