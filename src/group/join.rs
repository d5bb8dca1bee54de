//! Meets the other processes of a group, maps the host's memory, and starts to listen for data.

use std::sync::Arc;

use super::bootstrap::{
    Deadline, GroupId, JoinKind, JoinRequest, NodeInfo, PendingNode, ProcessId, Rendezvous,
    RosterEntry,
};
use super::placement::NodeMap;
use super::state::Network;
use crate::config::{LinkChoice, Settings};
use crate::error::{CollectiveError, Result};
use crate::global::{Connector, Secret};
use crate::health::Health;
use crate::link::largest_message;
use crate::local::{HostId, MemoryFile, Segment, usable_cores};
use crate::rank::Rank;
use crate::strategies::{Topology, TuningTable};

/// Which meeting a process goes to, and as what.
pub struct JoinOptions {
    pub kind: JoinKind,
    pub node: Option<usize>,
    pub nodes: usize,
    /// The number that the process was launched with.
    pub launcher_rank: Option<usize>,
    pub rendezvous: Rendezvous,
    /// The job's own meeting point, if this meeting is held elsewhere.
    pub job_rendezvous: Option<Rendezvous>,
}

/// The ranks that a process brings.
pub struct PeerIds {
    /// In rising order.
    pub ids: Vec<u64>,
    /// Whether each id is the rank. Otherwise ranks are counted off process by process.
    pub are_ranks: bool,
}

impl PeerIds {
    pub fn counted(ids: Vec<u64>) -> Self {
        Self { ids, are_ranks: false }
    }
}

/// What the meeting has settled.
pub struct Joined {
    pub id: GroupId,
    pub generation: u64,
    /// Those of this process.
    pub ranks: Vec<Rank>,
    /// The peer id of every rank.
    pub ids: Vec<u64>,
    pub topology: Topology,
    /// That of the group's first process.
    pub tuning: TuningTable,
    pub health: Arc<Health>,
    pub host: Option<Segment>,
    pub network: Option<Network>,
    pub clock_offset: i64,
}

pub fn join(
    settings: &Settings,
    options: JoinOptions,
    own: &PeerIds,
    deadline: &Deadline,
) -> Result<Joined> {
    let JoinOptions { kind, node, nodes, launcher_rank, rendezvous, job_rendezvous } = options;
    let shares_memory = settings.link == LinkChoice::Auto && kind != JoinKind::Server;
    let file = shares_memory.then(MemoryFile::create).and_then(Result::ok);
    let (process, job) = (ProcessId::own()?, rendezvous.job().to_owned());
    let job_rendezvous = job_rendezvous.unwrap_or_else(|| rendezvous.again(false));
    let request = |address| JoinRequest {
        job: job.clone(),
        kind,
        launcher_rank,
        node,
        nodes,
        servers: settings.servers,
        ids: own.ids.clone(),
        ids_are_ranks: own.are_ranks,
        settings: settings.shared(),
        tuning: settings.catalog.tuning.clone(),
        info: NodeInfo {
            process,
            address,
            host_id: HostId::of_this_process(),
            label: settings.host.clone(),
            memory: file.as_ref().and_then(|file| file.handle().ok()),
            cores: usable_cores(),
            connections: settings.connections,
        },
    };
    let mut pending = PendingNode::join(rendezvous, settings.interface, deadline, request)?;
    let clock_offset = if settings.trace.is_some() { pending.clock_offset(deadline)? } else { 0 };

    let (roster, node) = (pending.roster.clone(), pending.node);
    let (nodes, servers) =
        roster.entries.split_at(roster.entries.partition_point(|entry| !entry.ids.is_empty()));
    let map = NodeMap::new(nodes);
    let host = if node < nodes.len() { map_host(nodes, &map, node) } else { None };
    let mapped = pending.compare_mappings(host.is_some(), deadline)?;
    let host = host.filter(|_| map.neighbours(node).all(|neighbour| mapped[neighbour]));

    let node_locations: Vec<_> = (0..nodes.len()).map(|node| map.location(node, &mapped)).collect();
    let by_rank = in_rank_order(nodes);
    let locations = by_rank.iter().map(|&(node, _)| node_locations[node]).collect();
    let entries = by_rank.iter().map(|&(node, _)| &nodes[node]).chain(servers);
    let addresses = entries.map(|entry| entry.info.address).collect();

    let ranks = roster.entries[node].ranks.clone();
    let health = Arc::new(Health::new(&ranks));
    let no_thread = |error| CollectiveError::system("start a thread", error);
    let (membership, listener) = pending.start(&health).map_err(no_thread)?;
    let (secret, timeout) = (Secret::new(&roster.secret), settings.call_timeout);
    let connector = Connector::start(listener, addresses, secret, settings.encrypts, timeout);
    let network = Network {
        connector: Arc::new(connector.map_err(no_thread)?),
        membership,
        nodes: nodes.iter().map(|node| node.ranks[0]).collect(),
        launcher_rank,
        job_rendezvous,
    };
    Ok(Joined {
        id: roster.id,
        generation: roster.generation,
        ranks,
        ids: by_rank.iter().map(|&(_, id)| id).collect(),
        topology: Topology::new(locations).with_network(map.channels, servers.len()),
        tuning: roster.tuning,
        health,
        host,
        network: Some(network),
        clock_offset,
    })
}

/// The node and the peer id of each rank.
fn in_rank_order(nodes: &[RosterEntry]) -> Vec<(usize, u64)> {
    let mut all = vec![(0, 0); group_size(nodes)];
    for (node, entry) in nodes.iter().enumerate() {
        for (rank, &id) in entry.ranks.iter().zip(&entry.ids) {
            all[rank.index()] = (node, id);
        }
    }
    all
}

fn group_size(nodes: &[RosterEntry]) -> usize {
    nodes.iter().map(|node| node.ranks.len()).sum()
}

/// The segment of this node's host, if other nodes are there and the system allows it.
fn map_host(nodes: &[RosterEntry], map: &NodeMap, node: usize) -> Option<Segment> {
    let mut ranks = Vec::new();
    for neighbour in map.neighbours(node).map(|neighbour| &nodes[neighbour]) {
        let pid = neighbour.info.memory?.pid;
        ranks.extend(neighbour.ranks.iter().map(|&rank| (rank, pid)));
    }
    ranks.sort();
    let own = &nodes[node].ranks;
    if ranks.len() == own.len() {
        return None;
    }
    let file = nodes[map.hosts[node]].info.memory?;
    Segment::shared(file, ranks, own[0], largest_message(group_size(nodes)), map.channels).ok()
}
