//! Data-parallel training: each rank learns from its share of every batch, and all average their
//! gradients.
//!
//! On its own this starts two ranks as threads. Under a launcher it is one rank:
//!
//! ```sh
//! burn-ccl run -n 2 -- train --data /usr/share/datasets/fashion-mnist --epochs 3
//! ```

mod data;
mod model;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use burn::optim::AdamConfig;

use burn_ccl::train::{DataParallel, Sharding};
use burn_ccl::{Communicator, ReduceOperation};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use self::data::Data;
use self::model::Model;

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
    epochs: usize,
    /// cpu, or a GPU backend of this build such as cuda or vulkan
    #[arg(long, default_value = "cpu")]
    device: String,
    /// End with one JSON line on each rank
    #[arg(long)]
    json: bool,
}

fn train(comm: Communicator, data: &Data, options: &Options) -> Result<()> {
    let device = comm.device(&options.device)?.autodiff();
    let (mut parallel, mut model) = DataParallel::new(&comm, Model::new(&device))?;
    let sharding = Sharding::new(&comm, data.train.len(), 0)?;
    let mut optimizer = AdamConfig::new().init();
    let loss = |model: &Model, indices: &[usize]| {
        (model.loss(&data.train, indices, &device), indices.len())
    };

    let steps = (options.epochs * data.train.len().div_ceil(BATCH * comm.size())) as u64;
    let bar = if comm.rank() == 0 { ProgressBar::new(steps) } else { ProgressBar::hidden() };
    bar.set_style(ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} steps, {eta} left")?);
    let start = Instant::now();
    for epoch in 1..=options.epochs {
        bar.set_message(format!("epoch {epoch}"));
        let indices = sharding.indices(epoch);
        let mut batches = indices.chunks(BATCH);
        while let Some(gradients) = parallel.step(&model, batches.next(), loss)? {
            model = optimizer.step(LEARNING_RATE, model, gradients);
            bar.inc(1);
        }
    }
    device.sync()?;
    bar.finish();
    let samples_per_s = (options.epochs * data.train.len()) as f64 / start.elapsed().as_secs_f64();

    let share = Vec::from_iter((comm.rank()..data.test.len()).step_by(comm.size()));
    let right =
        comm.all_reduce(model.count_right(&data.test, &share, &device), ReduceOperation::Sum)?;
    let accuracy = right.into_scalar::<f64>() / data.test.len() as f64;
    let (rank, hash) = (comm.rank(), model.fingerprint());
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

fn run(options: &Options) -> Result<()> {
    let data = options.data.as_deref().map_or_else(|| Ok(Data::generate()), Data::load)?;
    let comm = Communicator::from_env()?;
    if comm.size() > 1 || std::env::var_os("BURN_CCL_RANK").is_some() {
        return train(comm, &data, options);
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
