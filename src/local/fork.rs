//! Keeps a forked child from holding our sockets open, which would hide its parent's death, and
//! lets it know that it is a child.

use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::fd::AsFd;

static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

/// One more in a child than in its parent. Unlike the process id, it takes no system call.
#[inline]
pub(crate) fn fork_depth() -> u32 {
    FORK_DEPTH.load(Relaxed)
}

/// Without the handlers, [`Uninherited`] has no effect and [`fork_depth`] never changes.
pub(crate) fn install_fork_handlers() {
    #[cfg(unix)]
    unix::install();
}

/// A socket that a child made by `fork` does not get.
pub struct Uninherited<T: AsFd>(T);

impl<T: AsFd> Uninherited<T> {
    pub fn new(socket: T) -> Self {
        #[cfg(unix)]
        unix::add(socket.as_fd());
        Self(socket)
    }
}

impl<T: AsFd> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[cfg(unix)]
impl<T: AsFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        unix::remove(self.0.as_fd());
    }
}

#[cfg(unix)]
mod unix {
    use std::cell::Cell;
    use std::collections::BTreeSet;
    use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
    use std::sync::{Mutex, MutexGuard, Once, PoisonError};

    type Sockets = MutexGuard<'static, BTreeSet<RawFd>>;

    thread_local! {
        /// Held across a fork, so that the child's copy is whole.
        static HELD: Cell<Option<Sockets>> = const { Cell::new(None) };
    }

    fn sockets() -> Sockets {
        static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
        SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn install() {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            // SAFETY: the handlers are plain functions that do not unwind.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
    }

    pub fn add(socket: BorrowedFd) {
        sockets().insert(socket.as_raw_fd());
    }

    pub fn remove(socket: BorrowedFd) {
        sockets().remove(&socket.as_raw_fd());
    }

    extern "C" fn before() {
        let _ = HELD.try_with(|held| held.set(Some(sockets())));
    }

    extern "C" fn in_parent() {
        let _ = HELD.try_with(Cell::take);
    }

    /// Points each descriptor at `/dev/null`. Closing it here would let its owner close it twice.
    extern "C" fn in_child() {
        super::FORK_DEPTH.fetch_add(1, super::Relaxed);
        let Ok(Some(sockets)) = HELD.try_with(Cell::take) else { return };
        // SAFETY: these calls are allowed after a fork, and touch only descriptors of ours.
        unsafe {
            let nothing = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
            for &socket in sockets.iter() {
                libc::dup2(nothing, socket);
                libc::fcntl(socket, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            libc::close(nothing);
        }
    }
}
