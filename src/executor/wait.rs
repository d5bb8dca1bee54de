//! The one way to wait: spin, then yield, then sleep, until the call ends or fails.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::links::Links;
use super::run::Run;
use super::watchdog::{LONGEST_SLEEP, WaitContext, Watchdog, YIELD_FOR};
use super::{Executor, crowding};
use crate::collective::Collective;
use crate::error::Result;
use crate::health::{Need, REPORT_PERIOD};
use crate::link::{Envelope, LinkError, Presence};
use crate::rank::Rank;
use crate::signature::Signature;

/// After this long, a wait checks whether its peer can still be reached.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// Advances `run` until it has finished. After an error it must be dropped.
#[inline]
pub(crate) fn complete(run: &mut Run, context: &WaitContext) -> Result<()> {
    let mut waiter = Waiter::new(context);
    while let Some(peer) = advance(run, context)? {
        waiter.note_progress(run.tiles);
        waiter.pause(run, peer, None)?;
    }
    Ok(())
}

/// Advances both runs until one has finished. After an error both must be dropped.
pub(crate) fn complete_either(
    send: &mut Run,
    receive: &mut Run,
    context: &WaitContext,
) -> Result<()> {
    let mut waiter = Waiter::new(context);
    while let (Some(to), Some(from)) = (advance(send, context)?, advance(receive, context)?) {
        waiter.note_progress(send.tiles + receive.tiles);
        waiter.pause(receive, from, Some((send, to)))?;
    }
    Ok(())
}

#[inline]
fn advance(run: &mut Run, context: &WaitContext) -> Result<Option<Rank>> {
    run.advance().map_err(|failure| context.diagnose(failure, run.envelope().signature))
}

impl Executor {
    /// Waits until a message of `peer` begins to arrive, or the wait `is_over`.
    pub fn await_message(
        &mut self,
        peer: Rank,
        signature: Signature,
        context: &WaitContext,
        is_over: &dyn Fn() -> bool,
    ) -> Result<()> {
        let (mut waiter, links) = (Waiter::new(context), &mut self.links);
        let diagnose = |error| context.diagnose((peer, error), signature);
        while !is_over() && links.to(peer).envelope(peer).map_err(diagnose)?.is_none() {
            if !waiter.spin() {
                waiter.stall().pause(links, signature, &[(peer, Need::ToReceive)])?;
            }
        }
        Ok(())
    }

    /// For a server: sleeps until a message of `peer` begins to arrive. `None` if none will.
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

/// Waits from one step of progress to the next.
struct Waiter<'a> {
    context: &'a WaitContext<'a>,
    tiles: u64,
    polls: u32,
    stall: Option<Stall<'a>>,
    /// When the last pause ended, if the call is timed.
    last_pause: Option<Instant>,
}

impl<'a> Waiter<'a> {
    #[inline]
    fn new(context: &'a WaitContext<'a>) -> Self {
        Self { context, tiles: 0, polls: 0, stall: None, last_pause: None }
    }

    #[inline]
    fn note_progress(&mut self, tiles: u64) {
        if std::mem::replace(&mut self.tiles, tiles) != tiles {
            (self.polls, self.stall, self.last_pause) = (0, None, None);
        }
    }

    /// Returns whether it is still time to.
    #[inline]
    fn spin(&mut self) -> bool {
        let may_spin = self.polls < self.context.spins;
        if may_spin {
            self.polls += 1;
            std::hint::spin_loop();
        }
        may_spin
    }

    fn stall(&mut self) -> &mut Stall<'a> {
        let (context, gone) = (self.context, SmallVec::new());
        self.stall.get_or_insert_with(|| Stall {
            context,
            watchdog: Watchdog::start(context.call),
            gone,
        })
    }

    /// `run` waits for `peer`. So does the `other` run of this thread for its peer, if there is one.
    #[inline(always)]
    fn pause(&mut self, run: &mut Run, peer: Rank, other: Option<(&mut Run, Rank)>) -> Result<()> {
        let before =
            self.context.is_timed.then(|| *self.last_pause.get_or_insert_with(Instant::now));
        let outcome = if self.spin() { Ok(()) } else { self.pause_at_length(run, peer, other) };
        if let Some(before) = before {
            run.waited += *self.last_pause.insert(Instant::now()) - before;
        }
        outcome
    }

    #[inline(never)]
    fn pause_at_length(
        &mut self,
        run: &mut Run,
        peer: Rank,
        other: Option<(&mut Run, Rank)>,
    ) -> Result<()> {
        let need = match self.context.call {
            Some(call) => Need::Collective(call),
            None if run.sends() => Need::ToSend,
            None => Need::ToReceive,
        };
        let (signature, stall) = (run.envelope().signature, self.stall());
        let Some((send, to)) = other else {
            return stall.pause(run.links, signature, &[(peer, need)]);
        };
        // If both lead to one rank, the receive speaks for both.
        if to != peer {
            stall.check_peer(send.links, to, signature)?;
        }
        stall.pause(run.links, signature, &[(peer, need), (to, Need::ToSend)])
    }
}

/// A wait that has outlasted the spinning.
struct Stall<'a> {
    context: &'a WaitContext<'a>,
    watchdog: Watchdog<'a>,
    /// The peers that were found gone. A last message may have come just before, so poll once more.
    gone: SmallVec<Rank, 2>,
}

impl Stall<'_> {
    /// `links` lead to the first of `needs`. A second belongs to another run.
    fn pause(
        &mut self,
        links: &mut Links,
        signature: Signature,
        needs: &[(Rank, Need)],
    ) -> Result<()> {
        let (context, peer, waited) = (self.context, needs[0].0, self.watchdog.waited());
        if waited < YIELD_FOR {
            std::thread::yield_now();
            if context.spins > 0 && context.rank > peer {
                crowding::note_yield(self.watchdog.waited() - waited);
            }
            return Ok(());
        }
        self.watchdog.check(context, signature, peer)?;
        self.watchdog.check_for_deadlock(context, signature, needs)?;
        self.check_peer(links, peer, signature)?;
        // Only one run's link can wake this thread, so the other must be polled often.
        let limit = if needs.len() > 1 { waited / 16 } else { waited };
        if !self.gone.contains(&peer) {
            links.sleep(peer, limit.min(LONGEST_SLEEP));
        }
        Ok(())
    }

    /// Fails if nothing more can come from `peer`.
    fn check_peer(&mut self, links: &mut Links, peer: Rank, signature: Signature) -> Result<()> {
        let (context, link, waited) = (self.context, links.to(peer), self.watchdog.waited());
        let lost = |error| context.diagnose((peer, error), signature);
        if waited < YIELD_FOR {
            return Ok(());
        } else if waited > LONG_WAIT {
            link.check(peer).map_err(lost)?;
        }
        let cause = match link.presence(peer) {
            Presence::Connected => None,
            Presence::Gone => Some("it has gone".into()),
            Presence::Unconnected if context.health.departure(peer).is_some() => {
                Some("it has left".into())
            }
            Presence::Unconnected => {
                (waited > LONG_WAIT).then(|| context.health.look_for(peer)).flatten()
            }
        };
        match cause {
            Some(cause) if self.gone.contains(&peer) => return Err(lost(LinkError::Broken(cause))),
            Some(_) => self.gone.push(peer),
            None => self.gone.retain(|gone| *gone != peer),
        }
        Ok(())
    }
}
