//! Time that does not pass while this process is stopped.

use std::time::{Duration, Instant};

/// It must be read regularly. A longer gap between two readings is taken for a stop, as by Ctrl-Z or
/// a debugger, which is no fault of whoever is being waited for.
pub(crate) struct AwakeClock {
    longest_gap: Duration,
    last_reading: Instant,
    elapsed: Duration,
}

impl AwakeClock {
    pub fn start(longest_gap: Duration) -> Self {
        Self { longest_gap, last_reading: Instant::now(), elapsed: Duration::ZERO }
    }

    pub fn elapsed(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.last_reading, Instant::now());
        self.elapsed += (self.last_reading - before).min(self.longest_gap);
        self.elapsed
    }
}
