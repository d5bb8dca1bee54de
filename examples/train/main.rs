//! Data-parallel training: each rank learns from its share of every batch, and all average their
//! gradients.
//!
//! On its own this starts two ranks as threads. Under a launcher it is one rank:
//!
//! ```sh
//! burn-ccl run -n 2 -- train --data /usr/share/datasets/fashion-mnist --epochs 3
//! ```

mod data;

use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::{Device, Tensor, activation::relu};
use burn_ccl::{Communicator, ReduceOperation};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use rand::{SeedableRng, rngs::SmallRng, seq::SliceRandom};

use self::data::{CLASSES, Data, PIXELS};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const BATCH: usize = 64;
const LEARNING_RATE: f64 = 1e-3;

/// Trains a small classifier on several ranks.
#[derive(Parser)]
struct Options {
    /// A folder with Fashion-MNIST's gzipped IDX files [default: generated data]
    #[arg(long)]
    data: Option<PathBuf>,
    /// Passes over the training set
    #[arg(long, default_value_t = 3)]
    epochs: u64,
    /// End with one JSON line on each rank
    #[arg(long)]
    json: bool,
}

#[derive(Module, Debug)]
struct Model {
    hidden: Linear,
    output: Linear,
}

impl Model {
    fn new(device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(PIXELS, 256).init(device),
            output: LinearConfig::new(256, CLASSES).init(device),
        }
    }

    fn forward(&self, images: Tensor<2>) -> Tensor<2> {
        self.output.forward(relu(self.hidden.forward(images)))
    }
}

fn train(comm: Communicator, data: &Data, options: &Options) -> Result<()> {
    let device = Device::flex().autodiff();
    let mut model = Model::new(&device).map(&mut FromRankZero(&comm));
    let mut optimizer = AdamConfig::new().init();
    let loss = CrossEntropyLossConfig::new().init(&device);

    let steps = data.train.len() / (BATCH * comm.size());
    let bar = if comm.rank() == 0 {
        ProgressBar::new(options.epochs * steps as u64)
    } else {
        ProgressBar::hidden()
    };
    bar.set_style(ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} steps, {eta} left")?);
    let start = Instant::now();
    for epoch in 1..=options.epochs {
        bar.set_message(format!("epoch {epoch}"));
        let mut order = Vec::from_iter(0..data.train.len());
        order.shuffle(&mut SmallRng::seed_from_u64(epoch));
        for indices in order.chunks(BATCH).skip(comm.rank()).step_by(comm.size()).take(steps) {
            let (images, labels) = data.train.batch(indices, &device);
            let gradients = loss.forward(model.forward(images), labels).backward();
            let mut average = Average(&comm, GradientsParams::from_grads(gradients, &model));
            model.visit(&mut average);
            model = optimizer.step(LEARNING_RATE, model, average.1);
            bar.inc(1);
        }
    }
    bar.finish();
    let samples_per_s = (options.epochs as usize * steps * BATCH * comm.size()) as f64
        / start.elapsed().as_secs_f64();

    let share = Vec::from_iter((comm.rank()..data.test.len()).step_by(comm.size()));
    let (images, labels) = data.test.batch(&share, &device.inner());
    let right = model.valid().forward(images).argmax(1).flatten(0, 1).equal(labels).int().sum();
    let accuracy =
        comm.all_reduce(right, ReduceOperation::Sum)?.into_scalar::<f64>() / data.test.len() as f64;

    let mut weights = Fingerprint::default();
    model.visit(&mut weights);
    let (rank, hash) = (comm.rank(), format!("{:016x}", weights.0.finish()));
    if options.json {
        println!(
            "{}",
            serde_json::json!({ "rank": rank, "accuracy": accuracy, "weights_hash": hash, "samples_per_s": samples_per_s })
        );
    } else {
        println!(
            "rank {rank}: {:.1}% right, weights {hash}, {samples_per_s:.0} samples/s",
            accuracy * 100.0
        );
    }
    Ok(())
}

struct FromRankZero<'a>(&'a Communicator);

impl ModuleMapper for FromRankZero<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|weights| self.0.broadcast(weights, 0).expect("broadcast failed").require_grad())
    }
}

struct Average<'a>(&'a Communicator, GradientsParams);

impl ModuleVisitor for Average<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let gradient = self.1.remove::<D>(param.id).expect("every parameter is used");
        self.1.register(
            param.id,
            self.0.all_reduce(gradient, ReduceOperation::Mean).expect("all-reduce failed"),
        );
    }
}

#[derive(Default)]
struct Fingerprint(DefaultHasher);

impl ModuleVisitor for Fingerprint {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.write(param.val().into_data().as_bytes());
    }
}

fn run(options: &Options) -> Result<()> {
    let data = options.data.as_deref().map_or_else(|| Ok(Data::generate()), Data::load)?;
    if std::env::var_os("BURN_CCL_RANK").is_some() {
        return train(Communicator::from_env()?, &data, options);
    }
    let ranks = Communicator::threads(2)?;
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(
            ranks.into_iter().map(|comm| scope.spawn(|| train(comm, &data, options))),
        );
        threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(
        |error| {
            eprintln!("train: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
