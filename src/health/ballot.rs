//! Finds out whether every rank wants a change at the same call, at no cost to those that do not.
//!
//! A rank that wants the change votes before it makes the call, and waits for the result. Any other
//! rank just makes the call, and its process then vetoes on its behalf. No rank can both vote and
//! begin the call without voting, so all voters see the same result.

use std::collections::HashSet;

use crate::rank::Rank;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BallotResult {
    Unanimous,
    Vetoed,
    Awaiting(Rank),
}

#[derive(Default)]
pub struct Ballot {
    pub voters: HashSet<Rank>,
    pub is_vetoed: bool,
}

impl Ballot {
    /// In a group of `size`. A rank that has left may have no process any more to veto for it.
    pub fn result(&self, size: usize, has_left: impl Fn(Rank) -> bool) -> BallotResult {
        let mut missing = Rank::all(size).filter(|rank| !self.voters.contains(rank));
        if self.is_vetoed || missing.clone().any(has_left) {
            return BallotResult::Vetoed;
        }
        missing.next().map_or(BallotResult::Unanimous, BallotResult::Awaiting)
    }
}
