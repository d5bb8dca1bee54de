//! The strategy for burn-train's `Learner`.

use std::fs::DirEntry;
use std::path::Path;
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::tensor::{Device, Tensor};
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::metric::{LossMetric, NumericEntry};
use burn::train::{
    InferenceStep, Learner, LearningResult, MetricEarlyStoppingStrategy, RegressionOutput,
    StoppingCondition, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ccl::Communicator;
use burn_ccl::train::Distribute;

use crate::harness::{Links, on_each};
use crate::with_burn::backend::device;
use crate::with_burn::models::{Mlp, Net, adam_config, assert_agree, rows, weights};

impl InferenceStep for Mlp {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, rows: Tensor<2>) -> RegressionOutput {
        RegressionOutput::new(self.losses(rows.clone()).flatten(0, 1), rows.clone(), rows)
    }
}

impl TrainStep for Mlp {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, rows: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, rows);
        TrainOutput::new(self, output.loss.clone().mean().backward(), output)
    }
}

struct Rows;

impl Batcher<usize, Tensor<2>> for Rows {
    fn batch(&self, samples: Vec<usize>, device: &Device) -> Tensor<2> {
        rows(&samples, device)
    }
}

fn loader(samples: usize, batch: usize) -> Arc<dyn DataLoader<Tensor<2>>> {
    DataLoaderBuilder::new(Rows).batch_size(batch).build(InMemDataset::new((0..samples).collect()))
}

/// With batches that add up to its 13 samples, any number of ranks takes the same steps.
fn training(folder: &Path, batch: usize, epochs: usize) -> SupervisedTraining<Mlp> {
    SupervisedTraining::new(folder, loader(13, batch), loader(7, 2))
        .metric_train_numeric(LossMetric::new())
        .metric_valid_numeric(LossMetric::new())
        .with_application_logger(None)
        .with_default_checkpointers()
        .num_epochs(epochs)
}

fn learner(model: Mlp) -> Learner<Mlp> {
    let schedule = ExponentialLrSchedulerConfig::new(0.05, 0.5).init().unwrap();
    Learner::new(model, adam_config().init(), schedule)
}

fn launch(
    comm: &Communicator,
    folder: &Path,
    training: SupervisedTraining<Mlp>,
) -> LearningResult<Mlp> {
    training.data_parallel(comm, folder).launch(learner(Mlp::new(&device().autodiff())))
}

/// An epoch's last line for the metric whose name starts with `name`.
pub fn figure(folder: &Path, split: &str, epoch: usize, name: &str) -> f64 {
    let mut files = std::fs::read_dir(folder.join(format!("{split}/epoch-{epoch}"))).unwrap();
    let is_named = |file: &DirEntry| file.file_name().to_string_lossy().starts_with(name);
    let file = files.find_map(|file| file.ok().filter(is_named)).unwrap();
    let log = std::fs::read_to_string(file.path()).unwrap();
    NumericEntry::deserialize(log.lines().last().unwrap()).unwrap().current()
}

#[test]
fn it_matches_one_process_and_resumes_with_another_number_of_ranks() {
    let [alone, group] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (alone, group, start) = (alone.path(), group.path(), Mlp::new(&device().autodiff()));
    weights(&start);
    let expected = weights(&training(alone, 13, 4).launch(learner(start.clone())).model);

    on_each(Links::Tcp, 3, |comm| {
        let model = if comm.rank() == 0 { start.clone() } else { Mlp::new(&device().autodiff()) };
        assert!(
            training(group, 5, 2)
                .data_parallel(&comm, group)
                .launch(learner(model))
                .error
                .is_none()
        );
    });
    let ranks = on_each(Links::Threads, 2, |comm| {
        weights(&launch(&comm, group, training(group, 7, 4).checkpoint(2)).model)
    });
    assert_agree(&ranks, &expected, 1e-3);
    for (split, epoch) in [("train", 1), ("valid", 2), ("valid", 4)] {
        let [found, expected] = [group, alone].map(|folder| figure(folder, split, epoch, "Loss"));
        assert!((found - expected).abs() < 1e-4);
    }
}

#[test]
fn it_is_enough_that_rank_0_has_loaded_the_weights_and_the_optimizer() {
    let [alone, group] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (saved, mut optimizer) = (Mlp::new(&device().autodiff()), adam_config().init());
    let gradients = GradientsParams::from_grads(saved.loss(&[20, 21]).0.backward(), &saved);
    let saved = optimizer.step(0.05, saved, gradients);
    let resumed = || Learner::new(saved.clone(), optimizer.clone(), 0.05);
    let expected = weights(&training(alone.path(), 13, 2).launch(resumed()).model);

    let ranks = on_each(Links::Tcp, 3, |comm| {
        let fresh = |optimizer| Learner::new(Mlp::new(&device().autodiff()), optimizer, 0.05);
        let learner = match comm.rank() {
            0 => resumed(),
            1 => fresh(optimizer.clone()),
            _ => fresh(adam_config().init()),
        };
        weights(&training(group.path(), 5, 2).data_parallel(&comm, &group).launch(learner).model)
    });
    assert_agree(&ranks, &expected, 1e-3);
}

#[test]
fn only_the_first_rank_writes_and_any_rank_stops_all() {
    let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let ranks = on_each(Links::Threads, 3, |comm| {
        let folder = folders[comm.rank()].path();
        let mut training = training(folder, 5, 50);
        if comm.rank() == 2 {
            let stall = StoppingCondition::NoImprovementSince { n_epochs: 2 };
            let rule = MetricEarlyStoppingStrategy::new(
                &LossMetric::new(),
                Aggregate::Mean,
                Direction::Highest,
                Split::Valid,
                stall,
            );
            training = training.early_stopping(rule);
        }
        weights(&launch(&comm, folder, training).model)
    });
    assert_agree(&ranks, &ranks[0], 0.0);
    let files = |rank: usize, part: &str| {
        std::fs::read_dir(folders[rank].path().join(part)).map_or(0, Iterator::count)
    };
    assert_eq!([files(0, "valid"), files(1, "valid"), files(2, "checkpoint")], [3, 0, 0]);
    assert!(files(0, "checkpoint") > 0);

    on_each(Links::Tcp, 3, |comm| {
        let folder = folders[comm.rank()].path();
        let training = training(folder, 2, 50);
        if comm.rank() == 1 {
            training.interrupter().stop(Some("enough"));
        }
        assert!(
            launch(&comm, folder, training).interrupted.unwrap().reason.unwrap().contains("enough")
        );
    });
}

#[test]
fn a_rank_that_leaves_is_the_results_error() {
    let folder = tempfile::tempdir().unwrap();
    let errors = on_each(Links::Tcp, 2, |comm| {
        (comm.rank() == 0)
            .then(|| launch(&comm, folder.path(), training(folder.path(), 2, 2)).error)?
    });
    assert!(errors[0].as_ref().unwrap().to_string().contains("rank 1 has finished"));
    // NVIDIA's Vulkan driver crashes if the process ends while kernels are still queued.
    device().sync().unwrap();
}
