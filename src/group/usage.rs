//! Which ranks a thread has used. They fail if the thread dies of a panic.
//!
//! Dropping a communicator during a panic does that too, but a thread may only borrow its rank.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use crate::error::CollectiveError;
use crate::health::Health;

thread_local! {
    /// The serial of the rank that this thread used last, or [`PANICKED`].
    static LAST: Cell<u64> = const { Cell::new(0) };
    /// How often that has changed.
    static SWITCHES: Cell<u64> = const { Cell::new(0) };
    static USED: UsedRanks = const { UsedRanks(RefCell::new(Vec::new())) };
}

/// The thread has panicked, and made no call since.
const PANICKED: u64 = u64::MAX;

/// `thread::panicking` is false again by the time that a thread's locals are dropped, so a hook
/// must note the panic.
pub fn install_hook() {
    let previous = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        LAST.set(PANICKED);
        previous(panic);
    }));
}

/// How often this thread has turned from one rank to another.
pub fn switches() -> u64 {
    SWITCHES.get()
}

/// The ranks that this thread has used.
pub fn used_ranks() -> Vec<Arc<dyn UsedRank>> {
    let upgrade = |used: &UsedRanks| used.0.borrow().iter().filter_map(Weak::upgrade).collect();
    USED.try_with(upgrade).unwrap_or_default()
}

pub trait UsedRank: Send + Sync {
    /// The current thread has begun to use it.
    fn user_arrived(&self);

    /// The current thread waits for a successor to `failed`, and makes no call until then.
    fn user_is_away(&self, failed: &Health, error: &CollectiveError);

    fn user_panicked(&self);
}

/// Tells one rank about the threads that use it.
pub struct UseTracker {
    /// Unique within the process.
    serial: u64,
    rank: Weak<dyn UsedRank>,
}

impl UseTracker {
    pub fn new(rank: Weak<impl UsedRank + 'static>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { serial: NEXT.fetch_add(1, Ordering::Relaxed), rank }
    }

    /// Counts this thread among the rank's users.
    #[inline]
    pub fn note_use(&self) {
        if LAST.replace(self.serial) != self.serial {
            SWITCHES.set(SWITCHES.get() + 1);
            let _ = USED.try_with(|used| used.add(&self.rank));
        }
    }
}

struct UsedRanks(RefCell<Vec<Weak<dyn UsedRank>>>);

impl UsedRanks {
    fn add(&self, rank: &Weak<dyn UsedRank>) {
        let mut ranks = self.0.borrow_mut();
        if !ranks.iter().any(|known| known.ptr_eq(rank)) {
            ranks.retain(|known| known.strong_count() > 0);
            ranks.push(rank.clone());
            rank.upgrade().inspect(|rank| rank.user_arrived());
        }
    }
}

impl Drop for UsedRanks {
    fn drop(&mut self) {
        if LAST.try_with(Cell::get) == Ok(PANICKED) {
            let ranks = self.0.get_mut().iter().filter_map(Weak::upgrade);
            ranks.for_each(|rank| rank.user_panicked());
        }
    }
}
