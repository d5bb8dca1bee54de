//! Subgroups. Each is a group of its own, with its own links and orchestrator, so it works at the
//! same time as its parent and outlives it.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::bootstrap::{Deadline, JoinKind};
use super::endpoint::Endpoint;
use super::form::form;
use super::join::{JoinOptions, PeerIds};
use super::state::{Founders, Group, Lineage};
use super::{control, values};
use crate::config::Settings;
use crate::error::{CollectiveError, Result};
use crate::health::CallNumber;
use crate::rank::Rank;
use crate::signature::{Purpose, Signature};
use crate::strategies::ExecutionPlan;

pub(crate) fn split(parent: &Endpoint, color: usize, key: usize) -> Result<Arc<Endpoint>> {
    split_with(parent, color, key, parent.group().settings.clone())
}

/// The same ranks in a group whose calls of the plan's collective run `plan`.
pub(crate) fn bind_plan(parent: &Endpoint, plan: &ExecutionPlan) -> Result<Arc<Endpoint>> {
    let all = values::all_gather(parent, Signature::new(Purpose::Split), &format!("{plan:?}"))?;
    if let Some(rank) = all.iter().position(|other| *other != all[0]) {
        let reason = format!("the plan is {} on rank 0, but {} on rank {rank}", all[0], all[rank]);
        return Err(parent.fail(CollectiveError::Conflict(reason)));
    } else if plan.ranks() != parent.size() {
        let (name, ranks, size) = (plan.name(), plan.ranks(), parent.size());
        return Err(CollectiveError::Plan(format!(
            "the plan {name:?} is for {ranks} ranks, but the group has {size}"
        )));
    }
    let settings = &parent.group().settings;
    let catalog = Arc::new(settings.catalog.bound_to(plan.clone()));
    split_with(parent, 0, parent.rank().index(), Settings { catalog, ..settings.clone() })
}

fn split_with(
    parent: &Endpoint,
    color: usize,
    key: usize,
    settings: Settings,
) -> Result<Arc<Endpoint>> {
    let (group, own, signature) = (parent.group(), parent.rank(), Signature::new(Purpose::Split));
    let requested = values::all_gather(parent, signature, &(color, key))?;
    // The parent's ranks, in the order of the subgroup.
    let mut ranks: Vec<_> =
        Rank::all(parent.size()).filter(|rank| requested[rank.index()].0 == color).collect();
    ranks.sort_by_key(|rank| requested[rank.index()].1);
    let position = ranks.iter().position(|&rank| rank == own);
    let new_rank =
        Rank::new(position.ok_or_else(|| parent.invalid("its color came back changed"))?);

    let process = |rank: Rank| group.topology.location(rank).process;
    let mut processes: Vec<_> = ranks.iter().map(|&rank| process(rank)).collect();
    processes.sort_unstable();
    processes.dedup();

    let network = group.network.as_ref().filter(|_| processes.len() > 1);
    let orchestrator = network.filter(|_| ranks[0] == own).map(|network| network.host_meeting());
    let orchestrator = orchestrator.transpose().map_err(|error| parent.fail(error))?;
    let own_port = orchestrator.as_ref().map(|orchestrator| orchestrator.address().port());
    let port = values::all_gather(parent, signature, &own_port)?[ranks[0].index()];
    let options = network.zip(port).map(|(network, port)| JoinOptions {
        kind: JoinKind::Founder,
        node: processes.binary_search(&process(own)).ok(),
        nodes: processes.len(),
        launcher_rank: network.launcher_rank,
        rendezvous: network.meeting_at(ranks[0], port),
        job_rendezvous: None,
    });

    let next_call = parent.calls() + 1;
    let interruption = || group.health.failure(next_call);
    let deadline = Deadline::new(settings.join_timeout, &interruption);
    let is_complete = |arrived: &BTreeMap<Rank, ()>| {
        let mut local =
            Rank::all(ranks.len()).zip(&ranks).filter(|it| process(*it.1) == process(own));
        match local.find(|(new_rank, _)| !arrived.contains_key(new_rank)) {
            None => Ok(true),
            Some(_) if deadline.has_time_left()? => Ok(false),
            Some((_, missing)) => Err(CollectiveError::NeverJoined {
                missing: vec![missing.index()],
                seconds: deadline.limit.as_secs_f64(),
            }),
        }
    };
    let form_subgroup = |arrived: BTreeMap<Rank, ()>| {
        let ids =
            PeerIds { ids: arrived.keys().map(|rank| rank.0.into()).collect(), are_ranks: true };
        form(Settings { servers: 0, ..settings }, options, ids, &deadline, Lineage::default())
    };
    let joined = founders(group, next_call, color).join(new_rank, (), is_complete, form_subgroup);
    let endpoint = joined.and_then(Endpoint::new).map_err(|mut error| {
        // What has not answered is the subgroup's orchestrator, which its first rank runs.
        if let CollectiveError::Timeout { rank, .. } = &mut error {
            *rank = ranks[0].index();
        }
        parent.fail(error)
    })?;
    control::barrier(parent, signature).map(|()| endpoint)
}

/// Where this process's ranks of one `color` meet, in the split that ends with `call`.
fn founders(group: &Group, call: CallNumber, color: usize) -> Arc<Founders> {
    let mut forming = group.subgroups.lock();
    forming.retain(|_, founders| founders.strong_count() > 0);
    forming.get(&(call, color)).and_then(Weak::upgrade).unwrap_or_else(|| {
        let founders = Arc::default();
        forming.insert((call, color), Arc::downgrade(&founders));
        founders
    })
}
