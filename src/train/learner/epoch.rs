//! One rank's training and validation passes.

use burn::data::dataloader::{DataLoader, Progress};
use burn::tensor::Device;
use burn::train::{
    EventProcessorTraining, InferenceStep, Interrupter, LearnerEvent, LearnerModel, TrainStep,
    TrainingComponents, TrainingItem,
};
use serde::{Deserialize, Serialize};

use super::division::Division;
use super::metrics::{self, GroupMetrics};
use super::outputs::{self, HostOutput};
use super::replica::Replica;
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};
use crate::group::values;
use crate::signature::{Purpose, Signature};
use crate::train::averaging::Accumulation;
use crate::train::step::OpenStep;
use crate::train::weighting;

/// The most elements of predictions, over all ranks, that are all-gathered in each step. Those of a
/// language model would take longer to send than its gradients.
const MOST_SHARED_ELEMENTS: usize = 1 << 20;

pub struct Epochs<'a, M: LearnerModel> {
    pub comm: &'a Communicator,
    pub metrics: &'a GroupMetrics,
    /// Set where the user's own logger would write beside rank 0's. It then gets no events.
    pub is_muted: bool,
    pub components: TrainingComponents<M>,
    pub replica: Replica<M>,
    /// Without autodiff.
    pub device: Device,
    /// Whether every rank's metrics see all ranks' outputs. The first batch settles that.
    pub shares_outputs: Option<bool>,
}

/// One rank's share of a global batch.
#[derive(Serialize, Deserialize)]
struct Share {
    samples: usize,
    weight: f64,
    is_interrupted: bool,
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
        // If a loader reports no progress, all its batches get the same weight.
        Some((batch, seen.saturating_sub(before).max(1), progress))
    })
    .fuse()
}

/// To be called before tensors go to Burn's threads for metrics and checkpoints. CubeCL makes another
/// thread wait for a tensor's allocation, but not for a later write to it in place.
pub fn finish_writes(device: &Device) {
    // A device that has failed says so again when the tensor is read.
    _ = device.sync();
}

impl<M: LearnerModel> Epochs<'_, M> {
    /// Mirrors Burn's own loop. One batch from each rank makes up one global batch.
    pub fn train(
        &mut self,
        data: &mut Division<<M as TrainStep>::Input>,
        epoch: usize,
    ) -> Result<()> {
        let (first, stride, total_items) = match data.is_round_robin {
            true => (self.comm.rank(), self.comm.size(), data.loader.num_items()),
            false => (0, 1, self.comm.all_gather_value(&data.loader.num_items())?.iter().sum()),
        };
        let loader = data.loader.clone();
        let all_batches = batches(&*loader, self.components.interrupter.clone());
        let mut batches = all_batches.skip(first).step_by(stride);
        let accumulation = self.components.grad_accumulation.unwrap_or(1);
        self.report(LearnerEvent::StartSplit { epoch_number: epoch, total_items });

        let mut progress = Progress::new(0, total_items, Some("items".into()));
        // This rank's fraction of each global batch that its metrics have seen.
        let mut fractions = Vec::new();
        let mut open = None;
        for iteration in 1.. {
            let Replica { parallel, model, .. } = &mut self.replica;
            let mut step = open.take().unwrap_or_else(|| parallel.open(model, Accumulation::Sum));
            let (mut own, mut samples, mut weight) = (None, 0, 0.0);
            let before = self.comm.endpoint.activity();
            if let Some((batch, count, _)) = batches.next() {
                let output;
                (output, weight) =
                    weighting::with_weight(count as f64, || TrainStep::step(model, batch));
                (own, samples) = (Some(output), count);
            }
            // The step has called collectives, so start again on ranges. That is possible only in
            // the first batch, when nothing has been learnt or logged yet.
            if let Some(range) =
                data.fallback.take().filter(|_| self.comm.endpoint.activity() != before)
            {
                step.setup.statistics.write(model, step.before);
                *data = Division::of_part(range);
                return self.train(data, epoch);
            }
            let all = self.exchange(samples, weight)?;
            let is_interrupted = all.iter().any(|share| share.is_interrupted);
            if is_interrupted {
                self.replica.parallel.stop();
            }
            if is_interrupted || all.iter().all(|share| share.samples == 0) {
                self.close(step)?;
                break;
            }

            progress.items_processed += all.iter().map(|share| share.samples).sum::<usize>();
            let total: f64 = all.iter().map(|share| share.weight).sum();
            let of_total = |part: f64| if part == 0.0 { 0.0 } else { part / total };
            let (gradients, item) = own.map(|own| (own.grads, own.item)).unzip();
            if let Some(gradients) = gradients {
                let weight = of_total(weight * self.comm.size() as f64);
                step.add(&self.replica.model, weight, || gradients);
            }
            if iteration % accumulation == 0 || progress.is_completed() {
                self.close(step)?;
            } else {
                open = Some(step);
            }
            // Reading an output waits for the device, so the step is queued first.
            let items = self.items(&all, item)?;
            finish_writes(&self.device);
            for item in items {
                let rate = Some(self.replica.learner.lr_current());
                let item = TrainingItem::new(item, progress.clone(), Some(iteration), rate);
                self.report(LearnerEvent::ProcessedItem(item));
                fractions.push(of_total(weight));
            }
        }
        self.end_training(epoch, &fractions)
    }

    fn end_training(&mut self, epoch: usize, fractions: &[f64]) -> Result<()> {
        // Some of Burn's metrics panic at the end of a split in which they have seen nothing.
        if !fractions.is_empty() {
            self.report(LearnerEvent::EndSplit(epoch));
        }
        self.flush();
        if self.shares_outputs == Some(false) {
            self.metrics.join(self.comm, fractions)?;
        }
        self.metrics.release();
        Ok(())
    }

    fn exchange(&self, samples: usize, weight: f64) -> Result<Vec<Share>> {
        if !(0.0..f64::INFINITY).contains(&weight) {
            return Err(self
                .comm
                .endpoint
                .invalid(format!("it gives its batch the weight {weight}")));
        }
        let is_interrupted = self.components.interrupter.should_stop();
        let own = Share { samples, weight, is_interrupted };
        values::all_gather(&self.comm.endpoint, Signature::new(Purpose::RollCall), &own)
    }

    /// What this rank's metrics see of a global batch.
    fn items(
        &mut self,
        all: &[Share],
        own: Option<<M as TrainStep>::Output>,
    ) -> Result<Vec<<M as TrainStep>::Output>> {
        if self.shares_outputs == Some(false) {
            return Ok(own.into_iter().collect());
        }
        let outputs = self.gather_outputs(own.as_ref())?;
        let has_output =
            |(share, output): (&Share, &Option<_>)| share.samples == 0 || output.is_some();
        if *self.shares_outputs.get_or_insert(all.iter().zip(&outputs).all(has_output)) {
            let parts =
                all.iter().zip(outputs).filter_map(|(it, output)| Some((it.weight, output?)));
            return Ok(outputs::join(&parts.collect::<Vec<_>>(), &self.device));
        }
        if self.is_muted {
            return Err(self.comm.endpoint.invalid(
                "it has a metric logger of its own, which would get figures of its batches alone: \
                 call `with_metric_logger` on rank 0 only",
            ));
        }
        Ok(own.into_iter().collect())
    }

    fn gather_outputs(
        &self,
        own: Option<&<M as TrainStep>::Output>,
    ) -> Result<Vec<Option<HostOutput>>> {
        let most_elements = match self.shares_outputs {
            None => MOST_SHARED_ELEMENTS / self.comm.size(),
            Some(_) => usize::MAX,
        };
        let output = own.map_or(Ok(None), |own| HostOutput::of(own, most_elements));
        let output = output.map_err(|cause| {
            let action = format!("read the output of rank {}", self.comm.rank());
            self.comm.endpoint.fail(CollectiveError::library(action, cause))
        })?;
        values::all_gather(&self.comm.endpoint, Signature::new(Purpose::RollCall), &output)
    }

    fn close(&mut self, step: OpenStep) -> Result<()> {
        if let Some(gradients) = self.replica.parallel.close(&self.replica.model, step)? {
            self.replica.optimize(gradients);
        }
        Ok(())
    }

    /// Every rank validates on the whole set, so that every metric equals that of a single process.
    pub fn validate(&mut self, loader: &dyn DataLoader<<M as InferenceStep>::Input>, epoch: usize) {
        let TrainingComponents { interrupter, event_processor, .. } = &mut self.components;
        let mut report = |event| {
            if !self.is_muted {
                interrupter.fail_on_error(event_processor.process_valid(event));
            }
        };
        report(LearnerEvent::StartSplit { epoch_number: epoch, total_items: loader.num_items() });
        let (model, mut iteration) = (self.replica.model.valid(), 0);
        for (batch, _, progress) in batches(loader, interrupter.clone()) {
            iteration += 1;
            let output = InferenceStep::step(&model, batch);
            finish_writes(&self.device);
            let item = TrainingItem::new(output, progress, Some(iteration), None);
            report(LearnerEvent::ProcessedItem(item));
        }
        if iteration > 0 {
            report(LearnerEvent::EndSplit(epoch));
        }
        self.report(LearnerEvent::EndEpoch(epoch));
        self.flush();
        self.metrics.release();
    }

    fn report(&mut self, event: LearnerEvent<<M as TrainStep>::Output>) {
        let TrainingComponents { interrupter, event_processor, .. } = &mut self.components;
        if !self.is_muted {
            interrupter.fail_on_error(event_processor.process_train(event));
        }
    }

    fn flush(&mut self) {
        let TrainingComponents { interrupter, event_processor, event_store, .. } =
            &mut self.components;
        // Events pass through two threads. A flush waits for the first, and a query for the second.
        interrupter.fail_on_error(event_processor.flush());
        metrics::query(event_store);
    }
}
