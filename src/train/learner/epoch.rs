//! One rank's training and validation passes.

use burn::data::dataloader::{DataLoader, Progress};
use burn::tensor::Device;
use burn::train::metric::store::{Aggregate, Split};
use burn::train::{
    EventProcessorTraining, InferenceStep, Interrupter, LearnerEvent, LearnerModel, TrainOutput,
    TrainStep, TrainingComponents, TrainingItem,
};
use serde::{Deserialize, Serialize};

use super::metrics::GroupMetrics;
use super::outputs::{self, Portable};
use super::replica::Replica;
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};
use crate::train::round::Accumulation;
use crate::train::step::Step;
use crate::train::weighting;

/// The most predictions of all ranks together that are shared in each step. A language model's
/// would take longer than its gradients.
const MOST_SHARED_ELEMENTS: usize = 1 << 20;

pub struct Epochs<'a, M: LearnerModel> {
    pub comm: &'a Communicator,
    pub metrics: &'a GroupMetrics,
    pub components: TrainingComponents<M>,
    pub replica: Replica<M>,
    /// Without autodiff.
    pub device: Device,
    /// Whether every rank's metrics see all ranks' outputs. The first batch settles that.
    pub shares_outputs: Option<bool>,
}

/// What a rank has of one batch of the group.
#[derive(Serialize, Deserialize)]
struct Share {
    samples: usize,
    is_last: bool,
    is_interrupted: bool,
    output: Option<Portable>,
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

impl<M: LearnerModel> Epochs<'_, M> {
    /// Goes as Burn's own loop does, with one batch of each rank as one batch of the group.
    pub fn train(
        &mut self,
        loader: &dyn DataLoader<<M as TrainStep>::Input>,
        epoch: usize,
    ) -> Result<()> {
        let total_items = loader.num_items();
        self.report(LearnerEvent::StartSplit { epoch_number: epoch, total_items });
        let mut batches = batches(loader, self.components.interrupter.clone());
        let accumulation = self.components.grad_accumulation.unwrap_or(1);
        let (mut progress, mut seen) = (Progress::new(0, total_items, None), 0);
        let mut open = None;
        for iteration in 1.. {
            let Replica { parallel, model, .. } = &mut self.replica;
            let mut step = open.take().unwrap_or_else(|| parallel.open(model, Accumulation::Sum));
            let (mut own, mut samples) = (None, 0);
            if let Some((batch, count, now)) = batches.next() {
                own = Some(weighting::with_weight(count as f64, || TrainStep::step(model, batch)));
                (samples, progress, seen) = (count, now, seen + count);
            }
            let all =
                self.exchange(own.as_ref(), samples, samples == 0 || progress.is_completed())?;
            let total: usize = all.iter().map(|share| share.samples).sum();
            let is_interrupted = all.iter().any(|share| share.is_interrupted);
            if is_interrupted {
                self.replica.parallel.stop();
            }
            if is_interrupted || total == 0 {
                self.close(step)?;
                break;
            }

            let (gradients, item) = own.map(|own| (own.grads, own.item)).unzip();
            if let Some(gradients) = gradients {
                let weight = (samples * self.comm.size()) as f64 / total as f64;
                step.add(&self.replica.model, weight, || gradients);
            }
            if iteration % accumulation == 0 || all.iter().all(|share| share.is_last) {
                self.close(step)?;
            } else {
                open = Some(step);
            }
            for item in self.items(all, item) {
                let rate = Some(self.replica.learner.lr_current());
                let item = TrainingItem::new(item, progress.clone(), Some(iteration), rate);
                self.report(LearnerEvent::ProcessedItem(item));
            }
        }

        let has_own_figures = self.shares_outputs == Some(false);
        // Some of Burn's metrics panic at the end of a split in which they have seen nothing.
        if seen > 0 || self.shares_outputs == Some(true) || self.comm.rank() == 0 {
            self.report(LearnerEvent::EndSplit(epoch));
        }
        self.flush();
        if has_own_figures {
            self.metrics.join(self.comm, seen)?;
        }
        self.metrics.release();
        Ok(())
    }

    fn exchange(
        &mut self,
        own: Option<&TrainOutput<<M as TrainStep>::Output>>,
        samples: usize,
        is_last: bool,
    ) -> Result<Vec<Share>> {
        let most_elements = match self.shares_outputs {
            None => MOST_SHARED_ELEMENTS / self.comm.size(),
            Some(_) => usize::MAX,
        };
        let output = match own.filter(|_| self.shares_outputs != Some(false)) {
            Some(own) => Portable::of(&own.item, most_elements).map_err(|cause| {
                let action = format!("read the output of rank {}", self.comm.rank());
                self.comm.abort(CollectiveError::system(action, cause))
            })?,
            None => None,
        };
        let is_interrupted = self.components.interrupter.should_stop();
        let all =
            self.comm.all_gather_value(&Share { samples, is_last, is_interrupted, output })?;
        let has_output = |share: &Share| share.samples == 0 || share.output.is_some();
        self.shares_outputs.get_or_insert(all.iter().all(has_output));
        Ok(all)
    }

    /// What this rank's metrics see of a batch of the group.
    fn items(
        &self,
        all: Vec<Share>,
        own: Option<<M as TrainStep>::Output>,
    ) -> Vec<<M as TrainStep>::Output> {
        if self.shares_outputs == Some(false) {
            return own.into_iter().collect();
        }
        let parts = all.into_iter().filter_map(|share| Some((share.samples, share.output?)));
        outputs::join(&parts.collect::<Vec<_>>(), &self.device)
    }

    fn close(&mut self, step: Step) -> Result<()> {
        if let Some(gradients) = self.replica.parallel.close(&self.replica.model, step)? {
            self.replica.optimize(gradients);
        }
        Ok(())
    }

    /// Every rank takes the whole set, so that every metric is that of one process.
    pub fn validate(&mut self, loader: &dyn DataLoader<<M as InferenceStep>::Input>, epoch: usize) {
        let TrainingComponents { interrupter, event_processor, .. } = &mut self.components;
        let mut report = |event| interrupter.fail_on_error(event_processor.process_valid(event));
        report(LearnerEvent::StartSplit { epoch_number: epoch, total_items: loader.num_items() });
        let model = self.replica.model.valid();
        for ((batch, _, progress), iteration) in batches(loader, interrupter.clone()).zip(1..) {
            let output = InferenceStep::step(&model, batch);
            let item = TrainingItem::new(output, progress, Some(iteration), None);
            report(LearnerEvent::ProcessedItem(item));
        }
        report(LearnerEvent::EndSplit(epoch));
        self.report(LearnerEvent::EndEpoch(epoch));
        self.flush();
        self.metrics.release();
    }

    fn report(&mut self, event: LearnerEvent<<M as TrainStep>::Output>) {
        let TrainingComponents { interrupter, event_processor, .. } = &mut self.components;
        interrupter.fail_on_error(event_processor.process_train(event));
    }

    fn flush(&mut self) {
        let TrainingComponents { interrupter, event_processor, event_store, .. } =
            &mut self.components;
        // Events pass through two threads. A flush waits for the first, and a query for the second.
        interrupter.fail_on_error(event_processor.flush());
        event_store.find_metric("", 0, Aggregate::Mean, &Split::Train);
    }
}
