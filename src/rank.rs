//! A rank's number within its group.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The largest group that can be formed.
pub const MAX_RANKS: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Rank(pub u32);

impl Rank {
    pub fn new(index: usize) -> Self {
        debug_assert!(index < 2 * MAX_RANKS);
        Self(index as u32)
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// As a [`Collective`](crate::collective::Collective) holds it.
    pub fn as_root(self) -> u16 {
        self.0 as u16
    }

    /// Every rank of a group of `size`, in order.
    pub fn all(size: usize) -> impl DoubleEndedIterator<Item = Self> + Clone {
        (0..size).map(Self::new)
    }
}

impl From<u16> for Rank {
    fn from(root: u16) -> Self {
        Self(root.into())
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)
    }
}
