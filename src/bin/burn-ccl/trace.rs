//! `burn-ccl trace`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;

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
    let directory =
        output.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let temporary = tempfile::Builder::new().make_in(directory, |path| File::create_new(path));
    let mut merged = BufWriter::new(temporary.map_err(write_error)?);
    let mut events = 0;
    merged.write_all(b"[")?;
    for trace in &traces {
        copy_events(trace, &mut merged, &mut events)
            .map_err(|error| format!("cannot merge {}: {error}", trace.display()))?;
    }
    merged.write_all(b"\n]\n")?;
    merged.into_inner()?.persist(&output).map_err(|error| write_error(error.error))?;
    println!("{}: {events} events from {} files", output.display(), traces.len());
    Ok(())
}

/// A trace has one event a line. A rank that was killed may have left half of its last.
fn copy_events(trace: &Path, merged: &mut impl Write, events: &mut usize) -> Result<()> {
    let mut lines = BufReader::new(File::open(trace)?).lines().zip(1..).peekable();
    while let Some((line, number)) = lines.next() {
        let line = line?;
        match line.trim().trim_end_matches(',') {
            "" | "[" | "]" => {}
            event
                if event.starts_with('{') && serde_json::from_str::<IgnoredAny>(event).is_ok() =>
            {
                write!(merged, "{}\n{event}", if *events > 0 { "," } else { "" })?;
                *events += 1;
            }
            _ if number > 2 && lines.peek().is_none() => {}
            _ => return Err(format!("line {number} is not one event, as a rank writes it").into()),
        }
    }
    Ok(())
}
