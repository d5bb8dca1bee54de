//! One rank: its work queues, and the one way from a call to the executor and to a failure.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::MutexGuard;

use super::panics::{self, PanicListener, PanicTracker};
use super::state::{Group, LocalRank, Traffic};
use crate::error::{CollectiveError, Result};
use crate::executor::{
    Call, Channels, Executor, Run, RunOptions, WaitContext, WorkQueue, complete,
};
use crate::global::fork_depth;
use crate::health::{CallNumber, Notice, Recorder};
use crate::rank::Rank;
use crate::signature::Signature;
use crate::strategies::{Choice, Topology};
use crate::trace::{Event, Meter, Track};

/// Below this, waking the other channels takes longer than they save. Measured on loopback.
const SMALLEST_STRIPED: usize = 512 << 10;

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
    /// To each rank, then from each rank.
    messages: Vec<OnceLock<Box<WorkQueue>>>,
    /// Set by the first call that fails. The links are then in no state for another.
    failure: OnceLock<CollectiveError>,
    /// That of the process which made this.
    fork_depth: u32,
    panics: PanicTracker,
    meter: Meter,
    group: Arc<Group>,
}

impl Endpoint {
    pub(crate) fn new(LocalRank { group, thread }: LocalRank) -> Result<Arc<Self>> {
        let (rank, lineage) = (group.threads.ranks()[thread], &group.lineage);
        let folder = group.settings.trace.as_deref();
        let meter = Meter::new(rank, folder, lineage.id, lineage.generation, group.clock_offset)
            .inspect_err(|error| {
                group.health.publish(Notice::Fault { from: 0, error: error.clone() });
                group.health.publish(Notice::Left { rank, calls: 0 });
            })?;
        Ok(Arc::new_cyclic(|this| Self {
            rank,
            thread,
            collectives: WorkQueue::new(group.executor(rank, Traffic::Collectives(0))),
            channels: OnceLock::new(),
            messages: (0..2 * group.topology.size()).map(|_| OnceLock::new()).collect(),
            failure: OnceLock::new(),
            fork_depth: fork_depth(),
            panics: PanicTracker::new(this.clone()),
            meter,
            group,
        }))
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
        (self.calls(), panics::switches())
    }

    /// Makes this thread's death by panic fail the rank. Every call does this too.
    #[inline]
    pub(crate) fn note_use(&self) {
        self.panics.note_use();
    }

    #[inline]
    pub(crate) fn queue(&self, traffic: Traffic) -> &WorkQueue {
        let index = match traffic {
            Traffic::Collectives(_) => return &self.collectives,
            Traffic::To(peer) => peer.index(),
            Traffic::From(peer) => self.size() + peer.index(),
        };
        let create = || Box::new(WorkQueue::new(self.group.executor(self.rank, traffic)));
        self.messages[index].get_or_init(create)
    }

    /// Waits for the collectives that have been started in the background.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        self.check_process().map(|()| self.collectives.flush())
    }

    /// The executor for `traffic`, once earlier calls have ended, unless one of them has failed.
    #[inline(always)]
    pub(super) fn enter(&self, traffic: Traffic) -> Result<MutexGuard<'_, Executor>> {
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
                self.complete(&mut [executor.start(call, options)], &context, Track::Channel(0))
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
        self.complete(&mut [executor.start(call, options)], context, Track::Channel(0))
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
            let runs = &mut [executor.start(&call, options)];
            // The group hears of a failure at once, since the other channels may be waiting in vain.
            self.complete(runs, context, Track::Channel(channel))
                .map_err(|error| self.fail_from(options.number, error))
        })
    }

    /// Completes `runs`, and counts them.
    #[inline(always)]
    pub(super) fn complete(
        &self,
        runs: &mut [Run],
        context: &WaitContext,
        track: Track,
    ) -> Result<()> {
        let start = context.is_timed.then(Instant::now);
        let outcome = complete(runs, context);
        let bytes_sent = runs.iter().map(|run| run.bytes_sent).sum();
        self.meter.count(track, bytes_sent);
        if let Some(start) = start {
            let run = &runs[0];
            self.meter.record(Event {
                track,
                call: context.call.unwrap_or(0),
                signature: run.envelope().signature,
                strategy: run.strategy().clone(),
                bytes: run.bytes,
                bytes_sent,
                start,
                duration: start.elapsed(),
                waited: run.waited,
            });
        }
        outcome
    }
}

/// Failing the group. Each method returns this rank's first error, which may be an earlier one.
impl Endpoint {
    /// Refuses a forked child, which shares its parent's links and would be taken for it. This does
    /// not fail the group, and must come before any wait: the child lacks the parent's threads.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if fork_depth() != self.fork_depth {
            let reason = "a forked child cannot use its parent's communicator".into();
            return Err(CollectiveError::InvalidCall { rank: self.rank.index(), reason });
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Checks a rank that the caller names as its `what`, such as its root.
    #[inline]
    pub(crate) fn check_rank(&self, what: &str, rank: usize) -> Result<Rank> {
        let size = self.size();
        if rank >= size {
            return Err(
                self.invalid(format!("its {what} is {rank}, but the group has {size} ranks"))
            );
        }
        Ok(Rank::new(rank))
    }

    /// Fails the group over this rank's arguments. If only this rank were told, the others would
    /// take its next call for this one.
    pub(crate) fn invalid(&self, reason: impl Into<String>) -> CollectiveError {
        self.fail(CollectiveError::InvalidCall { rank: self.rank.index(), reason: reason.into() })
    }

    /// Lets the collectives that have been started end, and fails all later ones.
    pub(crate) fn fail(&self, error: CollectiveError) -> CollectiveError {
        if let Err(error) = self.check_process() {
            return error;
        }
        drop(self.collectives.lock());
        self.fail_later_calls(error)
    }

    /// Like [`fail`](Self::fail), but without waiting.
    pub(crate) fn fail_later_calls(&self, error: CollectiveError) -> CollectiveError {
        self.fail_from(self.calls() + 1, error)
    }

    /// Fails the call that another thread may be in, too.
    pub(crate) fn fail_now(&self, error: CollectiveError) -> CollectiveError {
        self.fail_from(self.recorder().ended() + 1, error)
    }

    pub(crate) fn fail_by_panic(&self) -> CollectiveError {
        let cause = "it panicked".into();
        self.fail_later_calls(CollectiveError::Lost { rank: self.rank.index(), cause })
    }

    #[cold]
    fn fail_from(&self, from: CallNumber, error: CollectiveError) -> CollectiveError {
        let first = self.failure.get_or_init(|| {
            self.meter.fail(&error);
            error
        });
        self.group.health.publish(Notice::Fault { from, error: first.clone() });
        first.clone()
    }
}

impl PanicListener for Endpoint {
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
        self.group.health.publish(Notice::Left { rank: self.rank, calls: self.calls() });
        self.group.segments().for_each(|segment| segment.close(self.rank));
    }
}
