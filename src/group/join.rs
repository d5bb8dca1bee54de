//! A process's way into its first group.

use std::sync::Arc;

use super::form::{Draft, MemoryOffer, local_ranks};
use super::hooks;
use super::network::{Admission, Deadline, Membership, Rendezvous};
use super::protocol::{
    DeviceSlot, JoinKind, JoinRequest, Member, NodeId, NodeInfo, ProcessId, Roster,
};
use super::shrink::start_or_replace;
use super::state::{Job, LocalRank};
use crate::config::{CollectiveConfig, Placement, Settings};
use crate::error::{CollectiveError, Result};
use crate::global::secret::random_id;
use crate::health::{JobRanks, Waits};
use crate::local::{HostId, VisibleGpus, usable_cores};

/// Forms a job's first group, with a rank for each of these peer `ids`. `interruption` ends the
/// wait for other processes, with the error that it returns.
pub(crate) fn form_first(
    config: &CollectiveConfig,
    kind: JoinKind,
    ids: Vec<u64>,
    interruption: &dyn Fn() -> Option<CollectiveError>,
) -> Result<Vec<LocalRank>> {
    let mut settings = config.settings()?;
    let placement = config.placement(kind == JoinKind::Elastic)?;
    if settings.installs_hooks {
        hooks::install();
    }
    let Some(placement) = placement else {
        return alone(ids)?.finish(settings, &[]).map(local_ranks);
    };
    let deadline = Deadline::new(settings.join_timeout, interruption);
    loop {
        let memory = MemoryOffer::new(&settings);
        let draft = join(&mut settings, &placement, kind, (&ids, &memory), &deadline)?;
        let started = match draft.roster.predecessor {
            None => draft.start().map(|mapped| (draft, mapped)),
            Some(_) => start_or_replace(draft, &settings, &ids, false),
        };
        match started {
            // A newcomer was too slow, and waits for the next admission.
            Err(CollectiveError::Excluded) if !deadline.time_left()?.is_zero() => {}
            started => {
                let (draft, mapped) = started?;
                return draft.finish(settings, &mapped).map(local_ranks);
            }
        }
    }
}

/// What the orchestrator that `config` leads to says of its ranks.
pub(crate) fn status(config: &CollectiveConfig) -> Result<String> {
    Rendezvous::new(&config.meeting_point()?, false).status()
}

fn alone(ids: Vec<u64>) -> Result<Draft> {
    let node = NodeId(random_id()?);
    let slots = (0..).map(DeviceSlot).take(ids.len()).collect();
    let roster = Roster::first(node.0, vec![Member { slots, ..Member::new(node, ids, None) }]);
    let job = Job { membership: None, waits: Arc::new(Waits::new(node.0)), clock_offset: 0 };
    Ok(Draft::local(job, Arc::new(roster), JobRanks::default()))
}

/// Waits until a group takes this process in, and puts the job's tuning table into `settings`.
pub(super) fn join(
    settings: &mut Settings,
    &Placement { node, nodes, ref meeting_point }: &Placement,
    kind: JoinKind,
    (ids, memory): (&[u64], &MemoryOffer),
    deadline: &Deadline,
) -> Result<Draft> {
    let request = |address| {
        let info = NodeInfo {
            id: NodeId(random_id()?),
            process: ProcessId::own()?,
            launcher_rank: node,
            address,
            host_id: HostId::of_this_process(),
            label: settings.host.clone(),
            cores: usable_cores(),
            gpus: VisibleGpus::of_this_process(),
            connections: settings.connections,
        };
        Ok(JoinRequest {
            job: meeting_point.job.clone(),
            kind,
            node,
            nodes,
            servers: settings.servers,
            ids: ids.to_vec(),
            memory: memory.handle,
            settings: settings.shared(),
            tuning: settings.catalog.tuning.clone(),
            info,
        })
    };
    let may_host = kind != JoinKind::Server && node.unwrap_or(0) == 0;
    let Admission { membership, roster, tuning, clock_offset } =
        Membership::join(Rendezvous::new(meeting_point, may_host), settings, deadline, request)?;
    Arc::make_mut(&mut settings.catalog).tuning = tuning;
    let job = Job { waits: membership.waits(), membership: Some(membership), clock_offset };
    Ok(Draft::networked(job, roster, JobRanks::default()))
}
