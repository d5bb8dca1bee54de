//! Times a training step with and without averaging, and prints one JSON line.
//!
//! `training LAYERS WIDTH BATCH [overlap|serial]`, under a launcher. The two kinds of step take
//! turns, and each figure is the median over the steps of the slowest rank's time.

use std::time::Instant;

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use burn_ccl::train::DataParallel;
use burn_ccl::{CollectiveError, Communicator, ReduceOperation};

const STEPS: usize = 25;
/// One in which the replicas are compared, as they later are in every hundredth.
const CHECKED_STEP: usize = 9;

#[derive(Module, Debug)]
struct Stack {
    layers: Vec<Linear>,
}

/// The most memory that this process has had, where the system says.
fn peak_mib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse().ok());
    kib.unwrap_or(0.0) / 1024.0
}

fn main() -> Result<(), CollectiveError> {
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let number =
        |at: usize, default| words.get(at).map_or(default, |word| word.parse().expect("a number"));
    let (layers, width, batch) = (number(0, 250), number(1, 32), number(2, 8));

    let comm = Communicator::from_env()?;
    let device = comm.device("cpu")?.autodiff();
    let model = Stack {
        layers: (0..layers).map(|_| LinearConfig::new(width, width).init(&device)).collect(),
    };
    let (mut parallel, model) = DataParallel::new(&comm, model)?;
    if let Some(mode) = words.get(3) {
        parallel = parallel.with_overlap(mode == "overlap");
    }
    let loss = |model: &Stack, ()| {
        let input = Tensor::<2>::ones([batch, width], &device);
        (model.layers.iter().fold(input, |input, layer| layer.forward(input).tanh()).mean(), batch)
    };
    let alone = || {
        let (loss, start) = (loss(&model, ()).0, Instant::now());
        (GradientsParams::from_grads(loss.backward(), &model), start.elapsed())
    };
    (0..3).for_each(|_| drop(alone()));
    let peak_alone = peak_mib();

    let mut times = [(); 3].map(|()| Vec::new());
    for _ in 0..STEPS {
        comm.barrier()?;
        let start = Instant::now();
        let backward = alone().1;
        let local = start.elapsed();
        comm.barrier()?;
        let start = Instant::now();
        parallel.step(&model, Some(()), loss)?;
        let mut step = [backward, local, start.elapsed()].map(|time| time.as_secs_f64() * 1e3);
        comm.all_reduce(&mut step, ReduceOperation::Max)?;
        times.iter_mut().zip(step).for_each(|(times, time)| times.push(time));
    }
    let checked = times[2][CHECKED_STEP];
    let [backward, local, synced] =
        times.map(|mut times| *times.select_nth_unstable_by(STEPS / 2, f64::total_cmp).1);
    if comm.rank() == 0 {
        let (gradients, extra) =
            ((4 * model.num_params()) as f64 / f64::from(1 << 20), peak_mib() - peak_alone);
        let line = serde_json::json!({
            "backward_ms": backward, "local_ms": local, "synced_ms": synced, "checked_ms": checked,
            "gradients_mib": gradients, "extra_mib": extra,
        });
        println!("{line}");
    }
    Ok(())
}
