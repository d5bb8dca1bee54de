//! Forwards the ranks' output by whole lines, so that lines of different ranks do not interleave.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: u64 = 16 << 20;

/// A thread that copies one pipe of one rank.
pub struct Forwarder {
    thread: JoinHandle<()>,
    /// Incremented before and after each write, so it is odd while a line is being written.
    activity: Arc<AtomicU64>,
}

impl Forwarder {
    /// Without a `prefix`, the bytes pass unchanged.
    pub fn start(
        from: impl Read + Send + 'static,
        mut to: impl Write + Send + 'static,
        prefix: Option<String>,
    ) -> io::Result<Self> {
        let activity = Arc::new(AtomicU64::new(0));
        let (mut from, counter) = (BufReader::new(from), activity.clone());
        let thread = thread::Builder::new().spawn(move || {
            let mut line = Vec::from(prefix.as_deref().unwrap_or_default());
            let start = line.len();
            while let Ok(1..) = from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
                if prefix.is_some() && !line.ends_with(b"\n") {
                    line.push(b'\n');
                }
                counter.fetch_add(1, Ordering::Relaxed);
                // If our own output is closed, returning closes the rank's pipe too.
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
    pub fn drain(forwarders: &[Self]) {
        let mut quiet = 0;
        let mut last = Vec::new();
        while quiet < 100 {
            let running = forwarders.iter().filter(|forwarder| !forwarder.thread.is_finished());
            let now: Vec<_> =
                running.map(|forwarder| forwarder.activity.load(Ordering::Relaxed)).collect();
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
