//! A process's side of the control connection: joining, then relaying notices both ways.

use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

use super::coordinator::REFUSAL_PERIOD;
use super::deadline::Deadline;
use super::orchestrator::Orchestrator;
use super::protocol::{
    Greeting, JoinRequest, ProcessId, Roster, RosterEntry, ToNode, ToOrchestrator,
};
use super::rendezvous::Rendezvous;
use crate::error::{CollectiveError, Result};
use crate::global::acceptor::spawn;
use crate::global::handshake;
use crate::global::stream::{Reader, SecureStream, Socket};
use crate::health::{GRACE, Health, Notice};
use crate::rank::{MAX_RANKS, Rank};

/// A process that has the roster, in a group that has not started yet.
pub(crate) struct PendingNode {
    pub node: usize,
    pub roster: Roster,
    listener: TcpListener,
    control: ControlConnection,
}

/// The connection to the orchestrator.
struct ControlConnection {
    stream: SecureStream,
    /// The process that the orchestrator runs in.
    owner: ProcessId,
    hosted: Option<Orchestrator>,
}

impl PendingNode {
    /// Joins, and waits until every node has. `request` gets the address that the node has
    /// on the way to the meeting point, which is the one that the others can reach.
    pub fn join(
        mut rendezvous: Rendezvous,
        interface: Option<IpAddr>,
        deadline: &Deadline,
        request: impl Fn(SocketAddr) -> JoinRequest,
    ) -> Result<Self> {
        let lost = |cause| connection_error(cause, deadline);
        let (mut control, listener) = loop {
            let (mut stream, listening_ip) = rendezvous.connect(deadline)?;
            let mut address = stream.socket().local_addr().map_err(lost)?;
            let advertised = interface.unwrap_or(address.ip());
            address.set_ip(interface.unwrap_or(listening_ip));
            address.set_port(0);
            let (port, listener) = TcpListener::bind(address)
                .and_then(|listener| Ok((listener.local_addr()?.port(), listener)))
                .map_err(|error| {
                    CollectiveError::system(format!("listen on {}", address.ip()), error)
                })?;
            let greeting = Greeting::Join(request(SocketAddr::new(advertised, port)).into());
            match stream.writer.send(&greeting).and_then(|()| stream.reader.receive()) {
                Ok(ToNode::Queued(owner)) => {
                    break (
                        ControlConnection { stream, owner, hosted: rendezvous.hosted },
                        listener,
                    );
                }
                // The orchestrator of an earlier group was just stopping.
                Err(_) if deadline.has_time_left()? => {}
                answer => {
                    return Err(lost(answer.err().unwrap_or(io::ErrorKind::InvalidData.into())));
                }
            }
        };
        let (node, mut roster) = match control.next(deadline)? {
            ToNode::Roster(node, roster) if is_valid(&roster, node) => (node, *roster),
            _ => return Err(lost(io::ErrorKind::InvalidData.into())),
        };
        // Whoever reached the meeting point over loopback is on its host.
        let meeting_point = control.stream.socket().peer_addr().map_err(lost)?.ip();
        for RosterEntry { info, .. } in &mut roster.entries {
            if info.address.ip().is_loopback() && !meeting_point.is_loopback() {
                info.address.set_ip(meeting_point);
            }
        }
        Ok(Self { node, roster, listener, control })
    }

    /// How many nanoseconds the orchestrator's clock is ahead, as far as round trips can tell.
    pub fn clock_offset(&mut self, deadline: &Deadline) -> Result<i64> {
        let lost = |cause| connection_error(cause, deadline);
        let mut bounds = (i64::MIN, i64::MAX);
        let lead = |a: SystemTime, b| {
            a.duration_since(b)
                .map_or_else(|it| -(it.duration().as_nanos() as i64), |it| it.as_nanos() as i64)
        };
        for _ in 0..16 {
            let asked = SystemTime::now();
            self.control.stream.writer.send(&ToOrchestrator::WhatTime).map_err(lost)?;
            let ToNode::Time(theirs) = self.control.next(deadline)? else {
                return Err(lost(io::ErrorKind::InvalidData.into()));
            };
            bounds =
                (bounds.0.max(lead(theirs, SystemTime::now())), bounds.1.min(lead(theirs, asked)));
        }
        // If the clocks could be equal, as those of one host are, assume that they are.
        Ok(if (bounds.0..=bounds.1).contains(&0) { 0 } else { bounds.0.midpoint(bounds.1) })
    }

    /// Says whether this node has mapped its host's memory, and hears the same of every node.
    pub fn compare_mappings(&mut self, mapped: bool, deadline: &Deadline) -> Result<Vec<bool>> {
        let lost = |cause| connection_error(cause, deadline);
        deadline.is_in_doubt.set(true);
        self.control.stream.writer.send(&ToOrchestrator::Mapped(mapped)).map_err(lost)?;
        match self.control.next(deadline)? {
            ToNode::Start(mapped) if mapped.len() == self.roster.entries.len() => Ok(mapped),
            _ => Err(lost(io::ErrorKind::InvalidData.into())),
        }
    }

    /// Starts to relay notices between `health` and the orchestrator.
    pub fn start(self, health: &Arc<Health>) -> io::Result<(Membership, TcpListener)> {
        let socket = self.control.stream.socket().clone();
        let ControlConnection { stream: SecureStream { reader, writer }, owner, hosted } =
            self.control;
        handshake::limit_silence(&socket)?;
        let writer = Mutex::new(writer);
        // If this fails, so does the monitor's next read.
        health.connect(move |notice| {
            drop(writer.lock().send(&ToOrchestrator::Notice(notice.clone())))
        });

        let owner = self.roster.entries.into_iter().find(|entry| entry.info.process == owner);
        let (health, (stopping, stopped)) = (health.clone(), crossbeam_channel::bounded::<()>(0));
        spawn("burn-ccl monitor", move || {
            let cause = monitor(reader, &health);
            drop(stopping);
            std::thread::sleep(GRACE);
            report_lost_orchestrator(owner, cause, &health);
        })?;
        Ok((Membership { socket, stopped, _hosted: hosted }, self.listener))
    }
}

impl ControlConnection {
    /// Waits for the orchestrator's next message while the group forms.
    fn next(&mut self, deadline: &Deadline) -> Result<ToNode> {
        let lost = |cause| connection_error(cause, deadline);
        let interval = Duration::from_millis(50).try_into().expect("a valid time");
        let is_quiet =
            |socket| poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&interval)) != Ok(1);
        let socket = self.stream.socket().clone();
        while is_quiet(&**socket) {
            if !deadline.has_time_left()? {
                // The orchestrator knows who is missing, and tells everyone.
                self.stream.writer.send(&ToOrchestrator::GiveUp(deadline.limit)).map_err(lost)?;
                break;
            }
        }
        // A stopped orchestrator is waited for no longer than a rank would be.
        socket.set_read_timeout(Some(handshake::DEADLINE.min(deadline.limit))).map_err(lost)?;
        match self.stream.reader.receive().map_err(lost)? {
            ToNode::Refused(error) => {
                deadline.is_in_doubt.set(false);
                let timed_out = matches!(
                    error,
                    CollectiveError::NeverJoined { .. } | CollectiveError::Timeout { .. }
                );
                if let Some(orchestrator) = &self.hosted {
                    orchestrator
                        .finish_refusing(!timed_out && deadline.limit > REFUSAL_PERIOD * 10);
                }
                Err(error)
            }
            message => Ok(message),
        }
    }
}

/// Whether the ranks count from 0 without gaps, with the servers after them, and `node` is there.
pub fn is_valid(roster: &Roster, node: usize) -> bool {
    let mut ranks =
        Vec::from_iter(roster.entries.iter().flat_map(|entry| entry.ranks.iter().copied()));
    ranks.sort_unstable();
    let (nodes, servers) =
        roster.entries.split_at(roster.entries.iter().take_while(|it| !it.ids.is_empty()).count());
    let first_server = ranks.len().saturating_sub(servers.len());
    node < roster.entries.len()
        && (1..=MAX_RANKS).contains(&first_server)
        && ranks.into_iter().zip(0..).all(|(rank, at)| rank.0 == at)
        && nodes.iter().all(|it| it.ids.len() == it.ranks.len() && it.ranks.is_sorted())
        && servers
            .iter()
            .zip(first_server..)
            .all(|(it, rank)| it.ids.is_empty() && it.ranks == [Rank(rank as u32)])
}

fn connection_error(cause: io::Error, deadline: &Deadline) -> CollectiveError {
    const PEER: &str = "rank 0 or the orchestrator";
    match cause.kind() {
        io::ErrorKind::TimedOut => {
            let waited = deadline.limit.min(Duration::from_secs(deadline.elapsed().as_secs()));
            CollectiveError::join_timeout(waited, format!("an answer from {PEER}"))
        }
        _ => CollectiveError::system(format!("stay in touch with {PEER}"), cause),
    }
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

/// The orchestrator has gone, and so has its `owner`, if it ran in a node. If that node's ranks had
/// all left in good order, this is no fault.
fn report_lost_orchestrator(owner: Option<RosterEntry>, cause: io::Error, health: &Health) {
    let notice = match owner {
        Some(owner) => {
            let stayed = owner.ranks.into_iter().find(|&rank| health.departure(rank).is_none());
            stayed.map(|rank| Notice::lost(rank, cause.to_string()))
        }
        None => Some(Notice::Fault {
            from: 0,
            error: CollectiveError::OrchestratorLost(cause.to_string()),
        }),
    };
    if let Some(notice) = notice {
        health.note(&notice);
    }
}

/// Keeps a process in its group.
pub(crate) struct Membership {
    socket: Socket,
    /// Disconnects when the monitor has read the end of the connection.
    stopped: Receiver<()>,
    _hosted: Option<Orchestrator>,
}

impl Membership {
    /// Returns once the orchestrator has passed on all that this process has published, so that
    /// the process may exit.
    pub fn leave(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
        if self.stopped.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}
