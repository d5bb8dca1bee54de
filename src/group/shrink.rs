//! A new group in place of this one: without the ranks that failed, or with those that wait.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::control;
use super::endpoint::Endpoint;
use super::form::{Draft, MemoryOffer, local_ranks};
use super::network::Registration;
use super::protocol::{Candidacy, Limits, Member, Roster};
use super::state::{Group, Job, LocalRank};
use crate::collective::Collective;
use crate::config::Settings;
use crate::error::{CollectiveError, Result};
use crate::health::{AwakeClock, JobRanks};
use crate::rank::Rank;
use crate::signature::{Signature, digest};

pub(crate) fn shrink(old: &Endpoint) -> Result<Arc<Endpoint>> {
    replace(old, false)
}

/// `None` if no process waits to join.
pub(crate) fn admit(old: &Endpoint) -> Result<Option<Arc<Endpoint>>> {
    old.check_process()?;
    let registration =
        old.group().registration.as_ref().filter(|_| !old.group().roster.is_subgroup);
    let mut has_heard = [u8::from(registration.is_some_and(|it| it.membership.has_newcomers()))];
    control::maximum(old, Signature::of(Collective::AllReduce), &mut has_heard)?;
    (has_heard == [1]).then(|| replace(old, true)).transpose()
}

fn replace(old: &Endpoint, admits: bool) -> Result<Arc<Endpoint>> {
    old.check_process()?;
    old.users().has_moved_on.store(true, Relaxed);
    let (group, own) = (old.group(), old.rank());
    // Those still in a call come out of it with this error, unless there is an earlier one.
    let elsewhere = old.failure_elsewhere().filter(|_| !admits);
    let elsewhere =
        elsewhere.map(|cause| CollectiveError::OtherGroupFailed { cause, is_survivable: true });
    old.fail(elsewhere.unwrap_or(CollectiveError::finished(own, old.calls())));
    let cause = group.health.fault().expect("it has just been failed");
    old.excuse_from_other_groups(&cause);

    let limits = Limits { join: group.settings.join_timeout, call: group.settings.call_timeout };
    let clock = RefCell::new(AwakeClock::start(Duration::from_secs(1)));
    let is_complete = |arrived: &BTreeMap<Rank, ()>| {
        let waited = clock.borrow_mut().elapsed();
        let is_awaited = |&rank: &Rank| {
            // The rank that the failure names may be stuck, so it gets less time.
            let limit = if cause.blamed() == Some(rank) { limits.answer() } else { limits.busy() };
            !arrived.contains_key(&rank)
                && group.health.departure(rank).is_none()
                && waited <= limit
        };
        Ok(!group.threads.ranks().iter().any(is_awaited))
    };
    let act = |arrived: BTreeMap<Rank, ()>| {
        let ids: Vec<_> = arrived.keys().map(|rank| group.ids[rank.index()]).collect();
        form_successor(group, &ids, admits)
    };
    let new = group.survivors.join(own, (), is_complete, act)?;
    old.forget_failure_elsewhere();
    Endpoint::new(new)
}

/// `ids` are those of this process's ranks that go on.
fn form_successor(group: &Group, ids: &[u64], admits: bool) -> Result<Vec<LocalRank>> {
    let (old, job, settings) = (&group.roster, group.job.clone(), group.settings.clone());
    let Some(registration) = &group.registration else {
        let roster = Roster {
            id: digest([old.id]),
            predecessor: Some(old.id),
            generation: old.generation + 1,
            is_subgroup: old.is_subgroup,
            members: Roster::count_off(vec![old.members[0].survivor(ids, None)]),
            departed: Vec::new(),
        };
        let job_ranks = carry_over(&group.health.job_ranks, old, &roster);
        return Draft::local(job, Arc::new(roster), job_ranks)
            .finish(settings, &[])
            .map(local_ranks);
    };
    let memory = MemoryOffer::new(&settings);
    let predecessor = Predecessor { registration, roster: old, job_ranks: &group.health.job_ranks };
    let draft = predecessor.elect_successor(job, (ids, &memory), admits)?;
    let (draft, mapped) = start_or_replace(draft, &settings, ids, admits)?;
    draft.finish(settings, &mapped).map(local_ranks)
}

/// Starts `draft`. If a member fails before that, the rest go on to yet another group.
pub(super) fn start_or_replace(
    mut draft: Draft,
    settings: &Settings,
    ids: &[u64],
    admits: bool,
) -> Result<(Draft, Vec<bool>)> {
    const MOST_TRIES: usize = 16;
    let (mut memory, mut tries) = (None, 0);
    loop {
        tries += 1;
        match draft.start() {
            Ok(mapped) => return Ok((draft, mapped)),
            Err(error) if tries == MOST_TRIES => return Err(error),
            Err(error) => tracing::warn!("the new group has failed before it started: {error}"),
        }
        let memory = memory.insert(MemoryOffer::new(settings));
        let registration = draft.registration.as_ref().expect("a local group always starts");
        let job_ranks = &draft.health.job_ranks;
        let predecessor = Predecessor { registration, roster: &draft.roster, job_ranks };
        draft = predecessor.elect_successor(draft.job.clone(), (ids, memory), admits)?;
    }
}

struct Predecessor<'a> {
    registration: &'a Registration,
    roster: &'a Roster,
    job_ranks: &'a JobRanks,
}

impl Predecessor<'_> {
    fn elect_successor(
        self,
        job: Job,
        (ids, memory): (&[u64], &MemoryOffer),
        admits: bool,
    ) -> Result<Draft> {
        let candidacy =
            Candidacy { ids: ids.into(), memory: memory.handle, admits, ..Default::default() };
        let roster = self.registration.elect_successor(candidacy)?;
        let job_ranks = carry_over(self.job_ranks, self.roster, &roster);
        Ok(Draft::networked(job, roster, job_ranks))
    }
}

/// A subgroup's ranks keep their numbers in the job.
fn carry_over(job_ranks: &JobRanks, old: &Roster, new: &Roster) -> JobRanks {
    if !old.is_subgroup {
        return JobRanks::default();
    }
    let ranks_by_id = |roster: &Roster| {
        let mut ranks = Vec::new();
        for Member { node, ids, ranks: own, .. } in &roster.members {
            ranks.extend(ids.iter().zip(own).map(|(&id, &rank)| ((*node, id), rank)));
        }
        ranks
    };
    let old_ranks = BTreeMap::from_iter(ranks_by_id(old));
    job_ranks.select(ranks_by_id(new).iter().filter_map(|(key, _)| old_ranks.get(key).copied()))
}
