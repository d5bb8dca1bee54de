//! The one wait loop: spin, then yield, then sleep, and all the while look for a reason to stop.

use std::time::{Duration, Instant};

use super::links::Failure;
use super::run::Run;
use super::{Executor, crowding};
use crate::error::{CollectiveError, Result};
use crate::health::{CallNumber, Health, Notice, REPORT_PERIOD, mismatch};
use crate::link::{Envelope, Trouble};
use crate::rank::Rank;
use crate::signature::{Collective, Signature};

/// Until then a rank stays on its core: waking from sleep takes some 50 us on a virtual machine.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// Bounds how late a sleeper notices a fault.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
const FIRST_REPORT: Duration = Duration::from_millis(100);
const FIRST_WARNING: Duration = Duration::from_secs(60);
/// How long a rank whose link broke waits to hear the cause, before it blames its neighbour.
const INQUEST: Duration = Duration::from_millis(600);

/// What a waiting rank needs in order to know when to stop.
pub(crate) struct Watch<'a> {
    pub rank: Rank,
    pub health: &'a Health,
    /// The number of a collective call; `None` for sends and receives.
    pub call: Option<CallNumber>,
    pub timeout: Duration,
    /// How many times to look before giving the core away.
    pub spins: u32,
    pub is_timed: bool,
}

/// Advances all `runs` until they have finished. After an error they must be dropped.
#[inline]
pub(crate) fn complete(runs: &mut [Run], watch: &Watch) -> Result<()> {
    let (mut tiles, mut looks, mut stall) = (0, 0, None);
    let mut waiting_since: Option<Instant> = None;
    loop {
        if let Some(since) = &mut waiting_since {
            let before = std::mem::replace(since, Instant::now());
            runs[0].waited += *since - before;
        }
        let (mut blocked, mut pending) = (None, 0);
        for (index, run) in runs.iter_mut().enumerate() {
            match run.advance() {
                Ok(None) => {}
                Ok(Some(peer)) => (blocked, pending) = (Some((index, peer)), pending + 1),
                Err(failure) => return Err(watch.diagnose(failure, run.envelope().signature)),
            }
        }
        let Some((index, peer)) = blocked else { return Ok(()) };

        let total = runs.iter().map(|run| run.tiles).sum();
        if std::mem::replace(&mut tiles, total) != total {
            (looks, stall, waiting_since) = (0, None, None);
        }
        if watch.is_timed {
            waiting_since.get_or_insert_with(Instant::now);
        }
        if looks < watch.spins {
            looks += 1;
            std::hint::spin_loop();
        } else {
            stall.get_or_insert_with(Stall::new).pause(
                &mut runs[index],
                peer,
                pending > 1,
                watch,
            )?;
        }
    }
}

impl Executor {
    /// Sleeps until a message of `peer` begins to arrive. `None` if none will.
    pub fn await_envelope(&mut self, peer: Rank, watch: &Watch) -> Option<Envelope> {
        let mut reported = Instant::now();
        loop {
            if let Some(envelope) = self.links.to(peer).envelope(peer).ok()? {
                return Some(envelope);
            } else if watch.doom().or_else(|| watch.health.departure(peer)).is_some() {
                return None;
            } else if reported.elapsed() > REPORT_PERIOD / 4 {
                reported = Instant::now();
                watch.report(Signature::new(Collective::AllReduce), peer);
            }
            self.links.sleep(peer, LONGEST_SLEEP);
        }
    }
}

/// A wait that has outlasted the spinning.
struct Stall {
    since: Instant,
    next_report: Duration,
    next_warning: Duration,
    /// A peer that was found gone. Its last message may have come just before, so look once more.
    gone: Option<Rank>,
}

impl Stall {
    fn new() -> Self {
        Self {
            since: Instant::now(),
            next_report: FIRST_REPORT,
            next_warning: FIRST_WARNING,
            gone: None,
        }
    }

    #[inline(never)]
    fn pause(&mut self, run: &mut Run, peer: Rank, has_company: bool, watch: &Watch) -> Result<()> {
        let waited = self.since.elapsed();
        if waited < YIELD_FOR {
            std::thread::yield_now();
            if watch.spins > 0 && watch.rank > peer {
                crowding::note_yield(self.since.elapsed() - waited);
            }
            return Ok(());
        }
        let signature = run.envelope().signature;
        if let Some(error) = watch.doom() {
            return Err(error);
        } else if waited >= watch.timeout {
            return Err(CollectiveError::Timeout {
                rank: watch.health.straggler(peer, self.since).index(),
                call: signature.to_string(),
                seconds: watch.timeout.as_secs_f64(),
                others: watch.health.who_waits(self.since),
            });
        } else if run.links.to(peer).is_gone(peer, watch.health.departure(peer).is_some()) {
            return match self.gone.replace(peer) == Some(peer) {
                true => {
                    Err(watch.diagnose((peer, Trouble::Broken("it has gone".into())), signature))
                }
                false => Ok(()),
            };
        }
        if waited >= self.next_report {
            self.next_report = waited + waited.min(REPORT_PERIOD);
            watch.report(signature, peer);
        }
        if waited >= self.next_warning {
            self.next_warning *= 2;
            let (rank, awaited) = (watch.rank, watch.health.straggler(peer, self.since));
            let seconds = waited.as_secs();
            tracing::warn!("{rank} has waited {seconds} s for {awaited} in {signature}");
            eprintln!("burn-ccl: {rank} has waited {seconds} s for {awaited} in {signature}");
        }
        // Only one run's link can wake this thread, so the others need frequent looks.
        let limit = if has_company { waited / 16 } else { waited };
        run.links.sleep(peer, limit.min(LONGEST_SLEEP));
        Ok(())
    }
}

impl Watch<'_> {
    #[inline]
    pub fn doom(&self) -> Option<CollectiveError> {
        match self.call {
            Some(call) => self.health.doom(call),
            None => self.health.fault(),
        }
    }

    fn report(&self, signature: Signature, awaited: Rank) {
        // No rank has a call number 0, so a send or a receive is compared with nothing.
        let call = self.call.unwrap_or(0);
        self.health.publish(Notice::Waiting { rank: self.rank, call, signature, awaited });
    }

    /// Turns what a link saw into the error that names the real cause.
    #[cold]
    fn diagnose(&self, (peer, trouble): Failure, signature: Signature) -> CollectiveError {
        let suspicion = match trouble {
            Trouble::Broken(cause) => CollectiveError::Lost { rank: peer.index(), cause },
            Trouble::Unexpected(theirs) => {
                let differs = theirs.signature != signature;
                let error = mismatch((self.rank, signature), (peer, theirs.signature));
                match self.call.map(|call| (call, theirs.call.wrapping_sub(call as u32) as i32)) {
                    Some((call, lead)) if lead != 0 || !differs => {
                        // The ranks parted ways in an earlier call, which one of them can name.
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
        self.inquest(Some(peer), suspicion)
    }

    /// Waits a moment for news of the real cause.
    pub fn inquest(&self, peer: Option<Rank>, suspicion: CollectiveError) -> CollectiveError {
        let deadline = Instant::now() + INQUEST;
        loop {
            let departure = || self.health.departure(peer?).filter(|_| self.call.is_none());
            match self.doom().or_else(departure) {
                Some(error) => return error,
                None if Instant::now() > deadline => return suspicion,
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }
}

/// A wait for a vendor's library, which cannot say whom it waits for, or wake a sleeper.
#[cfg(feature = "cuda")]
pub(crate) struct Vigil<'a> {
    watch: Watch<'a>,
    signature: Signature,
    since: Instant,
}

#[cfg(feature = "cuda")]
impl<'a> Vigil<'a> {
    pub fn new(watch: Watch<'a>, signature: Signature) -> Self {
        Self { watch, signature, since: Instant::now() }
    }

    /// To be called between looks.
    pub fn pause(&mut self) -> Result<()> {
        let waited = self.since.elapsed();
        if waited >= self.watch.timeout {
            let cause = format!("timed out after {} s", self.watch.timeout.as_secs_f64());
            return Err(CollectiveError::system(
                format!("complete {} in NCCL", self.signature),
                cause,
            ));
        } else if waited < 20 * YIELD_FOR {
            std::thread::yield_now();
        } else {
            // Being late by a hundredth costs less than a core.
            std::thread::sleep(LONGEST_SLEEP.min(waited / 100));
        }
        self.watch.doom().map_or(Ok(()), Err)
    }
}
