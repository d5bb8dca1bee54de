//! Two levels: within each host, then between hosts, so that each byte leaves a host once.

use super::choice::Strategy;
use super::plan::Operand::{Input, Output};
use super::plan::{Builder, Plan, Span, Team, Terms};
use super::topology::Topology;
use super::tree::TreeNode;
use super::{direct, flat, ring};
use crate::rank::Rank;

/// The data is cut into partitions. Each host reduces partition `i` onto its `i`-th rank, those
/// ranks all-reduce it between hosts, and each host distributes the result.
pub fn all_reduce(topology: &Topology, rank: Rank, local: Strategy, global: Strategy) -> Plan {
    let hosts = topology.hosts();
    let team = Team::of(topology.host_of(rank), rank).expect("a rank is on its host");
    let tree = matches!(local, Strategy::Centralized | Strategy::Tree(_))
        .then(|| TreeNode::new(team, 0, local));
    let partitions = if tree.is_some() { 1 } else { hosts.iter().map(Vec::len).min().unwrap_or(1) };
    let (width, widest) = flat::shape(global, hosts.len());
    // A column is one chunk of every partition. The local phases go column by column, so that each
    // of their steps spans one chunk.
    let column = |at| {
        (0..partitions).map(|partition| Span::chunk(partition * width + at)).collect::<Vec<_>>()
    };

    let mut plan = Builder::default();
    let partial = Terms { source: Input, completes: false };
    for shares in (0..width).map(column) {
        match (&tree, local) {
            (Some(tree), _) => tree.reduce(&mut plan, shares[0], partial),
            (None, Strategy::Ring) => ring::reduce_scatter(&mut plan, team, &shares, partial),
            (None, _) => direct::reduce_scatter(&mut plan, team, &shares, partial),
        }
    }
    if team.me < partitions {
        let owners: Vec<_> = hosts.iter().map(|host| host[team.me]).collect();
        let owners = Team::of(&owners, rank).expect("a rank owns its partition");
        let partition = Span { start: team.me * width, count: width };
        flat::all_reduce(
            &mut plan,
            owners,
            global,
            partition,
            Terms { source: Output, completes: true },
        );
    }
    for shares in (0..width).map(column) {
        match (&tree, local) {
            (Some(tree), _) => tree.broadcast(&mut plan, shares[0], Output),
            (None, Strategy::Ring) => ring::all_gather(&mut plan, team, &shares, Output),
            (None, _) => direct::all_gather(&mut plan, team, &shares, Output),
        }
    }
    Plan::new(partitions * width, widest, plan.steps)
}

/// A tree over one leader from each host, each with its host's tree beneath it.
pub fn tree(
    topology: &Topology,
    rank: Rank,
    root: Rank,
    local: Strategy,
    global: Strategy,
) -> TreeNode {
    let leader = |host: &[Rank]| host.iter().position(|&rank| rank == root).unwrap_or(0);
    let host = Team::of(topology.host_of(rank), rank).expect("a rank is on its host");
    let within = TreeNode::new(host, leader(host.ranks), local);

    let leaders: Vec<_> = topology.hosts().iter().map(|host| host[leader(host)]).collect();
    match Team::of(&leaders, rank) {
        Some(team) => TreeNode::new(team, leader(&leaders), global).graft(within),
        None => within,
    }
}
