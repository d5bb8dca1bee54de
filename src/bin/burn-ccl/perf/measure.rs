//! The timing method: the median of several batches of calls.

use std::time::Instant;

use burn_ccl::{Communicator, ReduceOperation};

use super::options::Options;
use super::workload::Workload;
use crate::error::Result;

const BATCHES: usize = 7;
const BATCH_SECONDS: f64 = 0.03;
const MAX_ITERATIONS: f64 = 20_000.0;

#[derive(Clone, Copy)]
pub struct Measurement {
    /// Seconds for one call, combined over the ranks as `-a` asks.
    pub seconds: f64,
    /// The same on the slowest rank.
    pub slowest: f64,
    /// Wrong elements on all ranks together. `None` if nothing was checked.
    pub wrong: Option<u64>,
}

pub fn measure(
    workload: &mut dyn Workload,
    comm: &Communicator,
    options: &Options,
) -> Result<Measurement> {
    let mut wrong = [0];
    for round in 0..options.checks {
        workload.load(round)?;
        workload.call()?;
        wrong[0] += workload.count_wrong(round)? as u64;
    }
    comm.all_reduce(&mut wrong, ReduceOperation::Sum)?;

    workload.load(0)?;
    let mut batch = |iterations| batch(workload, comm, options, iterations);
    batch(options.warmup)?;
    let sizes: Vec<_> = match options.iters {
        Some(total) => {
            (0..BATCHES.min(total)).map(|index| (total - index).div_ceil(BATCHES)).collect()
        }
        None => {
            let iteration = batch(3)?[1] * options.aggregate as f64;
            vec![(BATCH_SECONDS / iteration).clamp(1.0, MAX_ITERATIONS) as usize; BATCHES]
        }
    };
    let mut times = sizes.into_iter().map(batch).collect::<Result<Vec<_>>>()?;
    let [seconds, slowest] = [0, 1].map(|column| {
        times.sort_by(|a, b| a[column].total_cmp(&b[column]));
        times[times.len() / 2][column]
    });
    Ok(Measurement { seconds, slowest, wrong: (options.checks > 0).then_some(wrong[0]) })
}

/// Times `iterations`. Returns the seconds for one call: combined as `-a` asks, then the greatest.
fn batch(
    workload: &mut dyn Workload,
    comm: &Communicator,
    options: &Options,
    iterations: usize,
) -> Result<[f64; 2]> {
    comm.barrier()?;
    let start = Instant::now();
    for _ in 0..iterations {
        (0..options.aggregate).try_for_each(|_| workload.call())?;
        if options.blocking == 1 {
            workload.finish()?;
            comm.barrier()?;
        }
    }
    workload.finish()?;
    let times = comm.all_gather_value(
        &(start.elapsed().as_secs_f64() / (iterations * options.aggregate).max(1) as f64),
    )?;
    let slowest = times.iter().copied().fold(0.0, f64::max);
    let chosen = match options.average {
        0 => times[0],
        1 => times.iter().sum::<f64>() / times.len() as f64,
        2 => times.iter().copied().fold(slowest, f64::min),
        _ => slowest,
    };
    Ok([chosen, slowest])
}
