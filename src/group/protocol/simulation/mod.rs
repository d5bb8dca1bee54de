//! Runs the real machines on a simulated network, and kills, stops, delays, refuses and cuts at any
//! step. A seed decides everything: `HISTORIES=7..8` replays one history, and prints its story.
//!
//! | File | Job |
//! |---|---|
//! | [`network`] | TCP between hosts that can be cut off |
//! | [`program`] | What a rank does with its node: work, shrink, admit |
//! | [`history`] | One run, with its faults |
//! | [`checks`] | What must hold in every run |

mod checks;
mod history;
mod network;
mod program;

use std::collections::BTreeMap;
use std::ops::Range;

use self::checks::Violation;
use self::history::{History, Mutation};

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("HISTORIES") else { return 0..1000 };
    let (start, end) = text.split_once("..").expect("HISTORIES is a range, such as 0..1000");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_two_groups_go_on_no_live_rank_is_blamed_and_no_wait_is_endless() {
    let (seeds, mut counts) = (seeds(), BTreeMap::new());
    for seed in seeds.clone() {
        let mut history = History::new(seed, Mutation::None, seeds.clone().count() == 1);
        if let Err(violation) = history.run() {
            panic!("seed {seed}: {violation:?}");
        }
        for (what, count) in history.counts {
            *counts.entry(what).or_insert(0) += count;
        }
    }
    println!("{counts:#?}");
    let outcomes = ["shrunk", "admitted", "split", "excluded", "no quorum", "failed to start"];
    assert!(
        seeds.count() < 1000 || outcomes.iter().all(|it| counts.contains_key(it)),
        "{counts:?}"
    );
}

fn first_split_brain(mutation: Mutation) -> Option<u64> {
    let finds_one = |&seed: &u64| {
        matches!(History::new(seed, mutation, false).run(), Err(Violation::TwoGroups(..)))
    };
    (0..5000).find(finds_one)
}

#[test]
fn it_finds_two_groups_if_those_who_go_on_forget_whom_they_left_out() {
    println!("at seed {}", first_split_brain(Mutation::DecisionsAreForgotten).unwrap());
}

#[test]
fn it_finds_two_groups_if_a_refusal_counts_as_a_death() {
    println!("at seed {}", first_split_brain(Mutation::RefusalProvesDeath).unwrap());
}
