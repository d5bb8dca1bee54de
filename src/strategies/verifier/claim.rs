//! What the verifier is asked to prove.

use crate::collective::Collective;
use crate::strategies::{Plan, Span};

/// That `plans` compute `collective` on `size` ranks.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub collective: Collective,
    /// The plans of the ranks, then those of any aggregation servers.
    pub plans: &'a [Plan],
    pub size: usize,
    pub in_place: bool,
    /// A loaded plan runs on equal blocks only, and does not say which steps complete a sum.
    pub is_loaded: bool,
}

impl Claim<'_> {
    /// How many chunks make up a rank's block.
    pub(super) fn per_block(&self) -> usize {
        (self.plans[0].chunks / self.size).max(1)
    }

    /// Whether two spans have the same length in bytes at every size of call. Data must be read
    /// with the length that it was written with.
    pub(super) fn is_as_long(&self, a: Span, b: Span) -> bool {
        let is_loose = self.is_loaded && self.collective.has_blocks();
        a == b
            || is_loose
                && a.count == b.count
                && a.start % self.per_block() == b.start % self.per_block()
    }
}
