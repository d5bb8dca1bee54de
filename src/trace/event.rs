//! What is recorded of one call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::signature::Signature;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Track {
    /// One channel of a collective. The others run in parallel with channel 0.
    Channel(usize),
    Messages,
    /// A call on device memory, around the collectives that it makes on the host.
    Device,
}

pub(crate) struct Event {
    pub track: Track,
    pub call: u64,
    pub signature: Signature,
    /// The route, for a call on device memory.
    pub strategy: Arc<str>,
    pub bytes: usize,
    pub bytes_sent: u64,
    pub start: Instant,
    pub duration: Duration,
    pub waited: Duration,
}
