//! One rank: its work queues, and the one way from a call to the executor and to a failure.

mod failing;

use std::fmt::Display;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::MutexGuard;

use crate::error::{CollectiveError, Result};
use crate::executor::{
    Call, Channels, Executor, Run, RunOptions, WaitContext, WorkQueue, complete,
};
use crate::group::state::{Group, LocalRank, Traffic};
use crate::group::unclaimed::Unclaimed;
use crate::group::usage::{self, UseTracker, UsedRank};
use crate::health::{CallNumber, Health, Notice, Recorder, Users};
use crate::local::fork_depth;
use crate::rank::Rank;
use crate::signature::Signature;
use crate::strategies::{Choice, Topology};
use crate::trace::{Event, Meter, Track};

/// Below this, waking the other channels takes longer than they save. Measured on loopback.
const SMALLEST_STRIPED: usize = 512 << 10;

struct MessageQueue {
    calls: WorkQueue,
    /// Used on the receiving side only.
    unclaimed: Unclaimed,
}

struct Failure {
    /// As the group knows it.
    error: CollectiveError,
    /// With the job's numbers, in a subgroup.
    explained: CollectiveError,
}

/// The rank leaves its group when this is dropped. It is aligned so that it shares no cache line with
/// another thread's.
#[repr(align(128))]
pub struct Endpoint {
    rank: Rank,
    /// The rank's position among those of its process.
    thread: usize,
    collectives: WorkQueue,
    /// Started by the first call that needs them, and used only while `collectives` is locked.
    channels: OnceLock<Channels>,
    /// To each rank, then from each rank. Made by the first message.
    messages: OnceLock<Vec<OnceLock<Box<MessageQueue>>>>,
    /// Set by the first call that fails. The links are then in no state for another.
    failure: OnceLock<Failure>,
    /// That of the process which made this.
    fork_depth: u32,
    tracker: UseTracker,
    users: Arc<Users>,
    meter: Meter,
    group: Arc<Group>,
}

impl Endpoint {
    pub(crate) fn new(LocalRank { group, thread }: LocalRank) -> Result<Arc<Self>> {
        let rank = group.threads.ranks()[thread];
        let folder = group.settings.trace.as_deref();
        let is_jobs_first = group.generation() == 0 && !group.health.job_ranks.is_subgroup();
        let meter = Meter::new(rank, folder, group.id(), is_jobs_first, group.job.clock_offset)
            .inspect_err(|error| {
                group.health.publish(Notice::Fault { from: 0, error: error.clone() });
                group.health.publish(Notice::left(rank, 0));
            })?;
        let health = group.health.clone();
        let fail_group = move |error| health.publish(Notice::Fault { from: 0, error });
        let endpoint = Arc::new_cyclic(|this: &Weak<Self>| Self {
            rank,
            thread,
            collectives: WorkQueue::new(group.executor(rank, Traffic::Collectives(0))),
            channels: OnceLock::new(),
            messages: OnceLock::new(),
            failure: OnceLock::new(),
            fork_depth: fork_depth(),
            tracker: UseTracker::new(this.clone()),
            users: Arc::new(Users::new(
                (group.id(), rank),
                group.threads.ranks().len() == 1,
                this.clone(),
                fail_group,
            )),
            meter,
            group,
        });
        endpoint.group.job.waits.add_rank(&endpoint.users);
        Ok(endpoint)
    }

    pub(crate) fn rank(&self) -> Rank {
        self.rank
    }

    pub(crate) fn size(&self) -> usize {
        self.group.topology.size()
    }

    pub(crate) fn group(&self) -> &Group {
        &self.group
    }

    pub(crate) fn topology(&self) -> &Topology {
        &self.group.topology
    }

    pub(crate) fn meter(&self) -> &Meter {
        &self.meter
    }

    /// How many collective calls this rank has begun.
    pub(crate) fn calls(&self) -> CallNumber {
        self.recorder().calls()
    }

    /// Changes with each collective call of this rank, and when this thread turns to another group.
    #[cfg_attr(not(feature = "train"), allow(dead_code))]
    pub(crate) fn activity(&self) -> (CallNumber, u64) {
        (self.calls(), usage::switches())
    }

    /// Makes this thread's death by panic fail the rank. Every call does this too.
    #[inline]
    pub(crate) fn note_use(&self) {
        self.tracker.note_use();
    }

    pub(crate) fn users(&self) -> &Users {
        &self.users
    }

    /// Tells this thread's other groups that it waits for a successor to this one, which has failed
    /// with `error`. Otherwise a rank could wait there, and never come here.
    pub(in crate::group) fn excuse_from_other_groups(&self, error: &CollectiveError) {
        let (failed, error) = (&self.group.health, self.explain(error.clone()).in_other_group());
        usage::used_ranks().iter().for_each(|rank| rank.user_is_away(failed, &error));
    }

    #[inline(always)]
    pub(crate) fn queue(&self, traffic: Traffic) -> &WorkQueue {
        match traffic {
            Traffic::Collectives(_) => &self.collectives,
            Traffic::To(peer) => &self.message_queue(peer.index(), traffic).calls,
            Traffic::From(peer) => &self.message_queue(self.size() + peer.index(), traffic).calls,
        }
    }

    pub(in crate::group) fn unclaimed(&self, from: Rank) -> &Unclaimed {
        &self.message_queue(self.size() + from.index(), Traffic::From(from)).unclaimed
    }

    #[inline]
    fn message_queue(&self, index: usize, traffic: Traffic) -> &MessageQueue {
        let all = self.messages.get_or_init(|| Vec::from_fn(2 * self.size(), |_| OnceLock::new()));
        all[index].get_or_init(|| {
            let calls = WorkQueue::new(self.group.executor(self.rank, traffic));
            Box::new(MessageQueue { calls, unclaimed: Unclaimed::default() })
        })
    }

    /// Waits for the collectives that have been started in the background.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        self.check_process().map(|()| self.collectives.flush())
    }

    /// The executor for `traffic`, once earlier calls have ended, unless one of them has failed.
    #[inline(always)]
    pub(in crate::group) fn enter(&self, traffic: Traffic) -> Result<MutexGuard<'_, Executor>> {
        self.note_use();
        self.check_process()?;
        let executor = self.queue(traffic).lock();
        self.check_usable().map(|()| executor)
    }

    #[inline(always)]
    pub(crate) fn wait_context(&self, call: Option<CallNumber>) -> WaitContext<'_> {
        WaitContext {
            rank: self.rank,
            health: &self.group.health,
            call,
            timeout: self.group.settings.call_timeout,
            spins: self.group.spins,
            is_timed: self.meter.is_timing(),
        }
    }

    fn recorder(&self) -> &Recorder {
        self.group.health.recorder(self.thread)
    }
}

/// Running calls.
impl Endpoint {
    /// Every collective call comes through here.
    #[inline]
    pub(crate) fn execute(&self, call: &Call) -> Result<()> {
        self.execute_as(call, None)
    }

    /// With `choice`, if there is one, in place of the selector's.
    pub(crate) fn execute_as(&self, call: &Call, choice: Option<Choice>) -> Result<()> {
        let mut executor = self.enter(Traffic::Collectives(0))?;
        let (number, history) = self.recorder().record(call.spec.signature);
        let options = RunOptions { number, history, choice, stripe: None };
        let context = self.wait_context(Some(number));
        let is_simple =
            self.topology().channels() == 1 && self.group.settings.catalog.plans.is_empty();
        let outcome = match context.failure() {
            Some(error) => Err(error),
            None if is_simple => {
                self.complete(&mut executor.start(call, options), &context, Track::Channel(0))
            }
            None => self.execute_in_full(&mut executor, call, options, &context),
        };
        self.recorder().end(number);
        outcome.map_err(|error| self.fail_from(number, error))
    }

    /// Counts `work` as a collective call, for which every rank uses another library. So a failure
    /// on any rank during it ends the waits that use its context.
    #[allow(dead_code, reason = "only some builds have such a library")]
    pub(crate) fn execute_elsewhere<T>(
        &self,
        signature: Signature,
        work: impl FnOnce(WaitContext) -> Result<T>,
    ) -> Result<T> {
        let executor = self.enter(Traffic::Collectives(0))?;
        let (number, _) = self.recorder().record(signature);
        drop(executor);
        let outcome = work(self.wait_context(Some(number)));
        self.recorder().end(number);
        outcome.map_err(|error| self.fail_from(number, error))
    }

    /// Times `work`, which is a collective on `bytes` of device memory.
    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    #[inline]
    pub(crate) fn trace_device_call<T>(
        &self,
        signature: Signature,
        bytes: usize,
        route: impl Display,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if !self.meter.is_timing() {
            return work();
        }
        // Calls in the background must not be taken for part of this one.
        self.flush()?;
        let (call, before) = (self.calls() + 1, self.meter.time_in_collectives());
        let start = Instant::now();
        let outcome = work();
        let (duration, after) = (start.elapsed(), self.meter.time_in_collectives());
        let [nested, waited] = [0, 1].map(|at| after[at] - before[at]);
        let event = Event {
            track: Track::Device,
            call,
            signature,
            strategy: route.to_string().into(),
            bytes,
            bytes_sent: 0,
            start,
            duration,
            waited,
        };
        self.meter.record_device_call(event, nested);
        outcome
    }

    /// For groups with several channels or loaded plans.
    #[inline(never)]
    fn execute_in_full(
        &self,
        executor: &mut Executor,
        call: &Call,
        options: RunOptions,
        context: &WaitContext,
    ) -> Result<()> {
        let request = call.spec.request();
        if call.spec.signature.is_on_data()
            && let Some(reason) = self.group.settings.catalog.objection(request)
        {
            return Err(CollectiveError::InvalidCall { rank: self.rank.index(), reason });
        }
        let needs_copy = call.buffers.is_in_place() && !executor.works_in_place(call, options);
        let copy = needs_copy.then(|| call.buffers.copy_of_input());
        let call = &call.spec.on(call.buffers.share(copy.as_deref()));
        if self.topology().channels() > 1 && request.bytes >= SMALLEST_STRIPED {
            return self.execute_striped(executor, call, options, context);
        }
        self.complete(&mut executor.start(call, options), context, Track::Channel(0))
    }

    /// Deals a large call's rounds out over all channels.
    fn execute_striped(
        &self,
        first: &mut Executor,
        call: &Call,
        options: RunOptions,
        context: &WaitContext,
    ) -> Result<()> {
        let count = self.topology().channels();
        let channels = match self.channels.get() {
            Some(channels) => channels,
            None => {
                let executor =
                    |channel| self.group.executor(self.rank, Traffic::Collectives(channel));
                let started = Channels::start((1..count).map(executor))?;
                self.channels.get_or_init(|| started)
            }
        };
        channels.run(first, &|executor, channel| {
            let call = call.spec.on(call.buffers.share(None));
            let options = RunOptions { stripe: Some((channel, count)), ..options };
            let run = &mut executor.start(&call, options);
            // The group hears of a failure at once, since the other channels may be waiting in vain.
            self.complete(run, context, Track::Channel(channel))
                .map_err(|error| self.fail_from(options.number, error))
        })
    }

    /// Completes `run`, and counts it.
    #[inline(always)]
    fn complete(&self, run: &mut Run, context: &WaitContext, track: Track) -> Result<()> {
        let start = context.is_timed.then(Instant::now);
        let outcome = complete(run, context);
        self.meter.count(track, run.bytes_sent);
        if let Some(start) = start {
            self.meter.record(run.event(track, context.call.unwrap_or(0), start));
        }
        outcome
    }
}

impl UsedRank for Endpoint {
    fn user_arrived(&self) {
        self.users.add_current_thread();
    }

    fn user_is_away(&self, failed: &Health, error: &CollectiveError) {
        let health = &self.group.health;
        if health.is_beside(failed) && self.failure.get().is_none() {
            let (rank, calls, group) = (self.rank, self.calls(), failed.group);
            health.publish(Notice::Away { rank, calls, group, error: error.clone() });
        }
    }

    fn user_panicked(&self) {
        self.fail_by_panic();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            // The rank is the parent's, and so are the threads that the group would wait for.
            return std::mem::forget(self.group.clone());
        }
        let cause = self.failure_elsewhere();
        self.group.health.publish(Notice::Left { rank: self.rank, calls: self.calls(), cause });
        self.group.segments().for_each(|segment| segment.close(self.rank));
    }
}
