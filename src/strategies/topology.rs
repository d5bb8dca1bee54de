//! Where the ranks are. All ranks hold the same copy, so they all make the same choices.

use crate::rank::Rank;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Location {
    /// Equal for ranks of one machine or container, even if they do not share memory.
    pub machine: usize,
    /// Equal for ranks that share memory.
    pub host: usize,
    /// Equal for ranks that share an address space.
    pub process: usize,
    /// Whether the rank's machine has more ranks than cores.
    pub crowded: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Topology {
    locations: Vec<Location>,
    /// The ranks of each host in rising order. Hosts are ordered by their first rank.
    hosts: Vec<Vec<Rank>>,
    crowded: bool,
    one_process: bool,
    channels: usize,
    servers: usize,
}

impl Topology {
    pub fn new(locations: Vec<Location>) -> Self {
        let mut ranks: Vec<_> = Rank::all(locations.len()).collect();
        let host = |rank: &Rank| locations[rank.index()].host;
        ranks.sort_by_key(host);
        let mut hosts: Vec<_> = ranks.chunk_by(|a, b| host(a) == host(b)).map(Vec::from).collect();
        hosts.sort();
        let crowded = locations.iter().any(|location| location.crowded);
        let one_process = locations.iter().all(|location| location.process == locations[0].process);
        Self { locations, hosts, crowded, one_process, channels: 1, servers: 0 }
    }

    pub fn with_network(self, channels: usize, servers: usize) -> Self {
        Self { channels, servers, ..self }
    }

    /// How many connections a pair has for its large collectives.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// How many aggregation servers there are. Their numbers follow the ranks'.
    pub fn servers(&self) -> usize {
        self.servers
    }

    /// The group's key in a tuning table. Tables are stored, so the text must not change.
    pub fn shape(&self) -> String {
        let kind = if self.one_process { "threads" } else { "processes" };
        let cores = if self.crowded { ", more than cores" } else { "" };
        let (size, hosts, channels, servers) =
            (self.size(), self.hosts.len(), self.channels, self.servers);
        match hosts {
            1 => format!("{size} {kind}{cores}"),
            _ => format!(
                "{size} ranks on {hosts} hosts, {channels} connections, {servers} servers{cores}"
            ),
        }
    }

    pub fn size_with_servers(&self) -> usize {
        self.size() + self.servers
    }

    pub fn size(&self) -> usize {
        self.locations.len()
    }

    pub fn location(&self, rank: Rank) -> Location {
        self.locations[rank.index()]
    }

    pub fn hosts(&self) -> &[Vec<Rank>] {
        &self.hosts
    }

    /// The ranks that share memory with `rank`, itself included.
    pub fn host_of(&self, rank: Rank) -> &[Rank] {
        let host = self
            .hosts
            .iter()
            .find(|ranks| self.location(ranks[0]).host == self.location(rank).host);
        host.expect("every rank has a host")
    }

    /// Every rank, host by host, so that a ring crosses each host's network link once.
    pub fn by_host(&self) -> Vec<Rank> {
        self.hosts.concat()
    }

    pub fn is_crowded(&self) -> bool {
        self.crowded
    }

    pub fn is_one_machine(&self) -> bool {
        self.locations.iter().all(|location| location.machine == self.locations[0].machine)
    }

    pub fn is_one_process(&self) -> bool {
        self.one_process
    }
}
