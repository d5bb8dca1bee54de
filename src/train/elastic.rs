//! Training that survives the failure of ranks.

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::Tensor;

use super::replica::Ids;
use super::{DataParallel, parameters, records};
use crate::communicator::Communicator;
use crate::error::Result;

/// Data-parallel training that goes on when ranks fail, and takes in those that
/// [`join`](Communicator::join).
///
/// Each step's batch is divided among the current ranks, so failures change the result only by
/// rounding. After any change of the group, all ranks take the weights, the optimizer's state and
/// the step count of the rank that is furthest ahead. So a step that one survivor has completed
/// counts for all, and any other is repeated.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::AdamConfig, tensor::Tensor};
/// use burn_ccl::{Communicator, train::Elastic};
///
/// let comm = Communicator::join(&Default::default())?;
/// let device = comm.device("cpu")?.autodiff();
/// let mut run = Elastic::new(comm, LinearConfig::new(4, 1).init(&device), AdamConfig::new().init())?;
/// while run.steps() < 10 {
///     let batch = [run.steps() as f32; 32];
///     run.step(1e-3, &batch, |model, own| {
///         model.forward(Tensor::<2>::full([own.len(), 4], own[0], &device)).square().mean()
///     })?;
/// }
/// let (comm, model) = run.finish()?;
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
pub struct Elastic<M> {
    parallel: DataParallel,
    model: M,
    optimizer: ModuleOptimizer,
    steps: u64,
}

impl<M: Module> Elastic<M> {
    /// In a job that is running, this replaces `model` and the state of `optimizer` with the job's.
    pub fn new(comm: Communicator, model: M, optimizer: ModuleOptimizer) -> Result<Self> {
        let mut run = Self { parallel: DataParallel::unaligned(comm), model, optimizer, steps: 0 };
        let outcome = run.align();
        run.recover(outcome).map(|()| run)
    }

    /// Sets the options of the [`DataParallel`] within, which must be the same on every rank.
    pub fn with_options(self, set: impl FnOnce(DataParallel) -> DataParallel) -> Self {
        Self { parallel: set(self.parallel), ..self }
    }

    /// How many steps the job has taken. Choose the next batch and learning rate by this alone.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The group as it is now. Do not keep it: the next step may replace it.
    pub fn communicator(&self) -> &Communicator {
        &self.parallel.comm
    }

    /// The model as it is now.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// Takes a step on `batch`, which all ranks pass whole. `loss` gets this rank's part of it, and
    /// returns its mean loss.
    ///
    /// If the group changes, this returns without taking the step, and [`steps`](Self::steps) says
    /// where the job stands. An error means that this rank cannot go on. Passing different rates on
    /// different ranks is an error, which happens once a rank with a scheduler of its own has been
    /// restarted.
    pub fn step<S>(
        &mut self,
        rate: impl Into<ModuleLearningRate>,
        batch: &[S],
        mut loss: impl FnMut(&M, &[S]) -> Tensor<1>,
    ) -> Result<()> {
        let rate = rate.into();
        self.parallel.rate = rate.base();
        let outcome = self.parallel.comm.admit().and_then(|grown| {
            if let Some(grown) = grown {
                self.parallel.comm = grown;
                return self.align();
            }
            let (rank, size) = (self.parallel.comm.rank(), self.parallel.comm.size());
            let own = Some(&batch[batch.len() * rank / size..batch.len() * (rank + 1) / size]);
            let loss = |model: &M, own: &[S]| (loss(model, own), own.len());
            if let Some(gradients) =
                self.parallel.step(&self.model, own.filter(|own| !own.is_empty()), loss)?
            {
                self.model = self.optimizer.step(rate, self.model.clone(), gradients);
            }
            self.steps += 1;
            Ok(())
        });
        self.recover(outcome)
    }

    /// Returns once every rank has the last step's weights.
    pub fn finish(mut self) -> Result<(Communicator, M)> {
        // A rank that has failed in the last step needs the others to stay until it has caught up.
        while let Err(error) = self.parallel.check(&self.model) {
            self.recover(Err(error))?;
        }
        Ok((self.parallel.comm, self.model))
    }

    fn recover(&mut self, mut outcome: Result<()>) -> Result<()> {
        while let Err(error) = &outcome
            && error.is_survivable()
        {
            tracing::warn!(steps = self.steps, "the group re-forms: {error}");
            self.parallel.comm = self.parallel.comm.shrink()?;
            outcome = self.align();
        }
        outcome
    }

    /// Gives every rank the state of the one that is furthest ahead. On failure it changes nothing.
    fn align(&mut self) -> Result<()> {
        let comm = self.parallel.comm.clone();
        let all = comm.all_gather_value(&self.steps)?;
        let steps = all.iter().copied().max().unwrap_or(0);
        let source = all.iter().position(|&other| other == steps).unwrap_or(0);
        let model = self.parallel.align(self.model.clone(), source, Ids::Own)?;
        let record = || self.optimizer.to_record();
        let state = records::broadcast_optimizer(&comm, source, &parameters::list(&model), record)?;
        self.optimizer = self.optimizer.clone().load_record(state);
        (self.model, self.steps) = (model, steps);
        Ok(())
    }
}
