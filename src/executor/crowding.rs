//! Gets a rank off a core that it shares with its peer.
//!
//! The scheduler leaves two ranks that yield to each other on one core for tenths of a second, ten
//! times slower, while another core idles. But it looks for an idle core for a thread that wakes. So
//! one rank sleeps for a moment, which leaves the thread's affinity alone.

use std::cell::Cell;
use std::time::Duration;

/// A yield that takes this long has let another thread run.
const SLOW: Duration = Duration::from_micros(3);
/// An interrupt slows one yield; a shared core slows most of them.
const FEWEST_SLOW: u32 = 8;
const MOST_SLOW: u32 = 4096;

thread_local! {
    /// How many more yields were slow than fast, and the excess at which the thread sleeps.
    static TALLY: Cell<(u32, u32)> = const { Cell::new((0, FEWEST_SLOW)) };
}

pub fn note_yield(took: Duration) {
    TALLY.set(match TALLY.get() {
        (0, _) if took < SLOW => (0, FEWEST_SLOW),
        (excess, limit) if took < SLOW => (excess - 1, limit),
        (excess, limit) if excess < limit => (excess + 1, limit),
        (excess, limit) => {
            std::thread::sleep(Duration::from_micros(1));
            // If this does not help, every core is busy, and the tries become rare.
            (excess / 2, MOST_SLOW.min(2 * limit))
        }
    });
}
