//! Forms a group: meets the other processes, finds out who shares memory, and sets up the links.

use std::collections::HashMap;
use std::sync::Arc;

use super::group::{Group, Network};
use super::{Communicator, Member, lifeline};
use crate::config::{Launch, LinkChoice, Settings};
use crate::error::{CollectiveError, Result};
use crate::global::{self, Application, Candidate, Patience, ProcessId, Site, Switchboard};
use crate::health::Health;
use crate::link::largest_message;
use crate::local::{MemoryFile, Neighbourhood, Segment, usable_cores};
use crate::rank::Rank;
use crate::strategies::{Place, Topology};

/// The ranks that this process brings, as peer ids in rising order.
pub(crate) enum Seats {
    /// Ranks are counted off process by process.
    Counted(Vec<u64>),
    /// Each id is the rank.
    Numbered(Vec<u64>),
}

/// What meeting the others settles.
struct Outcome {
    ranks: Vec<Rank>,
    places: Vec<Place>,
    ids: Vec<u64>,
    health: Arc<Health>,
    host: Option<Segment>,
    network: Option<Network>,
    is_gpu_aware: bool,
}

impl Communicator {
    /// `interruption` ends the wait for other processes, with the error that it returns.
    pub(crate) fn form(
        settings: Settings,
        launch: Option<Launch>,
        seats: Seats,
        interruption: &dyn Fn() -> Option<CollectiveError>,
    ) -> Result<Vec<Self>> {
        let Outcome { ranks, places, ids, health, host, network, is_gpu_aware } = match launch {
            Some(launch) => {
                meet(&settings, launch, seats, &Patience::new(settings.join_timeout, interruption))?
            }
            None => alone(seats),
        };
        let threads = Segment::private(ranks.clone(), largest_message(places.len()))
            .map_err(|error| CollectiveError::system("map memory for the threads' link", error))?;
        let topology = Topology::new(places);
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
        });
        lifeline::watch_over(&group);
        let member = |(thread, rank)| Self(Arc::new(Member::new(group.clone(), thread, rank)));
        Ok(ranks.into_iter().enumerate().map(member).collect())
    }
}

fn alone((Seats::Counted(ids) | Seats::Numbered(ids)): Seats) -> Outcome {
    let ranks: Vec<_> = Rank::all(ids.len()).collect();
    let place =
        Place { machine: 0, host: 0, process: 0, crowded: ids.len() > count(&usable_cores()) };
    let health = Arc::new(Health::new(&ranks));
    Outcome {
        places: vec![place; ids.len()],
        ranks,
        ids,
        health,
        host: None,
        network: None,
        is_gpu_aware: true,
    }
}

fn meet(settings: &Settings, launch: Launch, seats: Seats, patience: &Patience) -> Result<Outcome> {
    let Launch { node, nodes, rendezvous } = launch;
    let ids_are_ranks = matches!(seats, Seats::Numbered(_));
    let (Seats::Counted(ids) | Seats::Numbered(ids)) = seats;
    let file = (settings.link == LinkChoice::Auto).then(MemoryFile::create).and_then(Result::ok);
    let (process, job) = (ProcessId::own()?, rendezvous.job().to_owned());
    let mut candidate = Candidate::apply(rendezvous, patience, |address| Application {
        job: job.clone(),
        node,
        nodes,
        ids: ids.clone(),
        ids_are_ranks,
        settings: settings.shared(),
        site: Site {
            process,
            address,
            neighbourhood: Neighbourhood::of_this_process(),
            label: settings.host.clone(),
            memory: file.as_ref().and_then(|file| file.handle().ok()),
            cores: usable_cores(),
            is_gpu_aware: cfg!(feature = "gpu"),
        },
    })?;

    let (members, node) = (candidate.members.clone(), candidate.node);
    let size = members.iter().map(|member| member.ranks.len()).sum();
    let leaders = leaders(&members);
    let host = map_host(&members, &leaders, node, size);
    let mapped = candidate.compare_mappings(host.is_some(), patience)?;
    // Where one process of a host cannot map its memory, all of them use TCP.
    let shares = |node: usize| {
        (0..members.len()).all(|other| leaders[other] != leaders[node] || mapped[other])
    };
    let (crowded, machines) = (crowded(&members), machines(&members));

    let mut seats = Vec::with_capacity(size);
    for (process, member) in members.iter().enumerate() {
        let host = if shares(process) { leaders[process] } else { process };
        let place = Place { machine: machines[process], host, process, crowded: crowded[process] };
        seats.extend(
            member
                .ranks
                .iter()
                .zip(&member.ids)
                .map(|(&rank, &id)| (rank, place, id, member.site.address)),
        );
    }
    seats.sort_by_key(|seat| seat.0);
    if !seats.iter().map(|seat| seat.0).eq(Rank::all(size)) {
        return Err(CollectiveError::Conflict(
            "the ranks are not numbered from 0 without gaps".into(),
        ));
    }

    let ranks = members[node].ranks.clone();
    let health = Arc::new(Health::new(&ranks));
    let (secret, addresses) = (candidate.secret.clone(), seats.iter().map(|seat| seat.3).collect());
    let network = candidate.start(&health).and_then(|(membership, listener)| {
        let switchboard = Switchboard::start(listener, addresses, secret, true)?;
        Ok(Network { switchboard: Arc::new(switchboard), membership })
    });
    Ok(Outcome {
        ranks,
        places: seats.iter().map(|seat| seat.1).collect(),
        ids: seats.iter().map(|seat| seat.2).collect(),
        health,
        host: host.filter(|_| shares(node)),
        is_gpu_aware: members.iter().all(|member| member.site.is_gpu_aware),
        network: Some(network.map_err(|error| CollectiveError::system("start a thread", error))?),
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
        .then(|| Segment::shared(file, ranks, own[0], largest_message(size)).ok())?
}

/// For each node, whether its machine has more ranks than the cores that they may use.
fn crowded(members: &[global::Member]) -> Vec<bool> {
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
    let is_crowded = |(load, cores): &(usize, Vec<u64>)| *load > count(cores);
    members.iter().map(|member| is_crowded(&machines[&machine(&member.site)])).collect()
}

fn count(cores: &[u64]) -> usize {
    cores.iter().map(|word| word.count_ones() as usize).sum()
}
