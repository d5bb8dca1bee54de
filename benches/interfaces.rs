//! Times the all-reduce interfaces that `burn-ccl perf` does not, by its method, and prints a JSON
//! line for each size.
//!
//! `interfaces peer|handle|bf16-wire|fused-tensors|fused-slices THREADS BYTES...`. The fused calls
//! cut the size into pieces of 4 KiB. Under a launcher, each process has THREADS ranks.

use std::time::Instant;

use burn::backend::{Flex, ops::FloatTensorOps};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_ccl::{CollectiveConfig, CollectiveError, Communicator, PeerId, ReduceOperation};

type Result<T> = std::result::Result<T, CollectiveError>;

const PIECE: usize = 1024;
const SUM: ReduceOperation = ReduceOperation::Sum;

/// `call` takes the data and gives it back. `comm` only paces the batches.
fn time<T>(
    comm: &Communicator,
    bytes: usize,
    data: T,
    call: impl Fn(T) -> Result<T>,
) -> Result<()> {
    let mut data = Some(data);
    let mut batch = |calls: usize| {
        comm.barrier()?;
        let start = Instant::now();
        data = Some((0..calls).try_fold(data.take().expect("put back"), |data, _| call(data))?);
        let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
        comm.all_reduce(&mut seconds, ReduceOperation::Max).map(|()| seconds[0])
    };
    batch(2)?;
    let calls = (0.03 / batch(3)?).clamp(1.0, 20_000.0) as usize;
    let mut times = (0..7).map(|_| batch(calls)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    if comm.rank() == 0 {
        println!(r#"{{"bytes": {bytes}, "time_us": {:.3}}}"#, times[3] * 1e6);
    }
    Ok(())
}

fn rank(
    comm: Communicator,
    interface: &str,
    config: CollectiveConfig,
    sizes: &[usize],
) -> Result<()> {
    let id = PeerId::from(comm.rank());
    if interface == "peer" {
        burn_ccl::register::<Flex>(id, Default::default(), config)?;
    }
    for &bytes in sizes {
        let (count, pieces) = (bytes / 4, 0..bytes / 4 / PIECE);
        match interface {
            "peer" => {
                let tensor = Flex::float_from_data(
                    TensorData::new(vec![1f32; count], [count]),
                    &Default::default(),
                );
                time(&comm, bytes, tensor, |tensor| burn_ccl::all_reduce::<Flex>(id, tensor, SUM))?;
            }
            "handle" => time(&comm, bytes, vec![1f32; count], |mut values| {
                comm.start(move |comm| comm.all_reduce(&mut values, SUM).map(|()| values)).wait()
            })?,
            "bf16-wire" => {
                time(&comm, bytes, Tensor::<1>::ones([count], &Device::flex()), |tensor| {
                    Ok(comm.all_reduce(tensor.cast(DType::BF16), SUM)?.cast(DType::F32))
                })?
            }
            "fused-tensors" => {
                let tensors = pieces.map(|_| Tensor::<1>::ones([PIECE], &Device::flex())).collect();
                time(&comm, bytes, tensors, |tensors| comm.all_reduce_many(tensors, SUM))?;
            }
            "fused-slices" => {
                time(&comm, bytes, vec![vec![1f32; PIECE]; pieces.len()], |mut slices| {
                    comm.all_reduce_many_slices(&mut slices, SUM).map(|()| slices)
                })?
            }
            _ => panic!("unknown interface: {interface}"),
        }
    }
    if interface == "peer" { burn_ccl::finish_collective::<Flex>(id) } else { Ok(()) }
}

fn main() -> Result<()> {
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    let interface = words.next().unwrap_or("peer".into());
    let mut numbers: Vec<usize> = words.map(|word| word.parse().expect("a number")).collect();
    if numbers.is_empty() {
        numbers = vec![2, 4 << 10, 1 << 20];
    }
    let config = CollectiveConfig::default().with_num_devices(numbers[0]);
    let ranks = Communicator::connect(&config)?;
    std::thread::scope(|scope| {
        let start = |comm| scope.spawn(|| rank(comm, &interface, config.clone(), &numbers[1..]));
        Vec::from_iter(ranks.into_iter().map(start))
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}
