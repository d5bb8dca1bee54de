//! The epochs of one rank. The ranks first agree on anything that could make their control flow
//! differ.

use burn::tensor::Device;
use burn::train::train::WorkerFailure;
use burn::train::{
    Learner, LearnerModel, SupervisedLearningStrategy, SupervisedTrainingEventProcessor,
    TrainLoader, TrainingComponents, TrainingError, ValidLoader,
};

use super::division;
use super::epoch::{Epochs, finish_writes};
use super::metrics::GroupMetrics;
use super::replica::Replica;
use crate::communicator::Communicator;
use crate::error::Result;
use crate::train::{Sharding, loader};

pub struct DataParallelStrategy {
    pub comm: Communicator,
    pub metrics: GroupMetrics,
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for DataParallelStrategy {
    fn fit(
        &self,
        components: TrainingComponents<M>,
        mut learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let device = learner.model().devices().into_iter().next().unwrap_or_default().autodiff();
        learner.fork(&device);
        let mut run = Epochs {
            comm: &self.comm,
            metrics: &self.metrics,
            is_muted: self.comm.rank() > 0 && !self.metrics.is_first(&components.event_store),
            components,
            replica: Replica::new(&self.comm, learner),
            device: device.clone().inner(),
            shares_outputs: None,
        };
        if let Err(error) = run.all(train, valid, first_epoch, &device) {
            let failure = WorkerFailure { device_id: self.comm.rank(), message: error.to_string() };
            run.components.interrupter.fail(TrainingError::Workers(vec![failure]));
        }
        (run.replica.model, run.components.event_processor)
    }
}

impl<M: LearnerModel> Epochs<'_, M> {
    fn all(
        &mut self,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first: usize,
        device: &Device,
    ) -> Result<()> {
        self.replica.align(&self.components.event_store)?;
        let mut train = division::divide(self.comm, &self.replica.model, train, device)?;
        let (given, valid) = (&*valid, valid.to_device(&self.device));
        if loader::next_pass_of_part(given).is_some() {
            return Err(self
                .comm
                .endpoint
                .invalid("its validation loader is a part: pass the whole one"));
        }
        // This fails unless the ranks agree on the length.
        Sharding::new(self.comm, valid.num_items(), 0)?;
        let last = self.comm.broadcast_value(Some(&self.components.num_epochs), 0)?;
        if let Some(rank) =
            self.comm.all_gather_value(&first)?.iter().position(|&other| other != first)
        {
            return Err(self
                .comm
                .endpoint
                .invalid(format!("it starts at epoch {first}, but rank {rank} does not")));
        }
        for epoch in first..=last {
            self.train(&mut train, epoch)?;
            if self.is_interrupted()? {
                break;
            }
            self.validate(&*valid, epoch);
            if self.is_interrupted()? {
                break;
            }
            let TrainingComponents { checkpointer, early_stopping, event_store, .. } =
                &mut self.components;
            if let Some(checkpointer) = checkpointer.as_mut().filter(|_| self.comm.rank() == 0) {
                finish_writes(&self.device);
                checkpointer.checkpoint(&self.replica.learner, epoch, event_store);
            }
            let is_done =
                early_stopping.as_mut().is_some_and(|it| it.should_stop(epoch, event_store));
            self.metrics.check_reads(self.comm)?;
            if self.comm.all_gather_value(&is_done)?.contains(&true) {
                break;
            }
        }
        self.replica.parallel.check(&self.replica.model)
    }

    /// Whether any rank is interrupted. If so, the others are interrupted too, with its reason.
    fn is_interrupted(&self) -> Result<bool> {
        let interrupter = &self.components.interrupter;
        let own = interrupter
            .should_stop()
            .then(|| (interrupter.error().map(|it| it.to_string()), interrupter.get_message()));
        let all = self.comm.all_gather_value(&own)?;
        let Some((rank, (error, reason))) =
            all.into_iter().enumerate().find_map(|(rank, it)| Some((rank, it?)))
        else {
            return Ok(false);
        };
        match error {
            _ if own.is_some() => {}
            Some(message) => interrupter
                .fail(TrainingError::Workers(vec![WorkerFailure { device_id: rank, message }])),
            None => interrupter
                .stop(Some(&format!("rank {rank}: {}", reason.unwrap_or("interrupted".into())))),
        }
        Ok(true)
    }
}
