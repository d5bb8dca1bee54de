//! What Linux offers for sharing memory between processes, and says of their machine.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Access, FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Pid, PidfdFlags, Resource};
use rustix::thread::futex;

use super::handover::{self, Handover};
use super::{FileHandle, HostId, Owner};

impl HostId {
    pub fn of_this_process() -> Option<Self> {
        let uid_map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        let user = rustix::process::geteuid().as_raw();
        Some(Self {
            machine: fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?,
            net_namespace: namespace("net").ok()?,
            pid_namespace: namespace("pid").ok()?,
            user: outer_user(&uid_map, user).unwrap_or(user),
        })
    }
}

fn namespace(kind: &str) -> io::Result<u64> {
    Ok(fs::metadata(format!("/proc/self/ns/{kind}"))?.ino())
}

/// Who `user` is in the parent namespace. A line of the map has an inner id, an outer one and a count.
pub(super) fn outer_user(uid_map: &str, user: u32) -> Option<u32> {
    uid_map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(|word| word.parse::<u32>().ok());
        let (inner, outer, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        outer.checked_add(user.checked_sub(inner).filter(|&offset| offset < count)?)
    })
}

fn this_process() -> io::Result<Owner> {
    Ok(Owner { pid: std::process::id(), pid_namespace: namespace("pid")? })
}

/// A sparse file in memory (a memfd). It has no name, so it is freed once nobody has it open or
/// mapped, other users cannot open it, and the size of `/dev/shm` does not limit it.
pub(crate) struct MemoryFile {
    file: Arc<File>,
    /// Set in the process that has made the file.
    handover: Option<Handover>,
}

impl MemoryFile {
    pub fn create() -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("burn-ccl", flags)?);
        file.set_permissions(Permissions::from_mode(0o600))?;
        // Reading past the end of a file that has shrunk would raise SIGBUS.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        let file = Arc::new(file);
        // Most members need no handover, so a sandbox may deny it.
        Ok(Self { handover: Handover::start(file.clone()).ok(), file })
    }

    pub fn handle(&self) -> io::Result<FileHandle> {
        Ok(FileHandle {
            owner: this_process()?,
            descriptor: self.file.as_raw_fd(),
            inode: self.file.metadata()?.ino(),
            ticket: self.handover.as_ref().map(Handover::ticket),
        })
    }

    /// Opens the file, and makes it `bytes` long if nobody has yet. Its owner has `limit` to answer.
    pub fn open(handle: FileHandle, bytes: u64, limit: Duration) -> io::Result<Self> {
        // `/proc` comes first, since it works while the owner is stopped.
        let file = open_through_proc(handle).or_else(|error| {
            check_announced(handover::fetch(handle.ticket.ok_or(error)?, limit)?, handle)
        })?;
        // Going past this limit would raise SIGXFSZ.
        if rustix::process::getrlimit(Resource::Fsize).current.is_some_and(|most| most < bytes) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        file.set_len(bytes)?;
        Ok(Self { file: Arc::new(file), handover: None })
    }

    pub fn map(&self, offset: u64, bytes: usize) -> io::Result<MmapRaw> {
        MmapOptions::new().offset(offset).len(bytes).map_raw(&*self.file)
    }

    /// Replaces a shared mapping with a copy-on-write one, in one step for all threads.
    ///
    /// # Safety
    ///
    /// `start` is page-aligned, and `bytes` from there map this file at `offset`. After an error
    /// they may be unmapped.
    pub unsafe fn map_privately(
        &self,
        start: *mut u8,
        offset: u64,
        bytes: usize,
    ) -> io::Result<()> {
        let offset = offset.try_into().map_err(io::Error::other)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_FIXED;
        // SAFETY: the new mapping shows the same bytes as the one that it replaces.
        let mapped = unsafe {
            libc::mmap(start.cast(), bytes, access, flags, self.file.as_raw_fd(), offset)
        };
        if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Backs a range with zeroed pages now, so that a lack of memory is an error and not a signal.
    pub fn commit(&self, offset: u64, bytes: usize) -> io::Result<()> {
        let allocate =
            || rustix::fs::fallocate(&self.file, FallocateFlags::empty(), offset, bytes as u64);
        Ok(rustix::io::retry_on_intr(allocate)?)
    }

    /// Gives a range's pages back to the system.
    pub fn discard(&self, offset: u64, bytes: usize) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(&self.file, flags, offset, bytes as u64)?)
    }
}

fn open_through_proc(handle: FileHandle) -> io::Result<File> {
    let pid = handle.owner.pid_for(this_process()?);
    let pid = pid.ok_or_else(|| io::Error::other("its owner is in another PID namespace"))?;
    let path = format!("/proc/{pid}/fd/{}", handle.descriptor);
    check_announced(File::options().read(true).write(true).open(path)?, handle)
}

fn check_announced(file: File, handle: FileHandle) -> io::Result<File> {
    let is_sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
    if !is_sealed || file.metadata()?.ino() != handle.inode {
        return Err(io::Error::other("the descriptor is not the one that was announced"));
    }
    Ok(file)
}

/// True for a zombie too, and even if children of the process are still running.
pub(crate) fn has_exited(pid: u32) -> bool {
    let Some(pid) = Pid::from_raw(pid as i32) else { return false };
    match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => {
            let mut events = [PollFd::new(&process, PollFlags::IN)];
            rustix::event::poll(&mut events, Some(&Timespec::default())) == Ok(1)
        }
        Err(error) => error == rustix::io::Errno::SRCH,
    }
}

/// True from before the process closes its sockets. Exiting can take seconds more, as with a GPU.
pub(crate) fn is_exiting(pid: u32) -> bool {
    const PF_EXITING: u32 = 4;
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    // The flags are the seventh field after the name, which may hold anything.
    let flags =
        stat.rsplit_once(')').and_then(|it| it.1.split_whitespace().nth(6)?.parse::<u32>().ok());
    flags.is_some_and(|flags| flags & PF_EXITING != 0) || has_exited(pid)
}

/// Sleeps for at most `limit`, unless `word` no longer holds `value`.
pub(super) fn wait(word: &AtomicU32, value: u32, limit: Duration) {
    let _ = futex::wait(word, futex::Flags::empty(), value, limit.try_into().ok().as_ref());
}

pub(super) fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// The device numbers of the GPUs that this process may open. A container is given only the files of
/// its own. Slurm denies the others by a cgroup, which `access` obeys without waking a GPU.
pub(super) fn gpu_files() -> BTreeSet<u64> {
    let numbered = |folder: &str, prefix: &'static str| {
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(move |entry| {
            entry.file_name().to_str()?.strip_prefix(prefix)?.parse::<u32>().ok()?;
            Some(entry.path())
        })
    };
    numbered("/dev", "nvidia")
        .chain(numbered("/dev/dri", "renderD"))
        .filter(|path| rustix::fs::access(path, Access::READ_OK | Access::WRITE_OK).is_ok())
        .filter_map(|path| Some(fs::metadata(path).ok()?.rdev()))
        .collect()
}

/// The cores that this thread may run on, one bit each.
pub(crate) fn usable_cores() -> Vec<u64> {
    let Ok(set) = rustix::thread::sched_getaffinity(None) else { return vec![u64::MAX; 16] };
    let word = |word| (0..64).map(|bit| u64::from(set.is_set(word * 64 + bit)) << bit).sum();
    (0..rustix::thread::CpuSet::MAX_CPU / 64).map(word).collect()
}
