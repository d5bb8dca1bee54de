//! On a GPU, gradients are views of buckets that last from step to step. On the CPU these hold too.

use burn::module::{Module, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_ccl::Communicator;
use burn_ccl::train::DataParallel;

use crate::harness::{Links, on_each};
use crate::with_burn::backend::device;

/// Around a view's alignment, and a long one.
const LENGTHS: [usize; 5] = [1, 127, 128, 129, 300_001];

#[derive(Module, Debug)]
struct Vectors {
    all: Vec<Param<Tensor<1>>>,
}

/// Small whole numbers, which every float type holds.
fn pattern(length: usize, scale: usize) -> Vec<f32> {
    (0..length).map(|at| ((at + length) % 7 * scale) as f32).collect()
}

impl Vectors {
    fn new(device: &Device) -> Self {
        let zeros = |&length: &usize| Param::from_tensor(Tensor::zeros([length], device));
        Self { all: LENGTHS.iter().map(zeros).collect() }
    }

    /// Its gradients are the [`pattern`] of `scale`.
    fn loss(&self, scale: usize) -> Tensor<1> {
        let term = |vector: &Param<Tensor<1>>| {
            let slopes = TensorData::new(pattern(vector.dims()[0], scale), vector.dims());
            (vector.val() * Tensor::from_data(slopes, &vector.device())).sum()
        };
        self.all.iter().map(term).reduce(|sum, term| sum + term).unwrap()
    }

    #[track_caller]
    fn assert_gradients(&self, gradients: &GradientsParams, scale: usize) {
        for (vector, length) in self.all.iter().zip(LENGTHS) {
            let found = gradients.get::<1>(vector.id).unwrap().into_data();
            assert!(
                found.iter::<f32>().eq(pattern(length, scale)),
                "{length} are not {scale}-fold"
            );
        }
    }
}

/// Two ranks keep some steps' gradients, and have another thread read the rest.
fn keep_gradients(comm: &Communicator, device: &Device, overlaps: bool, is_narrow: bool) {
    let (parallel, model) = DataParallel::new(comm, Vectors::new(device)).unwrap();
    let mut parallel = parallel.with_overlap(overlaps).with_bucket_bytes(1000);
    if is_narrow {
        parallel = parallel.with_bf16_on_the_wire();
    }
    let mut kept = Vec::new();
    for step in 0..6 {
        // Either way, the mean scale is `step + 3`.
        let ranks = if step % 2 == 0 { [(0, 2), (6, 2)] } else { [(0, 1), (4, 3)] };
        let (scale, samples) = ranks[comm.rank()];
        let loss = |model: &Vectors, ()| (model.loss(step + scale), samples);
        let gradients = parallel.step(&model, Some(()), loss).unwrap().unwrap();
        if step % 3 == 0 {
            kept.push((gradients, step + 3));
        } else {
            std::thread::scope(|scope| {
                let model = &model;
                scope.spawn(move || model.assert_gradients(&gradients, step + 3));
            });
        }
    }
    kept.iter().for_each(|(gradients, scale)| model.assert_gradients(gradients, *scale));
}

fn keep_gradients_with_each_option(comm: &Communicator, own: &Device) {
    for overlaps in [false, true] {
        keep_gradients(comm, own, overlaps, false);
        if device().supports_dtype(DType::BF16) {
            keep_gradients(comm, own, overlaps, true);
        }
    }
}

#[test]
fn later_steps_leave_earlier_gradients_alone() {
    for links in [Links::Threads, Links::Tcp] {
        on_each(links, 2, |comm| keep_gradients_with_each_option(&comm, &device().autodiff()));
    }
}

#[test]
fn a_rank_on_the_cpu_trains_beside_one_on_the_device() {
    for on_cpu in [0, 1] {
        on_each(Links::Threads, 2, |comm| {
            let own = if comm.rank() == on_cpu { Device::flex() } else { device() };
            keep_gradients_with_each_option(&comm, &own.autodiff());
        });
    }
}

/// Kernels and memory are counted for the whole process, so each rank needs one of its own.
#[cfg(all(feature = "gpu", feature = "cli", unix))]
mod in_processes {
    use burn::backend::DispatchDevice;
    use burn::optim::AdamConfig;
    use cubecl::MemoryScope;
    use cubecl::launched::LaunchedKernels;

    use super::*;
    use crate::with_burn::backend::backend;
    use crate::with_burn::models::{Mlp, Net};

    /// Without the runtime's own pools for arguments and reads, which grow with its queue.
    fn bytes_for_tensors() -> u64 {
        let DispatchDevice::Cube(cube) = device().as_dispatch().clone() else { panic!("no GPU") };
        let streams = cube.client().memory_report(MemoryScope::Device).streams;
        streams.iter().map(|stream| stream.pools.usage().bytes_reserved).sum()
    }

    /// The tenth step is the second in which the replicas are compared.
    fn train_with_nothing_new_after_three_steps(comm: &Communicator, overlaps: bool) {
        let device = device().autodiff();
        let (parallel, mut model) = DataParallel::new(comm, Mlp::new(&device)).unwrap();
        let mut parallel = parallel.with_overlap(overlaps).with_bucket_bytes(2000);
        let mut optimizer = AdamConfig::new().init();
        let mut train = |steps: usize| {
            let launched = LaunchedKernels::new();
            for step in 0..steps {
                let batch = [step, comm.rank()];
                let gradients = parallel.step(&model, Some(&batch[..]), Mlp::loss).unwrap();
                model = optimizer.step(0.01, model.clone(), gradients.unwrap());
            }
            device.sync().unwrap();
            (launched.finish(), bytes_for_tensors())
        };
        let ((early, memory), (late, later_memory)) = (train(3), train(12));
        assert!(!late.is_empty());
        assert_eq!(late.difference(&early).count(), 0, "kernels were compiled late");
        assert!(later_memory <= memory, "{memory} bytes have grown to {later_memory}");
    }

    /// Other processes have mapped the pages that each clean-up frees.
    fn reduce_in_pages_that_come_and_go(comm: &Communicator) {
        for round in 1..=6 {
            let ones = Tensor::<1>::ones([round << 18], &device());
            let sum = comm.all_reduce(ones, burn_ccl::ReduceOperation::Sum).unwrap();
            assert_eq!((sum - comm.size() as f32).abs().max().into_scalar::<f32>(), 0.0);
            assert!(!comm.route().unwrap().contains("refused"), "{:?}", comm.route());
            device().sync().unwrap();
            device().memory_cleanup();
        }
    }

    #[test]
    #[ignore = "a rank of another test"]
    fn rank() {
        let comm = Communicator::from_env().unwrap();
        [true, false]
            .into_iter()
            .for_each(|it| train_with_nothing_new_after_three_steps(&comm, it));
        keep_gradients_with_each_option(&comm, &device().autodiff());
        reduce_in_pages_that_come_and_go(&comm);
    }

    #[test]
    fn steps_come_to_need_no_new_kernels_or_memory() {
        if backend() != "cpu" {
            crate::with_burn::routes::pass_on_each_route(
                "with_burn::buckets::in_processes::rank",
                2,
            );
        }
    }
}
