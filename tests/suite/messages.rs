//! Sends and receives whose order, mistakes or cancellation could hold others up.

use std::assert_matches;
use std::thread;
use std::time::Duration;

use burn_ccl::{CollectiveError, DataType};

use crate::background::LARGE;
use crate::harness::{ALL_LINKS, assert_mentions, config, form, in_parallel, on_each};

#[test]
fn neither_half_of_a_send_receive_waits_for_an_earlier_call_of_the_other() {
    for links in ALL_LINKS {
        on_each(links, 2, |comm| {
            let mut value = [0_u32];
            if comm.rank() == 0 {
                let earlier = comm.start_receive_slice(vec![0_u32], 1);
                comm.send_receive_slice(&[1_u32], 1, &mut value, 1).unwrap();
                assert_eq!((earlier.wait().unwrap()[0], value), (2, [3]));

                let (earlier, mut large) =
                    (comm.start_send_slice(vec![4_u32; LARGE], 1), vec![0_u32; LARGE]);
                comm.send_receive_slice(&[5_u32], 1, &mut large, 1).unwrap();
                assert!(earlier.wait().is_ok() && large == vec![6; LARGE]);
            } else {
                comm.receive_slice(&mut value, 0).unwrap();
                [2_u32, 3].iter().for_each(|&reply| comm.send_slice(&[reply], 0).unwrap());

                let mut large = vec![6_u32; LARGE];
                comm.send_slice(&large, 0).unwrap();
                comm.receive_slice(&mut large, 0).unwrap();
                comm.receive_slice(&mut value, 0).unwrap();
                assert!(large == vec![4; LARGE] && value == [5]);
            }
        });
    }
}

#[test]
fn a_wrong_message_does_not_wait_for_a_collective() {
    for links in ALL_LINKS {
        let ranks = form(links, 2, config());
        // Rank 1 never comes to it.
        let barrier = ranks[0].start(|comm| comm.barrier());
        assert_mentions(&ranks[0].start_receive_slice(vec![0_u8], 7).wait(), &["source is 7"]);
        assert_mentions(&ranks[1].receive_slice(&mut [0_u8], 0), &["source is 7"]);
        assert_mentions(&barrier.wait(), &["source is 7"]);
    }
}

#[test]
fn a_dropped_receive_leaves_its_message_to_the_next() {
    for (links, length) in ALL_LINKS.into_iter().flat_map(|links| [(links, 1), (links, LARGE / 8)])
    {
        on_each(links, 2, |comm| {
            // The handle is dropped before, while and after its message arrives.
            for (message, pause) in
                (0..30_u32).zip((0..).map(|it| Duration::from_micros(it * it * 10)))
            {
                comm.barrier().unwrap();
                if comm.rank() == 1 {
                    comm.send_slice(&vec![message; length], 0).unwrap();
                    continue;
                }
                let dropped = comm.start_receive_slice(vec![0_u32; length], 1);
                thread::sleep(pause);
                drop(dropped);
                let mut values = vec![0; length];
                comm.receive_slice(&mut values, 1).unwrap();
                assert!(values == vec![message; length], "{links:?}");
            }
        });
    }
}

#[test]
fn dropped_receives_keep_the_order_and_the_checks_of_their_messages() {
    for links in ALL_LINKS {
        let ranks = form(links, 2, config());
        // One that nothing was sent for has no say in what comes later.
        drop(ranks[0].start_receive_untyped(DataType::F64, vec![0; 80], 1));
        (1..=4_u8).for_each(|value| ranks[1].send_slice(&[value], 0).unwrap());
        let mut handles =
            Vec::from_iter((0..3).map(|_| ranks[0].start_receive_slice(vec![0_u8], 1)));
        while !handles[2].test() {
            thread::yield_now();
        }
        handles.reverse();
        drop(handles);
        let receive = || ranks[0].start_receive_slice(vec![0_u8], 1).wait().unwrap()[0];
        assert_eq!([receive(), receive()], [1, 2]);
        let outcome = ranks[0].receive_slice(&mut [0_u16], 1);
        assert_matches!(outcome, Err(CollectiveError::Mismatch { .. }));
    }
}

#[test]
fn a_dropped_receive_does_not_keep_its_rank_in_the_group() {
    for links in ALL_LINKS {
        let mut ranks = form(links, 2, config());
        drop(ranks[1].start_receive_slice(vec![0_u8], 0));
        ranks.pop();
        assert_mentions(&ranks[0].barrier(), &["rank 1 has finished"]);
    }
}

#[test]
fn threads_that_fail_while_lending_to_each_other_both_return() {
    for _ in 0..20 {
        let ranks = form(crate::harness::Links::Threads, 3, config());
        in_parallel(&ranks, |comm| {
            if comm.rank() == 2 {
                thread::sleep(Duration::from_millis(20));
                return comm.abort("enough");
            }
            let (other, sent, mut received) =
                (1 - comm.rank(), vec![1_u32; LARGE], vec![0_u32; LARGE]);
            let outcomes = std::iter::repeat_with(|| {
                comm.send_receive_slice(&sent, other, &mut received, other)
            });
            assert_mentions(&outcomes.into_iter().find(Result::is_err).unwrap(), &["enough"]);
        });
    }
}
