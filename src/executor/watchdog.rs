//! When a waiting rank gives up, and which error it gives.

use std::time::{Duration, Instant};

use super::links::Failure;
use crate::error::{CollectiveError, Result};
use crate::health::{
    AwakeClock, CallNumber, Health, Need, Notice, REPORT_PERIOD, Wait, WaitEntry, mismatch, warn,
};
use crate::link::LinkError;
use crate::rank::Rank;
use crate::signature::Signature;

/// Until then a rank stays on its core: waking from sleep takes some 50 us on a virtual machine.
pub const YIELD_FOR: Duration = Duration::from_millis(1);
/// Bounds how late a sleeper notices a fault.
pub const LONGEST_SLEEP: Duration = Duration::from_millis(50);
const FIRST_REPORT: Duration = Duration::from_millis(100);
/// By then a rank that has turned to a shrink has had its last message delivered.
const FIRST_INTERRUPTION: Duration = Duration::from_secs(1);
/// Shorter waits are not searched for cycles. That leaves a second or two for the proof.
const FIRST_SEARCH: Duration = Duration::from_secs(3);
const FIRST_WARNING: Duration = Duration::from_secs(60);
/// How long a rank whose link broke waits to hear the cause, before it blames its neighbour.
const WAIT_FOR_CAUSE: Duration = Duration::from_millis(600);

/// What a waiting rank needs in order to know when to stop.
#[derive(Clone, Copy)]
pub(crate) struct WaitContext<'a> {
    pub rank: Rank,
    pub health: &'a Health,
    /// The number of a collective call; `None` for other waits, such as sends and receives.
    pub call: Option<CallNumber>,
    pub timeout: Duration,
    /// How many times to poll before yielding the core.
    pub spins: u32,
    pub is_timed: bool,
}

impl WaitContext<'_> {
    #[inline]
    pub fn failure(&self) -> Option<CollectiveError> {
        match self.call {
            Some(call) => self.health.failure(call),
            None => self.health.fault(),
        }
    }

    /// The others compare `signature` with their own for that `call`, if there is one.
    pub(super) fn report(&self, call: Option<CallNumber>, signature: Signature, awaited: Rank) {
        // No rank has a call number 0.
        let call = call.unwrap_or(0);
        self.health.publish(Notice::Waiting { rank: self.rank, call, signature, awaited });
    }

    /// Turns what a link saw into the error that names the real cause.
    #[cold]
    pub(super) fn diagnose(&self, (peer, error): Failure, signature: Signature) -> CollectiveError {
        let suspicion = match error {
            LinkError::Broken(cause) => CollectiveError::Lost {
                rank: peer.index(),
                cause: format!("{cause}, as seen from {}", self.rank),
            },
            LinkError::Exhausted(error) => {
                return CollectiveError::system(format!("connect {} to {peer}", self.rank), error);
            }
            LinkError::Unexpected(theirs) => {
                let differs = theirs.signature != signature;
                let error = mismatch((self.rank, signature), (peer, theirs.signature));
                match self.call.map(|call| (call, theirs.call.wrapping_sub(call as u32) as i32)) {
                    Some((call, lead)) if lead != 0 || !differs => {
                        // The first mismatch was in an earlier call, which one of the two has on record.
                        let their_call = call.saturating_add_signed(lead.into());
                        self.health.compare(their_call, (peer, theirs.signature));
                        self.health.replay(self.rank, peer);
                        let calls = ["one series of collectives", "another"].map(String::from);
                        let ranks = [peer.index(), self.rank.index()];
                        if differs { error } else { CollectiveError::Mismatch { ranks, calls } }
                    }
                    _ => return error,
                }
            }
        };
        self.root_cause(Some(peer), suspicion)
    }

    /// Waits a moment for news of the real cause, and falls back to `suspicion`.
    pub fn root_cause(&self, peer: Option<Rank>, suspicion: CollectiveError) -> CollectiveError {
        let deadline = Instant::now() + WAIT_FOR_CAUSE;
        loop {
            let departure = || self.health.departure(peer?).filter(|_| self.call.is_none());
            match self.failure().or_else(departure) {
                Some(error) => return error,
                None if Instant::now() > deadline => return suspicion,
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }
}

/// Times one wait.
pub struct Watchdog<'a> {
    /// The number under which the wait is reported.
    reported_call: Option<CallNumber>,
    since: Instant,
    clock: AwakeClock,
    next_report: Duration,
    next_warning: Duration,
    /// The wait as the deadlock detector knows it.
    entry: Option<(Vec<(Rank, Need)>, WaitEntry<'a>)>,
}

impl<'a> Watchdog<'a> {
    pub fn start(reported_call: Option<CallNumber>) -> Self {
        Self {
            reported_call,
            since: Instant::now(),
            clock: AwakeClock::start(5 * LONGEST_SLEEP),
            next_report: FIRST_REPORT,
            next_warning: FIRST_WARNING,
            entry: None,
        }
    }

    pub fn waited(&mut self) -> Duration {
        self.clock.elapsed()
    }

    /// Fails if a rank that this thread `needs` waits for this thread in turn. To be called after
    /// each look at the links.
    pub fn check_for_deadlock(
        &mut self,
        context: &WaitContext<'a>,
        signature: Signature,
        needs: &[(Rank, Need)],
    ) -> Result<()> {
        let (health, waited) = (context.health, self.waited());
        let interruption =
            || needs.iter().find_map(|need| health.interruption(need.0, context.call));
        if let Some(error) = (waited > FIRST_INTERRUPTION).then(interruption).flatten() {
            return Err(error);
        } else if waited < FIRST_SEARCH {
            return Ok(());
        }
        self.entry.take_if(|(known, _)| known != needs);
        let enter = || (needs.to_vec(), health.waits.enter(describe(context, signature, needs)));
        self.entry.get_or_insert_with(enter).1.poll();
        context.failure().map_or(Ok(()), Err)
    }

    /// Fails if the wait for `peer` is pointless or too long. Otherwise tells the group of it from
    /// time to time, and after a minute the user.
    pub fn check(&mut self, context: &WaitContext, signature: Signature, peer: Rank) -> Result<()> {
        if let Some(error) = context.failure() {
            return Err(error);
        }
        let (waited, since) = (self.waited(), self.since);
        let straggler = || context.health.straggler(peer, since);
        if waited >= context.timeout {
            let straggler = straggler();
            let cause = format!(
                "waiting for {straggler} in {signature}; raise BURN_CCL_TIMEOUT if that rank is \
                 only busy"
            );
            return Err(self.timeout(context, signature, straggler, cause));
        }
        if waited >= self.next_report {
            self.next_report = waited + waited.min(REPORT_PERIOD).min(context.timeout / 8);
            context.report(self.reported_call, signature, peer);
        }
        if self.is_warning_due(waited) {
            let (rank, seconds, straggler) = (context.rank, waited.as_secs(), straggler());
            warn(&format!("{rank} has waited {seconds} s for {straggler} in {signature}"));
        }
        Ok(())
    }

    /// Like [`check`](Self::check), for a wait for NCCL, which cannot say whom it waits for.
    fn check_nccl(&mut self, context: &WaitContext, signature: Signature) -> Result<()> {
        if let Some(error) = context.failure() {
            return Err(error);
        }
        let (rank, waited) = (context.rank, self.waited());
        if waited >= context.timeout {
            let cause = format!("waiting for NCCL on {rank} in {signature}");
            return Err(self.timeout(context, signature, rank, cause));
        }
        if let Some(call) = context.call.filter(|_| waited >= FIRST_REPORT) {
            context.health.note_nccl_wait(rank, call, signature);
        }
        if self.is_warning_due(waited) {
            let seconds = waited.as_secs();
            warn(&format!(
                "{rank} has waited {seconds} s for NCCL in {signature}; NCCL_DEBUG=INFO shows what \
                 it does, and BURN_CCL_VENDOR=off avoids it"
            ));
        }
        Ok(())
    }

    fn is_warning_due(&mut self, waited: Duration) -> bool {
        let is_due = waited >= self.next_warning;
        if is_due {
            self.next_warning *= 2;
        }
        is_due
    }

    fn timeout(
        &self,
        context: &WaitContext,
        signature: Signature,
        rank: Rank,
        cause: String,
    ) -> CollectiveError {
        CollectiveError::Timeout {
            rank: rank.index(),
            call: signature.to_string(),
            seconds: context.timeout.as_secs_f64(),
            cause,
            others: context.health.who_waits(self.since),
        }
    }
}

fn describe(context: &WaitContext, signature: Signature, needs: &[(Rank, Need)]) -> Wait {
    let job_ranks = &context.health.job_ranks;
    let phrase = |&(peer, need): &(Rank, Need)| match (need, job_ranks.of(peer)) {
        (Need::Collective(_), peer) => format!("for rank {peer} in {signature}"),
        (Need::ToSend, peer) => format!("to send to rank {peer}"),
        (Need::ToReceive, peer) => format!("to receive from rank {peer}"),
    };
    let phrases: Vec<_> = needs.iter().map(phrase).collect();
    let (job_rank, place) =
        (job_ranks.of(context.rank), if job_ranks.is_subgroup() { ", in a subgroup" } else { "" });
    Wait {
        rank: (context.health.group, context.rank),
        needs: needs.to_vec(),
        job_rank,
        text: format!("rank {job_rank} waits {}{place}", phrases.join(" and ")),
    }
}

/// A wait for something that cannot wake a sleeper, and so is polled.
pub(crate) struct Poller<'a> {
    context: WaitContext<'a>,
    signature: Signature,
    watchdog: Watchdog<'a>,
}

impl<'a> Poller<'a> {
    /// `signature` is for people only, and is not compared with the other ranks'.
    pub fn new(context: WaitContext<'a>, signature: Signature) -> Self {
        Self { context, signature, watchdog: Watchdog::start(None) }
    }

    /// Pauses between two polls. Without a `peer`, the wait is for NCCL.
    pub fn pause(&mut self, peer: Option<Rank>) -> Result<()> {
        let Self { context, signature, watchdog } = self;
        let waited = watchdog.waited();
        if waited < 20 * YIELD_FOR {
            std::thread::yield_now();
        } else {
            // Noticing the end 1% late costs less than keeping a core busy.
            std::thread::sleep(LONGEST_SLEEP.min(waited / 100));
        }
        let Some(peer) = peer else { return watchdog.check_nccl(context, *signature) };
        watchdog.check(context, *signature, peer)?;
        let need = Need::Collective(context.call.unwrap_or(0));
        watchdog.check_for_deadlock(context, *signature, &[(peer, need)])
    }
}
