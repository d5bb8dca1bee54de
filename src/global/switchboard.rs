//! Makes and takes a process's data connections.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::acceptor::Acceptor;
use super::handshake::{self, Refusal};
use super::orchestrator::Orchestrator;
use super::rendezvous::Rendezvous;
use super::secret::Secret;
use super::succession::Standing;
use super::wire::Wire;
use crate::link::{MOST_RAILS, Queue};
use crate::rank::Rank;

/// What a data connection is for. `from` dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Purpose {
    pub from: Rank,
    pub to: Rank,
    pub queue: Queue,
}

#[derive(Serialize, Deserialize)]
enum Greeting {
    Data {
        purpose: Purpose,
        encrypted: bool,
    },
    /// Answered with the node's [`Standing`].
    Inquiry,
}

#[derive(Default)]
struct Mailbox {
    /// `None` once the rank has collected it.
    calls: Mutex<HashMap<Purpose, Option<Wire>>>,
    rung: Condvar,
    standing: Mutex<Standing>,
}

pub(crate) struct Switchboard {
    /// Of every rank's process.
    addresses: Vec<SocketAddr>,
    secret: Secret,
    encrypts: bool,
    /// How long a peer gets to take a call.
    patience: Duration,
    mailbox: Arc<Mailbox>,
    acceptor: Acceptor,
}

impl Switchboard {
    /// `secret` is the group's own, so that a rank of another group that finds this port is refused.
    pub fn start(
        listener: TcpListener,
        addresses: Vec<SocketAddr>,
        secret: Secret,
        encrypts: bool,
        timeout: Duration,
    ) -> io::Result<Self> {
        let mailbox = Arc::new(Mailbox::default());
        let (inbox, size) = (mailbox.clone(), addresses.len());
        let acceptor = Acceptor::start(
            listener,
            secret.clone(),
            move |mut wire: Wire, greeting: Greeting| {
                let Greeting::Data { purpose, encrypted } = greeting else {
                    let standing = inbox.standing.lock().clone();
                    return drop(wire.writer.send(&standing));
                };
                // The lock makes the connection visible to its rank before the caller can go on.
                let mut calls = inbox.calls.lock();
                let is_new = purpose.from.max(purpose.to).index() < size
                    && !matches!(purpose.queue, Queue::Collectives(rail) if usize::from(rail) >= MOST_RAILS)
                    && !calls.contains_key(&purpose);
                if is_new
                    && wire.writer.send(&()).and_then(|()| prepare(&mut wire, encrypted)).is_ok()
                {
                    calls.insert(purpose, Some(wire));
                    inbox.rung.notify_all();
                }
            },
        )?;
        Ok(Self {
            addresses,
            secret,
            encrypts,
            patience: timeout.min(handshake::DEADLINE),
            mailbox,
            acceptor,
        })
    }

    /// Starts an orchestrator for a subgroup, where this group's ranks can reach it.
    pub fn host_meeting(&self) -> crate::error::Result<Orchestrator> {
        let mut address = self.acceptor.address();
        address.set_port(0);
        Orchestrator::start(address, self.secret.clone())
    }

    /// The way to the orchestrator that `host` has started on `port`.
    pub fn meeting_at(&self, host: Rank, port: u16) -> Rendezvous {
        let mut address = self.addresses[host.index()];
        address.set_port(port);
        Rendezvous::new(address.to_string(), self.secret.clone(), String::new(), false)
    }

    pub fn set_standing(&self, standing: Standing) {
        *self.mailbox.standing.lock() = standing;
    }

    /// The standing of the process that has `rank`.
    pub fn inquire(&self, rank: Rank, limit: Duration) -> Standing {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let answer = handshake::dial(self.addresses[rank.index()], &self.secret, limit).and_then(
            |mut wire| {
                wire.socket().set_read_timeout(Some(limit))?;
                wire.writer.send(&Greeting::Inquiry)?;
                Ok(wire.reader.receive()?)
            },
        );
        match answer {
            Ok(standing) => standing,
            // It is just dying, or overrun. The next inquiry will tell.
            Err(Refusal::Io(error))
                if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) =>
            {
                Standing::Busy
            }
            Err(Refusal::Io(error)) if error.kind() != ConnectionRefused => Standing::Silent,
            // Nothing has its port, or something else does.
            Err(_) => Standing::Gone,
        }
    }

    pub(super) fn dial(&self, purpose: Purpose) -> io::Result<Wire> {
        let address = self.addresses[purpose.to.index()];
        let mut wire =
            handshake::dial(address, &self.secret, self.patience).map_err(|refusal| {
                io::Error::other(format!("cannot connect to {address}: {refusal}"))
            })?;
        let encrypted = self.encrypts && !stays_on_host(&wire)?;
        wire.socket().set_read_timeout(Some(self.patience))?;
        wire.writer.send(&Greeting::Data { purpose, encrypted })?;
        wire.reader.receive::<()>()?;
        prepare(&mut wire, encrypted)?;
        Ok(wire)
    }

    /// The connection for `purpose`, if it comes within `limit`.
    pub(super) fn collect(&self, purpose: Purpose, limit: Duration) -> Option<Wire> {
        let mut calls = self.mailbox.calls.lock();
        if !limit.is_zero() {
            self.mailbox.rung.wait_while_for(
                &mut calls,
                |calls| !calls.contains_key(&purpose),
                limit,
            );
        }
        calls.get_mut(&purpose)?.take()
    }
}

fn stays_on_host(wire: &Wire) -> io::Result<bool> {
    let (own, peer) = (wire.socket().local_addr()?.ip(), wire.socket().peer_addr()?.ip());
    Ok(peer == own || peer.is_loopback())
}

fn prepare(wire: &mut Wire, encrypted: bool) -> io::Result<()> {
    if !encrypted {
        wire.stop_encrypting();
    }
    #[cfg(target_os = "linux")]
    if stays_on_host(wire)? {
        // There is no congestion to control here, and BBR, where it is the default, paces anyway.
        let _ = socket2::SockRef::from(&***wire.socket()).set_tcp_congestion(b"reno");
    }
    wire.socket().set_nonblocking(true)
}
