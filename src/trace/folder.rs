//! Which traces a folder keeps, of earlier runs and of groups that have ended.
//!
//! Each rank sees only to its own files, so ranks that share a folder need no lock.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use parking_lot::Mutex;

use super::storage::older_part;
use crate::rank::Rank;

const EARLIER_RUNS: usize = 8;
/// Of each rank, beside the job's first group.
const FINISHED_GROUPS: usize = 64;

/// Moves the traces that `rank` has left in `folder` to `earlier-1`, those there to `earlier-2`, and
/// so on. A process cannot tell a restart from a new job, and a restart must not erase its cause.
pub fn set_earlier_runs_aside(folder: &Path, rank: Rank) -> io::Result<()> {
    if traces_of(rank, folder).is_empty() {
        return Ok(());
    }
    let run = |age| if age == 0 { folder.into() } else { folder.join(format!("earlier-{age}")) };
    for name in traces_of(rank, &run(EARLIER_RUNS)) {
        unless_gone(fs::remove_file(run(EARLIER_RUNS).join(name)))?;
    }
    for age in (0..EARLIER_RUNS).rev() {
        let (from, to) = (run(age), run(age + 1));
        for name in traces_of(rank, &from) {
            fs::create_dir_all(&to)?;
            unless_gone(fs::rename(from.join(&name), to.join(&name)))?;
        }
    }
    Ok(())
}

/// Another job that shares the folder may have moved the file first.
fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn traces_of(rank: Rank, folder: &Path) -> Vec<OsString> {
    let prefix = format!("rank-{}", rank.0);
    let is_own = |name: &str| {
        let stem = name.strip_suffix(".older.json").or(name.strip_suffix(".json"));
        let suffix = stem.and_then(|stem| stem.strip_prefix(&prefix));
        suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with("-group-"))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.file_name())
        .filter(|name| name.to_str().is_some_and(is_own))
        .collect()
}

/// Removes the oldest such trace if there are too many: a job may form groups in a loop.
pub fn note_finished(rank: Rank, trace: PathBuf) {
    static FINISHED: Mutex<BTreeMap<(PathBuf, Rank), VecDeque<PathBuf>>> =
        Mutex::new(BTreeMap::new());
    let mut finished = FINISHED.lock();
    let traces = finished.entry((trace.with_file_name(""), rank)).or_default();
    traces.push_back(trace);
    if traces.len() > FINISHED_GROUPS
        && let Some(oldest) = traces.pop_front()
    {
        let _ = fs::remove_file(older_part(&oldest));
        let _ = fs::remove_file(oldest);
    }
}
