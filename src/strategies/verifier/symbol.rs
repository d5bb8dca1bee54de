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

    fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn first_missing(&self, size: usize) -> Option<Rank> {
        let is_missing = |rank: &Rank| {
            self.0.get(rank.index() / 64).is_none_or(|word| word >> (rank.index() % 64) & 1 == 0)
        };
        (self.len() < size).then(|| Rank::all(size).find(is_missing))?
    }

    fn first_common(&self, other: &Self) -> Option<Rank> {
        let (at, common) = self
            .0
            .iter()
            .zip(&other.0)
            .map(|(a, b)| a & b)
            .enumerate()
            .find(|(_, common)| *common != 0)?;
        Some(Rank::new(at * 64 + common.trailing_zeros() as usize))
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

    pub fn of_chunk(&self, chunk: usize) -> Self {
        Self { chunk, ..self.clone() }
    }

    pub fn missing(&self, size: usize) -> Option<Rank> {
        self.terms.first_missing(size)
    }

    /// Why this is not the sum of `chunk` over all ranks, if it is not.
    pub fn shortfall(&self, chunk: usize, size: usize) -> Option<String> {
        match self.missing(size) {
            _ if self.chunk != chunk => Some(format!("holds chunk {}", self.chunk)),
            Some(rank) => Some(format!("has lost the term of {rank}")),
            None => (!self.complete && size > 1).then(|| "is never completed".into()),
        }
    }

    /// Marks the sum as complete, which is where a mean divides.
    pub fn complete(&mut self, size: usize) -> Result<(), String> {
        match (self.missing(size), std::mem::replace(&mut self.complete, true)) {
            (Some(rank), _) => Err(format!("is completed without the term of {rank}")),
            (None, true) => Err("is completed twice".into()),
            (None, false) => Ok(()),
        }
    }

    pub fn reduce<'a>(mut sources: impl Iterator<Item = &'a Self>) -> Result<Self, String> {
        let mut result = sources.next().ok_or("has no source")?.clone();
        for source in sources {
            if source.chunk != result.chunk {
                return Err(format!(
                    "mixes the data of chunks {} and {}",
                    result.chunk, source.chunk
                ));
            } else if let Some(rank) = result.terms.first_common(&source.terms) {
                return Err(format!("counts the term of {rank} twice"));
            }
            Rc::make_mut(&mut result.terms).absorb(&source.terms);
            // Even the order of two terms matters: it decides between two NaNs, and between +0 and
            // -0.
            let pair = (result.order, source.order);
            result.order = BuildHasherDefault::<DefaultHasher>::default().hash_one(pair);
        }
        Ok(result)
    }
}
