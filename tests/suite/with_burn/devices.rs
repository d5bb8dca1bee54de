//! What can go wrong on a device in particular. On the CPU these hold too.

use std::sync::mpsc;
use std::thread;

use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor, TensorData, bf16, f16};
use burn_ccl::ReduceOperation::{Max, Mean, Min, Sum};
use burn_ccl::{CollectiveConfig, Communicator, PeerId};
use serial_test::serial;

use crate::harness::{ALL_LINKS, Links, assert_mentions, in_parallel, on_each};
use crate::with_burn::backend::{backend, device};
use crate::with_burn::tensors::assert_same;

const NEAR_AND_FAR: [Links; 2] = [Links::Threads, Links::Tcp];

fn ramp(length: usize, scale: usize, device: &Device) -> Tensor<1> {
    let values = Vec::from_iter((0..length).map(|at| (at % 1021 * scale) as f32));
    Tensor::from_data(TensorData::new(values, [length]), device)
}

#[test]
fn odd_lengths_around_vectors_and_blocks_are_exact() {
    for links in NEAR_AND_FAR {
        on_each(links, 3, |comm| {
            for length in [1, 2, 5, 1023, (1 << 20) - 1, (1 << 20) + 1, 2_500_003] {
                let own = || ramp(length, comm.rank() + 1, &device());
                assert_same(comm.all_reduce(own(), Sum).unwrap(), ramp(length, 6, &device()));
                assert_same(comm.broadcast(own(), 1).unwrap(), ramp(length, 2, &device()));
                // These write to new memory, which an earlier result may have had.
                let held = own();
                let sum = comm.all_reduce(held.clone(), Sum).unwrap();
                assert_same(comm.broadcast(held.clone(), 1).unwrap(), ramp(length, 2, &device()));
                assert_same(sum, ramp(length, 6, &device()));
                assert_same(held, own());
            }
        });
    }
}

#[test]
fn pitched_tensors_reduce_as_their_copies() {
    for links in NEAR_AND_FAR {
        on_each(links, 2, |comm| {
            let square = |scale| {
                let data = ramp(10_000, scale, &Device::flex()).reshape([100, 100]).into_data();
                Tensor::<2>::from_data(data, &device())
            };
            assert_same(comm.all_reduce(square(comm.rank() + 1), Sum).unwrap(), square(3));
        });
    }
}

#[test]
fn a_single_row_that_was_joined_from_columns_can_be_computed_with() {
    on_each(Links::Threads, 2, |comm| {
        let row = ramp(16, 1, &device()).reshape([1, 16]);
        let own = row.clone().slice_dim(1, 8 * comm.rank()..8 * (comm.rank() + 1));
        let whole = comm.all_gather(own, 1).unwrap();
        assert_same((row * 2.0 + whole) * 2.0, ramp(16, 6, &device()).reshape([1, 16]));
    });
}

#[test]
fn calls_follow_the_work_before_them_and_precede_the_work_after() {
    on_each(Links::Threads, 4, |comm| {
        let mut tensor = Tensor::<1>::zeros([1 << 18], &device());
        for round in 0..40 {
            tensor = (0..comm.rank() * 4).fold(tensor, |tensor, _| tensor + 1.0);
            tensor = match round % 2 {
                0 => comm.all_reduce(tensor, Mean),
                _ => comm.start(move |comm| comm.all_reduce(tensor, Mean)).wait(),
            }
            .unwrap();
        }
        assert_same(tensor, Tensor::full([1 << 18], 240.0, &device()));
    });
}

/// Another thread makes each tensor and then changes it in place, behind long work.
fn reduce_tensors_of_other_threads(comm: &Communicator) {
    let side = if backend() == "cuda" { 4096 } else { 64 };
    for turn in 1..=6 {
        let (request, requests) = mpsc::channel();
        let (reply, replies) = mpsc::channel();
        let maker = thread::spawn(move || {
            let (own, early) = (ramp(side * side, 0, &device()), ramp(9, 0, &device()));
            reply.send(early).unwrap();
            requests.recv().unwrap();
            let mut slow = Tensor::<2>::full([side, side], 1.0 / side as f32, &device());
            for _ in 0..8 {
                slow = slow.clone().matmul(slow);
            }
            own + (slow * side as f32).round().flatten(0, 1) * turn as f32
        });
        // CubeCL now takes this stream to have waited for the allocation of both.
        assert_same(replies.recv().unwrap() + 0.0, ramp(9, 0, &device()));
        request.send(()).unwrap();
        let (made, expected) = (maker.join().unwrap(), (turn * comm.size()) as f32);
        let sum = match turn % 2 {
            0 => comm.all_reduce(made, Sum).unwrap(),
            _ => comm.all_reduce_many(vec![made], Sum).unwrap().remove(0),
        };
        assert_eq!((sum - expected).abs().max().into_scalar::<f32>(), 0.0);
    }
}

/// The caller queues kernels and frees their buffers, while a call takes scratch from that pool.
fn reduce_beside_queued_work(comm: &Communicator) {
    let side = if backend() == "cuda" { 2048 } else { 32 };
    let dtype = if device().supports_dtype(DType::BF16) { DType::BF16 } else { DType::F32 };
    let full = |value: f32| Tensor::<2>::full([side, side], value, &device());
    for _ in 0..20 {
        let start = |_| {
            let ones = full(1.0).cast(dtype);
            comm.start(move |comm| comm.all_reduce(ones, Sum))
        };
        let sums: Vec<_> = (0..4).map(start).collect();
        let mut work = full(1.0);
        for _ in 0..if backend() == "cuda" { 100 } else { 2 } {
            let halved = work.matmul(full(1.0 / side as f32)).cast(dtype);
            device().flush().unwrap();
            work = halved.cast(DType::F32);
        }
        let gap = |tensor: Tensor<2>, from: usize| {
            (tensor.cast(DType::F32) - from as f32).abs().max().into_scalar::<f32>()
        };
        assert_eq!(gap(work, 1), 0.0);
        sums.into_iter().for_each(|sum| assert_eq!(gap(sum.wait().unwrap(), comm.size()), 0.0));
    }
}

#[test]
fn calls_follow_the_work_of_other_threads() {
    for links in NEAR_AND_FAR {
        on_each(links, 2, |comm| reduce_tensors_of_other_threads(&comm));
    }
}

#[test]
#[ignore = "a rank of another test"]
fn rank_on_a_busy_device() {
    let comm = Communicator::from_env().unwrap();
    reduce_tensors_of_other_threads(&comm);
    reduce_beside_queued_work(&comm);
}

#[cfg(all(feature = "cli", unix))]
#[test]
fn processes_get_right_values_from_a_busy_device() {
    crate::with_burn::routes::pass_on_each_route("with_burn::devices::rank_on_a_busy_device", 2);
}

#[test]
fn more_ranks_and_tensors_than_a_kernel_can_bind() {
    on_each(Links::Threads, 40, |comm| {
        let held = ramp(77, comm.rank(), &device());
        assert_same(comm.all_reduce(held.clone(), Sum).unwrap(), ramp(77, 780, &device()));
        assert_same(comm.broadcast(held, 3).unwrap(), ramp(77, 3, &device()));
    });
    for links in NEAR_AND_FAR {
        on_each(links, 2, |comm| {
            let tensors =
                Vec::from_iter((1..100).map(|length| ramp(length, comm.rank() + 1, &device())));
            for (sum, length) in comm.all_reduce_many(tensors, Sum).unwrap().into_iter().zip(1..) {
                assert_same(sum, ramp(length, 3, &device()));
            }
        });
    }
}

/// Each call takes several launches, and those after the first have sound inputs.
#[test]
fn a_tensor_whose_kernel_has_failed_gives_no_values() {
    if backend() == "cpu" {
        return;
    }
    let failed = || {
        // No device has a terabyte. The flush keeps fusion from doing without it.
        let too_large = Tensor::<1>::empty([1_usize << 38], &device());
        device().flush().unwrap();
        too_large.slice(0..64) + 1.0
    };
    let is_readable =
        |tensor: Tensor<1>| tensor.try_into_data().is_ok_and(|it| it.num_elements() > 0);
    for links in NEAR_AND_FAR {
        on_each(links, 2, |comm| {
            let tensors = [failed()].into_iter().chain((0..99).map(|_| ramp(64, 1, &device())));
            let sums = comm.all_reduce_many(tensors.collect(), Sum);
            assert!(!sums.is_ok_and(|mut sums| is_readable(sums.remove(0))));
        });
        on_each(links, 2, |comm| {
            let own = if comm.rank() == 0 { failed() } else { ramp(64, 1, &device()) };
            assert!(!comm.all_gather(own, 0).is_ok_and(is_readable));
        });
    }
}

#[test]
fn extreme_values_keep_their_promises() {
    for links in NEAR_AND_FAR {
        on_each(links, 4, |comm| {
            let on_device = |data: TensorData| {
                let dtype = data.dtype();
                device()
                    .supports_dtype(dtype)
                    .then(|| Tensor::<1>::from_data(data, (&device(), dtype)))
            };
            if let Some(edges) = on_device([f16::MAX, f16::MIN_POSITIVE].into()) {
                assert_same(comm.all_reduce(edges.clone(), Mean).unwrap(), edges);
            }
            // Each 1 would be lost on its own beside 256.
            if let Some(terms) =
                on_device([bf16::from_f32([256.0, 1.0, 1.0, 0.0][comm.rank()])].into())
            {
                assert_eq!(comm.all_reduce(terms, Sum).unwrap().into_scalar::<f32>(), 258.0);
            }
            for op in [Min, Max] {
                let values = [0, 1, 2, 3].map(|at| if at == comm.rank() { f32::NAN } else { 1.0 });
                let result = comm.all_reduce(on_device(values.into()).unwrap(), op).unwrap();
                assert!(result.into_data().iter::<f32>().all(f32::is_nan));
            }
            let integers =
                |values: [i32; 3]| Tensor::<1, Int>::from_data(values, (&device(), DType::I32));
            let own = integers([i32::MAX, i32::MIN, [9, -1, -1, 0][comm.rank()]]);
            assert_same(comm.all_reduce(own, Mean).unwrap(), integers([i32::MAX, i32::MIN, 1]));
        });
    }
}

#[test]
fn host_and_device_ranks_share_a_group() {
    for links in ALL_LINKS {
        on_each(links, 3, |comm| {
            let (rank, own) =
                (comm.rank(), if comm.rank() == 1 { Device::flex() } else { device() });
            let sum = comm.all_reduce(ramp(1_200_000, rank + 1, &own), Sum).unwrap();
            assert_same(sum, ramp(1_200_000, 6, &own));
            let many = comm.all_reduce_many(vec![ramp(5, rank + 1, &own), ramp(9, 1, &own)], Sum);
            assert_same(many.unwrap().remove(0), ramp(5, 6, &own));
            assert_eq!(comm.all_gather(ramp(rank + 1, 1, &own), 0).unwrap().dims(), [6]);
            let sent = (rank == 0).then(|| ramp(7, 2, &Device::flex()));
            assert_same(comm.broadcast_from(0, sent, &own).unwrap(), ramp(7, 2, &own));
        });
    }
}

#[test]
fn a_gpu_feature_changes_nothing_for_calls_on_the_cpu() {
    for links in ALL_LINKS {
        on_each(links, 2, |comm| {
            if comm.rank() == 0 {
                let sum = comm.all_reduce(ramp(3, 1, &Device::flex()), Sum).unwrap();
                assert_same(sum, ramp(3, 3, &Device::flex()));
            } else {
                comm.all_reduce(&mut [0.0_f32, 2.0, 4.0], Sum).unwrap();
            }
            assert_eq!(comm.totals().calls, 1);
        });
    }
}

#[test]
fn slices_mix_with_device_tensors_before_and_after_calls_on_devices_alone() {
    const LENGTH: usize = 100_000;
    for links in NEAR_AND_FAR {
        on_each(links, 2, |comm| {
            let on_device = || {
                let sum = comm.all_reduce(ramp(LENGTH, comm.rank() + 1, &device()), Sum);
                assert_same(sum.unwrap(), ramp(LENGTH, 3, &device()));
            };
            for _ in 0..2 {
                if comm.rank() == 0 {
                    on_device();
                } else {
                    let mut values: Vec<_> = (0..LENGTH).map(|at| (at % 1021 * 2) as f32).collect();
                    comm.all_reduce(&mut values, Sum).unwrap();
                    assert_eq!(values[1020], 3060.0);
                }
                (0..4).for_each(|_| on_device());
            }
            // By now the data stays on the device again.
            let before = comm.totals().bytes_sent;
            on_device();
            let is_staged = comm.totals().bytes_sent - before > LENGTH as u64;
            assert_eq!(is_staged, links != Links::Threads || backend() == "cpu");
        });
    }
}

#[test]
fn mismatches_and_departures_are_errors() {
    for links in NEAR_AND_FAR {
        for outcome in
            on_each(links, 2, |comm| comm.all_reduce(ramp(5 + comm.rank(), 1, &device()), Sum))
        {
            assert_mentions(&outcome, &["rank 0", "rank 1", "[5]", "[6]"]);
        }
        let alone = on_each(links, 2, |comm| {
            (comm.rank() == 0).then(|| comm.all_reduce(ramp(5, 1, &device()), Sum))
        });
        assert_mentions(alone[0].as_ref().unwrap(), &["rank 1", "finished"]);
    }
}

#[test]
#[serial(peer_table)]
fn peer_calls_work_on_the_device() {
    in_parallel(0..2_usize, |rank| {
        let (id, config) = (PeerId::from(rank), CollectiveConfig::default().with_num_devices(2));
        burn_ccl::register::<Dispatch>(id, device().as_dispatch().clone(), config).unwrap();
        let own = || ramp(33, rank + 1, &device()).into_dispatch();
        let sum = burn_ccl::all_reduce::<Dispatch>(id, own(), Sum).unwrap();
        assert_same(Tensor::from_dispatch(sum), ramp(33, 3, &device()));
        let copy = burn_ccl::broadcast::<Dispatch>(id, (rank == 1).then(own)).unwrap();
        assert_same(Tensor::from_dispatch(copy), ramp(33, 2, &device()));
        burn_ccl::finish_collective::<Dispatch>(id).unwrap();
    });
}
