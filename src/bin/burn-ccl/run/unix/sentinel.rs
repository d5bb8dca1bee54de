//! An idle process in rank 0's process group.
//!
//! A terminal sends Ctrl-C and Ctrl-Z to its foreground group only, and rank 0 may catch them. The
//! sentinel does not: it dies or stops, which the launcher can see as its parent.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use rustix::process::{self, Pid, Resource, Rlimit};

use super::signals::{allow_terminal_stops, block_terminal_stops, stop_signal};
use crate::error::Result;

/// `burn-ccl sentinel`. It ends with its input, and so with the launcher.
pub fn main() -> Result<()> {
    // Or Ctrl-\ would leave its core beside the ranks'.
    process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    allow_terminal_stops();
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

pub struct Sentinel(Child);

impl Sentinel {
    pub fn start(group: Pid) -> io::Result<Self> {
        // The link leads to this program even after a build has replaced its file.
        let is_linux = cfg!(target_os = "linux");
        let program = if is_linux { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut command = Command::new(program);
        command.arg0("burn-ccl").arg("sentinel").process_group(group.as_raw_pid());
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // Stopped before its `exec`, it would keep `spawn` from returning.
        let block = || {
            block_terminal_stops();
            Ok(())
        };
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(block) }.spawn().map(Self)
    }

    pub fn has_ended(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(Some(_)))
    }

    /// The signal that has stopped it since the last call.
    pub fn stop_signal(&self) -> Option<i32> {
        stop_signal(Pid::from_child(&self.0))
    }

    /// Returns the signal that has killed it, or was about to.
    pub fn end(mut self) -> Option<i32> {
        if !self.has_ended() {
            drop(self.0.stdin.take());
            // It may be stopped, even again, before it sees the end of its input.
            while let Ok(None) = self.0.try_wait() {
                let _ = process::kill_process(Pid::from_child(&self.0), process::Signal::CONT);
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        self.0.wait().ok()?.signal()
    }
}
