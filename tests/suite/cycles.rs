//! Ranks that wait for each other.

use std::thread;
use std::time::Duration;

use burn_ccl::{CollectiveError, Communicator};

use crate::background::LARGE;
use crate::commands::succeed;
use crate::harness::{ALL_LINKS, Links, Result, assert_mentions, in_parallel, on_each};
use crate::processes::test_command;

/// Longer than it takes to find a cycle.
const LONG: Duration = Duration::from_secs(6);

fn next(comm: &Communicator) -> usize {
    (comm.rank() + 1) % comm.size()
}

fn receive(comm: &Communicator) -> Result<()> {
    comm.receive_slice(&mut [0_u8], next(comm))
}

fn each_link_and<Case: Copy + Send>(cases: &[Case], check: impl Fn(Links, Case) + Sync) {
    let all = ALL_LINKS.into_iter().flat_map(|links| cases.iter().map(move |&case| (links, case)));
    in_parallel(all, |(links, case)| check(links, case));
}

#[test]
fn a_cycle_is_an_error_that_shows_it() {
    // The busy threads of other tests might hold these ranks, for all that the library can tell.
    let report = succeed(&mut test_command("cycles::cycles_alone", "all ranks"));
    assert!(report.contains("1 passed"), "{report}");
}

#[test]
#[ignore = "the process of another test"]
fn cycles_alone() {
    type Program = fn(&Communicator) -> Result<()>;
    let cases: [(usize, Program, &[&str]); 7] = [
        (
            2,
            receive,
            &["rank 0 waits to receive from rank 1", "rank 1 waits to receive from rank 0"],
        ),
        (
            5,
            receive,
            &["rank 3 waits to receive from rank 4", "rank 4 waits to receive from rank 0"],
        ),
        (
            2,
            |comm| comm.send_slice(&vec![0_u32; 2 * LARGE], next(comm)),
            &["rank 1 waits to send to rank 0"],
        ),
        (
            5,
            |comm| if comm.rank() == 4 { receive(comm) } else { comm.barrier() },
            &["in barrier", "rank 4 waits to receive from rank 0"],
        ),
        (
            5,
            |comm| {
                let reversed = comm.split(0, comm.size() - comm.rank())?;
                if comm.rank() == 4 { reversed.barrier() } else { comm.barrier() }
            },
            &["for rank 4 in barrier", "\n  rank 4 waits for", "in a subgroup"],
        ),
        (
            2,
            |comm| comm.start_receive_slice(vec![0_u8], next(comm)).wait().map(drop),
            &["rank 0 waits to receive from rank 1"],
        ),
        (
            2,
            |comm| {
                let _first = comm.start(receive);
                comm.barrier()
            },
            &["rank 0 waits to receive from rank 1"],
        ),
    ];
    each_link_and(&cases, |links, (size, program, words)| {
        let outcomes = on_each(links, size, |comm| program(&comm));
        let is_deadlock = |it: &&Result<()>| matches!(it, Err(CollectiveError::Deadlock { .. }));
        assert_eq!(outcomes.iter().filter(is_deadlock).count(), size, "{links:?}: {outcomes:?}");
        for outcome in outcomes {
            assert_mentions(&outcome, words);
            assert!(!outcome.unwrap_err().is_survivable());
        }
    });
}

#[test]
fn a_wait_that_something_can_still_end_is_no_error() {
    type Program = fn(&Communicator) -> Result<()>;
    fn send_later(comm: &Communicator) -> Result<()> {
        thread::sleep(LONG);
        comm.send_slice(&[0_u8], next(comm))
    }
    let cases: [Program; 8] = [
        // Another thread holds a clone, and has never used it.
        |comm| {
            let clone = comm.clone();
            let sender = thread::spawn(move || send_later(&clone));
            receive(comm).and(sender.join().unwrap())
        },
        // Another thread has used the rank.
        |comm| {
            thread::scope(|scope| {
                let sender = scope.spawn(|| comm.barrier().and_then(|()| send_later(comm)));
                receive(comm).and(sender.join().unwrap())
            })
        },
        // Another thread only borrows the rank, and has never used it.
        |comm| {
            thread::scope(|scope| {
                let sender = scope.spawn(|| send_later(comm));
                receive(comm).and(sender.join().unwrap())
            })
        },
        // The same, and it waits for a lock with a timeout.
        |comm| {
            thread::scope(|scope| {
                let sender = scope.spawn(|| {
                    thread::park_timeout(LONG);
                    comm.send_slice(&[0_u8], next(comm))
                });
                receive(comm).and(sender.join().unwrap())
            })
        },
        // A subgroup has been moved to another thread.
        |comm| {
            let subgroup = comm.split(0, 0)?;
            if comm.rank() == 0 {
                return receive(&subgroup).and(comm.barrier());
            }
            let sender = thread::spawn(move || send_later(&subgroup));
            comm.barrier().and(sender.join().unwrap())
        },
        // Only the background waits.
        |comm| {
            let handle = comm.start_receive_slice(vec![0_u8], next(comm));
            send_later(comm).and(handle.wait().map(drop))
        },
        // Only the background is at work.
        |comm| {
            let handle = comm.start(send_later);
            receive(comm).and(handle.wait())
        },
        // A chain through two groups ends at a rank that is busy.
        |comm| {
            let subgroup = comm.split(0, 0)?;
            if comm.rank() == 0 { receive(&subgroup) } else { send_later(&subgroup) }?;
            comm.barrier()
        },
    ];
    each_link_and(&cases, |links, program| {
        assert_eq!(on_each(links, 2, |comm| program(&comm)), [Ok(()), Ok(())], "{links:?}");
    });
}
