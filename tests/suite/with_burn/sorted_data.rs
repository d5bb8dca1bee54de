//! The `Learner` on data that is sorted by class, as a folder of images is.

use std::path::Path;
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::InMemDataset;
use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::tensor::{Int, Tensor};
use burn::train::logger::FileMetricLogger;
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::metric::{
    AccuracyMetric, Adaptor, AurocMetric, ClassReduction, FBetaScoreMetric, LossMetric,
    PerplexityMetric,
};
use burn::train::{
    ClassificationOutput, InferenceStep, ItemLazy, Learner, LearnerModel, LearningResult,
    MetricEarlyStoppingStrategy, StoppingCondition, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ccl::train::{Distribute, Sharding};

use crate::harness::{Links, on_each};
use crate::with_burn::backend::{backend, device};
use crate::with_burn::learner::figure;
use crate::with_burn::models::{Unbatched, assert_agree, weights};

/// Samples below this are of one class, and the rest of the other.
const MIDDLE: usize = 1000;

type Loader = Arc<dyn DataLoader<Vec<usize>>>;

fn data(samples: usize) -> InMemDataset<usize> {
    InMemDataset::new((MIDDLE - samples / 2..).take(samples).collect())
}

fn builder(batch: usize) -> DataLoaderBuilder<usize, Vec<usize>> {
    DataLoaderBuilder::new(Unbatched).batch_size(batch)
}

#[derive(Module, Debug)]
struct Classifier {
    hidden: Linear,
    norm: Option<BatchNorm>,
    output: Linear,
    #[module(skip)]
    noise: f32,
}

impl Classifier {
    /// The classes lie 2 apart.
    fn new(has_norm: bool, noise: f32) -> Self {
        let device = device().autodiff();
        let model = Self {
            hidden: LinearConfig::new(2, 8).init(&device),
            norm: has_norm.then(|| BatchNormConfig::new(8).init(&device)),
            output: LinearConfig::new(8, 2).init(&device),
            noise,
        };
        weights(&model);
        model
    }

    fn classify(&self, samples: &[usize]) -> ClassificationOutput {
        let device = self.hidden.weight.device();
        let classes: Vec<_> = samples.iter().map(|&sample| i32::from(sample >= MIDDLE)).collect();
        let noise = |sample: usize| self.noise * ((sample * sample) as f32).sin();
        let point = |(&at, &class)| [2.0 * class as f32 + noise(at), noise(at + 500)];
        let points: Vec<_> = samples.iter().zip(&classes).flat_map(point).collect();
        let hidden =
            self.hidden.forward(Tensor::<1>::from_data(&points[..], &device).reshape([-1, 2]));
        let hidden = self.norm.iter().fold(hidden, |hidden, norm| norm.forward(hidden));
        let (logits, classes) =
            (self.output.forward(hidden), Tensor::<1, Int>::from_data(&classes[..], &device));
        let loss =
            CrossEntropyLossConfig::new().init(&device).forward(logits.clone(), classes.clone());
        ClassificationOutput::new(loss, logits, classes)
    }
}

/// The same model, with a type of output that burn-ccl cannot look into.
#[derive(Module, Debug)]
struct Opaque {
    inner: Classifier,
}

struct OwnOutput(ClassificationOutput);

impl ItemLazy for OwnOutput {
    fn sync(self) -> Result<Self, burn::tensor::ExecutionError> {
        self.0.sync().map(Self)
    }
}

macro_rules! adapt {
    ($($input:ident),*) => {$(
        impl Adaptor<burn::train::metric::$input> for OwnOutput {
            fn adapt(&self) -> burn::train::metric::$input {
                self.0.adapt()
            }
        }
    )*};
}

adapt!(AccuracyInput, ConfusionStatsInput, LossInput, PerplexityInput);

macro_rules! steps {
    ($model:ty, $output:ty, $classifier:expr, $wrap:expr) => {
        impl InferenceStep for $model {
            type Input = Vec<usize>;
            type Output = $output;

            fn step(&self, samples: Vec<usize>) -> $output {
                $wrap(Classifier::classify($classifier(self), &samples))
            }
        }

        impl TrainStep for $model {
            type Input = Vec<usize>;
            type Output = $output;

            fn step(&self, samples: Vec<usize>) -> TrainOutput<$output> {
                let output = Classifier::classify($classifier(self), &samples);
                TrainOutput::new(self, output.loss.backward(), $wrap(output))
            }
        }
    };
}

fn within(model: &Opaque) -> &Classifier {
    &model.inner
}

steps!(Classifier, ClassificationOutput, std::convert::identity, std::convert::identity);
steps!(Opaque, OwnOutput, within, OwnOutput);

const MEANS: [&str; 3] = ["Loss", "Accuracy", "Perplexity"];
const WHOLE_SET: [&str; 2] = ["AUROC", "FBeta"];

/// With all those metrics on both splits.
macro_rules! training {
    ($folder:expr, $train:expr, $valid:expr) => {
        SupervisedTraining::new($folder, $train, $valid)
            .metrics((LossMetric::new(), AccuracyMetric::new(), PerplexityMetric::new()))
            .metrics((
                AurocMetric::multiclass(ClassReduction::Macro),
                FBetaScoreMetric::multiclass(1.0, 1, ClassReduction::Macro),
            ))
            .with_application_logger(None)
            .num_epochs(2)
    };
}

fn launch<M: LearnerModel>(training: SupervisedTraining<M>, model: M) -> LearningResult<M> {
    training.launch(Learner::new(model, SgdConfig::new().init(), 0.1))
}

#[track_caller]
fn assert_same_figures(group: &Path, alone: &Path, split: &str, names: &[&str]) {
    for (name, epoch) in names.iter().flat_map(|name| [(name, 1), (name, 2)]) {
        let [found, expected] = [group, alone].map(|folder| figure(folder, split, epoch, name));
        let tolerance = if backend() == "cpu" { 1e-5 } else { 2e-2 };
        assert!(
            (found - expected).abs() <= tolerance * expected,
            "{name}: {found}, not {expected}"
        );
    }
}

#[test]
fn batch_normalisation_learns_both_classes_and_logs_the_true_figures() {
    let start = Classifier::new(true, 0.5);
    let valid = || -> Loader { builder(16).build(data(201)) };
    for is_built in [false, true] {
        let [group, alone] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let ranks = on_each(Links::Threads, 2, |comm| {
            let sharding = Sharding::new(&comm, 512, 7).unwrap();
            let train = match is_built {
                true => {
                    sharding.build_loader(data(512), |own| builder(16).num_workers(2).build(own))
                }
                false => builder(16).shuffle(7).build(data(512)),
            };
            let training = training!(&group, train, valid()).with_default_checkpointers();
            // The clones share their running statistics.
            let result = launch(training.data_parallel(&comm, &group), start.clone());
            assert!(result.error.is_none(), "{:?}", result.error);
            result.model
        });
        let saved = Classifier::new(true, 0.5).load_file(group.path().join("checkpoint/model-2"));
        assert_agree(&[weights(&ranks[0]), weights(&ranks[1])], &weights(&saved), 0.0);
        assert_eq!(figure(group.path(), "valid", 2, "Accuracy"), 100.0);

        // One process logs the same for these weights, which nothing moves here.
        let unmoved = Classifier { norm: saved.norm.clone().freeze(), ..saved };
        let training = training!(&alone, builder(2).build(data(2)), valid());
        training.launch(Learner::new(unmoved, SgdConfig::new().init(), 0.0));
        for name in MEANS.iter().chain(&WHOLE_SET) {
            let [found, expected] = [&group, &alone].map(|it| figure(it.path(), "valid", 2, name));
            assert!((found - expected).abs() <= 1e-5 * expected, "{name}: {found}, not {expected}");
        }
    }
}

#[test]
fn threads_may_start_from_clones_that_share_their_statistics() {
    let (folder, start) = (tempfile::tempdir().unwrap(), Classifier::new(true, 0.5));
    let copies: [fn(&Classifier) -> Classifier; 2] = [|it| it.valid().train(), Classifier::clone];
    let [apart, shared] = copies.map(|copy| {
        on_each(Links::Threads, 3, |comm| {
            let train = builder(4).shuffle(7).build(data(46));
            let training =
                training!(&folder, train, builder(4).build(data(4))).grads_accumulation(2);
            weights(&launch(training.data_parallel(&comm, &folder), copy(&start)).model)
        })
    });
    assert_agree(&shared, &apart[0], if backend() == "cpu" { 0.0 } else { 1e-3 });
}

#[test]
fn a_loader_that_can_only_be_cut_is_refused_with_batch_normalisation() {
    let folder = tempfile::tempdir().unwrap();
    on_each(Links::Threads, 2, |comm| {
        let train = builder(16).shuffle(7).num_workers(2).build(data(512));
        let training = training!(&folder, train, builder(4).build(data(4)));
        let result = launch(training.data_parallel(&comm, &folder), Classifier::new(true, 0.5));
        assert!(result.error.unwrap().to_string().contains("`Sharding::build_loader`"));
    });
    device().sync().unwrap();
}

#[test]
fn metrics_are_those_of_one_process() {
    let start = Classifier::new(false, 2.0);
    // The last has fewer samples than ranks in both sets.
    for (samples, valid, workers) in [(101, 201, 0), (48, 33, 2), (2, 2, 2)] {
        let [group, alone] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let training = |folder: &Path, batch: usize| {
            let valid = builder(16).num_workers(workers).build(data(valid));
            training!(folder, builder(batch).build(data(samples)), valid)
        };
        launch(training(alone.path(), 12), start.clone());
        on_each(Links::Tcp, 3, |comm| {
            let training = training(group.path(), 4).data_parallel(&comm, &group);
            assert!(launch(training, start.clone()).error.is_none());
        });
        for split in ["train", "valid"] {
            assert_same_figures(
                group.path(),
                alone.path(),
                split,
                &[&MEANS[..], &WHOLE_SET].concat(),
            );
        }
    }
}

#[test]
fn training_figures_of_unknown_outputs_are_joined_or_withheld() {
    let start = Opaque { inner: Classifier::new(false, 2.0) };
    let [group, alone] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let training = |folder: &Path, batch: usize, samples: usize| {
        training!(
            folder,
            builder(batch).shuffle(3).build(data(samples)),
            builder(8).build(data(30))
        )
    };
    launch(training(alone.path(), 24, 96), start.clone());
    on_each(Links::Threads, 3, |comm| {
        let run = |training: SupervisedTraining<Opaque>| {
            launch(training.data_parallel(&comm, &group), start.clone()).error
        };
        // Two ranks have no batch.
        assert!(run(training(group.path(), 8, 5)).is_none());
        assert!(run(training(group.path(), 8, 96)).is_none());
    });
    assert_same_figures(group.path(), alone.path(), "train", &MEANS);
    assert_same_figures(group.path(), alone.path(), "valid", &[&MEANS[..], &WHOLE_SET].concat());
    assert!(WHOLE_SET.iter().all(|name| figure(group.path(), "train", 2, name).is_nan()));

    on_each(Links::Threads, 3, |comm| {
        let rule = MetricEarlyStoppingStrategy::new(
            &AurocMetric::multiclass(ClassReduction::Macro),
            Aggregate::Mean,
            Direction::Highest,
            Split::Train,
            StoppingCondition::NoImprovementSince { n_epochs: 1 },
        );
        let training = training(group.path(), 8, 96).early_stopping(rule);
        let error = launch(training.data_parallel(&comm, &group), start.clone()).error.unwrap();
        assert!(error.to_string().contains("as a validation metric"), "{error}");
    });
}

#[test]
fn a_run_that_is_interrupted_before_its_first_batch_ends_without_a_panic() {
    let folder = tempfile::tempdir().unwrap();
    on_each(Links::Threads, 2, |comm| {
        let training = training!(&folder, builder(4).build(data(16)), builder(4).build(data(4)));
        if comm.rank() == 1 {
            training.interrupter().stop(None);
        }
        let result = launch(training.data_parallel(&comm, &folder), Classifier::new(false, 0.5));
        assert!(result.interrupted.is_some() && result.error.is_none());
    });
    device().sync().unwrap();
}

#[test]
fn only_rank_0_writes_to_a_logger_of_the_users() {
    let [folder, first, second] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let loader = || builder(4).build(data(16));
    let logger = |rank: usize| FileMetricLogger::new([&first, &second][rank]);
    on_each(Links::Threads, 2, |comm| {
        let training =
            training!(&folder, loader(), loader()).with_metric_logger(logger(comm.rank()));
        let result = launch(training.data_parallel(&comm, &folder), Classifier::new(false, 0.5));
        assert!(result.error.is_none());
    });
    assert_same_figures(first.path(), folder.path(), "train", &MEANS);
    assert_eq!(std::fs::read_dir(&second).unwrap().count(), 0);

    on_each(Links::Threads, 2, |comm| {
        let training =
            training!(&folder, loader(), loader()).with_metric_logger(logger(comm.rank()));
        let model = Opaque { inner: Classifier::new(false, 0.5) };
        let error = launch(training.data_parallel(&comm, &folder), model).error.unwrap();
        assert!(error.to_string().contains("on rank 0 only"), "{error}");
    });
    device().sync().unwrap();
}
