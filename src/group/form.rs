//! From a roster to a group. The first group, a subgroup and a successor all come this way.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::fallback::{self, Obstacle};
use super::hooks;
use super::network::Registration;
use super::placement::{NodeMap, count_cores};
use super::protocol::{Member, Roster};
use super::state::{Group, Job, LocalRank};
use crate::config::{LinkChoice, Settings};
use crate::error::{CollectiveError, Result};
use crate::health::{Health, JobRanks, Notice};
use crate::link::largest_message;
use crate::local::{FileHandle, MemoryFile, Segment, usable_cores};
use crate::rank::Rank;
use crate::strategies::{Location, Topology};

/// A file for the host's memory. It must stay open until the group has started.
pub(super) struct MemoryOffer {
    _file: Option<MemoryFile>,
    pub handle: Option<FileHandle>,
}

impl MemoryOffer {
    pub const NONE: Self = Self { _file: None, handle: None };

    pub fn new(settings: &Settings) -> Self {
        let file =
            (settings.link == LinkChoice::Auto).then(MemoryFile::create).and_then(Result::ok);
        Self { handle: file.as_ref().and_then(|file| file.handle().ok()), _file: file }
    }
}

/// A group whose processes have yet to tell each other whether they could map their hosts' memory.
pub(super) struct Draft {
    pub job: Job,
    pub roster: Arc<Roster>,
    /// This process's place among the members.
    own: usize,
    pub health: Arc<Health>,
    /// Both are `None` for a group that no other process is or can be in.
    pub registration: Option<Registration>,
    map: Option<NodeMap>,
    /// `None` if there is nobody to share memory with.
    host: Option<io::Result<Segment>>,
}

impl Draft {
    /// For a group that stays within this process.
    pub fn local(job: Job, roster: Arc<Roster>, job_ranks: JobRanks) -> Self {
        let ranks = &roster.members[0].ranks;
        let health = Arc::new(Health::new(roster.id, ranks, job_ranks, job.waits.clone()));
        Self { job, roster, own: 0, health, registration: None, map: None, host: None }
    }

    pub fn networked(job: Job, roster: Arc<Roster>, job_ranks: JobRanks) -> Self {
        let membership = job.membership.as_ref().expect("the job has other processes");
        let node = membership.node();
        let own = roster.members.iter().position(|it| it.node == node).expect("it is a member");
        let ranks = &roster.members[own].ranks;
        let health = Arc::new(Health::new(roster.id, ranks, job_ranks, job.waits.clone()));
        let registration = membership.register(&roster, &health);
        let map = NodeMap::new(roster.workers(), &registration.infos);
        let host = map_host(&roster, &map, own, membership.answer_limit);
        Self { job, roster, own, health, registration: Some(registration), map: Some(map), host }
    }

    pub fn has_mapped(&self) -> bool {
        matches!(self.host, Some(Ok(_)))
    }

    /// Waits until every member has come this far. Returns what [`finish`](Self::finish) needs.
    pub fn start(&self) -> Result<Vec<bool>> {
        self.registration.as_ref().map_or(Ok(Vec::new()), |it| it.start(self.has_mapped()))
    }

    /// `mapped` says which members could map their host's memory.
    pub fn topology(&self, mapped: &[bool]) -> Topology {
        let (workers, size) = (self.roster.workers(), self.roster.size());
        let crowded = size > count_cores(&usable_cores());
        let mut locations = vec![Location { machine: 0, host: 0, process: 0, crowded }; size];
        let Some(map) = &self.map else { return Topology::new(locations) };
        for (node, member) in workers.iter().enumerate() {
            let location = map.location(node, mapped);
            member.ranks.iter().for_each(|rank| locations[rank.index()] = location);
        }
        let servers = self.roster.members.len() - workers.len();
        Topology::new(locations).with_network(map.channels, servers)
    }

    pub fn own_ranks(&self) -> &[Rank] {
        &self.roster.members[self.own].ranks
    }

    /// Of the nodes that a fallback affects, only the first tells of it.
    fn warn_of_fallback(&self, mapped: &[bool]) {
        let (Some(map), Some(registration)) = (&self.map, &self.registration) else { return };
        if let Some(Err(error)) = &self.host
            && map.neighbours(self.own).find(|&node| !mapped[node]) == Some(self.own)
        {
            fallback::warn_of_failure(error);
        }
        if !self.roster.is_subgroup
            && let Some(obstacle) =
                Obstacle::find(self.roster.workers(), &registration.infos, self.own)
        {
            obstacle.warn();
        }
    }

    pub fn finish(self, settings: Settings, mapped: &[bool]) -> Result<Arc<Group>> {
        if settings.link == LinkChoice::Auto {
            self.warn_of_fallback(mapped);
        }
        let (topology, ranks) = (self.topology(mapped), self.own_ranks().to_vec());
        let Self { job, roster, own, health, registration, map, host } = self;
        let (size, hosts, generation) =
            (topology.size(), topology.hosts().len(), roster.generation);
        tracing::info!(ranks = size, hosts, generation, "a group has formed");

        let mut ids = vec![0; size];
        for (rank, &id) in roster.workers().iter().flat_map(|it| it.ranks.iter().zip(&it.ids)) {
            ids[rank.index()] = id;
        }
        // Polling shared memory is one load, but polling a socket is a system call. Either count comes
        // to some 10 us.
        let spins = match hosts {
            _ if topology.location(ranks[0]).crowded => 0,
            1 => 300,
            _ => 30,
        };
        let machine = |rank| topology.location(rank).machine;
        let ranks_here = Rank::all(size).filter(|&rank| machine(rank) == machine(ranks[0])).count();
        let all_have_mapped = map.is_some_and(|map| map.neighbours(own).all(|node| mapped[node]));
        let threads = Segment::private(ranks, largest_message(size), topology.channels()).map_err(
            |error| {
                let error = CollectiveError::system("map memory for the threads' link", error);
                // The others have started.
                health.publish(Notice::Fault { from: 0, error: error.clone() });
                error
            },
        )?;
        let group = Arc::new(Group {
            has_spare_cores: count_cores(&usable_cores()) >= 2 * ranks_here,
            topology: Arc::new(topology),
            ids,
            settings,
            health,
            spins,
            threads: Arc::new(threads),
            host: host.and_then(Result::ok).filter(|_| all_have_mapped).map(Arc::new),
            roster,
            registration,
            job,
            survivors: Default::default(),
        });
        hooks::leave_at_exit(&group);
        Ok(group)
    }
}

pub(super) fn local_ranks(group: Arc<Group>) -> Vec<LocalRank> {
    let threads = 0..group.threads.ranks().len();
    threads.map(|thread| LocalRank { group: group.clone(), thread }).collect()
}

/// The segment of this node's host, if other nodes are there.
fn map_host(
    roster: &Roster,
    map: &NodeMap,
    node: usize,
    answer_limit: Duration,
) -> Option<io::Result<Segment>> {
    let workers = roster.workers();
    let (own, mut ranks) = (&workers.get(node)?.ranks, Vec::new());
    for Member { ranks: theirs, memory, .. } in map.neighbours(node).map(|other| &workers[other]) {
        let process = (*memory)?.owner;
        ranks.extend(theirs.iter().map(|&rank| (rank, process)));
    }
    ranks.sort_by_key(|&(rank, _)| rank);
    if ranks.len() == own.len() {
        return None;
    }
    let file = workers[map.hosts[node]].memory?;
    let tile = largest_message(roster.size());
    Some(Segment::shared(file, ranks, own[0], tile, map.channels, answer_limit))
}
