//! Lends the launcher's terminal to rank 0, as a shell does to a job in the foreground.

use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{self, Pid, getpgrp};
use rustix::stdio::stdin;
use rustix::termios::{self, LocalModes, OptionalActions, Termios, tcgetpgrp, tcsetpgrp};
use signal_hook::consts::signal::*;

use super::sentinel::Sentinel;
use super::signals::{self, SUSPEND, Signal};
use super::streams::{is_stderr_stdout, stdout};

/// Leaves the alternate screen, switches mouse reports off, and shows the cursor in plain colours.
/// Entering the screen first keeps the cursor in place if the program was not on it.
const RESET_SCREEN: &[u8] =
    b"\x1b[?1049h\x1b[?1049l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1015l\x1b[?25h\x1b[0m";

pub struct Terminal {
    /// Those that the launcher started with.
    modes: Termios,
    /// Whether rank 0 is in the foreground.
    is_lent: Arc<AtomicBool>,
    /// Whether rank 0 was suspended in raw mode, and so may still be on a screen of its own.
    is_suspended_raw: Arc<AtomicBool>,
    borrower: Option<Borrower>,
}

struct Borrower {
    /// Rank 0, which leads its process group.
    group: Pid,
    sentinel: Option<Sentinel>,
    /// Its modes, while the job is suspended.
    modes: Option<Termios>,
}

fn is_in_foreground() -> bool {
    tcgetpgrp(stdin()) == Ok(getpgrp())
}

fn is_raw(modes: &Termios) -> bool {
    !modes.local_modes.contains(LocalModes::ICANON)
}

impl Terminal {
    /// `None` unless input and output are a terminal, with the launcher in its foreground. In a
    /// pipeline another program may need it. Must be called before any thread that writes starts.
    pub fn find() -> Option<Self> {
        if !io::stdout().is_terminal() || !is_in_foreground() {
            return None;
        }
        let modes = termios::tcgetattr(stdin()).ok()?;
        signals::block_terminal_stops();
        let (is_lent, is_suspended_raw) = Default::default();
        Some(Self { modes, is_lent, is_suspended_raw, borrower: None })
    }

    /// A function that says whether rank 0 has the terminal in raw mode, as a dashboard does.
    pub fn raw_mode_probe(&self) -> impl Fn() -> bool + Send + 'static {
        let (is_lent, is_suspended_raw) = (self.is_lent.clone(), self.is_suspended_raw.clone());
        move || {
            let is_raw_now = || termios::tcgetattr(stdin()).is_ok_and(|modes| is_raw(&modes));
            is_suspended_raw.load(Ordering::Relaxed)
                || is_lent.load(Ordering::Relaxed) && is_raw_now()
        }
    }

    /// Starts rank 0 on the terminal. `command` must make a process group of its own.
    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Child> {
        command.stdin(Stdio::inherit()).stdout(Stdio::inherit());
        if is_stderr_stdout() {
            command.stderr(Stdio::inherit());
        }
        let lends = is_in_foreground();
        // The child does it, so that its program never finds itself in the background.
        let take_foreground = move || {
            if lends {
                signals::block_terminal_stops();
                let _ = tcsetpgrp(stdin(), process::getpid());
                signals::allow_terminal_stops();
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls, and neither allocates nor locks.
        let child = unsafe { command.pre_exec(take_foreground) }.spawn();
        let child = child.inspect_err(|_| _ = lends.then(|| tcsetpgrp(stdin(), getpgrp())))?;
        let group = Pid::from_child(&child);
        self.is_lent.store(lends, Ordering::Relaxed);
        self.borrower =
            Some(Borrower { group, sentinel: Sentinel::start(group).ok(), modes: None });
        Ok(child)
    }

    /// The signal that the terminal has sent to rank 0, and that the rest of the job still needs.
    pub fn poll(&mut self) -> Option<Signal> {
        let borrower = self.borrower.as_mut()?;
        if borrower.sentinel.as_mut().is_none_or(Sentinel::has_ended) {
            let next = Sentinel::start(borrower.group).ok();
            return std::mem::replace(&mut borrower.sentinel, next)?.end().and_then(from_terminal);
        }
        // A program in raw mode reads Ctrl-Z as a key, and may then stop only itself.
        let stops =
            [borrower.sentinel.as_ref()?.stop_signal(), signals::stop_signal(borrower.group)];
        let was_refused = stops.iter().any(|it| matches!(*it, Some(SIGTTIN | SIGTTOU)));
        let was_asked = stops.contains(&Some(SIGTSTP));
        let group = borrower.group;
        // A shell's `fg` does not signal a job that is running.
        self.lend();
        if !was_asked && !was_refused {
            return None;
        }
        // Without a shell above us, nobody could continue the job.
        let has_shell = process::getsid(None) != Ok(getpgrp());
        if has_shell && (was_asked || !self.is_lent.load(Ordering::Relaxed)) {
            return Some(SUSPEND);
        }
        let _ = process::kill_process_group(group, process::Signal::CONT);
        None
    }

    /// Ends the sentinel until the next poll, so that it does not echo a signal of the launcher's.
    pub fn expect_signal(&mut self) {
        if let Some(sentinel) = self.borrower.as_mut().and_then(|it| it.sentinel.take()) {
            sentinel.end();
        }
    }

    /// Puts rank 0 in the foreground, if the launcher is.
    pub fn lend(&mut self) {
        let Some(borrower) = self.borrower.as_mut().filter(|_| is_in_foreground()) else { return };
        if let Some(modes) = borrower.modes.take() {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &modes);
            // The shell has written over its screen, and the window may have changed.
            let _ = process::kill_process_group(borrower.group, process::Signal::WINCH);
        }
        self.is_lent.store(tcsetpgrp(stdin(), borrower.group).is_ok(), Ordering::Relaxed);
        self.is_suspended_raw.store(false, Ordering::Relaxed);
    }

    /// Returns the terminal to the launcher, with the modes that it started with.
    pub fn suspend(&mut self) {
        self.is_suspended_raw.store(self.raw_mode_probe()(), Ordering::Relaxed);
        self.restore();
        self.is_lent.store(false, Ordering::Relaxed);
    }

    fn restore(&mut self) {
        let Some(borrower) = &mut self.borrower else { return };
        let was_lent = self.is_lent.load(Ordering::Relaxed);
        // If the launcher's parent was stopped too, the shell has taken the terminal already.
        let is_ours = |foreground| {
            foreground == borrower.group || process::test_kill_process_group(foreground).is_err()
        };
        if was_lent && tcgetpgrp(stdin()).is_ok_and(is_ours) {
            borrower.modes = termios::tcgetattr(stdin()).ok();
            let _ = tcsetpgrp(stdin(), getpgrp());
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.modes);
        }
    }

    /// For when rank 0 has ended. Returns the terminal's signal that it may have died of.
    pub fn take_back(&mut self) -> Option<Signal> {
        self.restore();
        let Borrower { sentinel, modes, .. } = self.borrower.take()?;
        if modes.is_some_and(|modes| is_raw(&modes)) && !is_raw(&self.modes) {
            let _ = stdout().and_then(|mut terminal| terminal.write_all(RESET_SCREEN));
        }
        self.is_lent.store(false, Ordering::Relaxed);
        self.is_suspended_raw.store(false, Ordering::Relaxed);
        sentinel?.end().and_then(from_terminal)
    }
}

fn from_terminal(number: i32) -> Option<Signal> {
    matches!(number, SIGINT | SIGQUIT | SIGHUP).then(|| Signal::new(number))
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.take_back();
    }
}
