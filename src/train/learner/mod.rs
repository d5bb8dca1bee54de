//! Data-parallel training in burn-train's `Learner`.

mod division;
mod epoch;
mod epoch_metric;
mod inspection;
mod metrics;
mod outputs;
mod replica;
mod silent_renderer;
mod strategy;

use std::path::Path;
use std::sync::Arc;

use burn::train::logger::{FileMetricLogger, InMemoryMetricLogger};
use burn::train::{LearnerModel, SupervisedTraining, TrainingStrategy};

use self::metrics::GroupMetrics;
use super::weighting;
use crate::communicator::Communicator;

/// Sets this batch's weight from within `TrainStep::step`. Use it if the loss is not a mean over
/// the batch's items: pass its number of tokens other than padding, or the sum of its samples'
/// class weights.
///
/// The ranks' gradients are weighted by it, so that they equal those of one process on all their
/// batches together. Call it before the backward pass. Elsewhere it does nothing.
pub fn set_batch_weight(weight: f64) {
    weighting::change_weight(weight);
}

/// Adds [`data_parallel`](Self::data_parallel) to [`SupervisedTraining`].
pub trait Distribute {
    /// Makes this one rank of a data-parallel run. Call it last before `launch`, in place of
    /// `with_training_strategy`, with the directory that the training was made with.
    ///
    /// On one rank nothing changes. On more, training is that of one process whose batches are
    /// those of all ranks together, except that batch normalisation uses each rank's own batch.
    ///
    /// The training loader comes from [`Sharding::build_loader`](super::Sharding::build_loader), or
    /// is over the whole data, with one seed on all ranks. Every rank validates on the whole
    /// validation loader. A loss that is not a mean over the loader's items needs
    /// [`set_batch_weight`].
    ///
    /// All ranks start from rank 0's weights, optimizer and scheduler, and only it draws, logs and
    /// saves. To resume, with any number of ranks, each must be able to read the checkpoint.
    ///
    /// A failure of the group ends the run, and is in the result's `error`.
    fn data_parallel(self, comm: &Communicator, directory: impl AsRef<Path>) -> Self;
}

impl<M: LearnerModel> Distribute for SupervisedTraining<M> {
    fn data_parallel(self, comm: &Communicator, directory: impl AsRef<Path>) -> Self {
        if comm.size() == 1 {
            return self;
        }
        let (training, metrics) = match comm.rank() {
            0 => (self, GroupMetrics::new(FileMetricLogger::new(directory))),
            _ => (
                self.renderer(Box::new(silent_renderer::SilentRenderer))
                    .with_application_logger(None),
                GroupMetrics::new(InMemoryMetricLogger::new()),
            ),
        };
        let strategy =
            strategy::DataParallelStrategy { comm: comm.clone(), metrics: metrics.clone() };
        training
            .with_metric_logger(metrics)
            .with_training_strategy(TrainingStrategy::Custom(Arc::new(strategy)))
    }
}
