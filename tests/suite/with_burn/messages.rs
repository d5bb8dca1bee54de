//! Tensors as messages.

use burn::tensor::{Device, Tensor};
use burn_ccl::{CollectiveError, Communicator, ReduceOperation};

use crate::background::LARGE;
use crate::harness::{ALL_LINKS, Links, assert_mentions, on_each};
use crate::with_burn::backend::{backend, device};

#[test]
fn tensors_and_slices_keep_their_order_and_pass_collectives() {
    for links in ALL_LINKS {
        on_each(links, 5, |comm| {
            let (rank, next, previous) =
                (comm.rank(), (comm.rank() + 1) % 5, (comm.rank() + 4) % 5);
            let large = comm.start_send_slice(vec![rank as u32; LARGE], next);
            let tensor =
                comm.start_send(Tensor::<2>::full([rank + 1, 2], rank as f32, &device()), next);
            let backwards = comm.start_receive_slice(vec![0_u8; 1], next);
            comm.barrier().unwrap();

            let mut values = vec![0; LARGE];
            comm.receive_slice(&mut values, previous).unwrap();
            assert!(values == vec![previous as u32; LARGE]);
            let received: Tensor<2> = comm.start_receive(previous, &device()).wait().unwrap();
            assert_eq!(
                (received.dims(), received.max().into_scalar::<f32>()),
                ([previous + 1, 2], previous as f32)
            );
            comm.send_slice(&[rank as u8], previous).unwrap();
            assert_eq!(backwards.wait().unwrap(), [next as u8]);
            assert_eq!((large.wait().unwrap().len(), tensor.wait().unwrap()), (LARGE, ()));
        });
    }
}

#[test]
fn a_send_receive_suits_a_peer_that_does_one_and_then_the_other() {
    for (links, length) in ALL_LINKS.into_iter().flat_map(|links| [(links, 3), (links, LARGE)]) {
        on_each(links, 2, |comm| {
            let own = || Tensor::<1>::full([length], comm.rank() as f32, &device());
            let receive = || -> Tensor<1> { comm.receive(0, &device()).unwrap() };
            for receives_first in [true, false] {
                let received = if comm.rank() == 0 {
                    comm.send_receive(own(), 1, 1).unwrap()
                } else {
                    let early = receives_first.then(receive);
                    comm.send(own(), 0).unwrap();
                    early.unwrap_or_else(receive)
                };
                assert_eq!(received.dims(), [length]);
                assert_eq!(received.mean().into_scalar::<f32>(), (1 - comm.rank()) as f32);
            }
        });
    }
}

#[test]
fn a_tensor_of_the_wrong_rank_fails_at_once_behind_a_barrier() {
    for links in ALL_LINKS {
        on_each(links, 2, |comm| {
            let outcome = if comm.rank() == 0 {
                let wrong = comm.start_receive::<1, burn::tensor::Float>(1, &device());
                let _ = comm.barrier();
                wrong.wait().map(drop)
            } else {
                comm.send(Tensor::<2>::ones([LARGE, 2], &device()), 0).and_then(|()| comm.barrier())
            };
            assert_mentions(&outcome, &["rank 0 made an invalid call"]);
        });
    }
}

#[test]
fn a_tensor_whose_handle_is_dropped_goes_to_the_next_receive() {
    for links in ALL_LINKS {
        on_each(links, 2, |comm| {
            if comm.rank() == 1 {
                let send =
                    |rows| comm.send(Tensor::<2>::full([rows, 2], rows as f32, &device()), 0);
                return [3, 5].map(send).into_iter().for_each(Result::unwrap);
            }
            let dropped = comm.start_receive::<2, burn::tensor::Float>(1, &device());
            while !dropped.test() {
                std::thread::yield_now();
            }
            drop(dropped);
            for rows in [3, 5] {
                let received: Tensor<2> = comm.receive(1, &device()).unwrap();
                assert_eq!(
                    (received.dims(), received.min().into_scalar::<f32>()),
                    ([rows, 2], rows as f32)
                );
            }
        });
    }
}

/// Each rank overwrites its tensor right after the send, and rank 2 receives on the CPU.
fn pass_large_tensors_around(comm: &Communicator) {
    const LENGTH: usize = 1_100_003;
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let target = if rank == 2 { Device::flex() } else { device() };
    let assert_full = |tensor: Tensor<1>, value: usize| {
        assert_eq!(tensor.dims(), [LENGTH]);
        assert_eq!((tensor - value as f32).abs().max().into_scalar::<f32>(), 0.0);
    };
    let mut own = Tensor::<1>::full([LENGTH], rank as f32, &device());
    for round in 0..3 {
        let before = comm.totals().bytes_sent;
        let received = comm.start_receive(previous, &target);
        comm.send(own.clone(), next).unwrap();
        own = own + 10.0;
        device().flush().unwrap();
        assert_full(received.wait().unwrap(), previous + 10 * round);

        let is_near = std::env::var("BURN_CCL_LINK").is_err() && backend() != "cpu"
            || comm.route().is_some_and(|route| route.starts_with("CUDA IPC"));
        if is_near {
            assert_eq!(comm.totals().bytes_sent - before < 1000, next != 2);
        }
    }
    assert_full(comm.send_receive(own, next, previous).unwrap(), previous + 30);
}

#[test]
fn large_tensors_stay_on_the_device_between_threads() {
    on_each(Links::Threads, 3, |comm| pass_large_tensors_around(&comm));
}

#[test]
#[ignore = "a rank of another test"]
fn rank() {
    let comm = Communicator::from_env().unwrap();
    comm.all_reduce(Tensor::<1>::ones([1], &device()), ReduceOperation::Sum).unwrap();
    pass_large_tensors_around(&comm);
}

#[cfg(all(feature = "cli", unix))]
#[test]
fn large_tensors_pass_between_processes_on_every_route() {
    crate::with_burn::routes::pass_on_each_route("with_burn::messages::rank", 3);
}

#[test]
fn a_send_receive_whose_tensor_nobody_takes_is_a_deadlock() {
    let outcomes = on_each(Links::Threads, 2, |comm| {
        let large = Tensor::<1>::ones([1 << 16], &device());
        match comm.rank() {
            0 => comm.send_receive(large, 1, 1).map(drop),
            _ => comm.send(large, 0).and_then(|()| comm.barrier()),
        }
    });
    for outcome in outcomes {
        std::assert_matches!(outcome, Err(CollectiveError::Deadlock { .. }));
    }
}

#[test]
#[ignore = "a rank of another test"]
fn rank_that_sends_first() {
    let comm = Communicator::from_env().unwrap();
    let outcome = comm.send(Tensor::<1>::ones([LARGE], &device()), 1 - comm.rank());
    assert_mentions(
        &outcome,
        &["rank 0 waits to send to rank 1", "rank 1 waits to send to rank 0"],
    );
    std::assert_matches!(outcome, Err(CollectiveError::Deadlock { .. }));
}

/// A GPU's runtime has threads that could be taken for ones that may yet receive.
#[cfg(all(feature = "cli", target_os = "linux"))]
#[test]
fn processes_that_both_send_first_get_a_deadlock() {
    crate::with_burn::routes::pass_on_each_route("with_burn::messages::rank_that_sends_first", 2);
}
