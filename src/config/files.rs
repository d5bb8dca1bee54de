//! Plans and tuning tables on disk.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::error::{CollectiveError, Result};
use crate::strategies::{ExecutionPlan, TuningTable};

const LARGEST_FILE: u64 = 256 << 20;

fn read<T>(path: &Path, parse: fn(&str) -> Result<T>) -> Result<T> {
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(LARGEST_FILE + 1)));
    let text = text.map_err(|error| {
        CollectiveError::system(format!("read {} as UTF-8 text", path.display()), error)
    })?;
    let parsed = match text.len() as u64 {
        ..=LARGEST_FILE => parse(text.trim_start_matches('\u{feff}')),
        _ => Err(CollectiveError::Plan("it is larger than 256 MiB".into())),
    };
    parsed.map_err(|error| CollectiveError::Plan(format!("{}: {error}", path.display())))
}

impl ExecutionPlan {
    /// Reads the file as [`from_json`](Self::from_json) does.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        read(path.as_ref(), Self::from_json)
    }
}

impl TuningTable {
    /// Reads the file as [`from_json`](Self::from_json) does.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        read(path.as_ref(), Self::from_json)
    }

    /// Replaces the file in one step, so that no job reads half of it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let write = |path: &Path| {
            let folder = path.parent().filter(|it| !it.is_empty()).unwrap_or(Path::new("."));
            std::fs::create_dir_all(folder)?;
            let mut file =
                tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
            file.write_all(self.to_json().as_bytes())?;
            file.persist(path).map(drop).map_err(io::Error::from)
        };
        write(path.as_ref()).map_err(|error| {
            CollectiveError::system(format!("write {}", path.as_ref().display()), error)
        })
    }

    /// `~/.burn-ccl/tuning.json`, which jobs use if it exists and they are given no other.
    pub fn default_path() -> Option<PathBuf> {
        Some(std::env::home_dir()?.join(".burn-ccl").join("tuning.json"))
    }
}
