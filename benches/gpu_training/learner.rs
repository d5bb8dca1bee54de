//! The steps under burn-train's `Learner`.

use std::cell::RefCell;
use std::sync::Arc;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::optim::AdamConfig;
use burn::tensor::Device;
use burn::train::metric::LossMetric;
use burn::train::{
    InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ccl::train::{Distribute, Sharding};
use burn_ccl::{CollectiveError, Communicator};

use super::models::Model;
use super::stopwatch::{SAMPLES, STEPS, Stopwatch};

thread_local! {
    /// A step gets nothing but its batch.
    static STOPWATCH: RefCell<Option<Stopwatch>> = const { RefCell::new(None) };
}

#[derive(Clone, Debug)]
pub struct Batch(usize, Device);

struct Count;

impl Batcher<(), Batch> for Count {
    fn batch(&self, items: Vec<()>, device: &Device) -> Batch {
        Batch(items.len(), device.clone())
    }
}

impl InferenceStep for Model {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, Batch(samples, device): Batch) -> RegressionOutput {
        let losses = self.losses(samples, &device);
        RegressionOutput::new(losses.clone().mean(), losses.clone(), losses.zeros_like())
    }
}

impl TrainStep for Model {
    type Input = Batch;
    type Output = RegressionOutput;

    fn step(&self, Batch(samples, device): Batch) -> TrainOutput<RegressionOutput> {
        STOPWATCH.with_borrow_mut(|watch| watch.as_mut().expect("it is running").begin_step());
        let output = InferenceStep::step(self, Batch(samples, device.autodiff()));
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// With a group of one, this is Burn's own loop.
pub fn fit(
    group: &Communicator,
    model: Model,
    watch: Stopwatch,
) -> Result<Stopwatch, CollectiveError> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let builder = || DataLoaderBuilder::new(Count).batch_size(SAMPLES);
    let samples = (STEPS + 1) * SAMPLES * group.size();
    let training = Sharding::new(group, samples, 0)?
        .build_loader(InMemDataset::new(vec![(); samples]), |own| builder().build(own));
    let validation = builder().build(InMemDataset::new(vec![(); SAMPLES]));
    STOPWATCH.set(Some(watch));
    let result = SupervisedTraining::new(&folder, Arc::clone(&training), validation)
        .metric_train_numeric(LossMetric::new())
        .with_application_logger(None)
        .num_epochs(1)
        .data_parallel(group, &folder)
        .launch(Learner::new(model, AdamConfig::new().init(), 1e-4));
    assert!(result.error.is_none(), "{:?}", result.error);
    Ok(STOPWATCH.take().expect("it is running"))
}
