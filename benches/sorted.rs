//! Trains a CNN with batch normalisation under the `Learner`, on Fashion-MNIST sorted by class.
//!
//! `sorted DATA_FOLDER LOG_FOLDER [build_loader]`, under a launcher. Alone, it is plain Burn. Rank 0
//! prints each validation metric as it was logged, and as it comes out for the final weights.

#[expect(dead_code, reason = "the generated data is for the examples")]
#[path = "../examples/train/data.rs"]
mod data;

use std::path::Path;
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder, Progress, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::optim::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::optim::momentum::MomentumConfig;
use burn::tensor::{Device, Int, Tensor, activation::relu};
use burn::train::logger::{FileMetricLogger, MetricLogger};
use burn::train::metric::store::Split;
use burn::train::metric::{
    AccuracyMetric, Adaptor, AurocMetric, ClassReduction, FBetaScoreMetric, LossMetric, Metric,
    MetricMetadata, Numeric,
};
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ccl::Communicator;
use burn_ccl::train::{Distribute, Sharding};

use self::data::{CLASSES, Data, Images};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Batch = (Tensor<2>, Tensor<1, Int>);

/// Of all ranks together.
const BATCH: usize = 128;
const EPOCHS: usize = 2;

#[derive(Module, Debug)]
struct Cnn {
    blocks: Vec<(Conv2d, BatchNorm)>,
    output: Linear,
}

impl Cnn {
    fn new(device: &Device) -> Self {
        let block = |channels: [usize; 2]| {
            let convolution = Conv2dConfig::new(channels, [3, 3]).with_stride([2, 2]).init(device);
            (convolution, BatchNormConfig::new(channels[1]).init(device))
        };
        let output = LinearConfig::new(32 * 6 * 6, CLASSES).init(device);
        Self { blocks: vec![block([1, 16]), block([16, 32])], output }
    }
}

impl InferenceStep for Cnn {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, (pixels, labels): Batch) -> ClassificationOutput {
        let mut maps: Tensor<4> = pixels.reshape([-1, 1, 28, 28]);
        for (convolution, norm) in &self.blocks {
            maps = relu(norm.forward(convolution.forward(maps)));
        }
        let logits: Tensor<2> = self.output.forward(maps.flatten(1, 3));
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(loss.forward(logits.clone(), labels.clone()), logits, labels)
    }
}

impl TrainStep for Cnn {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = InferenceStep::step(self, batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl Batcher<usize, Batch> for Images {
    fn batch(&self, indices: Vec<usize>, device: &Device) -> Batch {
        Images::batch(self, &indices, device)
    }
}

fn sorted_by_class(images: &Images) -> InMemDataset<usize> {
    let mut indices: Vec<_> = (0..images.len()).collect();
    let labels: Vec<i32> = images.batch(&indices, &Device::flex()).1.into_data().iter().collect();
    indices.sort_by_key(|&index| labels[index]);
    InMemDataset::new(indices)
}

fn compare<M: Metric + Numeric>(
    mut metric: M,
    outputs: &[ClassificationOutput],
    logs: &Path,
) -> Result<()>
where
    ClassificationOutput: Adaptor<M::Input>,
{
    let metadata =
        MetricMetadata { progress: Progress::new(0, 0, None), iteration: None, lr: None };
    for output in outputs {
        metric.update(&output.adapt(), &metadata)?;
    }
    metric.compute()?;
    let lines = FileMetricLogger::new(logs).read_numeric(&metric.name(), EPOCHS, &Split::Valid)?;
    let logged = lines.last().ok_or("nothing was logged")?.current();
    println!("{}: logged {logged}, computed {}", metric.name(), metric.final_value().current());
    Ok(())
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [folder, logs, way @ ..] = &words[..] else {
        eprintln!("usage: sorted DATA_FOLDER LOG_FOLDER [build_loader]");
        return Ok(());
    };
    let (comm, Data { train, test }) = (Communicator::from_env()?, Data::load(folder.as_ref())?);
    let device = comm.device("cpu")?.autodiff();
    device.seed(42);

    let (samples, order) = (train.len(), sorted_by_class(&train));
    let builder = DataLoaderBuilder::new(train).batch_size(BATCH / comm.size());
    let train = match way {
        [] => builder.shuffle(42).build(order),
        _ => Sharding::new(&comm, samples, 42)?
            .build_loader(order, |own| builder.num_workers(2).build(own)),
    };
    let order = sorted_by_class(&test);
    let valid: Arc<dyn DataLoader<Batch>> =
        DataLoaderBuilder::new(test).batch_size(256).build(order);

    let auroc = || AurocMetric::multiclass(ClassReduction::Macro);
    let f1 = || FBetaScoreMetric::multiclass(1.0, 1, ClassReduction::Macro);
    let training = SupervisedTraining::new(logs, train, valid.clone())
        .metrics((LossMetric::new(), AccuracyMetric::new(), auroc(), f1()))
        .num_epochs(EPOCHS)
        .data_parallel(&comm, logs);
    let optimizer = SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init();
    let schedule = LinearLrSchedulerConfig::new(0.03, 0.0, EPOCHS * samples / BATCH).init()?;
    let result = training.launch(Learner::new(Cnn::new(&device), optimizer, schedule));
    if let Some(error) = result.error {
        return Err(error.into());
    }
    if comm.rank() > 0 {
        return Ok(());
    }

    let infer = |batch| InferenceStep::step(&result.model, batch);
    let outputs = valid.iter().map(|batch| Ok(infer(batch?))).collect::<Result<Vec<_>>>()?;
    compare(LossMetric::new(), &outputs, logs.as_ref())?;
    compare(AccuracyMetric::new(), &outputs, logs.as_ref())?;
    compare(auroc(), &outputs, logs.as_ref())?;
    compare(f1(), &outputs, logs.as_ref())
}
