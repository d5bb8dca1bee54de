//! How a rank that sleeps is woken.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::system;

/// A futex word that senders bump to wake a sleeper. An odd count means that it is armed: a rank
/// sleeps on it, or is about to.
///
/// `notify` has no fence, which would cost every message a cache miss. So a notification can be
/// missed at the instant of arming. That only delays: every sleep has a timeout, and a sleeper
/// polls for its message again between arming and sleeping.
#[derive(Default)]
#[repr(transparent)]
pub struct EventCount(AtomicU32);

/// Proof that the count was armed before the sleeper last polled.
#[derive(Clone, Copy)]
pub struct Armed(u32);

impl EventCount {
    #[inline]
    pub fn notify(&self) {
        let count = self.0.load(Relaxed);
        if count % 2 == 1
            && self.0.compare_exchange(count, count.wrapping_add(1), SeqCst, Relaxed).is_ok()
        {
            system::wake_all(&self.0);
        }
    }

    /// Sleeps if there has been no notification since `armed`. Otherwise arms the count, and
    /// returns at once so that the caller can poll again.
    pub fn sleep(&self, armed: &mut Option<Armed>, limit: Duration) {
        match *armed {
            Some(Armed(count)) if self.0.load(Relaxed) == count => {
                system::wait(&self.0, count, limit)
            }
            _ => *armed = Some(Armed(self.0.fetch_or(1, SeqCst) | 1)),
        }
    }
}
