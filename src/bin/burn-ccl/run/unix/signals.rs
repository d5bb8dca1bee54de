//! Signals and process groups.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{self, Pid, WaitId, WaitIdOptions};
use signal_hook::consts::signal::*;

#[derive(Clone, Copy, PartialEq)]
pub struct Signal {
    number: i32,
    /// As `kill -s` takes it: numbers differ between systems.
    pub name: &'static str,
}

pub const TERMINATE: Signal = Signal { number: SIGTERM, name: "TERM" };
pub const KILL: Signal = Signal { number: SIGKILL, name: "KILL" };
pub const SUSPEND: Signal = Signal { number: SIGTSTP, name: "TSTP" };
pub const CONTINUE: Signal = Signal { number: SIGCONT, name: "CONT" };

impl Signal {
    pub(super) fn new(number: i32) -> Self {
        let name = signal_hook::low_level::signal_name(number).expect("it has a name");
        Self { number, name: name.trim_start_matches("SIG") }
    }

    fn to_rustix(self) -> process::Signal {
        process::Signal::from_named_raw(self.number).expect("it has a name")
    }
}

/// Gives the rank a process group, so that a signal reaches its children too, and only once.
pub fn set_process_group(command: &mut Command) -> &mut Command {
    #[cfg(target_os = "linux")]
    {
        let die_with_launcher =
            || Ok(process::set_parent_process_death_signal(Some(process::Signal::KILL))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_launcher) };
    }
    // The rank would inherit the launcher's mask.
    let unblock = || {
        allow_terminal_stops();
        Ok(())
    };
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(unblock) }.process_group(0)
}

pub fn send(child: &mut Child, signal: Signal) {
    // The only error is that the group is empty by now.
    let _ = process::kill_process_group(Pid::from_child(child), signal.to_rustix());
}

/// The exit status as a shell reports it: 128 plus the number of a fatal signal.
pub fn status_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// The signal that has stopped `child` since the last call.
pub fn stop_signal(child: Pid) -> Option<i32> {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG;
    process::waitid(WaitId::Pid(child), options).ok()??.stopping_signal()
}

pub struct Signals {
    caught: signal_hook::iterator::Signals,
    /// SIGTSTP or SIGCONT, whichever came last, or 0. `caught` does not keep their order.
    job_control: Arc<AtomicUsize>,
    /// Those that the launcher has sent to its own group, and so will catch.
    echoes: Vec<i32>,
    interrupts: u32,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let mut signals = vec![SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
        // Under `nohup` SIGHUP is ignored. With a handler here, the ranks would not inherit that.
        signals.retain(|&signal| signal != SIGHUP || !is_ignored(signal));
        let job_control = Arc::<AtomicUsize>::default();
        for signal in [SIGTSTP, SIGCONT] {
            signal_hook::flag::register_usize(signal, job_control.clone(), signal as usize)?;
        }
        let caught = signal_hook::iterator::Signals::new(signals)?;
        Ok(Self { caught, job_control, echoes: Vec::new(), interrupts: 0 })
    }

    /// Those to pass on to the ranks.
    pub fn pending(&mut self) -> Vec<Signal> {
        let mut pending = Vec::new();
        for number in self.caught.pending() {
            match self.echoes.contains(&number) {
                true => self.echoes.retain(|&echo| echo != number),
                false => pending.push(self.escalate(Signal::new(number))),
            }
        }
        if let number @ 1.. = self.job_control.swap(0, Ordering::Relaxed) {
            pending.push(Signal::new(number as i32));
        }
        pending
    }

    /// Sends what the terminal gave rank 0 to the launcher's own group too, where a script that
    /// runs the launcher expects it. Returns the signal for the ranks.
    pub fn relay(&mut self, signal: Signal) -> Signal {
        let is_continued = self.job_control.load(Ordering::Relaxed) == SIGCONT as usize;
        if signal != SUSPEND || !is_continued {
            let _ = process::kill_current_process_group(signal.to_rustix());
        }
        if signal != SUSPEND {
            self.echoes.push(signal.number);
        }
        self.escalate(signal)
    }

    /// A second Ctrl-C kills.
    fn escalate(&mut self, signal: Signal) -> Signal {
        self.interrupts += u32::from(signal.number == SIGINT);
        if signal.number == SIGINT && self.interrupts > 1 { KILL } else { signal }
    }

    /// Returns when the launcher is continued, which may have happened already.
    pub fn stop_launcher(&mut self) {
        if self.job_control.swap(0, Ordering::Relaxed) != SIGCONT as usize {
            let _ = signal_hook::low_level::emulate_default_handler(SIGTSTP);
            // The caller continues the ranks.
            let continued = SIGCONT as usize;
            let _ = self.job_control.compare_exchange(
                continued,
                0,
                Ordering::Relaxed,
                Ordering::Relaxed,
            );
        }
    }
}

/// Lets this thread, and those that it starts, use the terminal from the background.
pub fn block_terminal_stops() {
    mask_terminal_stops(libc::SIG_BLOCK);
}

pub fn allow_terminal_stops() {
    mask_terminal_stops(libc::SIG_UNBLOCK);
}

fn mask_terminal_stops(how: i32) {
    // SAFETY: the set is initialised before it is read, and only this thread's mask changes.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, SIGTTIN);
        libc::sigaddset(&mut set, SIGTTOU);
        libc::pthread_sigmask(how, &set, std::ptr::null_mut());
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
