//! Messages that a receive has taken after its handle was dropped. The next receives get them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::signature::Signature;

/// One part of a message.
pub(crate) type OwnedPart = (Signature, Vec<u8>);

/// Those from one rank.
#[derive(Default)]
pub(super) struct Unclaimed {
    /// By their tickets, which are in the order in which they were sent.
    messages: Mutex<BTreeMap<u64, Vec<OwnedPart>>>,
    has_any: AtomicBool,
    tickets: AtomicU64,
    last_taken: Mutex<Option<u64>>,
}

impl Unclaimed {
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Acquire)
    }

    /// To be called before a receive whose message may come back.
    pub fn forget_last_taken(&self) {
        *self.last_taken.lock() = None;
    }

    /// That of the message which the last receive got, from here or from the link.
    pub fn last_ticket(&self) -> u64 {
        self.last_taken
            .lock()
            .take()
            .unwrap_or_else(|| self.tickets.fetch_add(1, Ordering::Relaxed))
    }

    pub fn put(&self, ticket: u64, message: Vec<OwnedPart>) {
        let mut messages = self.messages.lock();
        messages.insert(ticket, message);
        self.has_any.store(true, Ordering::Release);
    }

    #[inline]
    pub fn take(&self) -> Option<Vec<OwnedPart>> {
        if !self.has_any() {
            return None;
        }
        let mut messages = self.messages.lock();
        let (ticket, message) = messages.pop_first()?;
        self.has_any.store(!messages.is_empty(), Ordering::Release);
        *self.last_taken.lock() = Some(ticket);
        Some(message)
    }
}
