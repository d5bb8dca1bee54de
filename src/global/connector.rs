//! Opens and accepts one group's data connections.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::acceptor::spawn;
use super::greeting::{ConnectionKey, Greeting, call, persist};
use super::handshake::{HandshakeError, is_exhaustion};
use super::secret::Secret;
use super::sockets::DataSockets;
use super::stream::SecureStream;
use crate::link::{LinkError, LinkResult, MAX_CHANNELS, Queue};

pub(crate) struct Connector {
    group: u64,
    /// Of every rank's process.
    addresses: Vec<SocketAddr>,
    secret: Secret,
    encrypts: bool,
    sockets: Arc<DataSockets>,
    /// Those that have been accepted or dialled. `None` once the rank has collected it.
    connections: Mutex<HashMap<ConnectionKey, Option<LinkResult<SecureStream>>>>,
    arrived: Condvar,
    /// How many dials are under way.
    dials: AtomicUsize,
}

impl Connector {
    pub fn new(
        group: u64,
        addresses: Vec<SocketAddr>,
        secret: Secret,
        encrypts: bool,
        sockets: Arc<DataSockets>,
    ) -> Self {
        let (connections, arrived, dials) = Default::default();
        Self { group, addresses, secret, encrypts, sockets, connections, arrived, dials }
    }

    /// Answers a caller. Without a `connector`, this process has left the caller's group.
    pub fn accept(
        connector: Option<&Self>,
        mut stream: SecureStream,
        key: ConnectionKey,
        encrypted: bool,
    ) {
        let Some(connector) = connector.filter(|connector| connector.is_valid(key)) else {
            return drop(stream.writer.send(&false));
        };
        // Held while answering, so that the connection is here by the time that its dialler goes on.
        let mut connections = connector.connections.lock();
        let is_new = !connections.contains_key(&key);
        if stream.writer.send(&is_new).and_then(|()| prepare(&mut stream, encrypted)).is_ok()
            && is_new
        {
            connector.sockets.add((connector.group, key.from), stream.reader.inlet());
            connections.insert(key, Some(Ok(stream)));
            connector.arrived.notify_all();
        }
    }

    fn is_valid(&self, key: ConnectionKey) -> bool {
        let has_queue = match key.queue {
            Queue::Collectives(channel) => usize::from(channel) < MAX_CHANNELS,
            Queue::Messages => true,
        };
        has_queue && key.from.max(key.to).index() < self.addresses.len()
    }

    /// Dials in the background, since a peer that is stopped answers only once it is continued.
    pub(super) fn start_dialling(self: &Arc<Self>, key: ConnectionKey) -> LinkResult<()> {
        let (this, sockets) = (Arc::downgrade(self), self.sockets.clone());
        let (address, secret) = (self.addresses[key.to.index()], self.secret.clone());
        let (group, encrypts) = (self.group, self.encrypts);
        self.dials.fetch_add(1, Ordering::Release);
        let thread = spawn("burn-ccl dialler", move || {
            let outcome = dial(&this, address, &secret, (group, key), encrypts);
            if let Ok(stream) = &outcome {
                sockets.add((group, key.to), stream.reader.inlet());
            }
            if let Some(this) = this.upgrade() {
                this.connections.lock().insert(key, Some(outcome));
                this.arrived.notify_all();
                this.dials.fetch_sub(1, Ordering::Release);
            }
        });
        thread.map(drop).map_err(|error| {
            self.dials.fetch_sub(1, Ordering::Release);
            LinkError::Exhausted(error)
        })
    }

    /// The connection for `key`, or why dialling it has failed, if either is there.
    pub(super) fn collect(&self, key: ConnectionKey) -> Option<LinkResult<SecureStream>> {
        self.connections.lock().get_mut(&key)?.take()
    }

    pub(super) fn sleep_until_arrival(&self, key: ConnectionKey, limit: Duration) {
        let is_missing = |connections: &mut HashMap<_, _>| !connections.contains_key(&key);
        self.arrived.wait_while_for(&mut self.connections.lock(), is_missing, limit);
    }

    /// Whether none of the group's data, and no dial, is on the network.
    pub fn is_quiet(&self) -> bool {
        self.dials.load(Ordering::Acquire) == 0 && self.sockets.is_quiet(self.group)
    }

    /// Closes the connections of links that have been dropped.
    pub(super) fn tidy(&self) {
        self.sockets.tend();
    }
}

fn dial(
    connector: &Weak<Connector>,
    address: SocketAddr,
    secret: &Secret,
    (group, key): (u64, ConnectionKey),
    encrypts: bool,
) -> LinkResult<SecureStream> {
    let is_encrypted = |stream: &SecureStream| encrypts && !stays_on_host(stream);
    let greeting =
        |stream: &SecureStream| Greeting::Data { group, key, encrypted: is_encrypted(stream) };
    let answer = persist(|| call(address, secret, greeting, &|| connector.strong_count() > 0));
    let (mut stream, is_accepted): (_, bool) = answer.map_err(|error| match error {
        HandshakeError::Io(error) if is_exhaustion(&error) => LinkError::Exhausted(error),
        error => LinkError::Broken(format!("cannot connect to {address}: {error}")),
    })?;
    if !is_accepted {
        return Err(LinkError::Broken("it has left the group".into()));
    }
    let encrypted = is_encrypted(&stream);
    prepare(&mut stream, encrypted)?;
    Ok(stream)
}

fn stays_on_host(stream: &SecureStream) -> bool {
    match (stream.socket().local_addr(), stream.socket().peer_addr()) {
        (Ok(own), Ok(peer)) => peer.ip() == own.ip() || peer.ip().is_loopback(),
        _ => false,
    }
}

fn prepare(stream: &mut SecureStream, encrypted: bool) -> io::Result<()> {
    if !encrypted {
        stream.stop_encrypting();
    }
    #[cfg(target_os = "linux")]
    if stays_on_host(stream) {
        // There is no congestion to control here, and BBR, where it is the default, paces anyway.
        let _ = socket2::SockRef::from(&***stream.socket()).set_tcp_congestion(b"reno");
    }
    stream.socket().set_nonblocking(true)
}
