//! The threads of this process as the system sees them. Only Linux says.
//!
//! A rank can be moved to a thread, or lent to it, without the library's knowledge. This finds the
//! threads that may well have got one.

/// The system's number for a thread. Later threads have higher ones, until the numbers wrap around.
pub type Tid = u32;

/// How the names begin of our own threads, CubeCL's and those of NVIDIA's driver. They wake by
/// themselves, but hold no rank of the user's.
const LIBRARY_THREADS: [&str; 5] = ["burn-ccl ", "DSD-", "DSU-", "cuda-EvtHandlr", "cuda0"];

pub struct Task {
    pub tid: Tid,
    pub is_librarys: bool,
    /// Whether only another thread can wake it, as with those of an idle pool.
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
        let read = |name| std::fs::read(entry.path().join(name)).ok();
        let call = String::from_utf8(read("syscall").unwrap_or_default()).ok()?;
        // A thread that has just ended has no name.
        let name = read("comm")?;
        Some(Task {
            tid: entry.file_name().to_str()?.parse().ok()?,
            is_librarys: LIBRARY_THREADS.iter().any(|start| name.starts_with(start.as_bytes())),
            is_parked: is_parking(&call),
        })
    };
    Some(std::fs::read_dir("/proc/self/task").ok()?.flatten().filter_map(task).collect())
}

/// `call` is `running`, or the number and the arguments of a system call.
fn is_parking(call: &str) -> bool {
    let futex = cfg_select! {
        target_os = "linux" => libc::SYS_futex.to_string(),
        _ => String::new(),
    };
    let words: Vec<_> = call.split_whitespace().collect();
    // The fourth argument is the timeout.
    matches!(words[..], [number, _, _, _, "0x0", ..] if number == futex)
}
