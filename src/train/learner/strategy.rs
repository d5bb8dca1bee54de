//! The epochs of one rank. Whatever could make ranks part ways is agreed on first.

use burn::data::dataloader::{DataLoader, Progress};
use burn::train::metric::store::{Aggregate, Split};
use burn::train::train::WorkerFailure;
use burn::train::{
    EventProcessorTraining, InferenceStep, Interrupter, Learner, LearnerEvent, LearnerModel,
    SupervisedLearningStrategy, SupervisedTrainingEventProcessor, TrainLoader, TrainStep,
    TrainingComponents, TrainingError, TrainingItem, ValidLoader,
};

use super::metrics::GroupMetrics;
use crate::communicator::Communicator;
use crate::error::Result;
use crate::train::{DataParallel, Sharding};

pub struct Strategy {
    pub comm: Communicator,
    pub metrics: GroupMetrics,
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Strategy {
    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let mut run = Run { comm: &self.comm, metrics: &self.metrics, components, learner };
        if let Err(error) = run.epochs(train, valid, first_epoch) {
            let failure = WorkerFailure { device_id: self.comm.rank(), message: error.to_string() };
            run.components.interrupter.fail(TrainingError::Workers(vec![failure]));
        }
        (run.learner.model(), run.components.event_processor)
    }
}

struct Run<'a, M: LearnerModel> {
    comm: &'a Communicator,
    metrics: &'a GroupMetrics,
    components: TrainingComponents<M>,
    learner: Learner<M>,
}

/// Each batch with its number of samples, until the loader ends or the run is interrupted.
fn batches<B>(
    loader: &dyn DataLoader<B>,
    interrupter: Interrupter,
) -> impl Iterator<Item = (B, usize, Progress)> {
    let (mut batches, mut seen) = (loader.iter(), 0);
    std::iter::from_fn(move || {
        let batch = batches.next().filter(|_| !interrupter.should_stop())?;
        let (batch, progress) =
            (batch.map_err(|error| interrupter.fail(error)).ok()?, batches.progress());
        let before = std::mem::replace(&mut seen, progress.items_processed);
        // A loader that reports no progress has batches that count alike.
        Some((batch, seen.saturating_sub(before).max(1), progress))
    })
    .fuse()
}

impl<M: LearnerModel> Run<'_, M> {
    fn epochs(&mut self, train: TrainLoader<M>, valid: ValidLoader<M>, first: usize) -> Result<()> {
        let (mut parallel, model) = DataParallel::new(self.comm, self.learner.model())?;
        let device = model.devices().into_iter().next().unwrap_or_default();
        self.learner.load_model(model.into_record());
        let train =
            Sharding::new(self.comm, train.num_items(), 0)?.loader(&*train).to_device(&device);
        let valid = Sharding::new(self.comm, valid.num_items(), 0)?
            .loader(&*valid)
            .to_device(&device.inner());

        let last = self.comm.broadcast_value(Some(&self.components.num_epochs), 0)?;
        if let Some(rank) =
            self.comm.all_gather_value(&first)?.iter().position(|&other| other != first)
        {
            return Err(self
                .comm
                .invalid(format!("it starts at epoch {first}, but rank {rank} does not")));
        }
        for epoch in first..=last {
            self.train(&mut parallel, &*train, epoch)?;
            if self.is_interrupted()? {
                break;
            }
            self.validate(&*valid, epoch)?;
            if self.is_interrupted()? {
                break;
            }
            let TrainingComponents { checkpointer, early_stopping, event_store, .. } =
                &mut self.components;
            if let Some(checkpointer) = checkpointer.as_mut().filter(|_| self.comm.rank() == 0) {
                checkpointer.checkpoint(&self.learner, epoch, event_store);
            }
            let is_done =
                early_stopping.as_mut().is_some_and(|it| it.should_stop(epoch, event_store));
            if self.comm.all_gather_value(&is_done)?.contains(&true) {
                break;
            }
        }
        Ok(())
    }

    fn train(
        &mut self,
        parallel: &mut DataParallel,
        loader: &dyn DataLoader<<M as TrainStep>::Input>,
        epoch: usize,
    ) -> Result<()> {
        let TrainingComponents { interrupter, event_processor, grad_accumulation, .. } =
            &mut self.components;
        let mut report = |event| interrupter.fail_on_error(event_processor.process_train(event));
        report(LearnerEvent::StartSplit { epoch_number: epoch, total_items: loader.num_items() });
        let (mut batches, mut seen) = (batches(loader, interrupter.clone()).zip(1..), 0);
        loop {
            if interrupter.should_stop() {
                parallel.stop();
            }
            let mut items = Vec::new();
            let passes = batches.by_ref().take(grad_accumulation.unwrap_or(1).max(1));
            let passes = passes.map(|((batch, samples, progress), iteration)| {
                let output = self.learner.train_step(batch);
                items.push(TrainingItem::new(output.item, progress, Some(iteration), None));
                seen += samples;
                (output.grads, samples)
            });
            let Some(gradients) = parallel.average(&self.learner.model(), passes)? else { break };
            self.learner.lr_step();
            self.learner.optimizer_step(gradients);
            for item in items {
                report(LearnerEvent::ProcessedItem(TrainingItem {
                    lr: Some(self.learner.lr_current()),
                    ..item
                }));
            }
        }
        report(LearnerEvent::EndSplit(epoch));
        self.conclude(seen)
    }

    fn validate(
        &mut self,
        loader: &dyn DataLoader<<M as InferenceStep>::Input>,
        epoch: usize,
    ) -> Result<()> {
        let TrainingComponents { interrupter, event_processor, .. } = &mut self.components;
        let mut report = |event| interrupter.fail_on_error(event_processor.process_valid(event));
        report(LearnerEvent::StartSplit { epoch_number: epoch, total_items: loader.num_items() });
        let (model, mut seen) = (self.learner.model().valid(), 0);
        for ((batch, samples, progress), iteration) in batches(loader, interrupter.clone()).zip(1..)
        {
            let output = InferenceStep::step(&model, batch);
            report(LearnerEvent::ProcessedItem(TrainingItem::new(
                output,
                progress,
                Some(iteration),
                None,
            )));
            seen += samples;
        }
        report(LearnerEvent::EndSplit(epoch));
        interrupter.fail_on_error(event_processor.process_train(LearnerEvent::EndEpoch(epoch)));
        self.conclude(seen)
    }

    fn conclude(&mut self, samples: usize) -> Result<()> {
        let TrainingComponents { interrupter, event_processor, event_store, .. } =
            &mut self.components;
        // Events pass through two threads. A flush waits for the first, and a query for the second.
        interrupter.fail_on_error(event_processor.flush());
        event_store.find_metric("", 0, Aggregate::Mean, &Split::Train);
        self.metrics.conclude(self.comm, samples)
    }

    /// Whether any rank is. The others then are too, and say why.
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
