//! Times training steps on a GPU, and prints a JSON line for each run.
//!
//! `gpu_training DEVICE MODEL THREADS RUN...`, under a launcher or alone. A run is one of:
//!
//! | Run | Steps |
//! |---|---|
//! | `alone` | Plain Burn on every rank, with no averaging |
//! | `waiting` | The same, but the host waits for the device after the backward pass: our floor |
//! | `parallel`, `overlap`, `serial` | `DataParallel`, by default and with overlap on and off |
//! | `kernels`, `kernels-alone` | Like `parallel` and `alone`, counting kernels |
//! | `learner`, `learner-alone` | The `Learner`, with and without `data_parallel` |
//! | `soak`, `soak-alone` | 1,000 steps of changing sizes, with the memory after each hundred |

mod learner;
mod models;
mod stopwatch;

use burn::module::Module;
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::Device;
use burn_ccl::train::DataParallel;
use burn_ccl::{CollectiveConfig, CollectiveError, Communicator};
use serde_json::json;

use self::models::Model;
use self::stopwatch::{SAMPLES, STEPS, Stopwatch};

type Result<T> = std::result::Result<T, CollectiveError>;

const MIB: f64 = (1 << 20) as f64;

fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let [device, model, threads, runs @ ..] = &words[..] else {
        panic!("usage: gpu_training DEVICE MODEL THREADS RUN...");
    };
    let config = CollectiveConfig::default().with_num_devices(threads.parse().expect("a number"));
    let rank = |comm: Communicator| {
        let device = comm.device(device)?.autodiff();
        runs.iter().try_for_each(|run| report(&comm, &device, model, run))
    };
    let ranks = Communicator::connect(&config)?;
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|comm| scope.spawn(|| rank(comm))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no rank panics"))
    })
}

fn report(comm: &Communicator, device: &Device, name: &str, run: &str) -> Result<()> {
    let model = Model::new(name, device);
    let gradients_mib = 4.0 * model.num_params() as f64 / MIB;
    let mut watch = Stopwatch::new(comm, device, run.starts_with("kernels"));
    let mut reserved_mib = Vec::new();
    match run {
        "learner" => watch = learner::fit(comm, model, watch)?,
        "learner-alone" => watch = learner::fit(&Communicator::threads(1)?[0], model, watch)?,
        _ => reserved_mib = own_loop(comm, device, model, run, &mut watch)?,
    }
    watch.wait_for_all();
    if comm.rank() == 0 {
        let line = json!({
            "model": name, "run": run, "ranks": comm.size(), "step_ms": watch.step_ms,
            "late_kernels": watch.late_kernels,
            "gradients_mib": gradients_mib.round(), "reserved_mib": reserved_mib,
        });
        println!("{line}");
    }
    Ok(())
}

/// Returns the memory that the process has taken from the device, after each hundred steps and at
/// the end.
fn own_loop(
    comm: &Communicator,
    device: &Device,
    model: Model,
    run: &str,
    watch: &mut Stopwatch,
) -> Result<Vec<f64>> {
    let (mut parallel, mut model) = if run.ends_with("alone") || run == "waiting" {
        (None, model)
    } else {
        let (parallel, model) = DataParallel::new(comm, model)?;
        let parallel = match run {
            "overlap" | "serial" => parallel.with_overlap(run == "overlap"),
            _ => parallel,
        };
        (Some(parallel), model)
    };
    let (mut optimizer, mut reserved) = (AdamConfig::new().init(), Vec::new());
    let is_soak = run.starts_with("soak");
    let steps = if is_soak { 1000 } else { STEPS };
    watch.begin_step();
    for step in 1..=steps {
        let samples = if is_soak { 1 + (step * step + comm.rank()) % 7 } else { SAMPLES };
        let loss = |model: &Model, ()| (model.losses(samples, device).mean(), samples);
        let gradients = match &mut parallel {
            Some(parallel) => parallel.step(&model, Some(()), loss)?.expect("all have samples"),
            None => GradientsParams::from_grads(loss(&model, ()).0.backward(), &model),
        };
        if run == "waiting" {
            watch.wait_for_all();
        }
        model = optimizer.step(1e-4, model, gradients);
        watch.begin_step();
        if step % 100 == 0 || step == steps {
            let usage = device.memory_pool_usage().expect("a GPU has a pool");
            reserved.push((usage.bytes_reserved as f64 / MIB).round());
        }
    }
    Ok(reserved)
}
