//! Failing the group. Each method returns the rank's first error, which may be an earlier one.

use std::cell::Cell;

use super::{Endpoint, Failure};
use crate::error::{CollectiveError, Result};
use crate::global::fork_depth;
use crate::health::{CallNumber, Notice};
use crate::rank::Rank;

thread_local!(static IS_IN_MESSAGE: Cell<bool> = const { Cell::new(false) });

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
        self.failure.get().map_or(Ok(()), |failure| Err(failure.explained.clone()))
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

    /// Runs a send or a receive. Those pass collectives, and so do their failures: a collective that
    /// has been started may be waiting for the very rank that waits for the message.
    #[inline]
    pub(crate) fn in_message<T>(&self, call: impl FnOnce() -> T) -> T {
        struct Restore(bool);

        impl Drop for Restore {
            fn drop(&mut self) {
                IS_IN_MESSAGE.set(self.0);
            }
        }

        let _restore = Restore(IS_IN_MESSAGE.replace(true));
        call()
    }

    /// Lets the collectives that have been started end, and fails all later ones.
    pub(crate) fn fail(&self, error: CollectiveError) -> CollectiveError {
        if let Err(error) = self.check_process() {
            return error;
        }
        if !IS_IN_MESSAGE.get() {
            drop(self.collectives.lock());
        }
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
    pub(super) fn fail_from(&self, from: CallNumber, error: CollectiveError) -> CollectiveError {
        let first = self.failure.get_or_init(|| {
            let explained = self.explain(error.clone());
            self.meter.fail(&explained);
            Failure { error, explained }
        });
        self.group.health.publish(Notice::Fault { from, error: first.error.clone() });
        first.explained.clone()
    }

    pub(super) fn explain(&self, error: CollectiveError) -> CollectiveError {
        self.group.health.job_ranks.explain(error)
    }
}
