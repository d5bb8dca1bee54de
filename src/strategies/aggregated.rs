//! An all-reduce through servers that hold no data: each worker sends its tensor once, a share to
//! each server, and receives it once.

use super::choice::Strategy;
use super::plan::Operand::{Input, Output, Peer};
use super::plan::{Builder, Plan, Span, Team, Terms, WINDOW};
use super::topology::Topology;
use super::tree::TreeNode;
use crate::rank::Rank;

/// The ranks that talk to the servers: the first of each host, or all if no partial sum may travel.
fn workers(topology: &Topology, single_step: bool) -> Vec<Rank> {
    if single_step {
        topology.by_host()
    } else {
        topology.hosts().iter().map(|host| host[0]).collect()
    }
}

/// How many layers a worker sends ahead of the one that it receives. A lead of one would keep both
/// directions of its link busy only if nothing were ever late, and more than this would not fit a
/// link's window.
const LEAD: usize = 2 * WINDOW - 1;

/// The data is cut into layers, each with one chunk for every server. Each worker starts a layer at
/// a different server, so that all servers' links are in use at once.
pub fn worker(topology: &Topology, rank: Rank, layers: usize, single_step: bool) -> Plan {
    let (alone, servers) = ([rank], topology.servers());
    let team = Team::of(if single_step { &alone } else { topology.host_of(rank) }, rank)
        .expect("a rank is on its host");
    let first = workers(topology, single_step).iter().position(|&it| it == team.ranks[0]);
    let first = first.expect("a team's first rank is a worker");
    let chunks = |layer: usize| {
        (first..first + servers).map(move |at| {
            let server = at % servers;
            (Span::chunk(layer * servers + server), Peer(Rank::new(topology.size() + server)))
        })
    };
    let tree = |server| {
        let node = TreeNode::new(team, 0, Strategy::Centralized);
        TreeNode { parent: node.parent.or(Some(server)), ..node }
    };

    let mut plan = Builder::default();
    for layer in 0..layers + LEAD {
        for (span, server) in chunks(layer).filter(|_| layer < layers) {
            tree(server).reduce(&mut plan, span, Terms { source: Input, completes: false });
        }
        for (span, server) in layer.checked_sub(LEAD).into_iter().flat_map(chunks) {
            tree(server).broadcast(&mut plan, span, Output);
        }
    }
    Plan::new(layers * servers, 1, plan.steps)
}

/// A server runs the same step for each of these `chunks`, so at run time a plan of one chunk is
/// enough.
pub fn server(
    topology: &Topology,
    chunks: impl Iterator<Item = usize>,
    of: usize,
    single_step: bool,
) -> Plan {
    let (mut plan, workers) = (Builder::default(), workers(topology, single_step));
    for chunk in chunks {
        let all = || workers.iter().copied().map(Peer);
        plan.reduce(Span::chunk(chunk), all(), all(), true);
    }
    Plan::new(of, 1, plan.steps)
}
