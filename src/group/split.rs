//! Subgroups. Each has links of its own, so it works at the same time as its parent and outlives it.
//! It shares the job's port, thread and control connections.
//!
//! The ranks agree on a subgroup through three all-gathers in the parent, so a failure meanwhile is
//! that of any other call.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::endpoint::Endpoint;
use super::form::{Draft, MemoryOffer};
use super::protocol::{Member, NodeId, Roster};
use super::state::{Group, LocalRank};
use super::values;
use crate::config::Settings;
use crate::error::{CollectiveError, Result};
use crate::health::{Health, Notice};
use crate::local::FileHandle;
use crate::rank::Rank;
use crate::signature::{Purpose, Signature, digest};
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
    let is_local = ranks.iter().all(|&rank| process(rank) == process(own));
    let speaks_for_process =
        ranks.iter().find(|&&rank| process(rank) == process(own)) == Some(&own);
    let memory = if speaks_for_process && !is_local {
        MemoryOffer::new(&settings)
    } else {
        MemoryOffer::NONE
    };
    let offers = values::all_gather(parent, signature, &memory.handle)?;

    let id = digest([group.roster.id, parent.calls(), color as u64]);
    let subgroup = Subgroup::find(id, group.roster.members[process(own)].node);
    let (health, has_mapped) = subgroup.draft(|| {
        let roster = Arc::new(roster(group, id, &ranks, &offers));
        let (job, job_ranks) = (group.job.clone(), group.health.job_ranks.select(ranks.clone()));
        if is_local {
            Draft::local(job, roster, job_ranks)
        } else {
            Draft::networked(job, roster, job_ranks)
        }
    });
    // After this, every member's node knows of the subgroup.
    let formed = values::all_gather(parent, signature, &has_mapped).and_then(|all| {
        let mapped = |member: &Member| all[ranks[member.ranks[0].index()].index()];
        subgroup.finish(settings, mapped).map_err(|error| parent.fail(error))
    });
    let group = formed.inspect_err(|error| {
        // Others may have got through.
        health.publish(Notice::Fault { from: 0, error: error.in_other_group() });
        health.publish(Notice::left(new_rank, 0));
    })?;
    let thread = group.threads.ranks().binary_search(&new_rank).expect("it is of this process");
    Endpoint::new(LocalRank { group, thread }).inspect(|endpoint| endpoint.note_use())
}

/// `ranks` are the parent's, in the subgroup's order. `offers` has an entry for each of the parent's.
fn roster(parent: &Group, id: u64, ranks: &[Rank], offers: &[Option<FileHandle>]) -> Roster {
    let mut members = BTreeMap::new();
    for (new_rank, &old_rank) in Rank::all(ranks.len()).zip(ranks) {
        let process = parent.topology.location(old_rank).process;
        let (node, memory) = (parent.roster.members[process].node, offers[old_rank.index()]);
        let member =
            members.entry(process).or_insert_with(|| Member::new(node, Vec::new(), memory));
        member.ranks.push(new_rank);
        member.ids.push(new_rank.0.into());
        member.slots.push(parent.roster.members[process].slot_of(old_rank));
    }
    let members = members.into_values().collect();
    Roster {
        id,
        predecessor: None,
        generation: 0,
        is_subgroup: true,
        members,
        departed: Vec::new(),
    }
}

/// Where this process's ranks of one subgroup meet. Whichever comes first does each step for all.
#[derive(Default)]
struct Subgroup(Mutex<Stage>);

#[derive(Default)]
struct Stage {
    draft: Option<Draft>,
    group: Option<Result<Arc<Group>>>,
}

impl Subgroup {
    /// It is there until the last of the ranks has let go, and all take hold before any does.
    fn find(id: u64, node: NodeId) -> Arc<Self> {
        static FORMING: Mutex<BTreeMap<(u64, NodeId), Weak<Subgroup>>> =
            Mutex::new(BTreeMap::new());
        let mut forming = FORMING.lock();
        forming.retain(|_, subgroup| subgroup.strong_count() > 0);
        forming.get(&(id, node)).and_then(Weak::upgrade).unwrap_or_else(|| {
            let subgroup = Arc::default();
            forming.insert((id, node), Arc::downgrade(&subgroup));
            subgroup
        })
    }

    /// Also returns whether the host's memory could be mapped.
    fn draft(&self, make: impl FnOnce() -> Draft) -> (Arc<Health>, bool) {
        let mut stage = self.0.lock();
        let draft = stage.draft.get_or_insert_with(make);
        (draft.health.clone(), draft.has_mapped())
    }

    fn finish(
        &self,
        settings: Settings,
        has_mapped: impl Fn(&Member) -> bool,
    ) -> Result<Arc<Group>> {
        let Stage { draft, group } = &mut *self.0.lock();
        let finish = || {
            let draft = draft.take().expect("each rank drafts first");
            let mapped: Vec<_> = draft.roster.members.iter().map(has_mapped).collect();
            draft.finish(settings, &mapped)
        };
        group.get_or_insert_with(finish).clone()
    }
}
