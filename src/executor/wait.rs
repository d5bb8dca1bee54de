//! The one wait loop: spin, then yield, then sleep, until the call ends or fails.

use std::time::Instant;

use super::run::Run;
use super::watchdog::{LONGEST_SLEEP, WaitContext, Watchdog, YIELD_FOR};
use super::{Executor, crowding};
use crate::collective::Collective;
use crate::error::Result;
use crate::health::REPORT_PERIOD;
use crate::link::{Envelope, LinkError};
use crate::rank::Rank;
use crate::signature::Signature;

/// Advances all `runs` until they have finished. After an error they must be dropped.
#[inline]
pub(crate) fn complete(runs: &mut [Run], context: &WaitContext) -> Result<()> {
    let (mut tiles, mut polls, mut stall) = (0, 0, None);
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
                Err(failure) => return Err(context.diagnose(failure, run.envelope().signature)),
            }
        }
        let Some((index, peer)) = blocked else { return Ok(()) };

        let total = runs.iter().map(|run| run.tiles).sum();
        if std::mem::replace(&mut tiles, total) != total {
            (polls, stall, waiting_since) = (0, None, None);
        }
        if context.is_timed {
            waiting_since.get_or_insert_with(Instant::now);
        }
        if polls < context.spins {
            polls += 1;
            std::hint::spin_loop();
        } else {
            stall.get_or_insert_with(|| Stall::new(context)).pause(
                &mut runs[index],
                peer,
                pending > 1,
                context,
            )?;
        }
    }
}

impl Executor {
    /// Sleeps until a message of `peer` begins to arrive. `None` if none will.
    pub fn await_envelope(&mut self, peer: Rank, context: &WaitContext) -> Option<Envelope> {
        let mut reported = Instant::now();
        loop {
            if let Some(envelope) = self.links.to(peer).envelope(peer).ok()? {
                return Some(envelope);
            } else if context.failure().or_else(|| context.health.departure(peer)).is_some() {
                return None;
            } else if reported.elapsed() > REPORT_PERIOD / 4 {
                reported = Instant::now();
                context.report(None, Signature::of(Collective::AllReduce), peer);
            }
            self.links.sleep(peer, LONGEST_SLEEP);
        }
    }
}

/// A wait that has outlasted the spinning.
struct Stall {
    watchdog: Watchdog,
    /// A peer that was found gone. Its last message may have come just before, so poll once more.
    gone: Option<Rank>,
}

impl Stall {
    fn new(context: &WaitContext) -> Self {
        Self { watchdog: Watchdog::start(context.call), gone: None }
    }

    /// With `has_other_runs`, this thread also waits for a run other than `run`.
    #[inline(never)]
    fn pause(
        &mut self,
        run: &mut Run,
        peer: Rank,
        has_other_runs: bool,
        context: &WaitContext,
    ) -> Result<()> {
        let waited = self.watchdog.waited();
        if waited < YIELD_FOR {
            std::thread::yield_now();
            if context.spins > 0 && context.rank > peer {
                crowding::note_yield(self.watchdog.waited() - waited);
            }
            return Ok(());
        }
        let signature = run.envelope().signature;
        self.watchdog.check(context, signature, peer)?;
        if run.links.to(peer).is_gone(peer, context.health.departure(peer).is_some()) {
            if self.gone.replace(peer) != Some(peer) {
                return Ok(());
            }
            let failure = (peer, LinkError::Broken("it has gone".into()));
            return Err(context.diagnose(failure, signature));
        }
        // Only one run's link can wake this thread, so the others must be polled often.
        let limit = if has_other_runs { waited / 16 } else { waited };
        run.links.sleep(peer, limit.min(LONGEST_SLEEP));
        Ok(())
    }
}
