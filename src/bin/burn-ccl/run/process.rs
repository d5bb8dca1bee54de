//! One rank's process, here or behind ssh.

use std::io::{self, IsTerminal};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;

use super::launch::Launch;
use super::output::Pump;
use super::remote;
use super::system::{self, Signal};

/// Killed when dropped, so that no error leaves a rank behind.
pub struct Process {
    child: Child,
    /// Takes the signals of a rank on another host.
    remote: Option<Sender<&'static str>>,
    status: Option<u8>,
}

impl Process {
    /// An error keeps its kind, and names the program.
    pub fn start(launch: &Launch, rank: usize, pumps: &mut Vec<Pump>) -> io::Result<Self> {
        let (mut command, input) = match &launch.hosts[rank] {
            Some(host) => (remote::command(&launch.ssh, host), Stdio::piped()),
            None => {
                let mut command = Command::new(&launch.command[0]);
                command.args(&launch.command[1..]).envs(launch.variables(rank));
                // Ranks are not in the terminal's foreground, so reading from it would stop them.
                let has_input = rank == 0 && !io::stdin().is_terminal();
                (command, if has_input { Stdio::inherit() } else { Stdio::null() })
            }
        };
        system::isolate(&mut command).stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.spawn().map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot start {}: {error}", command.get_program().display()),
            )
        })?;
        let mut process = Self { child, remote: None, status: None };
        let Child { stdin, stdout, stderr, .. } = &mut process.child;
        pumps.push(Pump::start(stdout.take().expect("piped"), io::stdout(), None)?);
        pumps.push(Pump::start(
            stderr.take().expect("piped"),
            io::stderr(),
            Some(format!("[rank {rank}] ")),
        )?);
        if let Some(input) = stdin.take() {
            process.remote = Some(remote::converse(input, remote::script(launch, rank)?)?);
        }
        Ok(process)
    }

    pub fn is_running(&self) -> bool {
        self.status.is_none()
    }

    /// The status, once, when the process has ended.
    pub fn reap(&mut self) -> io::Result<Option<u8>> {
        if !self.is_running() {
            return Ok(None);
        }
        self.status = self.child.try_wait()?.map(system::status_code);
        Ok(self.status)
    }

    /// It reaches the rank's children too. Killing ssh ends the connection, and with it the rank.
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
