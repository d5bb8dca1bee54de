//! From a collective and a strategy to the generator that writes its plan.

use super::choice::Strategy;
use super::plan::Operand::{Input, Loan, Output, Peer, Reply};
use super::plan::{Builder, Operand, Plan, Span, Team, Terms};
use super::topology::Topology;
use super::tree::TreeNode;
use super::{aggregated, direct, flat, hierarchical, ring};
use crate::collective::Collective;
use crate::rank::Rank;

/// A fully resolved strategy, with no `Auto` left in it.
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
    /// One end of a message, which is a broadcast between two ranks.
    Send(Rank),
    Receive(Rank),
    /// One end of a message that is answered, with its reduction by the receiver's input.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    Ask(Rank),
    Answer(Rank),
}

/// All that a plan depends on, besides the topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Recipe {
    pub collective: Collective,
    pub algorithm: Algorithm,
}

impl Recipe {
    /// The steps of `rank`.
    ///
    /// A rank that receives anything hears from every rank before it finishes, directly or through
    /// others, so that it detects any mismatched call. Rooted plans get extra signals where their
    /// data alone does not ensure that.
    pub fn plan(self, topology: &Topology, rank: Rank) -> Plan {
        let (flat, local, global) = match self.algorithm {
            Algorithm::Send(peer) => return message(&[(&[Input], Peer(peer))]),
            Algorithm::Receive(peer) => return message(&[(&[Peer(peer)], Output)]),
            Algorithm::Ask(peer) => {
                return message(&[(&[Input], Loan(peer)), (&[Loan(peer)], Output)]);
            }
            Algorithm::Answer(peer) => return message(&[(&[Peer(peer), Input], Reply(peer))]),
            Algorithm::Aggregated { single_step, .. } if rank.index() >= topology.size() => {
                return aggregated::server(topology, 0..1, 1, single_step);
            }
            Algorithm::Aggregated { layers, single_step } => {
                return aggregated::worker(topology, rank, layers, single_step);
            }
            Algorithm::Flat(strategy) => (Some(strategy), strategy, strategy),
            Algorithm::Hierarchical { local, global } => (None, local, global),
            Algorithm::Loaded(_) => unreachable!("the catalog has those"),
        };
        let ranks = topology.by_host();
        let team = Team::of(&ranks, rank).expect("the rank is in the group");
        let position = |rank| Team::of(&ranks, rank).expect("the root is in the group").me;
        let blocks: Vec<_> = ranks.iter().map(|rank| Span::chunk(rank.index())).collect();
        let tree = |root: u16| match flat {
            Some(strategy) => TreeNode::new(team, position(root.into()), strategy),
            None => hierarchical::tree(topology, rank, root.into(), local, global),
        };
        let (size, whole) = (team.size(), Span::chunk(0));
        let is = |strategy| flat == Some(strategy);

        let mut builder = Builder::default();
        let plan = &mut builder;
        let (mut chunks, mut widest) = (size, 1);
        match self.collective {
            Collective::AllReduce => {
                let Some(strategy) = flat else {
                    return hierarchical::all_reduce(topology, rank, local, global);
                };
                (chunks, widest) = flat::shape(strategy, size);
                flat::all_reduce(
                    plan,
                    team,
                    strategy,
                    Span { start: 0, count: chunks },
                    Terms::WHOLE,
                );
            }
            Collective::Reduce(root) if is(Strategy::TwoShot) => {
                direct::two_shot_reduce(plan, team, &blocks, root.into());
            }
            Collective::Reduce(root) => {
                chunks = 1;
                tree(root).reduce(plan, whole, Terms::WHOLE);
                if size > 2 && !is(Strategy::Centralized) {
                    tree(root).signal_down(plan);
                }
            }
            Collective::Broadcast(root) => {
                chunks = 1;
                if size > 2 {
                    tree(root).signal_up(plan);
                }
                tree(root).broadcast(plan, whole, Input);
            }
            Collective::AllGather if is(Strategy::Ring) => {
                ring::all_gather(plan, team, &blocks, Input)
            }
            Collective::AllGather => direct::all_gather(plan, team, &blocks, Input),
            Collective::ReduceScatter if is(Strategy::Ring) => {
                ring::reduce_scatter(plan, team, &blocks, Terms::WHOLE);
            }
            Collective::ReduceScatter => direct::reduce_scatter(plan, team, &blocks, Terms::WHOLE),
            Collective::AllToAll => direct::all_to_all(plan, team, &blocks),
            Collective::Gather(root) => direct::gather(plan, team, &blocks, root.into()),
            Collective::Scatter(root) => {
                if size > 2 {
                    tree(root).signal_up(plan);
                }
                direct::scatter(plan, team, &blocks, root.into());
            }
        }
        Plan::new(chunks, widest, builder.steps)
    }
}

/// Each step is its sources and its destination.
fn message(steps: &[(&[Operand], Operand)]) -> Plan {
    let mut plan = Builder::default();
    for &(sources, destination) in steps {
        plan.reduce(Span::chunk(0), sources.iter().copied(), [destination], false);
    }
    Plan::new(1, 1, plan.steps)
}
