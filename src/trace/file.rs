//! One rank's trace, in the Trace Event format that Perfetto opens.
//!
//! A background thread writes the pending events a few times a second.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::event::{Event, Track};
use super::folder;
use super::storage::{self, Storage};
use crate::rank::Rank;
use crate::signature::Signature;

const PERIOD: Duration = Duration::from_millis(200);
/// With more events than this unwritten, the rank writes them itself.
const MOST_PENDING: usize = 1 << 16;
/// The most of one file. A trace has two.
const PART_BYTES: u64 = 32 << 20;
/// Text is written once it is this long, so that one write is small beside a file.
const BATCH_BYTES: usize = 1 << 20;
const SECOND: u64 = 1_000_000_000;
const DAY: u64 = 86_400 * SECOND;

/// The files of this process, and the names that it has used.
static FILES: Mutex<(Vec<Weak<TraceFile>>, BTreeSet<PathBuf>)> =
    Mutex::new((Vec::new(), BTreeSet::new()));

pub fn flush_all() {
    let files = FILES.try_lock_for(PERIOD).map(|files| files.0.clone());
    files
        .iter()
        .flatten()
        .filter_map(Weak::upgrade)
        .filter(|it| it.process == std::process::id())
        .for_each(|it| it.flush());
}

pub struct TraceFile {
    /// The process that created the file. A forked child must not write to it.
    process: u32,
    pending: Mutex<Vec<(u32, Event)>>,
    writer: Mutex<TraceWriter>,
    /// The rank and the file, unless this is the job's first group.
    later_group: Option<(Rank, PathBuf)>,
}

struct TraceWriter {
    storage: Storage,
    /// The process id under which Perfetto shows this rank.
    pid: u64,
    /// An instant, and its nanoseconds since the origin by the group's clock.
    epoch: (Instant, u64),
    bytes_sent: u64,
    /// The last kind of call, and the part of its line that stays the same.
    label: Option<((Signature, Arc<str>), String)>,
    text: Vec<u8>,
}

fn thread_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    thread_local!(static NUMBER: u32 = NEXT.fetch_add(1, Ordering::Relaxed));
    NUMBER.try_with(|number| *number).unwrap_or(0)
}

/// The time from which traces count, in nanoseconds since 1970: the midnight UTC before this
/// process's first trace. Ranks agree on it without a message, and a double keeps the nanoseconds
/// of the next 100 days.
fn origin(now: u64) -> u64 {
    static ORIGIN: OnceLock<u64> = OnceLock::new();
    *ORIGIN.get_or_init(|| now - now % DAY)
}

impl TraceFile {
    /// A job's first group has `rank-N.json`, and any other its id in the name as well. `None`
    /// if the disk is full.
    pub fn create(
        folder: &Path,
        rank: Rank,
        group: u64,
        is_jobs_first: bool,
        clock_offset: i64,
    ) -> io::Result<Option<Arc<Self>>> {
        let (files, names) = &mut *FILES.lock();
        let is_first = is_jobs_first && names.insert(folder.join(rank.0.to_string()));
        let (suffix, pid) = match is_first {
            true => (String::new(), u64::from(rank.0) + 1),
            false => (
                format!("-group-{group:016x}"),
                (((group >> 48) + 1) << 14) + u64::from(rank.0) + 1,
            ),
        };
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let (instant, now) = (Instant::now(), since_1970.saturating_add_signed(clock_offset));
        let origin = origin(now);
        let args = json!({ "name": format!("{rank}{suffix}"), "origin_s": origin / SECOND });
        let header = json!({ "name": "process_name", "ph": "M", "pid": pid, "args": args });

        let path = folder.join(format!("rank-{}{suffix}.json", rank.0));
        let open = || {
            std::fs::create_dir_all(folder)?;
            if is_first {
                folder::set_earlier_runs_aside(folder, rank)?;
            }
            Storage::create(path.clone(), header.to_string(), PART_BYTES)
        };
        let storage = match open() {
            Err(error) if storage::is_full(&error) => {
                storage::warn(&path, &error);
                return Ok(None);
            }
            storage => storage?,
        };
        let writer = Mutex::new(TraceWriter {
            storage,
            pid,
            epoch: (instant, now.saturating_sub(origin)),
            bytes_sent: 0,
            label: None,
            text: Vec::new(),
        });
        let trace = Arc::new(Self {
            process: std::process::id(),
            pending: Mutex::default(),
            writer,
            later_group: (!is_first).then_some((rank, path)),
        });
        let weak = Arc::downgrade(&trace);
        files.retain(|file| file.strong_count() > 0);
        files.push(weak.clone());
        std::thread::Builder::new().name("burn-ccl trace".into()).spawn(move || {
            while weak.upgrade().map(|trace| trace.flush()).is_some() {
                std::thread::sleep(PERIOD);
            }
        })?;
        Ok(Some(trace))
    }

    pub fn add(&self, event: Event) {
        let mut pending = self.pending.lock();
        pending.push((thread_number(), event));
        if pending.len() > MOST_PENDING {
            drop(pending);
            self.flush();
        }
    }

    /// Records an instant event, such as a failure, and flushes at once.
    pub fn mark(&self, name: &str, args: Value) {
        // The calls before it must not push it out of the file.
        self.flush();
        let mut writer = self.writer.lock();
        let (pid, now) = (writer.pid, writer.time(Instant::now()));
        let _ = write!(
            writer.text,
            r#",{}{{"name":"{name}","ph":"i","s":"p","pid":{pid},"tid":{},"ts":{now},"args":{args}}}"#,
            '\n',
            thread_number(),
        );
        drop(writer);
        self.flush();
    }

    pub fn flush(&self) {
        let writer = &mut *self.writer.lock();
        let events = std::mem::take(&mut *self.pending.lock());
        for (thread, event) in events {
            writer.describe(thread, event);
            if writer.text.len() > BATCH_BYTES {
                writer.write_text();
            }
        }
        writer.write_text();
    }
}

impl Drop for TraceFile {
    fn drop(&mut self) {
        if let Some((rank, path)) = self.later_group.take()
            && self.process == std::process::id()
        {
            folder::note_finished(rank, path);
        }
    }
}

/// Displays as microseconds, which are the format's unit.
struct Nanoseconds(u64);

impl std::fmt::Display for Nanoseconds {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

impl TraceWriter {
    fn write_text(&mut self) {
        if !self.text.is_empty() {
            self.storage.append(&self.text);
            self.text.clear();
        }
    }

    fn time(&self, instant: Instant) -> Nanoseconds {
        Nanoseconds(self.epoch.1 + instant.duration_since(self.epoch.0).as_nanos() as u64)
    }

    fn describe(&mut self, thread: u32, event: Event) {
        let Event { track, call, signature, strategy, bytes, bytes_sent, start, duration, waited } =
            event;
        let (pid, begin, end) = (self.pid, self.time(start), self.time(start + duration));
        let kind = (signature, strategy);
        self.label.take_if(|(last, _)| *last != kind);
        let (_, label) = self.label.get_or_insert_with(|| {
            let dtype = json!(signature.data_type().map(|it| it.to_string()));
            let key = if track == Track::Device { "route" } else { "strategy" };
            let label = format!(r#"{{"name":{},"cat":"burn-ccl","ph":"X","pid":{pid},"args":{{"dtype":{dtype},"{key}":{},"#, json!(signature.name()), json!(*kind.1));
            (kind, label)
        });
        let [duration, waited] = [duration, waited].map(|time| Nanoseconds(time.as_nanos() as u64));
        self.bytes_sent += bytes_sent;
        let (text, sent) = (&mut self.text, self.bytes_sent);
        let _ = writeln!(
            text,
            ",\n{label}\"call\":{call},\"bytes\":{bytes},\"waited_us\":{waited}}},\"tid\":{thread},\"ts\":{begin},\"dur\":{duration}}},"
        );
        let _ = write!(
            text,
            r#"{{"name":"bytes sent","ph":"C","pid":{pid},"ts":{end},"args":{{"total":{sent}}}}}"#
        );
    }
}
