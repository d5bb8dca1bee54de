//! Within a host: one link, over private memory for threads or a shared mapping for processes.

mod allocation;
mod delivery;
mod event_count;
mod fork;
mod gpus;
#[cfg(target_os = "linux")]
mod handover;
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
pub(crate) use fork::{Uninherited, fork_depth, install_fork_handlers};
pub(crate) use gpus::VisibleGpus;
pub(crate) use host_id::HostId;
pub(crate) use link::LocalLink;
pub(crate) use segment::Segment;
pub(crate) use system::{MemoryFile, has_exited, is_exiting, usable_cores};

/// How another process of the same user opens a [`MemoryFile`].
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct FileHandle {
    pub owner: Owner,
    descriptor: i32,
    inode: u64,
    ticket: Option<Ticket>,
}

/// A process of this machine. In containers, several may have one number.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Owner {
    pid: u32,
    pid_namespace: u64,
}

impl Owner {
    /// Its number, if that means the same to `observer`.
    fn pid_for(self, observer: Self) -> Option<u32> {
        (self.pid_namespace == observer.pid_namespace).then_some(self.pid)
    }
}

#[cfg(test)]
impl From<u32> for Owner {
    fn from(pid: u32) -> Self {
        Self { pid, pid_namespace: 0 }
    }
}

/// How to ask a file's owner for it: a socket's name, and a password for each direction.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
struct Ticket {
    name: Token,
    request: Token,
    reply: Token,
}

type Token = [u8; 16];
