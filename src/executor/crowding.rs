//! Gets a rank off a core that it shares with its peer.
//!
//! The scheduler leaves two ranks that yield to each other on one core for tenths of a second, ten
//! times slower, while another core idles.

use std::cell::Cell;
use std::time::Duration;

use crate::local::change_core;

/// A yield that takes this long has let another thread run.
const SLOW: Duration = Duration::from_micros(3);
/// An interrupt slows one yield; a shared core slows most of them.
const FEWEST_SLOW: u32 = 8;
const MOST_SLOW: u32 = 4096;

thread_local! {
    /// By how many the slow yields lead, and the lead at which the thread moves.
    static TALLY: Cell<(u32, u32)> = const { Cell::new((0, FEWEST_SLOW)) };
}

pub fn note_yield(took: Duration) {
    TALLY.set(match TALLY.get() {
        (0, _) if took < SLOW => (0, FEWEST_SLOW),
        (lead, limit) if took < SLOW => (lead - 1, limit),
        (lead, limit) if lead < limit => (lead + 1, limit),
        (lead, limit) => {
            change_core();
            // If this does not help, every core is busy, and the tries become rare.
            (lead / 2, MOST_SLOW.min(2 * limit))
        }
    });
}
