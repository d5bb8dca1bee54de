//! What the ranks of one process share of their group.

use std::sync::Arc;

use super::gathering::Gathering;
use super::network::{Membership, Registration};
use super::protocol::{GroupId, Roster};
use crate::config::Settings;
use crate::executor::{Executor, Links};
use crate::global::{Secret, TcpLink};
use crate::health::{Health, Waits};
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
    pub(super) roster: Arc<Roster>,
    /// Set if other processes are in the group, or may join it.
    pub(super) registration: Option<Registration>,
    pub(super) job: Job,
    /// The ranks that go on in the group that replaces this one.
    pub(super) survivors: Gathering<Rank, (), LocalRank>,
}

/// What all groups that descend from one first group share.
#[derive(Clone)]
pub(super) struct Job {
    /// Set if the job has a meeting point.
    pub membership: Option<Arc<Membership>>,
    pub waits: Arc<Waits>,
    /// What brings this host's clock to the job's, in nanoseconds.
    pub clock_offset: i64,
}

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
    pub fn id(&self) -> GroupId {
        self.roster.id
    }

    /// How many groups this one has taken the place of.
    pub fn generation(&self) -> u64 {
        self.roster.generation
    }

    /// `None` for a job that has no meeting point.
    pub fn secret(&self) -> Option<&Secret> {
        Some(self.job.membership.as_ref()?.secret())
    }

    /// Whether another machine could reach this process, in any group of the job.
    pub fn listens_beyond_loopback(&self) -> bool {
        self.job.membership.as_ref().is_some_and(|membership| !membership.is_on_loopback)
    }

    pub fn device_slot(&self, rank: Rank) -> usize {
        let process = self.topology.location(rank).process;
        self.roster.members[process].slot_of(rank).0 as usize
    }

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
        if let Some(registration) =
            self.registration.as_ref().filter(|_| topology.hosts().len() > 1)
        {
            let is_receiver = matches!(traffic, Traffic::From(_));
            let link =
                TcpLink::new(registration.connector.clone(), rank, topology, queue, is_receiver);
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
