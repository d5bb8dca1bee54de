//! Without signals, the console gives Ctrl-C to every rank itself, and stopping means killing.

use std::io::{self, IsTerminal, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub struct Signal {
    pub name: &'static str,
}

pub const TERMINATE: Signal = Signal { name: "TERM" };
pub const KILL: Signal = Signal { name: "KILL" };
pub const SUSPEND: Signal = Signal { name: "TSTP" };
pub const CONTINUE: Signal = Signal { name: "CONT" };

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

    pub fn pending(&mut self) -> Vec<Signal> {
        Vec::new()
    }

    pub fn relay(&mut self, signal: Signal) -> Signal {
        signal
    }

    pub fn stop_launcher(&mut self) {}
}

pub fn stdout() -> io::Result<io::Stdout> {
    Ok(io::stdout())
}

pub fn stderr() -> io::Result<io::Stderr> {
    Ok(io::stderr())
}

pub fn is_stderr_stdout() -> bool {
    io::stdout().is_terminal() && io::stderr().is_terminal()
}

/// Only a thread of its own can read a pipe with a timeout here.
pub struct Pipe {
    chunks: Receiver<Vec<u8>>,
    chunk: Vec<u8>,
}

impl Pipe {
    pub fn new(mut pipe: impl Read + Send + 'static) -> io::Result<Self> {
        let (sender, chunks) = mpsc::sync_channel(1);
        std::thread::Builder::new().spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = pipe.read(&mut buffer)
                && sender.send(buffer[..length].to_vec()).is_ok()
            {}
        })?;
        Ok(Self { chunks, chunk: Vec::new() })
    }

    /// Empty if nothing has come within `timeout`, and `None` at the end.
    pub fn read(&mut self, timeout: Duration) -> Option<&[u8]> {
        // The thread needs a moment to fetch what the pipe already holds.
        self.chunk = match self.chunks.recv_timeout(timeout.max(Duration::from_millis(50))) {
            Err(RecvTimeoutError::Disconnected) => return None,
            chunk => chunk.unwrap_or_default(),
        };
        Some(&self.chunk)
    }
}

/// A console has no foreground, so rank 0 simply shares it.
pub struct Terminal;

impl Terminal {
    pub fn find() -> Option<Self> {
        (io::stdin().is_terminal() && io::stdout().is_terminal()).then_some(Self)
    }

    pub fn raw_mode_probe(&self) -> impl Fn() -> bool + Send + 'static {
        || false
    }

    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Child> {
        if is_stderr_stdout() {
            command.stderr(Stdio::inherit());
        }
        command.stdin(Stdio::inherit()).stdout(Stdio::inherit()).spawn()
    }

    pub fn poll(&mut self) -> Option<Signal> {
        None
    }

    pub fn expect_signal(&mut self) {}

    pub fn lend(&mut self) {}

    pub fn suspend(&mut self) {}

    pub fn take_back(&mut self) -> Option<Signal> {
        None
    }
}
