//! How long to keep trying to join, and what else ends the attempt.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::error::{CollectiveError, Result};

pub(crate) struct Deadline<'a> {
    since: Instant,
    pub limit: Duration,
    interruption: &'a dyn Fn() -> Option<CollectiveError>,
    /// Set while the group may have started without this process hearing of it.
    pub is_in_doubt: Cell<bool>,
}

impl<'a> Deadline<'a> {
    /// `interruption` is polled, and ends the attempt with the error that it returns.
    pub fn new(limit: Duration, interruption: &'a dyn Fn() -> Option<CollectiveError>) -> Self {
        Self { since: Instant::now(), limit, interruption, is_in_doubt: Cell::new(false) }
    }

    pub fn elapsed(&self) -> Duration {
        self.since.elapsed()
    }

    /// An interruption is an error.
    pub fn has_time_left(&self) -> Result<bool> {
        (self.interruption)().map_or(Ok(self.elapsed() < self.limit), Err)
    }
}
