//! Passes a rank's output on by whole lines, so that ranks do not write into each other's.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A longer line is passed on in pieces.
const LONGEST_LINE: u64 = 16 << 20;

pub struct Pump {
    thread: JoinHandle<()>,
    /// Odd while a line is being written.
    activity: Arc<AtomicU64>,
}

impl Pump {
    /// Without a `mark`, the bytes pass unchanged.
    pub fn start(
        from: impl Read + Send + 'static,
        mut to: impl Write + Send + 'static,
        mark: Option<String>,
    ) -> io::Result<Self> {
        let activity = Arc::new(AtomicU64::new(0));
        let (mut from, counter) = (BufReader::new(from), activity.clone());
        let thread = thread::Builder::new().spawn(move || {
            let mut line = Vec::from(mark.as_deref().unwrap_or_default());
            let start = line.len();
            while let Ok(1..) = from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line) {
                if mark.is_some() && !line.ends_with(b"\n") {
                    line.push(b'\n');
                }
                counter.fetch_add(1, Ordering::Relaxed);
                // If our reader has gone, the rank finds its own pipe closed in turn.
                if to.write_all(&line).and_then(|()| to.flush()).is_err() {
                    return;
                }
                counter.fetch_add(1, Ordering::Relaxed);
                line.truncate(start);
            }
        })?;
        Ok(Self { thread, activity })
    }

    /// Waits for the last output of ranks that have ended, but not for a silent daemon that has
    /// inherited their pipes.
    pub fn drain(pumps: &[Self]) {
        let mut quiet = 0;
        let mut last = Vec::new();
        while quiet < 100 {
            let running = pumps.iter().filter(|pump| !pump.thread.is_finished());
            let now: Vec<_> = running.map(|pump| pump.activity.load(Ordering::Relaxed)).collect();
            if now.is_empty() {
                return;
            }
            quiet =
                if now == last && now.iter().all(|count| count % 2 == 0) { quiet + 1 } else { 0 };
            last = now;
            thread::sleep(Duration::from_millis(5));
        }
    }
}
