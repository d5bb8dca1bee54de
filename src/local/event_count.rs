//! How a rank that sleeps is woken.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::system;

/// An odd count means that someone listens.
///
/// Ringing has no fence, which would cost every message a cache miss. So a ring can be missed at
/// the instant that the bell is armed. That only delays: every sleep has a limit, and a sleeper
/// looks for its message again between arming the bell and sleeping on it.
#[derive(Default)]
#[repr(transparent)]
pub struct EventCount(AtomicU32);

/// Proof that the bell was armed before the sleeper last looked.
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

    /// Sleeps if the bell has not rung since `armed`. Otherwise arms it, and returns at once so
    /// that the caller can look again.
    pub fn sleep(&self, armed: &mut Option<Armed>, limit: Duration) {
        match *armed {
            Some(Armed(count)) if self.0.load(Relaxed) == count => {
                system::wait(&self.0, count, limit)
            }
            _ => *armed = Some(Armed(self.0.fetch_or(1, SeqCst) | 1)),
        }
    }
}
