//! One rank's process, here or behind ssh.

use std::io::{self, IsTerminal};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;

use super::launch::Launch;
use super::output::Output;
use super::remote;
use super::system::{self, Signal, Terminal};

/// Killed when dropped, so that no error leaves a rank behind.
pub struct Process {
    child: Child,
    /// For a rank on another host: sends it a signal, by name.
    remote: Option<Sender<&'static str>>,
    status: Option<u8>,
}

impl Process {
    /// An error keeps its `ErrorKind`, which decides the exit status, and names the program. The
    /// rank gets `terminal`, if there is one.
    pub fn start(
        launch: &Launch,
        rank: usize,
        output: &mut Output,
        terminal: Option<&mut Terminal>,
    ) -> io::Result<Self> {
        let (mut command, input) = match &launch.hosts[rank] {
            Some(host) => (remote::command(&launch.ssh, host), Stdio::piped()),
            None => {
                let mut command = Command::new(&launch.command[0]);
                command.args(&launch.command[1..]).envs(launch.variables(rank));
                // Reading from a terminal that it has not been lent would stop a rank.
                let has_input = rank == 0 && !io::stdin().is_terminal();
                (command, if has_input { Stdio::inherit() } else { Stdio::null() })
            }
        };
        system::set_process_group(&mut command)
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let child = match terminal {
            Some(terminal) => terminal.spawn(&mut command),
            None => command.spawn(),
        };
        let child = child.map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot start {}: {error}", command.get_program().display()),
            )
        })?;
        let mut process = Self { child, remote: None, status: None };
        output.forward(rank, &mut process.child)?;
        if let Some(input) = process.child.stdin.take() {
            process.remote =
                Some(remote::start_control_thread(input, remote::script(launch, rank)?)?);
        }
        Ok(process)
    }

    pub fn is_running(&self) -> bool {
        self.status.is_none()
    }

    /// The exit status if the process has ended. Only the first such call returns it.
    pub fn reap(&mut self) -> io::Result<Option<u8>> {
        if !self.is_running() {
            return Ok(None);
        }
        self.status = self.child.try_wait()?.map(system::status_code);
        Ok(self.status)
    }

    /// Signals the rank and its children. For a remote rank, SIGKILL goes to ssh: the rank is
    /// killed when its connection ends.
    pub fn signal(&mut self, signal: Signal) {
        match &self.remote {
            Some(remote) if signal != system::KILL => _ = remote.send(signal.name),
            _ => system::send(&mut self.child, signal),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            self.signal(system::KILL);
            let _ = self.child.wait();
        }
    }
}
