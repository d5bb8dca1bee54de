//! Counts a rank's calls, and reports each to a trace file and to `tracing`.

mod event;
mod file;
mod folder;
mod storage;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use serde_json::json;

pub(crate) use self::event::{Event, Track};
use self::file::TraceFile;
pub(crate) use self::file::flush_all;
use crate::error::{CollectiveError, Result};
use crate::rank::Rank;

/// Totals over a rank's calls. Calls that the library makes within others count too. Data that
/// stays on a GPU, or goes through NCCL, does not count toward the bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Totals {
    /// Collectives, sends and receives.
    pub calls: u64,
    /// Bytes of data sent to other ranks.
    pub bytes_sent: u64,
    /// Time spent in calls, while [timing](crate::Communicator::start_timing) was on.
    pub time: Duration,
    /// The part of `time` that was spent waiting for other ranks.
    pub waited: Duration,
}

pub(crate) struct Meter {
    rank: Rank,
    is_timing: AtomicBool,
    /// Calls and bytes: of channel 0, and of all the rest. Channel 0 runs one call at a time, so
    /// its counters need no atomic addition.
    counts: [[AtomicU64; 2]; 2],
    /// Time in all and time waited: of collectives, and of messages.
    nanoseconds: [[AtomicU64; 2]; 2],
    file: Option<Arc<TraceFile>>,
}

impl Meter {
    /// `clock_offset` is added to this host's clock to get the group's, in nanoseconds.
    pub fn new(
        rank: Rank,
        folder: Option<&Path>,
        group: u64,
        is_jobs_first: bool,
        clock_offset: i64,
    ) -> Result<Self> {
        let create = |folder: &Path| {
            TraceFile::create(folder, rank, group, is_jobs_first, clock_offset).map_err(|error| {
                CollectiveError::system(format!("write a trace in {}", folder.display()), error)
            })
        };
        let file = folder.map(create).transpose()?.flatten();
        let (counts, nanoseconds) = Default::default();
        Ok(Self { rank, is_timing: AtomicBool::new(file.is_some()), counts, nanoseconds, file })
    }

    pub fn start_timing(&self) {
        self.is_timing.store(true, Relaxed);
    }

    #[inline(always)]
    pub fn is_timing(&self) -> bool {
        self.is_timing.load(Relaxed) || tracing::enabled!(tracing::Level::DEBUG)
    }

    #[inline]
    pub fn count(&self, track: Track, bytes: u64) {
        match (track, &self.counts) {
            (Track::Channel(0), [[calls, sent], _]) => {
                calls.store(calls.load(Relaxed) + 1, Relaxed);
                sent.store(sent.load(Relaxed) + bytes, Relaxed);
            }
            (_, [_, [calls, sent]]) => {
                calls.fetch_add(u64::from(track == Track::Messages), Relaxed);
                sent.fetch_add(bytes, Relaxed);
            }
        }
    }

    pub fn record(&self, event: Event) {
        let [collectives, messages] = &self.nanoseconds;
        match event.track {
            Track::Channel(0) => add(collectives, [event.duration, event.waited]),
            Track::Messages => add(messages, [event.duration, event.waited]),
            Track::Channel(_) | Track::Device => {}
        }
        let Event { call, bytes, bytes_sent, duration, waited, .. } = event;
        tracing::debug!(
            rank = self.rank.0,
            call,
            bytes,
            bytes_sent,
            strategy = &*event.strategy,
            ?duration,
            ?waited,
            "{}",
            event.signature
        );
        if let Some(file) = &self.file {
            file.add(event);
        }
    }

    /// Records a call on device memory. Of its time, `nested` is that of collectives within it, which
    /// have been counted.
    pub fn record_device_call(&self, event: Event, nested: Duration) {
        let Event { call, signature, bytes, duration, waited, .. } = event;
        add(&self.nanoseconds[0], [duration.saturating_sub(nested), Duration::ZERO]);
        let (rank, route) = (self.rank.0, &*event.strategy);
        tracing::debug!(rank, call, bytes, route, ?duration, ?waited, "{signature}");
        if let Some(file) = &self.file {
            file.add(event);
        }
    }

    /// The time in collectives so far, and the part of it that was spent waiting.
    pub fn time_in_collectives(&self) -> [Duration; 2] {
        read(&self.nanoseconds[0])
    }

    pub fn mark_route(&self, route: &str) {
        if let Some(file) = &self.file {
            file.mark("route", json!({ "route": route }));
        }
    }

    pub fn fail(&self, error: &CollectiveError) {
        tracing::error!(rank = self.rank.0, "{error}");
        if let Some(file) = &self.file {
            file.mark("failure", json!({ "error": error.to_string() }));
        }
    }

    pub fn totals(&self) -> Totals {
        let [calls, bytes_sent] =
            [0, 1].map(|at| self.counts.iter().map(|counts| counts[at].load(Relaxed)).sum());
        let [collectives, messages] = self.nanoseconds.each_ref().map(read);
        let [time, waited] = [0, 1].map(|at| collectives[at] + messages[at]);
        Totals { calls, bytes_sent, time, waited }
    }
}

fn add(nanoseconds: &[AtomicU64; 2], times: [Duration; 2]) {
    for (total, time) in nanoseconds.iter().zip(times) {
        total.fetch_add(time.as_nanos() as u64, Relaxed);
    }
}

fn read(nanoseconds: &[AtomicU64; 2]) -> [Duration; 2] {
    nanoseconds.each_ref().map(|total| Duration::from_nanos(total.load(Relaxed)))
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.file.iter().for_each(|file| file.flush());
    }
}
