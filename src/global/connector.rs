//! Opens and accepts a process's data connections, and answers queries for its status.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::acceptor::Acceptor;
use super::handshake::{self, HandshakeError};
use super::secret::Secret;
use super::stream::SecureStream;
use crate::link::{LinkError, LinkResult, MAX_CHANNELS, Queue};
use crate::rank::Rank;

/// What a data connection is for. `from` dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectionKey {
    pub from: Rank,
    pub to: Rank,
    pub queue: Queue,
}

#[derive(Serialize, Deserialize)]
enum Greeting {
    Data {
        key: ConnectionKey,
        encrypted: bool,
    },
    /// Answered with what was last passed to [`Connector::set_status`].
    StatusQuery,
}

#[derive(Default)]
struct Inbox {
    /// `None` once the rank has collected it.
    connections: Mutex<HashMap<ConnectionKey, Option<SecureStream>>>,
    arrived: Condvar,
    /// Encoded.
    status: Mutex<Option<Vec<u8>>>,
}

impl Inbox {
    /// In a group of `size`.
    fn serve(&self, mut stream: SecureStream, greeting: Greeting, size: usize) {
        let Greeting::Data { key, encrypted } = greeting else {
            let status = self.status.lock().clone();
            return drop(stream.writer.send(&status));
        };
        let is_valid = key.from.max(key.to).index() < size
            && match key.queue {
                Queue::Collectives(channel) => usize::from(channel) < MAX_CHANNELS,
                Queue::Messages => true,
            };
        // Held while answering, so that the connection is here by the time that its dialler goes on.
        let mut connections = self.connections.lock();
        if !is_valid || connections.contains_key(&key) {
            return;
        }
        if stream.writer.send(&()).and_then(|()| prepare(&mut stream, encrypted)).is_ok() {
            connections.insert(key, Some(stream));
            self.arrived.notify_all();
        }
    }
}

pub(crate) struct Connector {
    /// Of every rank's process.
    addresses: Vec<SocketAddr>,
    secret: Secret,
    encrypts: bool,
    /// How long a peer gets to accept a connection.
    dial_timeout: Duration,
    inbox: Arc<Inbox>,
    acceptor: Acceptor,
}

impl Connector {
    /// `secret` is the group's own, so that a rank of another group that finds this port is refused.
    pub fn start(
        listener: TcpListener,
        addresses: Vec<SocketAddr>,
        secret: Secret,
        encrypts: bool,
        timeout: Duration,
    ) -> io::Result<Self> {
        let inbox = Arc::new(Inbox::default());
        let (shared, size) = (inbox.clone(), addresses.len());
        let serve = move |stream, greeting| shared.serve(stream, greeting, size);
        let acceptor = Acceptor::start(listener, secret.clone(), serve)?;
        Ok(Self {
            addresses,
            secret,
            encrypts,
            dial_timeout: timeout.min(handshake::DEADLINE),
            inbox,
            acceptor,
        })
    }

    /// Where this process listens.
    pub fn own_address(&self) -> SocketAddr {
        self.acceptor.address()
    }

    /// Where the process of `rank` is reached.
    pub fn address_of(&self, rank: Rank) -> SocketAddr {
        self.addresses[rank.index()]
    }

    pub fn secret(&self) -> &Secret {
        &self.secret
    }

    pub fn set_status(&self, status: &impl Serialize) {
        *self.inbox.status.lock() = Some(postcard::to_stdvec(status).expect("it is plain data"));
    }

    /// What the process of `rank` has set as its status, if anything.
    pub fn query_status<T: DeserializeOwned>(
        &self,
        rank: Rank,
        limit: Duration,
    ) -> Result<Option<T>, HandshakeError> {
        let mut stream = handshake::dial(self.address_of(rank), &self.secret, limit)?;
        stream.socket().set_read_timeout(Some(limit))?;
        stream.writer.send(&Greeting::StatusQuery)?;
        let encoded: Option<Vec<u8>> = stream.reader.receive()?;
        let status = encoded.map(|bytes| postcard::from_bytes(&bytes)).transpose();
        Ok(status.map_err(io::Error::other)?)
    }

    pub(super) fn dial(&self, key: ConnectionKey) -> LinkResult<SecureStream> {
        let address = self.address_of(key.to);
        let dialled = handshake::dial(address, &self.secret, self.dial_timeout);
        let mut stream = dialled.map_err(|error| match error {
            HandshakeError::Io(error) if is_exhaustion(&error) => LinkError::Exhausted(error),
            error => LinkError::Broken(format!("cannot connect to {address}: {error}")),
        })?;
        let encrypted = self.encrypts && !stays_on_host(&stream)?;
        stream.socket().set_read_timeout(Some(self.dial_timeout))?;
        stream.writer.send(&Greeting::Data { key, encrypted })?;
        stream.reader.receive::<()>()?;
        prepare(&mut stream, encrypted)?;
        Ok(stream)
    }

    /// The connection for `key`, if it comes within `limit`.
    pub(super) fn collect(&self, key: ConnectionKey, limit: Duration) -> Option<SecureStream> {
        let mut connections = self.inbox.connections.lock();
        if !limit.is_zero() {
            self.inbox.arrived.wait_while_for(
                &mut connections,
                |connections| !connections.contains_key(&key),
                limit,
            );
        }
        connections.get_mut(&key)?.take()
    }
}

fn is_exhaustion(error: &io::Error) -> bool {
    cfg_select! {
        unix => matches!(
            error.raw_os_error(),
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM)
        ),
        _ => error.kind() == io::ErrorKind::OutOfMemory,
    }
}

fn stays_on_host(stream: &SecureStream) -> io::Result<bool> {
    let (own, peer) = (stream.socket().local_addr()?.ip(), stream.socket().peer_addr()?.ip());
    Ok(peer == own || peer.is_loopback())
}

fn prepare(stream: &mut SecureStream, encrypted: bool) -> io::Result<()> {
    if !encrypted {
        stream.stop_encrypting();
    }
    #[cfg(target_os = "linux")]
    if stays_on_host(stream)? {
        // There is no congestion to control here, and BBR, where it is the default, paces anyway.
        let _ = socket2::SockRef::from(&***stream.socket()).set_tcp_congestion(b"reno");
    }
    stream.socket().set_nonblocking(true)
}
