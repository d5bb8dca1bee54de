//! Signals and process groups.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process_group};
use signal_hook::consts::signal::*;

#[derive(Clone, Copy)]
pub enum Stop {
    Ask,
    Kill,
}

/// Gives the rank a process group, so that a signal reaches its children too, and only once.
pub fn isolate(command: &mut Command) -> &mut Command {
    #[cfg(target_os = "linux")]
    {
        let die_with_launcher =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_launcher) };
    }
    command.process_group(0)
}

fn signal(child: &Child, signal: Signal) {
    // The only error is that the group is empty by now.
    let _ = kill_process_group(Pid::from_child(child), signal);
}

pub fn stop(child: &mut Child, how: Stop) {
    signal(child, if matches!(how, Stop::Ask) { Signal::TERM } else { Signal::KILL });
}

/// As a shell reports it.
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
        // Catching what `nohup` has set aside would undo that for the ranks.
        signals.retain(|&signal| signal != SIGHUP || !is_ignored(signal));
        Ok(Self { caught: signal_hook::iterator::Signals::new(signals)?, interrupts: 0 })
    }

    /// Passes on the signals that have come. A second Ctrl-C kills.
    pub fn forward<'a>(&mut self, children: impl Iterator<Item = &'a Child> + Clone) {
        for number in self.caught.pending() {
            self.interrupts += u32::from(number == SIGINT);
            let forwarded = if number == SIGINT && self.interrupts > 1 { SIGKILL } else { number };
            let forwarded =
                Signal::from_named_raw(forwarded).expect("only named signals are caught");
            children.clone().for_each(|child| signal(child, forwarded));
            if number == SIGTSTP {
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
