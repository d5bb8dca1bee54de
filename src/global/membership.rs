//! A process's side of the control connection: joining, then relaying notices both ways.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

use super::acceptor::spawn;
use super::handshake;
use super::orchestrator::Orchestrator;
use super::protocol::{Application, Member, ProcessId, ToNode, ToOrchestrator};
use super::rendezvous::{Patience, Rendezvous};
use super::secret::Secret;
use super::wire::{Reader, Wire};
use crate::error::{CollectiveError, Result};
use crate::health::{GRACE, Health, Notice};

/// A process that has the roster, in a group that has not started yet.
pub(crate) struct Candidate {
    pub node: usize,
    pub members: Vec<Member>,
    /// The group's own, which admits its data connections.
    pub secret: Secret,
    listener: TcpListener,
    line: Line,
}

/// The connection to the orchestrator.
struct Line {
    wire: Wire,
    /// The process that the orchestrator runs in.
    keeper: ProcessId,
    hosted: Option<Orchestrator>,
}

impl Candidate {
    /// Joins, and waits until every node has. `application` gets the address that the node has
    /// on the way to the meeting point, which is the one that the others can reach.
    pub fn apply(
        mut rendezvous: Rendezvous,
        patience: &Patience,
        application: impl Fn(SocketAddr) -> Application,
    ) -> Result<Self> {
        let (mut line, listener) = loop {
            let mut wire = rendezvous.connect(patience)?;
            let own = wire.socket().local_addr().map_err(lost)?;
            let mut address = own;
            address.set_ip(rendezvous.listening_ip(own.ip()));
            address.set_port(0);
            let listener = TcpListener::bind(address)
                .and_then(|listener| Ok((listener.local_addr()?.port(), listener)))
                .map_err(|error| {
                    CollectiveError::system(format!("listen on {}", address.ip()), error)
                });
            let (port, listener) = listener?;
            let application = application(SocketAddr::new(own.ip(), port));
            match wire.writer.send(&application).and_then(|()| wire.reader.receive()) {
                Ok(ToNode::Queued(keeper)) => {
                    break (Line { wire, keeper, hosted: rendezvous.hosted }, listener);
                }
                // The orchestrator of an earlier group was just stopping.
                Err(_) if patience.remains()? => {}
                answer => {
                    return Err(lost(answer.err().unwrap_or(io::ErrorKind::InvalidData.into())));
                }
            }
        };
        let ToNode::Roster { node, mut members, secret } = line.next(patience)? else {
            return Err(lost(io::ErrorKind::InvalidData.into()));
        };
        // Whoever reached the meeting point over loopback is on its host.
        let meeting_point = line.wire.socket().peer_addr().map_err(lost)?.ip();
        for Member { site, .. } in &mut members {
            if site.address.ip().is_loopback() && !meeting_point.is_loopback() {
                site.address.set_ip(meeting_point);
            }
        }
        Ok(Self { node, members, secret: Secret::new(secret), listener, line })
    }

    /// Says whether this node has mapped its host's memory, and hears the same of every node.
    pub fn compare_mappings(&mut self, mapped: bool, patience: &Patience) -> Result<Vec<bool>> {
        self.line.wire.writer.send(&ToOrchestrator::Mapped(mapped)).map_err(lost)?;
        match self.line.next(patience)? {
            ToNode::Start(mapped) if mapped.len() == self.members.len() => Ok(mapped),
            _ => Err(lost(io::ErrorKind::InvalidData.into())),
        }
    }

    /// Ties `health` to the other processes'.
    pub fn start(self, health: &Arc<Health>) -> io::Result<(Membership, TcpListener)> {
        let socket = self.line.wire.socket().clone();
        let Line { wire: Wire { reader, writer }, keeper, hosted } = self.line;
        handshake::limit_silence(&socket)?;
        let writer = Mutex::new(writer);
        // If this fails, so does the monitor's next read.
        health.connect(move |notice| {
            drop(writer.lock().send(&ToOrchestrator::Notice(notice.clone())))
        });

        let keeper = self.members.into_iter().find(|member| member.site.process == keeper);
        let (health, (stopping, stopped)) = (health.clone(), mpsc::channel::<()>());
        spawn("burn-ccl monitor", move || {
            let cause = monitor(reader, &health);
            drop(stopping);
            std::thread::sleep(GRACE);
            mourn(keeper, cause, &health);
        })?;
        Ok((Membership { socket, stopped: Mutex::new(stopped), _hosted: hosted }, self.listener))
    }
}

impl Line {
    /// Waits for the orchestrator's next word on forming the group.
    fn next(&mut self, patience: &Patience) -> Result<ToNode> {
        let look = Duration::from_millis(50).try_into().expect("a valid time");
        let is_quiet =
            |socket| poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&look)) != Ok(1);
        let socket = self.wire.socket().clone();
        while is_quiet(&*socket) {
            if !patience.remains()? {
                // The orchestrator knows who is missing, and tells everyone.
                let seconds = patience.limit.as_secs_f64();
                self.wire.writer.send(&ToOrchestrator::GiveUp(seconds)).map_err(lost)?;
                break;
            }
        }
        match self.wire.reader.receive().map_err(lost)? {
            ToNode::Refused(error) => {
                let timed_out = matches!(error, CollectiveError::NeverJoined { .. });
                if let Some(orchestrator) = &self.hosted {
                    orchestrator.finish_refusing(!timed_out);
                }
                Err(error)
            }
            message => Ok(message),
        }
    }
}

fn lost(cause: io::Error) -> CollectiveError {
    CollectiveError::system("stay in touch with rank 0 or the orchestrator", cause)
}

fn monitor(mut reader: Reader, health: &Health) -> io::Error {
    loop {
        match reader.receive() {
            Ok(ToNode::Notice(notice)) => _ = health.note(&notice),
            Ok(_) => return io::ErrorKind::InvalidData.into(),
            Err(error) => return error,
        }
    }
}

/// The orchestrator has gone, and with it the member that it ran in, if any. If that one left in
/// good order, the rest go on with what their links tell them.
fn mourn(keeper: Option<Member>, cause: io::Error, health: &Health) {
    let notice = match keeper {
        Some(keeper) => {
            let stayed = keeper.ranks.into_iter().find(|&rank| health.departure(rank).is_none());
            stayed.map(|rank| Notice::lost(rank, cause.to_string()))
        }
        None => Some(Notice::Fault { from: 0, error: lost(cause) }),
    };
    if let Some(notice) = notice {
        health.note(&notice);
    }
}

/// Keeps a process in its group.
pub(crate) struct Membership {
    socket: Arc<TcpStream>,
    /// Hangs up when the monitor has read the end of the connection.
    stopped: Mutex<Receiver<()>>,
    _hosted: Option<Orchestrator>,
}

impl Membership {
    /// Returns once the orchestrator has passed on all that this process has published, so that
    /// the process may exit.
    pub fn leave(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
        if self.stopped.lock().recv_timeout(Duration::from_secs(1))
            == Err(RecvTimeoutError::Timeout)
        {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}
