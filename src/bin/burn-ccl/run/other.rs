//! Without signals, the console gives Ctrl-C to every rank itself, and stopping means killing.

use std::io;
use std::process::{Child, Command, ExitStatus};

#[derive(Clone, Copy, PartialEq)]
pub struct Signal {
    pub name: &'static str,
}

pub const TERMINATE: Signal = Signal { name: "TERM" };
pub const KILL: Signal = Signal { name: "KILL" };

pub fn set_process_group(command: &mut Command) -> &mut Command {
    command
}

pub fn send(child: &mut Child, _: Signal) {
    let _ = child.kill();
}

pub fn status_code(status: ExitStatus) -> u8 {
    status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1)
}

pub struct Signals;

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self)
    }

    pub fn forward(&mut self, _: impl FnMut(Signal)) {}
}
