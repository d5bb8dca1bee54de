//! `burn-ccl perf`: times and checks a collective.

mod case;
mod check;
mod measure;
mod options;
mod plot;
mod report;
mod slices;
#[cfg_attr(not(feature = "burn"), path = "no_tensors.rs")]
mod tensors;
mod workload;

use std::io::{self, Write};

use burn_ccl::{Communicator, Handle};
use half::{bf16, f16};

use self::case::Case;
pub use self::options::Options;
use self::options::{DataTypeChoice, name};
use self::report::Row;
use self::tensors::{TensorDevice, TensorSample};
use self::workload::Setup;
use crate::error::Result;

pub fn main(options: Options) -> Result<()> {
    options.sizes()?;
    let mut ranks = Communicator::connect(&options.config()?)?.into_iter();
    let threads = (0..options.threads).map(|_| {
        let (ranks, options) =
            (Vec::from_iter(ranks.by_ref().take(options.ranks_per_thread)), options.clone());
        std::thread::Builder::new().spawn(move || run_ranks(ranks, options))
    });
    let threads = threads.collect::<io::Result<Vec<_>>>()?;
    let outcomes: Vec<_> = threads
        .into_iter()
        .map(|thread| thread.join().unwrap_or(Err("a rank panicked".into())))
        .collect();
    outcomes.into_iter().collect()
}

/// Runs the first rank on this thread, and any others as non-blocking calls.
fn run_ranks(mut ranks: Vec<Communicator>, options: Options) -> Result<()> {
    let start = |comm: Communicator| {
        let options = options.clone();
        comm.start(move |comm| Ok(sweep(comm, &options)))
    };
    let others: Vec<_> = ranks.drain(1..).map(start).collect();
    sweep(&ranks.remove(0), &options)?;
    others.into_iter().map(Handle::wait).try_for_each(|outcome| outcome?)
}

/// Measures every row of the table on one rank. Rank 0 prints them.
fn sweep(comm: &Communicator, options: &Options) -> Result<()> {
    let (rank, size, benchmark) = (comm.rank(), comm.size(), options.benchmark);
    let (timed, roots) = match options.plan()? {
        Some((plan, root)) => (comm.executor(&plan)?, vec![root]),
        None => (comm.clone(), options.roots(size)?),
    };
    let sizes = options.sizes()?;
    let mut out: Box<dyn Write> =
        if rank == 0 { Box::new(io::stdout()) } else { Box::new(io::sink()) };
    let title = format!(
        "{} of {}, {size} ranks",
        name(benchmark),
        options.device().map_or("slices".into(), |device| format!("{device} tensors"))
    );
    if !options.json {
        report::write_header(&mut out, &title)?;
    }

    let device = options.device().map(|name| TensorDevice::open(comm, name)).transpose()?;
    let (mut rows, data_types) = (Vec::new(), options.data_types());
    for &data_type in &data_types {
        let (is_supported, measure_row) = dispatch(data_type);
        let is_supported_here = device.as_ref().is_none_or(is_supported);
        if comm.all_gather_value(&is_supported_here)?.contains(&false) {
            match data_types.len() {
                1 => return Err(format!("the device has no {}", name(data_type)).into()),
                _ => continue,
            }
        }
        for (op_name, op) in options.operators() {
            for (&root, &bytes) in
                roots.iter().flat_map(|root| sizes.iter().map(move |bytes| (root, bytes)))
            {
                let case = Case { benchmark, count: 0, op, root, rank, size };
                let mut row = Row {
                    case,
                    bytes,
                    data_type: name(data_type),
                    op: op_name.clone(),
                    route: None,
                    measurements: [None; 2],
                };
                measure_row(&mut row, [comm, &timed], device.as_ref(), options)?;
                row.route = timed.route();
                if options.json {
                    row.write_json(&mut out)?
                } else {
                    row.write_line(&mut out)?
                }
                rows.push(row);
            }
        }
    }

    let wrong = rows.iter().filter_map(Row::wrong).sum();
    if !options.json {
        report::write_footer(&mut out, &rows, wrong)?;
    }
    if let Some(path) = options.plot.as_ref().filter(|_| rank == 0) {
        std::fs::write(path, plot::draw(&rows, &title)?)
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    if wrong == 0 { Ok(()) } else { Err(format!("{wrong} elements were wrong").into()) }
}

type IsSupported = fn(&TensorDevice) -> bool;
type MeasureRow = fn(&mut Row, [&Communicator; 2], Option<&TensorDevice>, &Options) -> Result<()>;

/// The generic functions, instantiated for `data_type`.
fn dispatch(data_type: DataTypeChoice) -> (IsSupported, MeasureRow) {
    fn of<T: TensorSample>() -> (IsSupported, MeasureRow) {
        (TensorDevice::supports::<T>, measure_row::<T>)
    }
    match data_type {
        DataTypeChoice::Int8 => of::<i8>(),
        DataTypeChoice::Uint8 => of::<u8>(),
        DataTypeChoice::Int16 => of::<i16>(),
        DataTypeChoice::Uint16 => of::<u16>(),
        DataTypeChoice::Int32 => of::<i32>(),
        DataTypeChoice::Uint32 => of::<u32>(),
        DataTypeChoice::Int64 => of::<i64>(),
        DataTypeChoice::Uint64 => of::<u64>(),
        DataTypeChoice::Half => of::<f16>(),
        DataTypeChoice::Bfloat16 => of::<bf16>(),
        DataTypeChoice::Double => of::<f64>(),
        DataTypeChoice::Float | DataTypeChoice::All => of::<f32>(),
    }
}

/// Rounds the row's size down to whole elements and blocks, and measures it. `timed` makes the
/// calls that are timed, and `comm` all others.
fn measure_row<T: TensorSample>(
    row: &mut Row,
    [comm, timed]: [&Communicator; 2],
    device: Option<&TensorDevice>,
    options: &Options,
) -> Result<()> {
    let blocks = if options.benchmark.has_blocks() { comm.size() } else { 1 };
    row.case.count = row.bytes / size_of::<T>() / blocks * blocks;
    row.bytes = row.case.count * size_of::<T>();
    for in_place in [false, true] {
        if !options.json || in_place == options.benchmark.is_usually_in_place() {
            let setup = Setup { comm: timed, case: row.case, in_place, shared: options.shared > 0 };
            let workload = match device {
                Some(device) => device.workload::<T>(setup),
                None => slices::workload::<T>(setup)?,
            };
            if let Some(mut workload) = workload {
                row.measurements[usize::from(in_place)] =
                    Some(measure::measure(&mut *workload, comm, options)?);
            }
        }
    }
    Ok(())
}
