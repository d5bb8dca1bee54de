//! Forms a group, of this process alone or with others.

use std::sync::Arc;

use super::bootstrap::{Deadline, JoinKind, Rendezvous};
use super::hooks;
use super::join::{JoinOptions, Joined, PeerIds, join};
use super::placement::count_cores;
use super::state::{Group, Lineage, LocalRank};
use crate::config::{CollectiveConfig, Placement, Settings};
use crate::error::{CollectiveError, Result};
use crate::global::secret::random_id;
use crate::health::Health;
use crate::link::largest_message;
use crate::local::{Segment, usable_cores};
use crate::rank::Rank;
use crate::strategies::{Location, Topology};

/// Forms a job's first group, with a rank for each of these peer `ids`. `interruption` ends the
/// wait for other processes, with the error that it returns.
pub(crate) fn form_first(
    config: &CollectiveConfig,
    kind: JoinKind,
    ids: Vec<u64>,
    interruption: &dyn Fn() -> Option<CollectiveError>,
) -> Result<Vec<LocalRank>> {
    let settings = config.settings()?;
    let placement = config.placement(kind == JoinKind::Elastic)?;
    let options = placement.map(|Placement { node, nodes, meeting_point }| JoinOptions {
        kind,
        node,
        nodes,
        launcher_rank: node,
        rendezvous: Rendezvous::new(meeting_point, node.unwrap_or(0) == 0),
        job_rendezvous: None,
    });
    let deadline = Deadline::new(settings.join_timeout, interruption);
    form(settings, options, PeerIds::counted(ids), &deadline, Lineage::default())
}

/// What the orchestrator that `config` leads to says of its ranks.
pub(crate) fn status(config: &CollectiveConfig) -> Result<String> {
    Rendezvous::new(config.meeting_point()?, false).status()
}

/// Without `options`, this process is the whole group.
pub(super) fn form(
    mut settings: Settings,
    options: Option<JoinOptions>,
    own: PeerIds,
    deadline: &Deadline,
    lineage: Lineage,
) -> Result<Vec<LocalRank>> {
    if settings.installs_hooks {
        hooks::install();
    }
    let joined = match options {
        Some(options) => join(&settings, options, &own, deadline)?,
        None => alone(&settings, own.ids, lineage.generation)?,
    };
    let Joined { id, generation, ranks, topology, .. } = joined;
    Arc::make_mut(&mut settings.catalog).tuning = joined.tuning;
    let (size, hosts) = (topology.size(), topology.hosts().len());
    tracing::info!(ranks = size, hosts, generation, "a group has formed");

    let threads = Segment::private(ranks.clone(), largest_message(size), topology.channels())
        .map_err(|error| CollectiveError::system("map memory for the threads' link", error))?;
    // Polling shared memory is one load, but polling a socket is a system call. Either count comes
    // to some 10 us.
    let spins = match hosts {
        _ if topology.location(ranks[0]).crowded => 0,
        1 => 300,
        _ => 30,
    };
    let machine = |rank| topology.location(rank).machine;
    let ranks_here = Rank::all(size).filter(|&rank| machine(rank) == machine(ranks[0])).count();
    let group = Arc::new(Group {
        has_spare_cores: count_cores(&usable_cores()) >= 2 * ranks_here,
        topology: Arc::new(topology),
        ids: joined.ids,
        settings,
        health: joined.health,
        spins,
        threads: Arc::new(threads),
        host: joined.host.map(Arc::new),
        network: joined.network,
        clock_offset: joined.clock_offset,
        lineage: Lineage { id, generation, ..lineage },
        survivors: Default::default(),
        subgroups: Default::default(),
    });
    hooks::leave_at_exit(&group);
    Ok((0..ranks.len()).map(|thread| LocalRank { group: group.clone(), thread }).collect())
}

fn alone(settings: &Settings, ids: Vec<u64>, generation: u64) -> Result<Joined> {
    let ranks: Vec<_> = Rank::all(ids.len()).collect();
    let crowded = ranks.len() > count_cores(&usable_cores());
    let location = Location { machine: 0, host: 0, process: 0, crowded };
    Ok(Joined {
        id: random_id()?,
        generation,
        topology: Topology::new(vec![location; ranks.len()]),
        tuning: settings.catalog.tuning.clone(),
        health: Arc::new(Health::new(&ranks)),
        ranks,
        ids,
        host: None,
        network: None,
        clock_offset: 0,
    })
}
