//! Failing the group. Each method returns the rank's first error, which may be an earlier one.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{Endpoint, Failure};
use crate::error::{CollectiveError, Result};
use crate::health::{CallNumber, Notice, Waits};
use crate::local::fork_depth;
use crate::rank::Rank;

/// For so long after an error, what a thread does to its other groups is put down to that.
const AFTERMATH: Duration = Duration::from_secs(10);

thread_local! {
    static IS_IN_MESSAGE: Cell<bool> = const { Cell::new(false) };
    static LAST_LOSS: RefCell<Option<Loss>> = const { RefCell::new(None) };
}

/// A survivable error that a thread has had.
struct Loss {
    /// Stands for the job.
    waits: Weak<Waits>,
    group: u64,
    time: Instant,
    cause: String,
}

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
        self.note_loss(&first.explained);
        first.explained.clone()
    }

    fn note_loss(&self, error: &CollectiveError) {
        let CollectiveError::OtherGroupFailed { cause, is_survivable: true } =
            error.in_other_group()
        else {
            return;
        };
        let health = &self.group.health;
        let loss = Loss {
            waits: Arc::downgrade(&health.waits),
            group: health.group,
            time: Instant::now(),
            cause,
        };
        let _ = LAST_LOSS.try_with(|last| last.replace(Some(loss)));
    }

    /// The loss or timeout that this thread has just had in another group of the job.
    pub(in crate::group) fn failure_elsewhere(&self) -> Option<String> {
        let health = &self.group.health;
        let applies = |it: &&Loss| {
            let is_same_job = it.waits.as_ptr() == Arc::as_ptr(&health.waits);
            is_same_job && it.group != health.group && it.time.elapsed() < AFTERMATH
        };
        LAST_LOSS
            .try_with(|last| Some(last.borrow().as_ref().filter(applies)?.cause.clone()))
            .ok()?
    }

    /// For when this thread has got over its last error.
    pub(in crate::group) fn forget_failure_elsewhere(&self) {
        let _ = LAST_LOSS.try_with(RefCell::take);
    }

    pub(super) fn explain(&self, error: CollectiveError) -> CollectiveError {
        self.group.health.job_ranks.explain(error)
    }
}
