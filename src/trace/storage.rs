//! One trace on disk: the latest events, in two files of limited size.
//!
//! Each is a JSON array that every write closes, so even a process that is killed leaves valid JSON.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

const END: &[u8] = b"\n]\n";

pub struct Storage {
    path: PathBuf,
    /// The first event of each file.
    header: String,
    part_bytes: u64,
    /// `None` after the last file was full, until the next could be made.
    part: Option<Part>,
    has_warned: bool,
}

struct Part {
    file: File,
    /// Where `END` begins.
    length: u64,
}

/// Where the events before those in `path` are kept.
pub fn older_part(path: &Path) -> PathBuf {
    path.with_extension("older.json")
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

pub fn warn(path: &Path, error: &io::Error) {
    // `eprintln!` would panic if the log is on the same full disk.
    let path = path.display();
    let _ = writeln!(io::stderr(), "burn-ccl: cannot write {path}, so calls go untraced: {error}");
}

impl Storage {
    pub fn create(path: PathBuf, header: String, part_bytes: u64) -> io::Result<Self> {
        let part = Some(Part::create(&path, &header)?);
        Ok(Self { path, header, part_bytes, part, has_warned: false })
    }

    /// Each of the `events` follows a comma. Those that cannot be written are left out, but later
    /// ones are tried, since the disk may have room again.
    pub fn append(&mut self, events: &[u8]) {
        if let Err(error) = self.try_append(events)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            warn(&self.path, &error);
        }
    }

    fn try_append(&mut self, events: &[u8]) -> io::Result<()> {
        let added = (events.len() + END.len()) as u64;
        if self.part.as_ref().is_some_and(|part| part.length + added > self.part_bytes) {
            fs::rename(&self.path, older_part(&self.path))?;
            self.part = None;
        }
        let part = match &mut self.part {
            Some(part) => part,
            None => self.part.insert(Part::create(&self.path, &self.header)?),
        };
        part.append(events).inspect_err(|_| {
            // This needs no room that the file did not have before.
            let _ =
                part.append(b"").and_then(|()| part.file.set_len(part.length + END.len() as u64));
        })
    }
}

impl Part {
    fn create(path: &Path, header: &str) -> io::Result<Self> {
        let mut part = Self { file: File::create(path)?, length: 0 };
        let written = part.append(format!("[\n{header}").as_bytes());
        written.inspect_err(|_| drop(fs::remove_file(path)))?;
        Ok(part)
    }

    fn append(&mut self, text: &[u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(self.length))?;
        self.file.write_all(&[text, END].concat())?;
        self.length += text.len() as u64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_whole_files_within_the_limit_hold_the_latest_events() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rank-0.json");
        let mut storage = Storage::create(path.clone(), "-1".into(), 100).unwrap();
        for last in 1000..1200 {
            storage.append(format!(",\n{last}").as_bytes());
            let mut kept = Vec::new();
            for text in [older_part(&path), path.clone()].iter().flat_map(fs::read) {
                let events: Vec<i32> = serde_json::from_slice(&text).unwrap();
                assert!(text.len() <= 100 && events[0] == -1);
                kept.extend_from_slice(&events[1..]);
            }
            assert!(kept.iter().copied().eq(kept[0]..=last));
            assert!(kept[0] == 1000 || kept.len() > 15);
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}
