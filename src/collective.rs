//! The list of collectives, which plans, calls and signatures share.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::rank::Rank;

/// What a plan or a call computes. A number is the root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Collective {
    AllReduce,
    Reduce(u16),
    Broadcast(u16),
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather(u16),
    Scatter(u16),
}

impl Collective {
    /// Each collective, with rank 0 as its root.
    pub(crate) const ALL: [Self; 8] = [
        Self::AllReduce,
        Self::Reduce(0),
        Self::Broadcast(0),
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Gather(0),
        Self::Scatter(0),
    ];

    /// The position in [`ALL`](Self::ALL), whatever the root.
    #[inline]
    pub(crate) fn index(self) -> usize {
        let is_same = |other| std::mem::discriminant(other) == std::mem::discriminant(&self);
        Self::ALL.iter().position(is_same).expect("every collective is listed")
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Reduce(_) => "reduce",
            Self::Broadcast(_) => "broadcast",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Gather(_) => "gather",
            Self::Scatter(_) => "scatter",
        }
    }

    #[inline]
    pub(crate) fn root(self) -> Option<Rank> {
        match self {
            Self::Reduce(root)
            | Self::Broadcast(root)
            | Self::Gather(root)
            | Self::Scatter(root) => Some(root.into()),
            _ => None,
        }
    }

    /// Whether the data is one block for each rank.
    pub(crate) fn has_blocks(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Reduce(_) | Self::Broadcast(_))
    }

    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce(_) | Self::ReduceScatter)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        self.root().map_or(Ok(()), |root| write!(f, " with root {}", root.0))
    }
}
