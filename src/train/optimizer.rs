//! ZeRO stage 1: each rank updates one share of every parameter, and keeps the state of that alone.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use burn::grad_clipping::GradientClipping;
use burn::module::{Module, ParamId};
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::{self, GradientsParams, ModuleOptimizer};
use burn::tensor::Tensor;

use super::parameters::{self, Replacement};
use crate::communicator::Communicator;
use crate::element::DataType;
use crate::error::{CollectiveError, Result};

/// The configuration of an optimizer that updates each element from its own history alone, so that
/// a share of a tensor comes out as it would within the whole. LAMB, Muon and Adafactor do not.
pub trait Elementwise {
    /// A new optimizer, with no state.
    fn optimizer(&self) -> ModuleOptimizer;
}

macro_rules! elementwise {
    ($($config:ident),*) => {$(
        impl Elementwise for optim::$config {
            fn optimizer(&self) -> ModuleOptimizer {
                self.init()
            }
        }
    )*};
}

elementwise!(
    AdamConfig,
    AdamWConfig,
    AdaGradConfig,
    AdanConfig,
    LionConfig,
    RmsPropConfig,
    SgdConfig
);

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
    /// Knows parameters by their positions, since ids differ between processes.
    shares: ModuleOptimizer,
}

impl ShardedOptimizer {
    /// Clipping by norm needs whole tensors, so leave that to
    /// [`DataParallel::with_max_norm`](super::DataParallel::with_max_norm).
    pub fn new(comm: &Communicator, config: &impl Elementwise) -> Result<Self> {
        let shares = config.optimizer();
        if let Some(GradientClipping::Norm(_)) = shares.grad_clipping() {
            let reason =
                "a sharded optimizer cannot clip by norm: use `DataParallel::with_max_norm`";
            return Err(CollectiveError::Config(reason.into()));
        }
        Ok(Self { comm: comm.clone(), shares })
    }

    /// Takes a step with gradients that are the same on every rank, as those of
    /// [`DataParallel`](super::DataParallel) are. Learning rates may be set by path, but not by id.
    pub fn step<M: Module>(
        &mut self,
        rate: impl Into<ModuleLearningRate>,
        model: M,
        gradients: GradientsParams,
    ) -> Result<M> {
        let (rank, all) = (self.comm.rank(), parameters::list(&model));
        let mut own = vec![None; all.len()];
        parameters::drain(&model, gradients, |at, gradient| {
            own[at] = Some(cut(gradient, self.share(all[at].length(), rank)));
        });
        let updated = Vec::from_iter((0..all.len()).filter(|&at| own[at].is_some()));
        let mut own = Vec::from_iter(own.into_iter().map(Option::flatten));

        let mut weights = parameters::values(&model, |at| own[at].is_some());
        let shares = parameters::replace(model.clone(), |at| {
            let share = cut(weights[at].take()?, self.share(all[at].length(), rank))?;
            Some(Replacement(share, Some(ParamId::from(at as u64))))
        });
        let is_own = Vec::from_iter(own.iter().map(Option::is_some));
        let gradients = parameters::gather(&shares, |at| own[at].take());
        let mut shares =
            parameters::values(&self.shares.step(rate, shares, gradients), |at| is_own[at]);

        let mut wholes = HashMap::new();
        for &data_type in DataType::ALL {
            let group = Vec::from_iter(
                updated.iter().copied().filter(|&at| all[at].dtype == data_type.into()),
            );
            let Some(first) = group.first().map(|&at| &all[at]) else { continue };
            let parts = Vec::from_iter(group.iter().filter_map(|&at| shares[at].take()));
            let none = || Tensor::empty([0], (&first.device, first.dtype));
            let gathered = self
                .comm
                .all_gather(if parts.is_empty() { none() } else { Tensor::cat(parts, 0) }, 0)?;
            let mut start = 0;
            for (rank, &at) in
                (0..self.comm.size()).flat_map(|rank| group.iter().map(move |at| (rank, at)))
            {
                let length = self.share(all[at].length(), rank).len();
                wholes
                    .entry(at)
                    .or_insert_with(Vec::new)
                    .extend(cut(gathered.clone(), start..start + length));
                start += length;
            }
        }
        Ok(parameters::replace(model, |at| {
            Some(Replacement(Tensor::cat(wholes.remove(&at)?, 0), None))
        }))
    }

    fn share(&self, length: usize, rank: usize) -> Range<usize> {
        length * rank / self.comm.size()..length * (rank + 1) / self.comm.size()
    }

    /// Writes this rank's share of the state, to a file whose name starts with `path`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = self.file(path.as_ref());
        self.shares
            .save(&path)
            .map_err(|error| CollectiveError::system(format!("write {}", path.display()), error))
    }

    /// Reads what [`save`](Self::save) wrote in a group of the same size.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = self.file(path.as_ref());
        let action =
            format!("read {}, which only a group of {} writes", path.display(), self.comm.size());
        let shares =
            self.shares.load(&path).map_err(|error| CollectiveError::system(action, error))?;
        Ok(Self { shares, ..self })
    }

    fn file(&self, path: &Path) -> PathBuf {
        let mut name = path.as_os_str().to_owned();
        name.push(format!("-{}-of-{}.bpk", self.comm.rank(), self.comm.size()));
        name.into()
    }
}

fn cut(tensor: Tensor<1>, range: Range<usize>) -> Option<Tensor<1>> {
    (!range.is_empty()).then(|| tensor.slice(range))
}
