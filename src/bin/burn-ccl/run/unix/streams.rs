//! The ranks' pipes, and the launcher's own output.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

pub struct Pipe {
    descriptor: OwnedFd,
    buffer: Vec<u8>,
}

impl Pipe {
    pub fn new(pipe: impl Into<OwnedFd>) -> io::Result<Self> {
        Ok(Self { descriptor: pipe.into(), buffer: vec![0; 1 << 16] })
    }

    /// Empty if nothing has come within `timeout`, and `None` at the end.
    pub fn read(&mut self, timeout: Duration) -> Option<&[u8]> {
        let timeout = Timespec::try_from(timeout).ok();
        let mut wanted = [PollFd::new(&self.descriptor, PollFlags::IN)];
        loop {
            match poll(&mut wanted, timeout.as_ref()) {
                Ok(0) => return Some(&[]),
                Err(Errno::INTR) => {}
                _ => break,
            }
        }
        let read = || rustix::io::read(&self.descriptor, &mut self.buffer[..]);
        let length = rustix::io::retry_on_intr(read).ok().filter(|&length| length > 0)?;
        Some(&self.buffer[..length])
    }
}

/// Without a buffer, so that a failed write is seen at once.
pub fn stdout() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}

pub fn stderr() -> io::Result<File> {
    io::stderr().as_fd().try_clone_to_owned().map(File::from)
}

/// Whether both lead to one file, pipe or terminal.
pub fn is_stderr_stdout() -> bool {
    let identity = |it: BorrowedFd| rustix::fs::fstat(it).map(|it| (it.st_dev, it.st_ino)).ok();
    identity(io::stdout().as_fd()).is_some_and(|it| Some(it) == identity(io::stderr().as_fd()))
}
