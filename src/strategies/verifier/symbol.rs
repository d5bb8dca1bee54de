//! What a chunk holds, without its values.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;

use crate::rank::Rank;

/// A set of ranks, one bit each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranks(Vec<u64>);

impl Ranks {
    pub fn of(rank: Rank) -> Self {
        let mut words = vec![0; rank.index() / 64];
        words.push(1 << (rank.index() % 64));
        Self(words)
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn absorb(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word |= other);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Symbol {
    /// The input chunk that every term comes from.
    chunk: usize,
    terms: Rc<Ranks>,
    /// A hash of the order of evaluation: floats agree bit for bit where this does.
    order: u64,
    complete: bool,
}

impl Symbol {
    pub fn term(rank: Rank, chunk: usize) -> Self {
        Self { chunk, terms: Rc::new(Ranks::of(rank)), order: rank.0.into(), complete: false }
    }

    pub fn is_total_of(&self, chunk: usize) -> bool {
        self.complete && self.chunk == chunk
    }

    pub fn reduce<'a>(
        mut sources: impl Iterator<Item = &'a Self>,
        completes: bool,
        size: usize,
        single_step: bool,
    ) -> Result<Self, &'static str> {
        let mut result = sources.next().ok_or("has no source")?.clone();
        for source in sources {
            let expected = result.terms.len() + source.terms.len();
            Rc::make_mut(&mut result.terms).absorb(&source.terms);
            if source.chunk != result.chunk {
                return Err("mixes different chunks");
            } else if result.terms.len() < expected {
                return Err("counts a term twice");
            } else if single_step && !completes {
                return Err("rounds a partial result");
            }
            let hasher = BuildHasherDefault::<DefaultHasher>::default();
            result.order = hasher.hash_one((result.order, source.order));
        }
        if completes && (result.complete || result.terms.len() < size) {
            return Err("is completed twice, or with a term missing");
        }
        result.complete |= completes;
        Ok(result)
    }
}
