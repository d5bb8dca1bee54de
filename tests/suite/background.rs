//! What runs beside other things: non-blocking calls, messages and subgroups.

use std::pin::pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::{Communicator, Handle};

use crate::harness::{ALL_LINKS, Links, assert_mentions, config, form, in_parallel, on_each};

/// More than any link holds.
pub const LARGE: usize = 5_000_000;

fn start_sum(comm: &Communicator, mut values: Vec<u32>) -> Handle<Vec<u32>> {
    comm.start(move |comm| comm.all_reduce(&mut values, Sum).map(|()| values))
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Arc::new(Unpark(thread::current())).into(), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn one_thread_drives_every_rank() {
    for links in ALL_LINKS {
        let ranks = form(links, 5, config());
        let first = start_sum(&ranks[0], vec![1; 500_000]);
        assert!(!first.test());
        let others: Vec<_> =
            ranks[1..].iter().map(|comm| start_sum(comm, vec![1; 500_000])).collect();
        let seconds: Vec<_> = ranks.iter().map(|comm| start_sum(comm, vec![2; 3])).collect();

        assert!(seconds.into_iter().rev().all(|handle| block_on(handle).unwrap() == [10; 3]));
        assert!(first.test());
        assert!(
            others
                .into_iter()
                .chain([first])
                .all(|handle| handle.wait().unwrap() == vec![5; 500_000])
        );
    }
}

#[test]
fn a_call_progresses_while_its_caller_does_nothing_about_it() {
    for links in ALL_LINKS {
        let done = Barrier::new(2);
        on_each(links, 2, |comm| {
            let handle = start_sum(&comm, vec![1; LARGE]);
            if comm.rank() == 0 {
                assert_eq!(handle.wait().unwrap()[LARGE - 1], 2);
            }
            done.wait();
        });
    }
}

#[test]
fn calls_keep_their_order_whatever_becomes_of_their_handles() {
    on_each(Links::SharedMemory, 3, |comm| {
        drop(start_sum(&comm, vec![1; 100_000]));
        std::mem::forget(start_sum(&comm, vec![1; 7]));
        let nested = comm.start(|comm| start_sum(comm, vec![4]).wait());
        let mut values = [3_u32; 2];
        comm.all_reduce(&mut values, Sum).unwrap();
        assert_eq!((values, nested.wait().unwrap()), ([9; 2], vec![12]));
    });
}

#[test]
fn a_panic_in_the_background_is_an_error_on_every_rank() {
    let outcomes = on_each(Links::Tcp, 2, |comm| {
        comm.start(|comm| if comm.rank() == 1 { panic!("on purpose") } else { comm.barrier() })
            .wait()
    });
    outcomes.iter().for_each(|outcome| assert_mentions(outcome, &["rank 1", "panicked"]));
}

#[test]
fn messages_keep_their_order_and_pass_collectives() {
    for links in ALL_LINKS {
        on_each(links, 5, |comm| {
            let (rank, next, previous) =
                (comm.rank(), (comm.rank() + 1) % 5, (comm.rank() + 4) % 5);
            let large = comm.start_send_slice(vec![rank as u32; LARGE], next);
            let small = comm.start_send_slice(vec![rank as f32; 2], next);
            let backwards = comm.start_receive_slice(vec![0_u8; 1], next);
            comm.barrier().unwrap();

            let mut values = vec![0; LARGE];
            comm.receive_slice(&mut values, previous).unwrap();
            assert!(values == vec![previous as u32; LARGE]);
            let received = comm.start_receive_slice(vec![0_f32; 2], previous).wait().unwrap();
            assert_eq!(received, [previous as f32; 2]);
            comm.send_slice(&[rank as u8], previous).unwrap();
            assert_eq!(backwards.wait().unwrap(), [next as u8]);
            assert_eq!((large.wait().unwrap().len(), small.wait().unwrap().len()), (LARGE, 2));
        });
    }
}

#[test]
fn a_message_outlives_its_sender() {
    for links in ALL_LINKS {
        let mut ranks = form(links, 5, config());
        ranks.pop().unwrap().send_slice(&[7_i16; 300], 0).unwrap();
        thread::sleep(Duration::from_millis(50));
        let mut values = [0_i16; 300];
        ranks[0].receive_slice(&mut values, 4).unwrap();
        assert_eq!(values, [7; 300]);

        let start = Instant::now();
        assert_mentions(&ranks[0].receive_slice(&mut values, 4), &["rank 4", "finished"]);
        assert!(start.elapsed() < Duration::from_secs(5));
    }
}

#[test]
fn subgroups_work_beside_their_parent_and_after_it() {
    for links in ALL_LINKS {
        on_each(links, 8, |comm| {
            let (rank, color) = (comm.rank(), comm.rank() % 3);
            let group = comm.split(color, 100 - rank).unwrap();
            let members: Vec<_> = (0..8).rev().filter(|member| member % 3 == color).collect();
            assert_eq!((group.size(), members[group.rank()]), (members.len(), rank));

            in_parallel([&comm, &group], |comm| {
                for _ in 0..20 {
                    assert_eq!(
                        start_sum(comm, vec![1; 9000]).wait().unwrap()[8999],
                        comm.size() as u32
                    );
                }
            });
            let half = comm.split(rank / 4, 0).unwrap();
            drop(comm);
            assert_eq!(group.all_gather_value(&rank).unwrap(), members);
            let alone = half.split(rank, 0).unwrap();
            assert_eq!((half.rank(), alone.size()), (rank % 4, 1));
        });
    }
}
