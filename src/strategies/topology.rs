//! Where the ranks are. All ranks hold the same copy, so they all make the same choices.

use crate::rank::Rank;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Seat {
    /// Equal for ranks that see the same devices, even if they do not share memory.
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
    places: Vec<Seat>,
    /// The ranks of each host, both in rising order.
    hosts: Vec<Vec<Rank>>,
    crowded: bool,
    one_process: bool,
    rails: usize,
    servers: usize,
}

impl Topology {
    pub fn new(places: Vec<Seat>) -> Self {
        let mut ranks: Vec<_> = Rank::all(places.len()).collect();
        let host = |rank: &Rank| places[rank.index()].host;
        ranks.sort_by_key(host);
        let mut hosts: Vec<_> = ranks.chunk_by(|a, b| host(a) == host(b)).map(Vec::from).collect();
        hosts.sort();
        let crowded = places.iter().any(|place| place.crowded);
        let one_process = places.iter().all(|place| place.process == places[0].process);
        Self { places, hosts, crowded, one_process, rails: 1, servers: 0 }
    }

    pub fn with_network(self, rails: usize, servers: usize) -> Self {
        Self { rails, servers, ..self }
    }

    /// How many connections a pair has for its large collectives.
    pub fn rails(&self) -> usize {
        self.rails
    }

    /// How many aggregation servers there are. Their numbers follow the ranks'.
    pub fn servers(&self) -> usize {
        self.servers
    }

    /// What a tuning table knows the group by, and keeps.
    pub fn shape(&self) -> String {
        let link = if self.one_process { "threads" } else { "processes" };
        let cores = if self.crowded { ", more than cores" } else { "" };
        let (size, hosts, rails, servers) =
            (self.size(), self.hosts.len(), self.rails, self.servers);
        match hosts {
            1 => format!("{size} {link}{cores}"),
            _ => format!(
                "{size} ranks on {hosts} hosts, {rails} connections, {servers} servers{cores}"
            ),
        }
    }

    pub fn endpoints(&self) -> usize {
        self.size() + self.servers
    }

    pub fn size(&self) -> usize {
        self.places.len()
    }

    pub fn place(&self, rank: Rank) -> Seat {
        self.places[rank.index()]
    }

    pub fn hosts(&self) -> &[Vec<Rank>] {
        &self.hosts
    }

    /// The ranks that share memory with `rank`, itself included.
    pub fn host_of(&self, rank: Rank) -> &[Rank] {
        let host =
            self.hosts.iter().find(|ranks| self.place(ranks[0]).host == self.place(rank).host);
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
        self.places.iter().all(|place| place.machine == self.places[0].machine)
    }

    pub fn is_one_process(&self) -> bool {
        self.one_process
    }
}
