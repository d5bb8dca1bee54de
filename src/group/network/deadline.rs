//! How long to keep trying to join, and what else ends the attempt.

use std::cell::RefCell;
use std::time::Duration;

use crate::error::{CollectiveError, Result};
use crate::global::handshake;
use crate::health::AwakeClock;

pub(crate) struct Deadline<'a> {
    clock: RefCell<AwakeClock>,
    pub limit: Duration,
    interruption: &'a dyn Fn() -> Option<CollectiveError>,
}

impl<'a> Deadline<'a> {
    /// `interruption` is polled, and ends the attempt with the error that it returns.
    pub fn new(limit: Duration, interruption: &'a dyn Fn() -> Option<CollectiveError>) -> Self {
        Self { clock: AwakeClock::start(2 * handshake::DEADLINE).into(), limit, interruption }
    }

    pub fn elapsed(&self) -> Duration {
        self.clock.borrow_mut().elapsed()
    }

    /// An interruption is an error.
    pub fn time_left(&self) -> Result<Duration> {
        (self.interruption)().map_or(Ok(self.limit.saturating_sub(self.elapsed())), Err)
    }
}
