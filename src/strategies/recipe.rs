//! From a collective and a strategy to the generator that writes its plan.

use super::choice::Strategy;
use super::plan::Operand::{Input, Output, Peer};
use super::plan::{Builder, Plan, Span, Team, Terms};
use super::topology::Topology;
use super::tree::Node;
use super::{aggregated, direct, halving_doubling, hierarchical, ring};
use crate::rank::Rank;

/// Who ends up with what.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pattern {
    AllReduce,
    Reduce(Rank),
    Broadcast(Rank),
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather(Rank),
    Scatter(Rank),
    Send(Rank),
    Receive(Rank),
    /// An aggregation server's part in an all-reduce.
    Aggregate,
}

impl Pattern {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce | Self::Aggregate => "all_reduce",
            Self::Reduce(_) => "reduce",
            Self::Broadcast(_) => "broadcast",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Gather(_) => "gather",
            Self::Scatter(_) => "scatter",
            Self::Send(_) => "send",
            Self::Receive(_) => "receive",
        }
    }

    pub fn root(self) -> Option<Rank> {
        match self {
            Self::Reduce(root)
            | Self::Broadcast(root)
            | Self::Gather(root)
            | Self::Scatter(root) => Some(root),
            _ => None,
        }
    }

    pub fn has_blocks(self) -> bool {
        matches!(
            self,
            Self::AllGather
                | Self::ReduceScatter
                | Self::AllToAll
                | Self::Gather(_)
                | Self::Scatter(_)
        )
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce(_) | Self::ReduceScatter)
    }
}

/// A strategy with nothing left open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Algorithm {
    Flat(Strategy),
    Hierarchical {
        local: Strategy,
        global: Strategy,
    },
    /// Through the servers. With `single_step`, no host sums its ranks' terms first.
    Aggregated {
        layers: usize,
        single_step: bool,
    },
    /// The catalog's plan of this number.
    Loaded(usize),
}

/// All that a plan depends on, besides the topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Recipe {
    pub pattern: Pattern,
    pub algorithm: Algorithm,
}

impl Recipe {
    /// The steps of `rank`.
    ///
    /// A rank that receives anything hears from every rank before it finishes, directly or through
    /// others, so that no mismatch escapes it. Rooted plans get signals where their data does not
    /// see to that.
    pub fn plan(self, topology: &Topology, rank: Rank) -> Plan {
        let (flat, local, global) = match (self.pattern, self.algorithm) {
            (Pattern::Aggregate, Algorithm::Aggregated { single_step, .. }) => {
                return aggregated::server(topology, 0..1, 1, single_step);
            }
            (_, Algorithm::Aggregated { layers, single_step }) => {
                return aggregated::worker(topology, rank, layers, single_step);
            }
            (_, Algorithm::Flat(strategy)) => (Some(strategy), strategy, strategy),
            (_, Algorithm::Hierarchical { local, global }) => (None, local, global),
            (_, Algorithm::Loaded(_)) => unreachable!("the catalog has those"),
        };
        let ranks = topology.by_host();
        let team = Team::of(&ranks, rank).expect("the rank is in the group");
        let position = |rank| Team::of(&ranks, rank).expect("the root is in the group").me;
        let blocks: Vec<_> = ranks.iter().map(|rank| Span::chunk(rank.index())).collect();
        let tree = |root| match flat {
            Some(strategy) => Node::new(team, position(root), strategy),
            None => hierarchical::tree(topology, rank, root, local, global),
        };
        let (size, whole) = (team.size(), Span::chunk(0));
        let is = |strategy| flat == Some(strategy);

        let mut builder = Builder::default();
        let plan = &mut builder;
        let (mut chunks, mut widest) = (size, 1);
        match self.pattern {
            Pattern::AllReduce | Pattern::Aggregate => {
                let Some(strategy) = flat else {
                    return hierarchical::all_reduce(topology, rank, local, global);
                };
                (chunks, widest) = all_reduce_shape(strategy, size);
                flat_all_reduce(
                    plan,
                    team,
                    strategy,
                    Span { start: 0, count: chunks },
                    Terms::WHOLE,
                );
            }
            Pattern::Reduce(root) if is(Strategy::TwoShot) => {
                direct::two_shot_reduce(plan, team, &blocks, root);
            }
            Pattern::Reduce(root) => {
                chunks = 1;
                tree(root).reduce(plan, whole, Terms::WHOLE);
                if size > 2 && !is(Strategy::Centralized) {
                    tree(root).signal_down(plan);
                }
            }
            Pattern::Broadcast(root) => {
                chunks = 1;
                if size > 2 {
                    tree(root).signal_up(plan);
                }
                tree(root).broadcast(plan, whole, Input);
            }
            Pattern::AllGather if is(Strategy::Ring) => {
                ring::all_gather(plan, team, &blocks, Input)
            }
            Pattern::AllGather => direct::all_gather(plan, team, &blocks, Input),
            Pattern::ReduceScatter if is(Strategy::Ring) => {
                ring::reduce_scatter(plan, team, &blocks, Terms::WHOLE);
            }
            Pattern::ReduceScatter => direct::reduce_scatter(plan, team, &blocks, Terms::WHOLE),
            Pattern::AllToAll => direct::all_to_all(plan, team, &blocks),
            Pattern::Gather(root) => direct::gather(plan, team, &blocks, root),
            Pattern::Scatter(root) => {
                if size > 2 {
                    tree(root).signal_up(plan);
                }
                direct::scatter(plan, team, &blocks, root);
            }
            Pattern::Send(peer) => {
                chunks = 1;
                plan.copy(whole, Input, [Peer(peer)]);
            }
            Pattern::Receive(peer) => {
                chunks = 1;
                plan.copy(whole, Peer(peer), [Output]);
            }
        }
        Plan::new(chunks, widest, builder.steps)
    }
}

/// How many chunks an all-reduce of `size` ranks needs, and how many its widest step spans.
pub(super) fn all_reduce_shape(strategy: Strategy, size: usize) -> (usize, usize) {
    match strategy {
        Strategy::Ring | Strategy::TwoShot => (size, 1),
        Strategy::HalvingDoubling if size.is_power_of_two() => (size, size.div_ceil(2)),
        Strategy::HalvingDoubling => [halving_doubling::core_size(size); 2].into(),
        _ => (1, 1),
    }
}

pub(super) fn flat_all_reduce(
    plan: &mut Builder,
    team: Team,
    strategy: Strategy,
    span: Span,
    terms: Terms,
) {
    let shares: Vec<_> = span.chunks().map(Span::chunk).collect();
    match strategy {
        _ if team.size() == 1 => plan.reduce(span, [terms.source], [Output], terms.completes),
        Strategy::Ring => ring::all_reduce(plan, team, &shares, terms),
        Strategy::HalvingDoubling => halving_doubling::all_reduce(plan, team, span, terms),
        Strategy::OneShot => direct::one_shot(plan, team, span, terms),
        Strategy::TwoShot => direct::two_shot(plan, team, &shares, terms),
        _ => Node::new(team, 0, strategy).all_reduce(plan, span, terms),
    }
}
