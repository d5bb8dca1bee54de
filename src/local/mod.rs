//! Within a host: one link, over private memory for threads or a shared mapping for processes.

mod allocation;
mod delivery;
mod event_count;
mod gpus;
mod heap;
mod host_id;
mod link;
mod memory;
#[cfg(test)]
mod model;
mod peer;
mod pool;
mod protocol;
mod ring;
mod segment;
#[cfg_attr(target_os = "linux", path = "system/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "system/other.rs")]
mod system;
#[cfg(all(test, target_os = "linux"))]
mod tests;

#[cfg(feature = "gpu")]
pub(crate) use self::link::SMALLEST_UNCOPIED;
pub(crate) use allocation::Allocation;
pub(crate) use gpus::VisibleGpus;
pub(crate) use host_id::HostId;
pub(crate) use link::LocalLink;
pub(crate) use segment::Segment;
pub(crate) use system::{MemoryFile, has_exited, is_exiting, usable_cores};

/// How another process of the same user opens a [`MemoryFile`].
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct FileHandle {
    pub pid: u32,
    descriptor: i32,
    inode: u64,
}
