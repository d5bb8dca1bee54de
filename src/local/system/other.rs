//! Other systems share memory between threads only. Their processes use TCP.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use memmap2::MmapRaw;
use parking_lot_core::{DEFAULT_PARK_TOKEN, DEFAULT_UNPARK_TOKEN};

use super::{FileHandle, HostId};

impl HostId {
    pub fn of_this_process() -> Option<Self> {
        None
    }
}

pub(crate) enum MemoryFile {}

impl MemoryFile {
    pub fn create() -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn open(_: FileHandle, _: u64, _: Duration) -> io::Result<Self> {
        Self::create()
    }

    pub fn handle(&self) -> io::Result<FileHandle> {
        match *self {}
    }

    pub fn map(&self, _: u64, _: usize) -> io::Result<MmapRaw> {
        match *self {}
    }

    pub unsafe fn map_privately(&self, _: *mut u8, _: u64, _: usize) -> io::Result<()> {
        match *self {}
    }

    pub fn commit(&self, _: u64, _: usize) -> io::Result<()> {
        match *self {}
    }

    pub fn discard(&self, _: u64, _: usize) -> io::Result<()> {
        match *self {}
    }
}

pub(crate) fn has_exited(_: u32) -> bool {
    false
}

pub(crate) fn is_exiting(_: u32) -> bool {
    false
}

pub(super) fn wait(word: &AtomicU32, value: u32, limit: Duration) {
    let (key, deadline) = (word.as_ptr().addr(), Some(Instant::now() + limit));
    let unchanged = || word.load(Ordering::Relaxed) == value;
    // SAFETY: the key is an address that we own, and the callbacks neither panic nor park.
    unsafe {
        parking_lot_core::park(key, unchanged, || (), |_, _| (), DEFAULT_PARK_TOKEN, deadline)
    };
}

pub(super) fn wake_all(word: &AtomicU32) {
    // SAFETY: the key is an address that we own.
    unsafe { parking_lot_core::unpark_all(word.as_ptr().addr(), DEFAULT_UNPARK_TOKEN) };
}

pub(super) fn gpu_files() -> BTreeSet<u64> {
    BTreeSet::new()
}

/// The cores that this thread may run on, one bit each.
pub(crate) fn usable_cores() -> Vec<u64> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (0..cores).step_by(64).map(|first| u64::MAX >> 64usize.saturating_sub(cores - first)).collect()
}
