//! The threads of this process as the system sees them. Only Linux says.
//!
//! A rank can be moved to a thread, or lent to it, without the library's knowledge. This finds the
//! threads that may well have got one.

/// The system's number for a thread. Later threads have higher ones, until the numbers wrap around.
pub type Tid = u32;

pub struct Task {
    pub tid: Tid,
    pub is_librarys: bool,
    /// Whether it waits for a lock or an event, as the threads of an idle pool do.
    pub is_parked: bool,
}

pub fn own_tid() -> Option<Tid> {
    cfg_select! {
        target_os = "linux" => Some(rustix::thread::gettid().as_raw_pid() as Tid),
        _ => None,
    }
}

pub fn newest_tid() -> Option<Tid> {
    std::fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().last()?.parse().ok()
}

pub fn tasks() -> Option<Vec<Task>> {
    let task = |entry: std::fs::DirEntry| {
        let read = |name| std::fs::read(entry.path().join(name)).unwrap_or_default();
        let call = String::from_utf8_lossy(&read("syscall")).into_owned();
        Some(Task {
            tid: entry.file_name().to_str()?.parse().ok()?,
            is_librarys: read("comm").starts_with(b"burn-ccl "),
            is_parked: call.split_whitespace().next().is_none_or(is_parking),
        })
    };
    Some(std::fs::read_dir("/proc/self/task").ok()?.flatten().filter_map(task).collect())
}

/// `call` is the number of a system call, or `running`.
fn is_parking(call: &str) -> bool {
    let parking: &[libc::c_long] = cfg_select! {
        all(target_os = "linux", target_arch = "x86_64") => &[
            libc::SYS_futex, libc::SYS_ppoll, libc::SYS_epoll_pwait, libc::SYS_poll, libc::SYS_epoll_wait,
        ],
        target_os = "linux" => &[libc::SYS_futex, libc::SYS_ppoll, libc::SYS_epoll_pwait],
        _ => &[],
    };
    call.parse().is_ok_and(|number| parking.contains(&number))
}
