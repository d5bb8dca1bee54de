//! The strategies that a user can ask for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::collective::Collective;

/// How an all-reduce moves its data. The choice changes speed, and the order in which floats are
/// summed.
///
/// Sums, means and products of `f16` and `bf16`, and means of integers, are exact only if all
/// values meet in one step. For those, a strategy that passes partial results on falls back to
/// [`OneShot`](Self::OneShot) or [`TwoShot`](Self::TwoShot).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum AllReduceStrategy {
    /// The fastest for the size and the topology, by a cost model.
    #[default]
    Auto,
    /// One rank reduces for all.
    Centralized,
    /// Up a tree in which each rank has this many children, and down again.
    Tree(u32),
    /// Around a ring twice. Each rank talks to two neighbours only.
    Ring,
    /// Recursive halving, then recursive doubling.
    HalvingDoubling,
    /// Each rank sends everything to every other, and reduces on its own.
    OneShot,
    /// Each rank reduces one share for all.
    TwoShot,
    /// Within each host by the local strategy, and between hosts by the global one.
    Hierarchical,
}

/// How a reduce moves its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceStrategy {
    /// The fastest for the size and the topology, by a cost model.
    #[default]
    Auto,
    /// Every rank sends to the root.
    Centralized,
    /// Up a tree in which each rank has this many children. `Tree(1)` is a pipelined chain.
    Tree(u32),
    /// Each rank reduces one share, and sends it to the root.
    TwoShot,
    /// Within each host by the local strategy, then between hosts by the global one.
    Hierarchical,
}

/// How a broadcast moves its data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BroadcastStrategy {
    /// The fastest for the size and the topology, by a cost model.
    #[default]
    Auto,
    /// The root sends to every rank.
    Centralized,
    /// Down a tree in which each rank has this many children. `Tree(1)` is a pipelined chain.
    Tree(u32),
    /// Between hosts by the global strategy, then within each host by the local one.
    Hierarchical,
}

/// How an all-gather or a reduce-scatter moves its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockStrategy {
    /// The fastest for the size and the topology, by a cost model.
    #[default]
    Auto,
    /// Straight from each rank to each other.
    Direct,
    /// Around a ring.
    Ring,
}

/// Inside the crate, the type with the most variants stands for all four.
pub(super) use AllReduceStrategy as Strategy;

impl From<ReduceStrategy> for Strategy {
    fn from(strategy: ReduceStrategy) -> Self {
        match strategy {
            ReduceStrategy::Auto => Self::Auto,
            ReduceStrategy::Centralized => Self::Centralized,
            ReduceStrategy::Tree(arity) => Self::Tree(arity),
            ReduceStrategy::TwoShot => Self::TwoShot,
            ReduceStrategy::Hierarchical => Self::Hierarchical,
        }
    }
}

impl From<BroadcastStrategy> for Strategy {
    fn from(strategy: BroadcastStrategy) -> Self {
        match strategy {
            BroadcastStrategy::Auto => Self::Auto,
            BroadcastStrategy::Centralized => Self::Centralized,
            BroadcastStrategy::Tree(arity) => Self::Tree(arity),
            BroadcastStrategy::Hierarchical => Self::Hierarchical,
        }
    }
}

impl From<BlockStrategy> for Strategy {
    fn from(strategy: BlockStrategy) -> Self {
        match strategy {
            BlockStrategy::Auto => Self::Auto,
            BlockStrategy::Direct => Self::OneShot,
            BlockStrategy::Ring => Self::Ring,
        }
    }
}

/// The form in which `two-shot`, `two_shot` and `TwoShot` are equal.
pub(super) fn folded(name: &str) -> String {
    name.to_ascii_lowercase().replace(['-', '_', ' '], "")
}

/// Of `tree:4` or `Tree(4)`.
fn tree_arity(name: &str) -> Option<u32> {
    let name = name.to_ascii_lowercase();
    let rest = name.trim().strip_prefix("tree")?;
    let arity = rest.strip_prefix(':').or_else(|| rest.strip_circumfix('(', ')'))?;
    arity.trim().parse().ok().filter(|&arity| arity > 0)
}

/// Parses the names that `perf --strategy` takes, such as `two-shot` and `tree:4`.
macro_rules! parse_by_name {
    ($type:ty { $($name:literal => $value:expr),* } $(, $tree:path)?) => {
        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $(if let Some(arity) = tree_arity(text) {
                    return Ok($tree(arity));
                })?
                match folded(text) {
                    $(name if name == folded($name) => Ok($value),)*
                    _ => Err(format!("`{text}` is not one of {}", [$($name),*].join(", "))),
                }
            }
        }
    };
}

parse_by_name!(AllReduceStrategy {
    "auto" => Self::Auto, "centralized" => Self::Centralized, "tree" => Self::Tree(2),
    "ring" => Self::Ring, "halving-doubling" => Self::HalvingDoubling, "one-shot" => Self::OneShot,
    "two-shot" => Self::TwoShot, "hierarchical" => Self::Hierarchical
}, Self::Tree);
parse_by_name!(ReduceStrategy {
    "auto" => Self::Auto, "centralized" => Self::Centralized, "tree" => Self::Tree(2),
    "two-shot" => Self::TwoShot, "hierarchical" => Self::Hierarchical
}, Self::Tree);
parse_by_name!(BroadcastStrategy {
    "auto" => Self::Auto, "centralized" => Self::Centralized, "tree" => Self::Tree(2),
    "hierarchical" => Self::Hierarchical
}, Self::Tree);
parse_by_name!(BlockStrategy { "auto" => Self::Auto, "direct" => Self::Direct, "ring" => Self::Ring });

impl Strategy {
    /// The strategy of this name, if `collective` has it.
    pub(super) fn of(collective: Collective, name: &str) -> Result<Self, String> {
        match collective {
            Collective::AllReduce => name.parse(),
            Collective::Reduce(_) => name.parse::<ReduceStrategy>().map(Self::from),
            Collective::Broadcast(_) => name.parse::<BroadcastStrategy>().map(Self::from),
            Collective::AllGather | Collective::ReduceScatter => {
                name.parse::<BlockStrategy>().map(Self::from)
            }
            _ if matches!(folded(name).as_str(), "auto" | "direct") => Ok(Self::OneShot),
            _ => Err(format!("`{name}` is not one of auto, direct")),
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Centralized => "centralized",
            Self::Tree(arity) => return write!(f, "tree:{arity}"),
            Self::Ring => "ring",
            Self::HalvingDoubling => "halving-doubling",
            Self::OneShot => "one-shot",
            Self::TwoShot => "two-shot",
            Self::Hierarchical => "hierarchical",
        })
    }
}

/// One collective's strategy for the whole group, and those within and between hosts, which apply
/// where `whole` leaves the choice open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Levels {
    pub whole: Strategy,
    pub local: Strategy,
    pub global: Strategy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Preferences {
    pub all_reduce: Levels,
    pub reduce: Levels,
    pub broadcast: Levels,
    pub blocks: Levels,
}

impl Preferences {
    pub(super) fn of(&self, collective: Collective) -> Levels {
        match collective {
            Collective::AllReduce => self.all_reduce,
            Collective::Reduce(_) => self.reduce,
            Collective::Broadcast(_) => self.broadcast,
            Collective::AllGather | Collective::ReduceScatter => self.blocks,
            _ => Levels::default(),
        }
    }

    /// The same choice for every collective.
    pub(super) fn all(levels: Levels) -> Self {
        Self { all_reduce: levels, reduce: levels, broadcast: levels, blocks: levels }
    }

    /// Whether the user has left the choice for `collective` to us.
    pub(super) fn is_open(&self, collective: Collective) -> bool {
        self.of(collective) == Levels::default()
    }

    /// Each choice, with its name in error messages.
    pub fn named(&self) -> impl Iterator<Item = (String, Strategy)> {
        let collectives = [
            ("all-reduce", self.all_reduce),
            ("reduce", self.reduce),
            ("broadcast", self.broadcast),
            ("block", self.blocks),
        ];
        collectives.into_iter().flat_map(|(name, Levels { whole, local, global })| {
            [("", whole), ("local ", local), ("global ", global)]
                .map(|(level, strategy)| (format!("the {level}{name} strategy"), strategy))
        })
    }
}
