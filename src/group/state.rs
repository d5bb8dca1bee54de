//! What the ranks of one process share of their group.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::bootstrap::{GroupId, Membership, Orchestrator, Rendezvous};
use super::gathering::Gathering;
use crate::config::Settings;
use crate::error::Result;
use crate::executor::{Executor, Links};
use crate::global::{Connector, TcpLink};
use crate::health::{CallNumber, Health};
use crate::link::Queue;
use crate::local::{LocalLink, Segment};
use crate::rank::Rank;
use crate::strategies::Topology;

pub(crate) struct Group {
    pub topology: Arc<Topology>,
    /// The peer id of every rank.
    pub ids: Vec<u64>,
    pub settings: Settings,
    pub health: Arc<Health>,
    /// How many times a wait polls before it yields the core.
    pub spins: u32,
    /// Whether each rank of this machine has a second core, for its background thread.
    pub has_spare_cores: bool,
    pub threads: Arc<Segment>,
    /// Set if other processes share this one's memory.
    pub host: Option<Arc<Segment>>,
    /// Set if the group has other processes.
    pub(super) network: Option<Network>,
    /// What brings this host's clock to the group's, in nanoseconds.
    pub(super) clock_offset: i64,
    pub lineage: Lineage,
    /// The ranks that go on in the group that replaces this one.
    pub(super) survivors: Founders,
    /// The ranks of each subgroup that is forming, by the call and the color.
    pub(super) subgroups: Mutex<HashMap<(CallNumber, usize), Weak<Founders>>>,
}

/// The ranks of one process that form a new group.
pub(super) type Founders = Gathering<Rank, (), LocalRank>;

/// One of this process's ranks in a group that has just formed.
pub(crate) struct LocalRank {
    pub(super) group: Arc<Group>,
    /// The rank's position among those of its process.
    pub(super) thread: usize,
}

/// What an executor is for.
#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    /// With the number of the channel.
    Collectives(usize),
    To(Rank),
    From(Rank),
}

impl Group {
    pub(super) fn segments(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.host.iter().chain([&self.threads])
    }

    /// An executor with the links that `rank` needs for `traffic`.
    pub(super) fn executor(&self, rank: Rank, traffic: Traffic) -> Executor {
        let (queue, partner) = match traffic {
            Traffic::Collectives(channel) => (Queue::Collectives(channel as u8), None),
            Traffic::To(peer) | Traffic::From(peer) => (Queue::Messages, Some(peer)),
        };
        let topology = &self.topology;
        // From the farthest link to the nearest, so that each peer ends up with its best.
        let mut links = Links::new(topology.size_with_servers());
        if let Some(network) = self.network.as_ref().filter(|_| topology.hosts().len() > 1) {
            let is_receiver = matches!(traffic, Traffic::From(_));
            let link = TcpLink::new(network.connector.clone(), rank, topology, queue, is_receiver);
            links.add(link, Rank::all(topology.size_with_servers()));
        }
        for segment in self.segments() {
            let ranks = segment.ranks();
            if partner.map_or(ranks.len() > 1, |peer| ranks.contains(&peer)) {
                let link = LocalLink::new(segment.clone(), rank, queue, partner);
                links.add(link, ranks.iter().copied());
            }
        }
        Executor::new(rank, topology.clone(), self.settings.catalog.clone(), links)
    }
}

/// A process's connections to the others.
pub(super) struct Network {
    pub connector: Arc<Connector>,
    pub membership: Membership,
    /// The first rank of each process.
    pub nodes: Vec<Rank>,
    /// The number that this process was launched with.
    pub launcher_rank: Option<usize>,
    /// Where the job meets.
    pub job_rendezvous: Rendezvous,
}

impl Network {
    /// Starts an orchestrator for a later group, where this group's ranks can reach it.
    pub fn host_meeting(&self) -> Result<Orchestrator> {
        let mut address = self.connector.own_address();
        address.set_port(0);
        Orchestrator::listen(address, self.connector.secret().clone())
    }

    /// The way to the orchestrator that `host` has started on `port`.
    pub fn meeting_at(&self, host: Rank, port: u16) -> Rendezvous {
        let mut address = self.connector.address_of(host);
        address.set_port(port);
        Rendezvous::at(address.to_string(), self.connector.secret().clone(), String::new(), false)
    }
}

/// A group's place in the series that a job forms as ranks fail and join.
#[derive(Default)]
pub(crate) struct Lineage {
    pub id: GroupId,
    pub generation: u64,
    pub(super) ancestors: Vec<Ancestor>,
}

/// An earlier group that must still answer status queries. Otherwise a rank that missed its end
/// would take all others for dead.
#[derive(Clone)]
pub(super) struct Ancestor {
    pub _connector: Arc<Connector>,
    /// Whether its successor left out a rank that may be alive. If not, it is kept for one
    /// generation only.
    pub has_absentees: bool,
}

impl Lineage {
    pub(super) fn successor(&self, own: Option<Ancestor>) -> Self {
        let older = self.ancestors.iter().filter(|ancestor| ancestor.has_absentees).cloned();
        Self { id: 0, generation: self.generation + 1, ancestors: older.chain(own).collect() }
    }
}
