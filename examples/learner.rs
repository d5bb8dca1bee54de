//! A burn-train program on any number of ranks. Only the line with `data_parallel` is new.
//!
//! ```sh
//! burn-ccl run -n 2 -- learner DIRECTORY [EPOCH_TO_RESUME_FROM]
//! ```

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::InMemDataset;
use burn::module::Module;
use burn::nn::loss::{MseLoss, Reduction};
use burn::nn::{Linear, LinearConfig};
use burn::optim::AdamConfig;
use burn::tensor::{Device, Tensor};
use burn::train::metric::LossMetric;
use burn::train::{
    InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ccl::Communicator;
use burn_ccl::train::Distribute;

#[derive(Module, Debug)]
struct Model {
    hidden: Linear,
    output: Linear,
}

impl InferenceStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, angles: Tensor<2>) -> RegressionOutput {
        let (guess, truth) =
            (self.output.forward(self.hidden.forward(angles.clone()).tanh()), angles.sin());
        RegressionOutput::new(
            MseLoss::new().forward(guess.clone(), truth.clone(), Reduction::Mean),
            guess,
            truth,
        )
    }
}

impl TrainStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, angles: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, angles);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

struct Column;

impl Batcher<f32, Tensor<2>> for Column {
    fn batch(&self, angles: Vec<f32>, device: &Device) -> Tensor<2> {
        Tensor::<1>::from_data(&angles[..], device).unsqueeze_dim(1)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let directory = arguments.next().ok_or("usage: learner DIRECTORY [EPOCH_TO_RESUME_FROM]")?;
    let comm = Communicator::from_env()?;
    let device = comm.device("cpu")?.autodiff();

    let loader = |samples: u16| {
        let angles = (0..samples).map(|index| 6.0 * f32::from(index) / f32::from(samples) - 3.0);
        DataLoaderBuilder::new(Column)
            .batch_size(64)
            .shuffle(7)
            .build(InMemDataset::new(angles.collect()))
    };
    let model = Model {
        hidden: LinearConfig::new(1, 32).init(&device),
        output: LinearConfig::new(32, 1).init(&device),
    };
    let mut training = SupervisedTraining::new(&directory, loader(4000), loader(501))
        .metric_train_numeric(LossMetric::new())
        .metric_valid_numeric(LossMetric::new())
        .with_default_checkpointers()
        .num_epochs(6)
        .summary();
    if let Some(epoch) = arguments.next() {
        training = training.checkpoint(epoch.parse()?);
    }
    let result = training.data_parallel(&comm, &directory).launch(Learner::new(
        model,
        AdamConfig::new().init(),
        2e-2,
    ));
    result.error.map_or(Ok(()), |error| Err(error.into()))
}
