//! Time that does not pass while this process is stopped.

use std::time::{Duration, Instant};

/// It must be read regularly. A longer gap between two readings is taken for a stop, as by Ctrl-Z or
/// a debugger, which is no fault of whoever is being waited for.
pub(crate) struct AwakeClock {
    longest_gap: Duration,
    last_reading: Instant,
    elapsed: Duration,
    longest_stop: Duration,
}

impl AwakeClock {
    pub fn start(longest_gap: Duration) -> Self {
        Self {
            longest_gap,
            last_reading: Instant::now(),
            elapsed: Duration::ZERO,
            longest_stop: Duration::ZERO,
        }
    }

    pub fn elapsed(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.last_reading, Instant::now());
        let gap = self.last_reading - before;
        self.elapsed += gap.min(self.longest_gap);
        self.longest_stop = self.longest_stop.max(gap);
        self.elapsed
    }

    /// The longest gap between two readings since this was last called.
    pub fn take_longest_stop(&mut self) -> Duration {
        std::mem::take(&mut self.longest_stop)
    }
}
