//! Ranks that disagree, or pass nonsense, all get an error.

use burn_ccl::ReduceOperation::{Max, Sum};
use burn_ccl::{Communicator, Counts};

use crate::harness::{
    ALL_LINKS, Links, Result, assert_mentions, config, form, in_parallel, on_each,
};
use crate::slices::strategies;

/// What a rank does, given whether it is the odd one out, and what the error must say.
pub type Mistake = (fn(&Communicator, bool) -> Result<()>, &'static [&'static str]);

pub fn pick<T>(is_odd: bool, odd: T, usual: T) -> T {
    if is_odd { odd } else { usual }
}

const DISAGREEMENTS: &[Mistake] = &[
    (|comm, odd| comm.all_reduce(&mut vec![0_f32; pick(odd, 9, 8)], Sum), &["[8]", "[9]"]),
    (
        |comm, odd| comm.all_reduce(&mut vec![0_f32; pick(odd, 0, 900_000)], Sum),
        &["[0]", "[900000]"],
    ),
    (
        |comm, odd| {
            if odd {
                comm.all_reduce(&mut [0_i32], Sum)
            } else {
                comm.all_reduce(&mut [0_f32], Sum)
            }
        },
        &["i32", "f32"],
    ),
    (|comm, odd| comm.all_reduce(&mut [0_u8], pick(odd, Max, Sum)), &["Max", "Sum"]),
    (|comm, odd| comm.reduce(&mut [0_u8], Sum, pick(odd, 1, 0)), &["root 0", "root 1"]),
    (|comm, odd| comm.reduce(&mut [0_u8], Sum, pick(odd, 0, 1)), &["root 0", "root 1"]),
    (|comm, odd| comm.broadcast(&mut [0_u8], pick(odd, 1, 0)), &["root 0", "root 1"]),
    (|comm, odd| comm.broadcast(&mut vec![0_u8; 900_000], pick(odd, 0, 1)), &["root 0", "root 1"]),
    (
        |comm, odd| if odd { comm.barrier() } else { comm.broadcast(&mut [0_u8], 0) },
        &["barrier", "broadcast"],
    ),
];

const OTHER_DISAGREEMENTS: &[Mistake] = &[
    (
        |comm, odd| {
            comm.all_gather_slice(
                &mut [0_u8; 6],
                Counts::PerRank(pick(odd, &[1, 2, 3], &[3, 2, 1])),
            )
        },
        &["parts"],
    ),
    (
        |comm, odd| {
            comm.all_to_all_v_slice(
                &[0_u8; 3],
                &[1; 3],
                &mut [0; 3],
                pick(odd, &[2, 1, 0], &[1; 3]),
            )
        },
        &["rank 0", "sending 1", "expecting 2"],
    ),
    (
        |comm, odd| {
            comm.send_receive_slice(
                &[0_u8; 4],
                (comm.rank() + 1) % 3,
                &mut vec![0_u8; pick(odd, 5, 4)],
                (comm.rank() + 2) % 3,
            )
        },
        &["[4]", "[5]"],
    ),
];

const NONSENSE: &[Mistake] = &[
    (|comm, odd| comm.broadcast(&mut [0_u8], pick(odd, 3, 0)), &["root is 3", "3 ranks"]),
    (
        |comm, odd| comm.all_reduce((&[0_u8; 2][..], &mut vec![0; pick(odd, 1, 2)][..]), Sum),
        &["2 elements", "has 1"],
    ),
    (
        |comm, odd| comm.all_gather_slice(&mut vec![0_u8; pick(odd, 4, 3)], Counts::Even),
        &["4 elements", "evenly"],
    ),
    (
        |comm, odd| {
            comm.all_gather_slice(&mut [0_u8; 3], Counts::PerRank(pick(odd, &[1, 2], &[1; 3])))
        },
        &["2 counts"],
    ),
    (
        |comm, odd| {
            comm.all_gather_slice(&mut [0_u8; 3], Counts::PerRank(&[pick(odd, usize::MAX, 1); 3]))
        },
        &["add up"],
    ),
    (|comm, odd| if odd { comm.send_slice(&[0_u8], 7) } else { Ok(()) }, &["destination is 7"]),
    (|comm, _| comm.broadcast_value::<u8>(None, 1).map(drop), &["nothing to send"]),
    (
        |comm, odd| {
            if odd {
                comm.broadcast_value::<String>(None, 0).map(drop)
            } else {
                comm.broadcast_value(Some(&1), 0).map(drop)
            }
        },
        &["String"],
    ),
];

/// Rank 1 is the odd one. A rank whose call succeeded gets the error at its next.
fn check(ranks: Vec<Communicator>, (call, words): Mistake) {
    for outcome in in_parallel(ranks, |comm| {
        comm.barrier().unwrap();
        let outcome = call(&comm, comm.rank() == 1).and_then(|()| comm.barrier());
        assert_eq!(comm.barrier(), outcome, "the error stays");
        outcome
    }) {
        assert_mentions(&outcome, &[words, &["rank 1"]].concat());
    }
}

pub fn check_on_every_link_and_strategy(mistakes: &[Mistake]) {
    in_parallel(ALL_LINKS, |links| {
        for (config, size) in strategies().into_iter().zip([2, 3, 5].into_iter().cycle()) {
            for &mistake in mistakes {
                check(form(links, size, config.clone()), mistake);
            }
        }
    });
}

pub fn check_on_every_link(mistakes: &[Mistake]) {
    for links in ALL_LINKS {
        for &mistake in mistakes {
            check(form(links, 3, config()), mistake);
        }
    }
}

#[test]
fn disagreements_name_both_values_on_every_link_and_strategy() {
    check_on_every_link_and_strategy(DISAGREEMENTS);
}

#[test]
fn every_other_call_is_checked_too() {
    check_on_every_link(OTHER_DISAGREEMENTS);
    check_on_every_link(NONSENSE);
}

#[test]
fn a_rank_that_receives_is_told_in_the_same_call() {
    for config in strategies() {
        let outcomes = in_parallel(form(Links::Mixed, 7, config), |comm| {
            comm.broadcast(&mut vec![0_u8; pick(comm.rank() == 6, 2, 1)], 0)
        });
        outcomes.iter().for_each(|outcome| assert_mentions(outcome, &["rank 6", "[1]", "[2]"]));
    }
}

#[test]
fn a_rank_that_finishes_early_is_named() {
    for (links, early) in ALL_LINKS.into_iter().flat_map(|links| [(links, 0), (links, 4)]) {
        let outcomes = on_each(links, 5, |comm| {
            comm.barrier().unwrap();
            (comm.rank() != early).then(|| comm.all_reduce(&mut vec![1.0_f32; 300_000], Sum))
        });
        let expected = format!("rank {early} has finished");
        outcomes.iter().flatten().for_each(|outcome| assert_mentions(outcome, &[&expected]));
    }
}
