//! Ranks that panic or stall. Processes that die are in `processes`.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::{AllReduceStrategy, CollectiveError};

use crate::harness::{ALL_LINKS, Links, assert_mentions, config, form, in_parallel};

#[test]
fn a_panic_is_named_whether_the_thread_owned_its_rank_or_borrowed_it() {
    for (links, owns) in ALL_LINKS.into_iter().flat_map(|links| [(links, true), (links, false)]) {
        let mut ranks = form(links, 5, config());
        let mut last = ranks.pop();
        let owned = if owns { last.take() } else { None };
        thread::scope(|scope| {
            let victim = scope.spawn(|| {
                let owned = owned;
                owned.as_ref().or(last.as_ref()).unwrap().barrier().unwrap();
                panic!("on purpose");
            });
            for outcome in in_parallel(&ranks, |comm| {
                comm.barrier().unwrap();
                comm.all_reduce(&mut vec![1_u8; 1 << 20], Sum)
            }) {
                assert_mentions(&outcome, &["rank 4", "panicked"]);
            }
            victim.join().unwrap_err();
        });
    }
}

#[test]
fn a_timeout_names_the_absent_rank_and_not_a_neighbour() {
    in_parallel(ALL_LINKS, |links| {
        let config = config()
            .with_timeout(Duration::from_secs(3))
            .with_all_reduce_strategy(AllReduceStrategy::Ring);
        let ranks = form(links, 5, config);
        for outcome in
            in_parallel([0, 1, 3, 4], |rank| ranks[rank].all_reduce(&mut [1_u8; 999], Sum))
        {
            assert!(
                matches!(outcome, Err(CollectiveError::Timeout { rank: 2, .. })),
                "{outcome:?}"
            );
        }
        assert_mentions(
            &ranks[2].all_reduce(&mut [1_u8; 999], Sum),
            &["timed out", "rank 2", "all_reduce"],
        );
    });
}

#[test]
fn a_rank_that_calls_after_a_timeout_fails_and_changes_nothing() {
    for links in [Links::Threads, Links::SharedMemory] {
        let gave_up = Barrier::new(2);
        let ranks = form(links, 2, config().with_timeout(Duration::from_secs(1)));
        let buffers = in_parallel(&ranks, |comm| {
            let mut values = comm.shared_slice::<u32>(100_000).unwrap();
            values.fill(1);
            if comm.rank() == 1 {
                gave_up.wait();
            }
            assert!(comm.all_reduce(&mut values, Sum).is_err());
            if comm.rank() == 0 {
                gave_up.wait();
            }
            values
        });
        assert!(buffers[0].iter().all(|&value| value == 1));
    }
}

#[test]
fn a_slow_rank_is_waited_for() {
    in_parallel(ALL_LINKS, |links| {
        in_parallel(form(links, 5, config()), |comm| {
            for slow in [0, 4] {
                thread::sleep(Duration::from_millis(if comm.rank() == slow { 800 } else { 0 }));
                let mut values = vec![1_u32; 3_000_000];
                comm.all_reduce(&mut values, Sum).unwrap();
                assert!(values.iter().all(|&value| value == 5));
            }
        })
    });
}
