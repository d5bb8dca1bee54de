//! Signals and process groups.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{self, Pid};
use signal_hook::consts::signal::*;

#[derive(Clone, Copy, PartialEq)]
pub struct Signal {
    number: i32,
    /// As `kill -s` takes it: numbers differ between systems.
    pub name: &'static str,
}

pub const TERMINATE: Signal = Signal { number: SIGTERM, name: "TERM" };
pub const KILL: Signal = Signal { number: SIGKILL, name: "KILL" };

/// Gives the rank a process group, so that a signal reaches its children too, and only once.
pub fn set_process_group(command: &mut Command) -> &mut Command {
    #[cfg(target_os = "linux")]
    {
        let die_with_launcher =
            || Ok(process::set_parent_process_death_signal(Some(process::Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_launcher) };
    }
    command.process_group(0)
}

pub fn send(child: &mut Child, signal: Signal) {
    let signal = process::Signal::from_named_raw(signal.number).expect("it has a name");
    // The only error is that the group is empty by now.
    let _ = process::kill_process_group(Pid::from_child(child), signal);
}

/// The exit status as a shell reports it: 128 plus the number of a fatal signal.
pub fn status_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

pub struct Signals {
    caught: signal_hook::iterator::Signals,
    interrupts: u32,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let mut signals =
            vec![SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
        // Under `nohup` SIGHUP is ignored. With a handler here, the ranks would not inherit that.
        signals.retain(|&signal| signal != SIGHUP || !is_ignored(signal));
        Ok(Self { caught: signal_hook::iterator::Signals::new(signals)?, interrupts: 0 })
    }

    /// Passes on the pending signals. A second Ctrl-C kills.
    pub fn forward(&mut self, mut send: impl FnMut(Signal)) {
        for number in self.caught.pending() {
            self.interrupts += u32::from(number == SIGINT);
            let name = signal_hook::low_level::signal_name(number).expect("it has a name");
            let signal = Signal { number, name: name.trim_start_matches("SIG") };
            send(if number == SIGINT && self.interrupts > 1 { KILL } else { signal });
            if number == SIGTSTP {
                // The signal must reach other hosts before we stop, or their watchdogs would kill
                // the ranks when the heartbeats end.
                std::thread::sleep(std::time::Duration::from_millis(50));
                let _ = signal_hook::low_level::emulate_default_handler(number);
            }
        }
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
