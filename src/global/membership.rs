//! A process's side of the control connection: joining, then relaying notices both ways.

use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

use super::acceptor::spawn;
use super::desk::MOURNING;
use super::handshake;
use super::orchestrator::Orchestrator;
use super::protocol::{Application, Member, ProcessId, Request, Roster, ToNode, ToOrchestrator};
use super::rendezvous::{Patience, Rendezvous};
use super::wire::{Reader, Socket, Wire};
use crate::error::{CollectiveError, Result};
use crate::health::{GRACE, Health, Notice};
use crate::rank::{MAX_RANKS, Rank};

/// A process that has the roster, in a group that has not started yet.
pub(crate) struct Candidate {
    pub node: usize,
    pub roster: Roster,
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
        interface: Option<IpAddr>,
        patience: &Patience,
        application: impl Fn(SocketAddr) -> Application,
    ) -> Result<Self> {
        let (mut line, listener) = loop {
            let (mut wire, listening_ip) = rendezvous.connect(patience)?;
            let mut address = wire.socket().local_addr().map_err(lost)?;
            let advertised = interface.unwrap_or(address.ip());
            address.set_ip(interface.unwrap_or(listening_ip));
            address.set_port(0);
            let (port, listener) = TcpListener::bind(address)
                .and_then(|listener| Ok((listener.local_addr()?.port(), listener)))
                .map_err(|error| {
                    CollectiveError::system(format!("listen on {}", address.ip()), error)
                })?;
            let request = Request::Apply(application(SocketAddr::new(advertised, port)).into());
            match wire.writer.send(&request).and_then(|()| wire.reader.receive()) {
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
        let (node, mut roster) = match line.next(patience)? {
            ToNode::Roster(node, roster) if is_sound(&roster, node) => (node, *roster),
            _ => return Err(lost(io::ErrorKind::InvalidData.into())),
        };
        // Whoever reached the meeting point over loopback is on its host.
        let meeting_point = line.wire.socket().peer_addr().map_err(lost)?.ip();
        for Member { site, .. } in &mut roster.members {
            if site.address.ip().is_loopback() && !meeting_point.is_loopback() {
                site.address.set_ip(meeting_point);
            }
        }
        Ok(Self { node, roster, listener, line })
    }

    /// How many nanoseconds the orchestrator's clock is ahead, as far as round trips can tell.
    pub fn clock_offset(&mut self, patience: &Patience) -> Result<i64> {
        let mut bounds = (i64::MIN, i64::MAX);
        let lead = |a: SystemTime, b| {
            a.duration_since(b)
                .map_or_else(|it| -(it.duration().as_nanos() as i64), |it| it.as_nanos() as i64)
        };
        for _ in 0..16 {
            let asked = SystemTime::now();
            self.line.wire.writer.send(&ToOrchestrator::WhatTime).map_err(lost)?;
            let ToNode::Time(theirs) = self.line.next(patience)? else {
                return Err(lost(io::ErrorKind::InvalidData.into()));
            };
            bounds =
                (bounds.0.max(lead(theirs, SystemTime::now())), bounds.1.min(lead(theirs, asked)));
        }
        // Clocks that may agree, as those of one host do, are taken to.
        Ok(if (bounds.0..=bounds.1).contains(&0) { 0 } else { bounds.0.midpoint(bounds.1) })
    }

    /// Says whether this node has mapped its host's memory, and hears the same of every node.
    pub fn compare_mappings(&mut self, mapped: bool, patience: &Patience) -> Result<Vec<bool>> {
        patience.is_in_doubt.set(true);
        self.line.wire.writer.send(&ToOrchestrator::Mapped(mapped)).map_err(lost)?;
        match self.line.next(patience)? {
            ToNode::Start(mapped) if mapped.len() == self.roster.members.len() => Ok(mapped),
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

        let keeper = self.roster.members.into_iter().find(|member| member.site.process == keeper);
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
        while is_quiet(&**socket) {
            if !patience.remains()? {
                // The orchestrator knows who is missing, and tells everyone.
                let seconds = patience.limit.as_secs_f64();
                self.wire.writer.send(&ToOrchestrator::GiveUp(seconds)).map_err(lost)?;
                break;
            }
        }
        // A stopped orchestrator is waited for no longer than a rank would be.
        socket.set_read_timeout(Some(handshake::DEADLINE.min(patience.limit))).map_err(lost)?;
        match self.wire.reader.receive().map_err(lost)? {
            ToNode::Refused(error) => {
                patience.is_in_doubt.set(false);
                let timed_out = matches!(error, CollectiveError::NeverJoined { .. });
                if let Some(orchestrator) = &self.hosted {
                    orchestrator.finish_refusing(!timed_out && patience.limit > MOURNING * 10);
                }
                Err(error)
            }
            message => Ok(message),
        }
    }
}

/// Whether the ranks count from 0 without gaps, with the servers after them, and `node` is there.
pub fn is_sound(roster: &Roster, node: usize) -> bool {
    let mut ranks =
        Vec::from_iter(roster.members.iter().flat_map(|member| member.ranks.iter().copied()));
    ranks.sort_unstable();
    let (nodes, servers) =
        roster.members.split_at(roster.members.iter().take_while(|it| !it.ids.is_empty()).count());
    let first_server = ranks.len().saturating_sub(servers.len());
    node < roster.members.len()
        && (1..=MAX_RANKS).contains(&first_server)
        && ranks.into_iter().zip(0..).all(|(rank, at)| rank.0 == at)
        && nodes.iter().all(|it| it.ids.len() == it.ranks.len() && it.ranks.is_sorted())
        && servers
            .iter()
            .zip(first_server..)
            .all(|(it, rank)| it.ids.is_empty() && it.ranks == [Rank(rank as u32)])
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
