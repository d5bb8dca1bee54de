//! ZeRO stage 1: each rank updates one share of every parameter, and keeps the state of that alone.

mod elementwise;
mod guard;

use std::ops::Range;
use std::path::{Path, PathBuf};

use burn::grad_clipping::GradientClipping;
use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};
use burn::tensor::{Bytes, Tensor};

pub use self::elementwise::Elementwise;
use self::guard::{Update, UpdateGuard};
use super::parameters::{self, Gradient, Parameter};
use super::{paths, records};
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};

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
    shares: ModuleOptimizer,
    /// State loaded from a file. It gets its parameter ids from the next step's model.
    loaded: Option<Bytes>,
    /// The parameters of the last step's model.
    parameters: Vec<Parameter>,
    paths: Vec<String>,
    steps: u64,
    guard: UpdateGuard,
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
            guard: UpdateGuard::new(comm.clone(), blank.clone()),
            shares: blank,
            loaded: None,
            parameters: Vec::new(),
            paths: Vec::new(),
            steps: 0,
        })
    }

    /// Takes a step with gradients that are the same on every rank, as those of
    /// [`DataParallel`](super::DataParallel) are.
    ///
    /// It is an error if a parameter's optimizer is not [elementwise](Elementwise), or if the ranks
    /// differ in their weights, that optimizer, its rate or its number of steps.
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
        let (parameters, paths) = (&self.parameters[..], &self.paths[..]);
        let update =
            Update { parameters, paths, positions: &updated, rate: &rate, steps: self.steps };
        self.guard.check(&model, &update)?;

        let all = &self.parameters;
        let own = |at: usize| share(all[at].length(), self.comm.rank(), self.comm.size());
        let is_own = |at: usize| updated.binary_search(&at).is_ok() && !own(at).is_empty();
        let mut weights = parameters::values(&model, is_own);
        let shares = parameters::replace(model.clone(), |at| {
            Some((weights[at].take()?.slice(own(at)), all[at].shape_of_part(own(at).len())))
        });
        let gradients = parameters::gather(&shares, |at| {
            Some(Gradient::flat(whole[at].take().filter(|_| is_own(at))?.slice(own(at))))
        });
        let shares = parameters::values(&self.shares.step(rate, shares, gradients), is_own);

        let mut wholes = self.gather(shares, updated)?;
        let model = parameters::replace(model, |at| {
            Some((wholes[at].take()?, self.parameters[at].shape.clone()))
        });
        self.guard.note_result(&model);
        self.steps += 1;
        Ok(model)
    }

    fn adopt(&mut self, model: &impl Module) -> Result<()> {
        let all = parameters::list(model);
        if all != self.parameters {
            (self.parameters, self.paths) = (all, paths::of_floats(model));
        }
        if let Some(loaded) = self.loaded.take() {
            let record = records::from_file(loaded, &self.parameters).map_err(|error| {
                self.comm
                    .endpoint
                    .fail(CollectiveError::library("load the optimizer's state", error))
            })?;
            self.shares = self.shares.clone().load_record(record);
        }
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
        let current = || records::to_file(self.shares.to_record(), &self.parameters, self.steps);
        let bytes = self.loaded.clone().map_or_else(current, Ok);
        bytes
            .and_then(|bytes| OptimizerRecord::from_bytes(bytes)?.save(&path))
            .map_err(|error| CollectiveError::library(format!("write {}", path.display()), error))
    }

    /// Reads what [`save`](Self::save) wrote in a group of the same size.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = self.file(path.as_ref());
        let action =
            format!("read {}, which only a group of {} writes", path.display(), self.comm.size());
        // Read here, since Burn's own errors lose the `io::ErrorKind`.
        let file = std::fs::read(&path).map_err(|error| CollectiveError::system(&action, error))?;
        let (steps, loaded) = OptimizerRecord::from_bytes(Bytes::from_bytes_vec(file))
            .and_then(OptimizerRecord::into_bytes)
            .and_then(|bytes| Ok((records::steps_of_file(bytes.clone())?, bytes)))
            .map_err(|error| CollectiveError::library(action, error))?;
        Ok(Self { loaded: Some(loaded), steps, ..self })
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
