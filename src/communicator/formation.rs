//! Forms a group: meets the other processes, finds out who shares memory, and sets up the links.

use std::collections::HashMap;
use std::sync::Arc;

use super::group::{Group, Lineage, Network};
use super::{Communicator, Member, lifeline};
use crate::config::{CollectiveConfig, Launch, LinkChoice, Settings};
use crate::error::{CollectiveError, Result};
use crate::global::{
    self, Application, Candidate, GroupId, Patience, ProcessId, Role, Secret, Site, Switchboard,
    random_id,
};
use crate::health::Health;
use crate::link::{MOST_RAILS, largest_message};
use crate::local::{MemoryFile, Neighbourhood, Segment, usable_cores};
use crate::rank::Rank;
use crate::strategies::{Seat, Topology, TuningTable};
use crate::trace::Meter;

/// The ranks that this process brings, as peer ids in rising order.
pub(crate) enum Seats {
    /// Ranks are counted off process by process.
    Counted(Vec<u64>),
    /// Each id is the rank.
    Numbered(Vec<u64>),
}

/// What meeting the others settles.
pub struct Outcome {
    pub ranks: Vec<Rank>,
    pub topology: Topology,
    ids: Vec<u64>,
    pub health: Arc<Health>,
    host: Option<Segment>,
    pub network: Option<Network>,
    is_gpu_aware: bool,
    /// The group's id and generation, and the tuning table of its first process.
    agreed: Option<(GroupId, u64, TuningTable)>,
    clock_offset: i64,
}

impl Communicator {
    /// Forms a job's first group. `interruption` ends the wait for other processes, with the error
    /// that it returns.
    pub(crate) fn found(
        config: &CollectiveConfig,
        role: Role,
        seats: Seats,
        interruption: &dyn Fn() -> Option<CollectiveError>,
    ) -> Result<Vec<Self>> {
        let settings = config.settings()?;
        let patience = Patience::new(settings.join_timeout, interruption);
        Self::form(settings, config.launch(role)?, seats, &patience, Lineage::default())
    }

    pub(super) fn form(
        mut settings: Settings,
        launch: Option<Launch>,
        seats: Seats,
        patience: &Patience,
        mut lineage: Lineage,
    ) -> Result<Vec<Self>> {
        let Outcome {
            ranks,
            topology,
            ids,
            health,
            host,
            network,
            is_gpu_aware,
            agreed,
            clock_offset,
        } = match launch {
            Some(launch) => meet(&settings, launch, seats, patience)?,
            None => alone(seats),
        };
        lineage.id = random_id()?;
        if let Some(agreed) = agreed {
            (lineage.id, lineage.generation, Arc::make_mut(&mut settings.catalog).tuning) = agreed;
        }
        let meters = Meter::for_ranks(
            &ranks,
            settings.trace.as_deref(),
            lineage.id,
            lineage.generation,
            clock_offset,
        )?;
        tracing::info!(
            ranks = topology.size(),
            hosts = topology.hosts().len(),
            generation = lineage.generation,
            "a group has formed"
        );
        let threads =
            Segment::private(ranks.clone(), largest_message(topology.size()), topology.rails())
                .map_err(|error| {
                    CollectiveError::system("map memory for the threads' link", error)
                })?;
        // A look is a load in memory, but a system call on a socket: either way some 10 us.
        let spins = match topology.hosts().len() {
            _ if topology.place(ranks[0]).crowded => 0,
            1 => 300,
            _ => 30,
        };
        let group = Arc::new(Group {
            topology: Arc::new(topology),
            ids,
            settings,
            health,
            spins,
            threads: Arc::new(threads),
            host: host.map(Arc::new),
            network,
            is_gpu_aware,
            handover: Default::default(),
            survivors: Default::default(),
            lineage,
        });
        lifeline::watch_over(&group);
        let member = |(thread, (rank, meter))| {
            Self(Arc::new(Member::new(group.clone(), thread, rank, meter)))
        };
        Ok(ranks.into_iter().zip(meters).enumerate().map(member).collect())
    }
}

fn alone((Seats::Counted(ids) | Seats::Numbered(ids)): Seats) -> Outcome {
    let ranks: Vec<_> = Rank::all(ids.len()).collect();
    let place =
        Seat { machine: 0, host: 0, process: 0, crowded: ids.len() > count(&usable_cores()) };
    let health = Arc::new(Health::new(&ranks));
    let topology = Topology::new(vec![place; ids.len()]);
    Outcome {
        topology,
        ranks,
        ids,
        health,
        host: None,
        network: None,
        is_gpu_aware: true,
        agreed: None,
        clock_offset: 0,
    }
}

pub fn meet(
    settings: &Settings,
    launch: Launch,
    seats: Seats,
    patience: &Patience,
) -> Result<Outcome> {
    let Launch { node, nodes, slot, role, rendezvous, venue } = launch;
    let ids_are_ranks = matches!(seats, Seats::Numbered(_));
    let (Seats::Counted(ids) | Seats::Numbered(ids)) = seats;
    let shares_memory = settings.link == LinkChoice::Auto && role != Role::Server;
    let file = shares_memory.then(MemoryFile::create).and_then(Result::ok);
    let (process, job) = (ProcessId::own()?, rendezvous.job().to_owned());
    let venue = venue.unwrap_or_else(|| rendezvous.again(false));
    let mut candidate =
        Candidate::apply(rendezvous, settings.interface, patience, |address| Application {
            job: job.clone(),
            role,
            slot,
            node,
            nodes,
            servers: settings.servers,
            ids: ids.clone(),
            ids_are_ranks,
            settings: settings.shared(),
            tuning: settings.catalog.tuning.clone(),
            site: Site {
                process,
                address,
                neighbourhood: Neighbourhood::of_this_process(),
                label: settings.host.clone(),
                memory: file.as_ref().and_then(|file| file.handle().ok()),
                cores: usable_cores(),
                is_gpu_aware: cfg!(feature = "gpu"),
                connections: settings.connections,
            },
        })?;
    let clock_offset =
        if settings.trace.is_some() { candidate.clock_offset(patience)? } else { 0 };

    let (roster, node) = (candidate.roster.clone(), candidate.node);
    let (members, servers) =
        roster.members.split_at(roster.members.partition_point(|it| !it.ids.is_empty()));
    let size = members.iter().map(|member| member.ranks.len()).sum();
    let (leaders, machines, cores) = (leaders(members), machines(members), cores_per_rank(members));
    let wish = |(member, cores): (&global::Member, &usize)| {
        member.site.connections.unwrap_or((cores / 2).min(4))
    };
    let is_one_host = leaders.iter().all(|&leader| leader == 0);
    let rails = members
        .iter()
        .zip(&cores)
        .map(wish)
        .min()
        .filter(|_| !is_one_host)
        .unwrap_or(1)
        .clamp(1, MOST_RAILS);
    let host =
        (node < members.len()).then(|| map_host(members, &leaders, node, size, rails)).flatten();
    let mapped = candidate.compare_mappings(host.is_some(), patience)?;
    // Where one process of a host cannot map its memory, all of them use TCP.
    let shares = |node: usize| {
        (0..members.len()).all(|other| leaders[other] != leaders[node] || mapped[other])
    };

    let mut seats = Vec::with_capacity(size);
    for (process, member) in members.iter().enumerate() {
        let host = if shares(process) { leaders[process] } else { process };
        let place =
            Seat { machine: machines[process], host, process, crowded: cores[process] == 0 };
        seats.extend(
            member
                .ranks
                .iter()
                .zip(&member.ids)
                .map(|(&rank, &id)| (rank, place, id, member.site.address)),
        );
    }
    seats.sort_by_key(|seat| seat.0);

    let ranks = roster.members[node].ranks.clone();
    let health = Arc::new(Health::new(&ranks));
    let addresses = seats
        .iter()
        .map(|seat| seat.3)
        .chain(servers.iter().map(|server| server.site.address))
        .collect();
    let network = candidate.start(&health).and_then(|(membership, listener)| {
        let secret = Secret::new(&roster.secret);
        let switchboard = Switchboard::start(
            listener,
            addresses,
            secret,
            settings.encrypts,
            settings.call_timeout,
        )?
        .into();
        let nodes = members.iter().map(|member| member.ranks[0]).collect();
        Ok(Network { switchboard, membership, nodes, slot, venue })
    });
    Ok(Outcome {
        ranks,
        topology: Topology::new(seats.iter().map(|seat| seat.1).collect())
            .with_network(rails, servers.len()),
        ids: seats.iter().map(|seat| seat.2).collect(),
        health,
        host: host.filter(|_| shares(node)),
        network: Some(network.map_err(|error| CollectiveError::system("start a thread", error))?),
        is_gpu_aware: members.iter().all(|member| member.site.is_gpu_aware),
        agreed: Some((roster.id, roster.generation, roster.tuning)),
        clock_offset,
    })
}

/// For each node, the first node that it could share memory with.
fn leaders(members: &[global::Member]) -> Vec<usize> {
    let mut first = HashMap::new();
    let leader = |(node, member): (usize, &'_ global::Member)| match &member.site {
        Site { neighbourhood: Some(near), memory: Some(_), label, .. } => {
            *first.entry((near.clone(), label.clone())).or_insert(node)
        }
        _ => node,
    };
    members.iter().enumerate().map(leader).collect()
}

/// For each node, the first node that has the same devices. A container has its own.
fn machines(members: &[global::Member]) -> Vec<usize> {
    let mut first = HashMap::new();
    let machine = |(node, global::Member { site, .. }): (usize, &'_ global::Member)| {
        let address = site.neighbourhood.is_none().then(|| site.address.ip());
        *first.entry((site.neighbourhood.clone(), address, site.label.clone())).or_insert(node)
    };
    members.iter().enumerate().map(machine).collect()
}

/// The segment of this node's host, if it has company there and the system allows it.
fn map_host(
    members: &[global::Member],
    leaders: &[usize],
    node: usize,
    size: usize,
    rails: usize,
) -> Option<Segment> {
    let neighbours = members.iter().zip(leaders).filter(|(_, leader)| **leader == leaders[node]);
    let mut ranks = Vec::new();
    for (member, _) in neighbours {
        let pid = member.site.memory?.pid;
        ranks.extend(member.ranks.iter().map(|&rank| (rank, pid)));
    }
    ranks.sort();
    let (own, file) = (&members[node].ranks, members[leaders[node]].site.memory?);
    (ranks.len() > own.len())
        .then(|| Segment::shared(file, ranks, own[0], largest_message(size), rails).ok())?
}

/// For each node, how many whole cores each rank of its machine has.
fn cores_per_rank(members: &[global::Member]) -> Vec<usize> {
    let machine = |site: &Site| match &site.neighbourhood {
        Some(near) => near.machine.clone(),
        None => site.address.ip().to_string(),
    };
    let mut machines = HashMap::<_, (usize, Vec<u64>)>::new();
    for global::Member { ranks, site, .. } in members {
        let (load, cores) = machines.entry(machine(site)).or_default();
        *load += ranks.len();
        cores.resize(cores.len().max(site.cores.len()), 0);
        cores.iter_mut().zip(&site.cores).for_each(|(cores, more)| *cores |= more);
    }
    let share = |(load, cores): &(usize, Vec<u64>)| count(cores) / load;
    members.iter().map(|member| share(&machines[&machine(&member.site)])).collect()
}

fn count(cores: &[u64]) -> usize {
    cores.iter().map(|word| word.count_ones() as usize).sum()
}
