//! Which samples the `Learner`'s ranks see, and how much each batch counts.

use std::sync::{Arc, Mutex};

use burn::data::dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::module::{Module, Param};
use burn::optim::SgdConfig;
use burn::tensor::{DType, Device, Tensor};
use burn::train::metric::LossMetric;
use burn::train::{
    InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ccl::Communicator;
use burn_ccl::train::{Distribute, Sharding, set_batch_weight};

use crate::harness::{Links, on_each};
use crate::with_burn::backend::device;
use crate::with_burn::learner::figure;
use crate::with_burn::models::{Unbatched, assert_agree, weights};

type Loader = Arc<dyn DataLoader<Vec<usize>>>;
type Builder = DataLoaderBuilder<usize, Vec<usize>>;

const SAMPLES: usize = 100;

/// Its loss is a weighted mean of `slope * (trained + frozen)`.
#[derive(Module, Debug)]
struct Line {
    trained: Param<Tensor<1>>,
    frozen: Param<Tensor<1>>,
    #[module(skip)]
    slope_and_weight: fn(usize) -> (f32, f32),
    #[module(skip)]
    target: fn(usize) -> f32,
    #[module(skip)]
    group: Option<Communicator>,
    #[module(skip)]
    seen: Arc<Mutex<Vec<usize>>>,
}

impl Line {
    fn new(dtype: DType, slope_and_weight: fn(usize) -> (f32, f32)) -> Self {
        let ones = || Param::from_tensor(Tensor::ones([1], (&device().autodiff(), dtype)));
        // As a mapper of the user's does it, which Burn forgets on loading.
        let frozen = ones().map(|tensor| tensor.set_require_grad(false));
        Self {
            trained: ones(),
            frozen,
            slope_and_weight,
            target: |sample| sample as f32,
            group: None,
            seen: Arc::default(),
        }
    }

    #[track_caller]
    fn assert_has_seen_each_sample_once(&self) {
        let mut seen = self.seen.lock().unwrap().clone();
        seen.sort_unstable();
        assert_eq!(seen, (0..SAMPLES).collect::<Vec<_>>());
    }

    fn plain() -> Self {
        Self::new(DType::F32, |sample| (sample as f32 / 100.0, 1.0))
    }
}

impl InferenceStep for Line {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, samples: Vec<usize>) -> RegressionOutput {
        let terms = || samples.iter().map(|&sample| (self.slope_and_weight)(sample));
        let weight: f32 = terms().map(|(_, weight)| weight).sum();
        set_batch_weight(weight.into());
        let slope = terms().map(|(slope, weight)| slope * weight).sum::<f32>() / weight;
        let loss = (self.trained.val() + self.frozen.val()).cast(DType::F32) * slope;
        let targets: Vec<_> = samples.iter().map(|&sample| (self.target)(sample)).collect();
        let targets = Tensor::<1>::from_data(&targets[..], &loss.device()).unsqueeze_dim(1);
        RegressionOutput::new(loss, targets.clone(), targets)
    }
}

impl TrainStep for Line {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, samples: Vec<usize>) -> TrainOutput<RegressionOutput> {
        self.seen.lock().unwrap().extend(&samples);
        let output = InferenceStep::step(self, samples);
        if let Some(group) = &self.group {
            group.differentiable().all_gather(output.loss.clone(), 0).unwrap();
        }
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

fn builder(batch: usize) -> Builder {
    DataLoaderBuilder::new(Unbatched).batch_size(batch)
}

fn data() -> InMemDataset<usize> {
    InMemDataset::new((0..SAMPLES).collect())
}

/// One epoch. Returns the weights and the logged training loss, or the error.
fn fit(
    comm: Option<&Communicator>,
    train: Loader,
    accumulation: usize,
    model: Line,
) -> Result<Vec<f32>, String> {
    let folder = tempfile::tempdir().unwrap();
    let valid = builder(1).build(InMemDataset::new(vec![1]));
    let mut training = SupervisedTraining::new(&folder, train, valid)
        .metric_train_numeric(LossMetric::new())
        .grads_accumulation(accumulation)
        .with_application_logger(None);
    if let Some(comm) = comm {
        training = training.data_parallel(comm, &folder);
    }
    let result = training.launch(Learner::new(model, SgdConfig::new().init(), 1.0 / 1024.0));
    if let Some(error) = result.error {
        return Err(error.to_string());
    }
    let is_logger = comm.is_none_or(|comm| comm.rank() == 0);
    let loss = is_logger.then(|| figure(folder.path(), "train", 1, "Loss") as f32);
    let loss = comm.map_or(loss, |comm| comm.broadcast_value(Some(&loss), 0).unwrap());
    Ok(weights(&result.model).into_iter().chain(loss).collect())
}

#[test]
fn each_sample_is_seen_once_however_the_loaders_differ() {
    let shared = builder(4).shuffle(1).build(data());
    let loaders: [&(dyn Fn(usize) -> Loader + Sync); 5] = [
        &|_| builder(4).shuffle(1).build(data()),
        &|rank| builder(4).shuffle(rank as u64).build(data()),
        &|rank| builder(4 + rank).build(data()),
        &|_| builder(4).shuffle(1).num_workers(3).build(data()),
        &|_| shared.clone(),
    ];
    for loader in loaders {
        let model = Line::plain();
        on_each(Links::Threads, 3, |comm| {
            fit(Some(&comm), loader(comm.rank()), 1, model.clone()).unwrap()
        });
        model.assert_has_seen_each_sample_once();
    }
}

#[test]
fn loaders_that_would_lose_samples_are_refused() {
    type Make = fn(Sharding, usize) -> Loader;
    let own_share: Make = |sharding, _| builder(4).build(sharding.dataset(&Arc::new(data()), 0));
    let peeked_at: Make = |sharding, rank| {
        let loader = sharding.build_loader(data(), |own| builder(4).build(own));
        (0..rank).for_each(|_| drop(loader.iter().next()));
        loader
    };
    for (make, words) in [(own_share, "other data than rank 0's"), (peeked_at, "epoch of rank 0")] {
        on_each(Links::Threads, 2, |comm| {
            let loader = make(Sharding::new(&comm, SAMPLES, 0).unwrap(), comm.rank());
            let error = fit(Some(&comm), loader, 1, Line::plain()).unwrap_err();
            assert!(error.contains(words), "{error}");
        });
    }
}

#[test]
fn batches_count_by_the_weight_that_the_model_gives_them() {
    // As with padding: some samples have many tokens, and some batches of a rank have none.
    let line = || {
        Line::new(DType::F32, |sample| {
            let tokens = if sample / 4 % 5 == 3 { 0 } else { 1 + sample * sample % 9 };
            (sample as f32, tokens as f32)
        })
    };
    let expected = fit(None, builder(12).build(data()), 2, line()).unwrap();
    assert_eq!(expected[1], 1.0);
    let ranks = on_each(Links::Threads, 3, |comm| {
        fit(Some(&comm), builder(4).build(data()), 2, line()).unwrap()
    });
    assert_agree(&ranks, &expected, 1e-4);
}

#[test]
fn one_ranks_sum_of_f16_gradients_may_be_more_than_f16_holds() {
    if !device().supports_dtype(DType::F16) {
        return;
    }
    let line = || Line::new(DType::F16, |sample| (if sample % 4 == 0 { 4096.0 } else { 0.0 }, 1.0));
    let expected = fit(None, builder(4).build(data()), 25, line()).unwrap();
    assert_eq!(expected[0], -24.0);
    let ranks = on_each(Links::Threads, 4, |comm| {
        fit(Some(&comm), builder(1).build(data()), 25, line()).unwrap()
    });
    assert_agree(&ranks, &expected, 1e-2);
}

#[test]
fn a_model_that_calls_collectives_has_a_batch_on_every_rank() {
    // Taking turns at 25 batches, or at one, would leave rank 1 without a last one.
    for (batch, has_own_group) in [(4, false), (4, true), (SAMPLES, false)] {
        on_each(Links::Threads, 2, |comm| {
            let group = if has_own_group { comm.split(0, 0).unwrap() } else { comm.clone() };
            let model = Line { group: Some(group), ..Line::plain() };
            let weights = fit(Some(&comm), builder(batch).build(data()), 1, model).unwrap();
            assert!(weights[0] < 1.0);
        });
    }
}

#[test]
fn targets_that_tell_nothing_are_not_taken_for_one_order() {
    let shared = builder(4).shuffle(1).build(data());
    let model = Line { target: |_| 0.0, ..Line::plain() };
    on_each(Links::Threads, 3, |comm| fit(Some(&comm), shared.clone(), 1, model.clone()).unwrap());
    model.assert_has_seen_each_sample_once();
}

#[test]
fn random_targets_and_batches_of_one_fixed_size_train_as_in_one_process() {
    struct Fixed;

    impl Batcher<usize, Vec<usize>> for Fixed {
        fn batch(&self, samples: Vec<usize>, device: &Device) -> Vec<usize> {
            assert!(samples.len().is_multiple_of(25) && device.is_autodiff());
            samples
        }
    }

    let line = || Line { target: |_| f32::from(rand::random::<u8>()), ..Line::plain() };
    let loader = |batch| DataLoaderBuilder::new(Fixed).batch_size(batch).shuffle(5).build(data());
    let expected = fit(None, loader(50), 1, line()).unwrap();
    let ranks = on_each(Links::Threads, 2, |comm| fit(Some(&comm), loader(25), 1, line()).unwrap());
    assert_agree(&ranks, &expected, 1e-6);
}
