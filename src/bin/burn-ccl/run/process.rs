//! One rank's process, here or behind ssh.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;

use burn_ccl::Secret;

use super::output::Pump;
use super::remote;
use super::system::{self, Signal};

/// All that starting a rank takes.
pub struct Launch {
    /// Of each rank. `None` is this host.
    pub hosts: Vec<Option<String>>,
    pub command: Vec<OsString>,
    pub address: SocketAddr,
    pub secret: Secret,
    pub ssh: Vec<String>,
    pub exports: Vec<String>,
}

/// Killed when dropped, so that no error leaves a rank behind.
pub struct Process {
    child: Child,
    /// Takes the signals of a rank on another host.
    remote: Option<Sender<&'static str>>,
    status: Option<u8>,
}

impl Launch {
    pub fn variables(&self, rank: usize) -> [(&'static str, String); 4] {
        [
            ("BURN_CCL_RANK", rank.to_string()),
            ("BURN_CCL_SIZE", self.hosts.len().to_string()),
            ("BURN_CCL_ADDR", self.address.to_string()),
            ("BURN_CCL_SECRET", self.secret.expose().into()),
        ]
    }

    /// An error keeps its kind, and names the program.
    pub fn start(&self, rank: usize, pumps: &mut Vec<Pump>) -> io::Result<Process> {
        let (mut command, input) = match &self.hosts[rank] {
            Some(host) => (remote::command(&self.ssh, host), Stdio::piped()),
            None => {
                let mut command = Command::new(&self.command[0]);
                command.args(&self.command[1..]).envs(self.variables(rank));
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
        let mut process = Process { child, remote: None, status: None };
        let Child { stdin, stdout, stderr, .. } = &mut process.child;
        pumps.push(Pump::start(stdout.take().expect("piped"), io::stdout(), None)?);
        pumps.push(Pump::start(
            stderr.take().expect("piped"),
            io::stderr(),
            Some(format!("[rank {rank}] ")),
        )?);
        if let Some(input) = stdin.take() {
            process.remote = Some(remote::converse(input, remote::script(self, rank)?)?);
        }
        Ok(process)
    }
}

impl Process {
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
