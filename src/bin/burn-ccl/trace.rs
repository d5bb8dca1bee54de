//! `burn-ccl trace`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::error::Result;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Join the ranks' traces into one file for Perfetto
    Merge {
        /// The folder that BURN_CCL_TRACE named, with the files of all hosts
        folder: PathBuf,
        /// Where to write [default: merged.json in that folder]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

pub fn main(Command::Merge { folder, output }: Command) -> Result<()> {
    let entries = fs::read_dir(&folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.map_err(|error| format!("cannot read {}: {error}", folder.display()))?;
    let is_trace = |name: &str| name.starts_with("rank-") && name.ends_with(".json");
    let traces = entries.iter().filter(|entry| entry.file_name().to_str().is_some_and(is_trace));
    let mut traces = Vec::from_iter(traces.map(fs::DirEntry::path));
    if traces.is_empty() {
        return Err(format!("{} has no rank-*.json", folder.display()).into());
    }
    traces.sort();

    let output = output.unwrap_or_else(|| folder.join("merged.json"));
    let write_error = |error| format!("cannot write {}: {error}", output.display());
    let directory = output.parent().filter(|it| !it.is_empty()).unwrap_or(Path::new("."));
    let temporary = tempfile::Builder::new().make_in(directory, |path| File::create_new(path));
    let mut merged = BufWriter::new(temporary.map_err(write_error)?);
    let mut events = 0;
    merged.write_all(b"[")?;
    let origins: Vec<_> = traces.iter().map(|trace| origin(trace)).collect();
    let earliest = origins.iter().copied().min().unwrap_or(0);
    for (trace, origin) in traces.iter().zip(origins) {
        copy_events(trace, origin - earliest, &mut merged, &mut events)
            .map_err(|error| format!("cannot merge {}: {error}", trace.display()))?;
    }
    merged.write_all(b"\n]\n")?;
    merged.into_inner()?.persist(&output).map_err(|error| write_error(error.error))?;
    println!("{}: {events} events from {} files", output.display(), traces.len());
    Ok(())
}

/// The second since 1970 from which a trace's times count. Ranks that have started on different
/// days differ in it. A trace that does not say counts from 1970.
fn origin(trace: &Path) -> u64 {
    let stated = || {
        let header = BufReader::new(File::open(trace).ok()?).lines().nth(1)?.ok()?;
        let header: Value = serde_json::from_str(header.trim().trim_end_matches(',')).ok()?;
        header["args"]["origin_s"].as_u64()
    };
    stated().unwrap_or(0)
}

/// The same event, for an origin that is `seconds` earlier.
fn shifted(event: &str, seconds: u64) -> Result<String> {
    let mut event: Value = serde_json::from_str(event)?;
    if let Some(time) = event["ts"].as_f64() {
        event["ts"] = (time + seconds as f64 * 1e6).into();
    }
    if let Some(origin) = event["args"]["origin_s"].as_u64() {
        event["args"]["origin_s"] = origin.saturating_sub(seconds).into();
    }
    Ok(event.to_string())
}

/// A trace has one event a line. A rank that was killed may have left half of its last.
fn copy_events(
    trace: &Path,
    shift: u64,
    merged: &mut impl Write,
    events: &mut usize,
) -> Result<()> {
    let mut lines = BufReader::new(File::open(trace)?).lines().zip(1..).peekable();
    while let Some((line, number)) = lines.next() {
        let line = line?;
        match line.trim().trim_end_matches(',') {
            "" | "[" | "]" => {}
            event
                if event.starts_with('{') && serde_json::from_str::<IgnoredAny>(event).is_ok() =>
            {
                let event = if shift > 0 { &shifted(event, shift)? } else { event };
                write!(merged, "{}\n{event}", if *events > 0 { "," } else { "" })?;
                *events += 1;
            }
            _ if number > 2 && lines.peek().is_none() => {}
            _ => return Err(format!("line {number} is not one event, as a rank writes it").into()),
        }
    }
    Ok(())
}
