//! Training that outlives its ranks. Kill any of them, and watch the rest go on and take it back:
//!
//! ```sh
//! burn-ccl run -n 4 --max-restarts 100 -- elastic STEPS [FASHION_MNIST_FOLDER]
//! ```

#[path = "train/data.rs"]
mod data;
#[path = "train/model.rs"]
mod model;

use burn::optim::AdamConfig;
use burn_ccl::Communicator;
use burn_ccl::train::Elastic;
use rand::SeedableRng;
use rand::rngs::SmallRng;

use self::data::Data;
use self::model::Model;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const BATCH: usize = 256;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let steps: u64 = arguments.next().map_or(Ok(1000), |text| text.parse())?;
    let data =
        arguments.next().map_or_else(|| Ok(Data::generate()), |it| Data::load(it.as_ref()))?;

    let comm = Communicator::join(&Default::default())?;
    let device = comm.device("cpu")?.autodiff();
    let mut run = Elastic::new(comm, Model::new(&device), AdamConfig::new().init())?;
    let mut announced = None;
    while run.steps() < steps {
        // The batch and the rate follow from the step, so every rank has the same, however it came.
        let (step, rng) = (run.steps(), &mut SmallRng::seed_from_u64(run.steps()));
        let batch = rand::seq::index::sample(rng, data.train.len(), BATCH).into_vec();
        let rate = 2e-3 * (1.0 - step as f64 / steps as f64);
        run.step(rate, &batch, |model, own| model.loss(&data.train, own, &device))?;

        let comm = run.communicator();
        if announced.replace(comm.generation()) != Some(comm.generation()) {
            let (rank, size, process) = (comm.rank(), comm.size(), std::process::id());
            eprintln!("from step {}, process {process} is rank {rank} of {size}", run.steps());
        }
    }

    let (_, model) = run.finish()?;
    let right = model.count_right(&data.test, &Vec::from_iter(0..data.test.len()), &device);
    let accuracy = right.into_scalar::<f64>() / data.test.len() as f64;
    println!(
        "{}",
        serde_json::json!({ "accuracy": accuracy, "weights_hash": model.fingerprint() })
    );
    Ok(())
}
