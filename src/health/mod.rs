//! What a process knows about its group's state, apart from the data.
//!
//! Ranks publish [`Notice`]s here, and the job's control connections carry them between processes. A
//! rank that waits asks this module whether waiting still makes sense.

mod activity;
mod ballot;
mod census;
mod clock;
mod deadlock;
mod job_ranks;
mod notice;
mod recorder;
mod threads;
mod wait_graph;
mod waits;
mod warning;
mod wire_error;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

pub(crate) use self::activity::Activity;
use self::ballot::Ballot;
pub(crate) use self::ballot::BallotResult;
pub(crate) use self::clock::AwakeClock;
pub(crate) use self::deadlock::WaitNews;
pub(crate) use self::job_ranks::JobRanks;
pub(crate) use self::notice::Notice;
pub(crate) use self::recorder::{CallNumber, Recorder};
pub(crate) use self::threads::{ThreadState, Users};
pub(crate) use self::wait_graph::{Need, Wait};
pub(crate) use self::waits::{WaitEntry, WaitUplink, Waits};
pub(crate) use self::warning::warn;
pub(crate) use self::wire_error::WireError;
use crate::error::{CollectiveError, list};
use crate::rank::Rank;
use crate::signature::Signature;

/// The longest pause between two reports of a rank that is waiting.
pub(crate) const REPORT_PERIOD: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
struct Report {
    call: CallNumber,
    signature: Signature,
    awaited: Rank,
    reported: Instant,
}

impl Report {
    fn is_recent(&self) -> bool {
        self.reported.elapsed() < REPORT_PERIOD + REPORT_PERIOD / 4
    }
}

#[derive(Default)]
struct State {
    /// In order of arrival, which puts a cause before its consequences.
    faults: Vec<(CallNumber, CollectiveError)>,
    left: HashMap<Rank, Departure>,
    waiting: HashMap<Rank, Report>,
    ballots: HashMap<CallNumber, Ballot>,
    away: HashMap<Rank, Absence>,
    /// Ranks that were looked for in vain: when, and why.
    missing: HashMap<Rank, (Instant, String)>,
    /// For this process's ranks: the last call in which each has waited long for NCCL.
    nccl_waits: HashMap<Rank, (CallNumber, Signature)>,
    /// For this process's ranks: the route of the last call on device memory, with the reason.
    routes: HashMap<Rank, String>,
}

/// The fields of [`Notice::Left`].
struct Departure {
    calls: CallNumber,
    cause: Option<String>,
}

impl Departure {
    fn error(&self, rank: Rank) -> CollectiveError {
        match self.cause.clone() {
            Some(cause) => CollectiveError::OtherGroupFailed { cause, is_survivable: true },
            None => CollectiveError::finished(rank, self.calls),
        }
    }
}

/// The fields of [`Notice::Away`].
#[derive(Clone)]
struct Absence {
    calls: CallNumber,
    group: u64,
    error: CollectiveError,
}

/// The way to the group's other processes.
pub(crate) trait Uplink: Send + Sync {
    fn publish(&self, notice: Notice);

    /// Looks for `rank` for a few seconds. The outcome, if any, goes to [`Health::note_missing`].
    fn watch(&self, rank: Rank);
}

pub(crate) struct Health {
    /// The first call that cannot succeed, so that earlier ones need no lock.
    first_failing: CachePadded<AtomicU64>,
    state: Mutex<State>,
    recorders: Vec<(Rank, CachePadded<Recorder>)>,
    uplink: OnceLock<Box<dyn Uplink>>,
    pub group: u64,
    pub job_ranks: JobRanks,
    /// Shared by all groups of the job.
    pub waits: Arc<Waits>,
}

impl Health {
    /// `ranks` are those of this process.
    pub fn new(group: u64, ranks: &[Rank], job_ranks: JobRanks, waits: Arc<Waits>) -> Self {
        Self {
            first_failing: CachePadded::new(AtomicU64::new(CallNumber::MAX)),
            state: Mutex::default(),
            recorders: ranks.iter().map(|&rank| (rank, CachePadded::default())).collect(),
            uplink: OnceLock::new(),
            group,
            job_ranks,
            waits,
        }
    }

    pub fn connect(&self, uplink: impl Uplink + 'static) {
        let _ = self.uplink.set(Box::new(uplink));
    }

    /// Whether `other` is another group of the same job.
    pub fn is_beside(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.waits, &other.waits) && self.group != other.group
    }

    /// The recorder of this process's `thread`-th rank.
    pub fn recorder(&self, thread: usize) -> &Recorder {
        &self.recorders[thread].1
    }

    pub fn publish(&self, notice: Notice) {
        if self.note(&notice)
            && let Some(uplink) = self.uplink.get()
        {
            uplink.publish(notice);
        }
    }

    /// Says that every rank of this process has left.
    pub fn leave_all(&self) {
        for (rank, recorder) in &self.recorders {
            self.publish(Notice::left(*rank, recorder.calls()));
        }
    }

    /// Takes in a notice, and returns whether it was news.
    pub fn note(&self, notice: &Notice) -> bool {
        let mut state = self.state.lock();
        match *notice {
            Notice::Fault { from, ref error } => {
                if state.faults.iter().any(|&(known, _)| known <= from) {
                    return false;
                }
                state.faults.push((from, error.clone()));
                self.first_failing.fetch_min(from, Ordering::Release);
            }
            Notice::Left { rank, calls, ref cause } => {
                if state.left.insert(rank, Departure { calls, cause: cause.clone() }).is_some() {
                    return false;
                }
                self.first_failing.fetch_min(calls.saturating_add(1), Ordering::Release);
            }
            Notice::Waiting { rank, call, signature, awaited } => {
                state
                    .waiting
                    .insert(rank, Report { call, signature, awaited, reported: Instant::now() });
                drop(state);
                self.compare(call, (rank, signature));
                // Voters report that they wait, so a rank that began its call late is found too.
                self.veto_for_own_ranks();
            }
            Notice::Vote { rank, call } => {
                state.ballots.entry(call).or_default().voters.insert(rank);
                drop(state);
                self.veto_for_own_ranks();
            }
            Notice::Veto { call } => {
                let ballot = state.ballots.entry(call).or_default();
                return !std::mem::replace(&mut ballot.is_vetoed, true);
            }
            Notice::Away { rank, calls, group, ref error } => {
                state.away.insert(rank, Absence { calls, group, error: error.clone() });
            }
        }
        true
    }

    pub fn activities(&self) -> Vec<Activity> {
        let state = self.state.lock();
        let in_job = |rank| Rank(self.job_ranks.of(rank) as u32);
        let activity = |(rank, log): &(Rank, CachePadded<Recorder>)| {
            let (newest, is_in_call) = (log.calls(), log.is_in_call());
            let is_current = |wait: &&Report| {
                wait.is_recent() && (wait.call == 0 || is_in_call && wait.call == newest)
            };
            let last_calls = (1..=newest).rev().take(4);
            let wait = state.waiting.get(rank).filter(is_current);
            let nccl_wait = state.nccl_waits.get(rank).filter(|(call, _)| *call > log.ended());
            Activity {
                rank: in_job(*rank),
                is_in_subgroup: self.job_ranks.is_subgroup(),
                calls: last_calls.filter_map(|call| Some((call, log.get(call)?))).collect(),
                is_in_call,
                awaits: wait.map(|wait| (in_job(wait.awaited), wait.signature)),
                awaits_nccl: nccl_wait.map(|&(_, signature)| signature),
                route: state.routes.get(rank).cloned(),
            }
        };
        self.recorders.iter().map(activity).collect()
    }

    /// It counts as waiting until that call has ended.
    pub fn note_nccl_wait(&self, rank: Rank, call: CallNumber, signature: Signature) {
        self.state.lock().nccl_waits.insert(rank, (call, signature));
    }

    /// Returns whether that is a change.
    pub fn note_route(&self, rank: Rank, route: &str) -> bool {
        self.state.lock().routes.insert(rank, route.into()).is_none_or(|last| last != route)
    }

    pub fn route(&self, rank: Rank) -> Option<String> {
        self.state.lock().routes.get(&rank).cloned()
    }

    /// Vetoes each ballot whose call a rank of this process has begun without voting.
    fn veto_for_own_ranks(&self) {
        let state = self.state.lock();
        let is_ignored = |call: CallNumber, ballot: &Ballot| {
            let mut ranks = self.recorders.iter();
            ranks.any(|(rank, log)| log.calls() >= call && !ballot.voters.contains(rank))
        };
        let open = state.ballots.iter().filter(|(_, ballot)| !ballot.is_vetoed);
        let ignored: Vec<_> = open
            .filter(|(call, ballot)| is_ignored(**call, ballot))
            .map(|(&call, _)| call)
            .collect();
        drop(state);
        ignored.into_iter().for_each(|call| self.publish(Notice::Veto { call }));
    }

    /// How the ballot on `call` stands, in a group of `size`.
    pub fn ballot(&self, call: CallNumber, size: usize) -> BallotResult {
        let State { ballots, left, .. } = &mut *self.state.lock();
        ballots.entry(call).or_default().result(size, |rank| left.contains_key(&rank))
    }

    /// Whether a [`Notice::Veto`] for `call` has come.
    pub fn is_vetoed(&self, call: CallNumber) -> bool {
        self.state.lock().ballots.get(&call).is_some_and(|ballot| ballot.is_vetoed)
    }

    /// Raises a fault if a rank of this process made another call under this number.
    pub fn compare(&self, call: CallNumber, theirs: (Rank, Signature)) {
        let mut ours =
            self.recorders.iter().filter_map(|(rank, log)| Some((*rank, log.get(call)?)));
        if let Some(ours) = ours.find(|ours| ours.1 != theirs.1) {
            self.publish(Notice::Fault { from: call, error: mismatch(ours, theirs) });
        }
    }

    /// Publishes the last calls of `rank`, oldest first, for the others to compare with theirs.
    pub fn replay(&self, rank: Rank, awaited: Rank) {
        let Some((_, log)) = self.recorders.iter().find(|(owner, _)| *owner == rank) else {
            return;
        };
        for call in log.calls().saturating_sub(8)..=log.calls() {
            if let Some(signature) = log.get(call) {
                self.publish(Notice::Waiting { rank, call, signature, awaited });
            }
        }
    }

    /// Why collective call number `call` cannot succeed, if it cannot.
    #[inline]
    pub fn failure(&self, call: CallNumber) -> Option<CollectiveError> {
        if call < self.first_failing.load(Ordering::Acquire) {
            return None;
        }
        self.find_failure(call)
    }

    #[cold]
    fn find_failure(&self, call: CallNumber) -> Option<CollectiveError> {
        let state = self.state.lock();
        let fault = state.faults.iter().find(|&&(from, _)| from <= call);
        fault.map(|(_, error)| error.clone()).or_else(|| {
            let (&rank, first) = state.left.iter().min_by_key(|&(rank, it)| (it.calls, rank))?;
            Some(first.error(rank))
        })
    }

    /// The group's first fault. A rank that merely left is none.
    pub fn fault(&self) -> Option<CollectiveError> {
        self.failure(CallNumber::MAX - 1)?;
        self.state.lock().faults.first().map(|(_, error)| error.clone())
    }

    /// The error for needing `rank`, if it has left.
    pub fn departure(&self, rank: Rank) -> Option<CollectiveError> {
        self.failure(CallNumber::MAX - 1)?;
        Some(self.state.lock().left.get(&rank)?.error(rank))
    }

    /// For a rank that has yet to connect. Returns why it never will, once that is known.
    pub fn look_for(&self, rank: Rank) -> Option<String> {
        self.uplink.get()?.watch(rank);
        let (when, cause) = self.state.lock().missing.get(&rank)?.clone();
        (when.elapsed() < REPORT_PERIOD).then_some(cause)
    }

    pub fn note_missing(&self, rank: Rank, cause: String) {
        self.state.lock().missing.insert(rank, (Instant::now(), cause));
    }

    /// The error for waiting for `rank` in `call`, if that waits for this thread in a shrink.
    pub fn interruption(&self, rank: Rank, call: Option<CallNumber>) -> Option<CollectiveError> {
        let Absence { calls, group, error } = self.state.lock().away.get(&rank)?.clone();
        (call.is_none_or(|call| call > calls) && self.waits.holds_up(group)).then_some(error)
    }

    /// Follows who waits for whom from `awaited` on, to a rank that waits for nobody. Only reports
    /// made after `since` count.
    pub fn straggler(&self, awaited: Rank, since: Instant) -> Rank {
        let state = self.state.lock();
        let next = |rank: &Rank| {
            state
                .waiting
                .get(rank)
                .filter(|wait| wait.is_recent() && wait.reported > since)
                .map(|wait| wait.awaited)
        };
        let chain = std::iter::successors(Some(awaited), next).take(state.waiting.len() + 1);
        chain.last().unwrap_or(awaited)
    }

    /// A line for each call in which ranks have reported waiting, after `since`.
    pub fn who_waits(&self, since: Instant) -> String {
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for (rank, wait) in self
            .state
            .lock()
            .waiting
            .iter()
            .filter(|(_, wait)| wait.is_recent() && wait.reported > since)
        {
            calls.entry((wait.call, wait.signature.to_string())).or_default().push(rank.index());
        }
        let line = |((call, signature), mut ranks): ((CallNumber, String), Vec<usize>)| {
            ranks.sort_unstable();
            let number = if call > 0 { format!("call {call}, ") } else { String::new() };
            format!("\n  waiting in {number}{signature}: {}", list(&ranks))
        };
        calls.into_iter().take(16).map(line).collect()
    }
}

pub(crate) fn mismatch(a: (Rank, Signature), b: (Rank, Signature)) -> CollectiveError {
    let pair = if a.0 < b.0 { [a, b] } else { [b, a] };
    CollectiveError::Mismatch {
        ranks: pair.map(|(rank, _)| rank.index()),
        calls: pair.map(|(_, signature)| signature.to_string()),
    }
}
