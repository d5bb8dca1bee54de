//! Works out from the roster which nodes share memory, devices and cores. All come to one answer.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use super::protocol::{Member, NodeInfo};
use crate::link::MAX_CHANNELS;
use crate::local::HostId;
use crate::strategies::Location;

/// The most channels that a pair gets without being asked.
const USUAL_CHANNELS: usize = 4;

type Node<'a> = (&'a Member, &'a NodeInfo);

/// Each list has an entry for each node.
pub struct NodeMap {
    /// The first node that it could share memory with.
    pub hosts: Vec<usize>,
    /// The first node of the same machine, where a container counts as one.
    machines: Vec<usize>,
    /// How many whole cores each rank of its machine has.
    cores: Vec<usize>,
    /// How many connections each pair of ranks has for its collectives.
    pub channels: usize,
}

impl NodeMap {
    pub fn new(members: &[Member], infos: &[Arc<NodeInfo>]) -> Self {
        let nodes: Vec<_> = members.iter().zip(infos.iter().map(Arc::as_ref)).collect();
        let hosts = first_with_same_key(&nodes, |(member, info)| {
            member.memory?;
            // The descriptor crosses other namespaces, over a socket of the network's.
            let HostId { net_namespace, user, .. } = info.host_id.as_ref()?;
            Some((info.machine(), net_namespace, user))
        });
        let machines = first_with_same_key(&nodes, |(_, info)| {
            let address = info.host_id.is_none().then(|| info.address.ip());
            Some((info.host_id.clone(), address, info.label.clone()))
        });
        let cores = cores_per_rank(&nodes);
        let requested = nodes
            .iter()
            .zip(&cores)
            .map(|((_, info), cores)| info.connections.unwrap_or((cores / 2).min(USUAL_CHANNELS)));
        let is_one_host = hosts.iter().all(|&host| host == 0);
        let channels = if is_one_host { 1 } else { requested.min().unwrap_or(1) };
        Self { hosts, machines, cores, channels: channels.clamp(1, MAX_CHANNELS) }
    }

    /// `mapped` says which nodes could map their host's memory. Where one could not, all of that
    /// host use TCP.
    pub fn location(&self, node: usize, mapped: &[bool]) -> Location {
        let shares_memory = self.neighbours(node).all(|neighbour| mapped[neighbour]);
        Location {
            machine: self.machines[node],
            host: if shares_memory { self.hosts[node] } else { node },
            process: node,
            crowded: self.cores[node] == 0,
        }
    }

    /// The nodes that could share memory with `node`, itself included.
    pub fn neighbours(&self, node: usize) -> impl Iterator<Item = usize> {
        (0..self.hosts.len()).filter(move |&other| self.hosts[other] == self.hosts[node])
    }
}

/// For each node, the first that has the same key. A node without a key is like no other.
fn first_with_same_key<'a, Key: Eq + Hash>(
    nodes: &[Node<'a>],
    key: impl Fn(Node<'a>) -> Option<Key>,
) -> Vec<usize> {
    let mut first = HashMap::new();
    let find = |(node, entry): (usize, &Node<'a>)| {
        key(*entry).map_or(node, |key| *first.entry(key).or_insert(node))
    };
    nodes.iter().enumerate().map(find).collect()
}

fn cores_per_rank(nodes: &[Node]) -> Vec<usize> {
    let machine = |info: &NodeInfo| match &info.host_id {
        Some(near) => near.machine.clone(),
        None => info.address.ip().to_string(),
    };
    let mut machines = HashMap::<_, (usize, Vec<u64>)>::new();
    for (Member { ranks, .. }, info) in nodes {
        let (load, cores) = machines.entry(machine(info)).or_default();
        *load += ranks.len();
        cores.resize(cores.len().max(info.cores.len()), 0);
        cores.iter_mut().zip(&info.cores).for_each(|(cores, more)| *cores |= more);
    }
    let share = |(load, cores): &(usize, Vec<u64>)| count_cores(cores) / load;
    nodes.iter().map(|(_, info)| share(&machines[&machine(info)])).collect()
}

/// Of a set with a bit for each core.
pub fn count_cores(cores: &[u64]) -> usize {
    cores.iter().map(|word| word.count_ones() as usize).sum()
}
