//! The link over TCP: non-blocking sockets, driven by the rank's own thread.
//!
//! A message is its envelope, then its payload as it lies in memory. Payloads go from and to the
//! caller's buffer where they can. What a socket will not take is queued, so a send never keeps a
//! rank from reading.

use std::collections::BTreeSet;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use rustix::event::{PollFd, PollFlags, poll};
use smallvec::SmallVec;

use super::connector::Connector;
use super::greeting::ConnectionKey;
use super::stream::SecureStream;
use super::tcp_state::check_answers;
use crate::link::{
    DEPTH, Envelope, Incoming, Link, LinkError, LinkResult, Outgoing, Presence, Queue, Role,
};
use crate::rank::Rank;
use crate::strategies::Topology;

const HEAD: usize = size_of::<Envelope>();

struct Connection {
    stream: SecureStream,
    /// The message being received, of which `filled` bytes are there.
    head: Envelope,
    filled: usize,
    payload: *mut u8,
    inbox: Vec<u8>,
    /// Whether the last poll for a message failed.
    is_awaited: bool,
}

pub(crate) struct TcpLink {
    connector: Arc<Connector>,
    rank: Rank,
    queue: Queue,
    /// Whether this end only receives, on a queue where the sender dials.
    is_receiver: bool,
    /// The most bytes that may be queued for one peer.
    capacity: usize,
    connections: Vec<Option<Box<Connection>>>,
    dialled: BTreeSet<Rank>,
    /// The peers for which something is queued.
    behind: Vec<Rank>,
}

// SAFETY: the pointer leads into the connection's own inbox, or to the buffer of the call under way.
unsafe impl Send for TcpLink {}

impl TcpLink {
    pub fn new(
        connector: Arc<Connector>,
        rank: Rank,
        topology: &Topology,
        queue: Queue,
        is_receiver: bool,
    ) -> Self {
        // A thousandth more covers envelopes and encryption.
        let capacity = DEPTH * crate::link::largest_message(topology.size()) / 1000 * 1001;
        let size = topology.size_with_servers();
        let connections = Vec::from_fn(size, |_| None);
        Self {
            connector,
            rank,
            queue,
            is_receiver,
            capacity,
            connections,
            dialled: BTreeSet::new(),
            behind: Vec::with_capacity(size),
        }
    }

    fn dials(&self, peer: Rank) -> bool {
        match self.queue {
            Queue::Collectives(_) => self.rank < peer,
            Queue::Messages => !self.is_receiver,
        }
    }

    fn install(&mut self, peer: Rank, stream: SecureStream) {
        let (head, payload, inbox) = (Envelope::zeroed(), std::ptr::null_mut(), Vec::new());
        let connection = Connection { stream, head, filled: 0, payload, inbox, is_awaited: false };
        self.connections[peer.index()] = Some(Box::new(connection));
    }

    fn key(&self, peer: Rank) -> ConnectionKey {
        let (from, to) = if self.dials(peer) { (self.rank, peer) } else { (peer, self.rank) };
        ConnectionKey { from, to, queue: self.queue }
    }

    /// The connection to `peer`, if it has been made yet.
    fn connection(&mut self, peer: Rank) -> LinkResult<Option<&mut Connection>> {
        if self.connections[peer.index()].is_none()
            && let Some(stream) = self.connector.collect(self.key(peer))
        {
            self.install(peer, stream?);
        }
        Ok(self.connections[peer.index()].as_deref_mut())
    }

    fn connected(&mut self, peer: Rank) -> &mut Connection {
        self.connections[peer.index()].as_mut().expect("the step has waited for the connection")
    }
}

impl Link for TcpLink {
    fn open(&mut self, peer: Rank) -> LinkResult<()> {
        if self.dials(peer) && self.dialled.insert(peer) {
            self.connector.start_dialling(self.key(peer))?;
        }
        Ok(())
    }

    fn has_room(&mut self, peer: Rank, _: Role) -> LinkResult<bool> {
        let capacity = self.capacity;
        Ok(self.connection(peer)?.is_some_and(|open| open.stream.writer.backlog() < capacity))
    }

    unsafe fn arrived(
        &mut self,
        peer: Rank,
        _: Role,
        expected: &Envelope,
        landing: Option<*mut u8>,
    ) -> LinkResult<bool> {
        let Some(connection) = self.connection(peer)? else { return Ok(false) };
        let Connection { stream, head, filled, payload, inbox, is_awaited } = connection;
        let bytes = expected.bytes as usize;
        if *filled < HEAD + bytes || bytes == 0 {
            *payload = landing.unwrap_or_else(|| {
                inbox.resize(inbox.len().max(bytes + 64), 0);
                inbox.as_mut_ptr().wrapping_add(inbox.as_ptr().align_offset(64).min(64))
            });
            // SAFETY: the caller vouches for the landing, and the inbox is long enough.
            let body = unsafe { std::slice::from_raw_parts_mut(*payload, bytes) };
            let rest_of_head = &mut bytemuck::bytes_of_mut(head)[HEAD.min(*filled)..];
            if *filled < HEAD + bytes {
                *filled +=
                    stream.reader.read([rest_of_head, &mut body[filled.saturating_sub(HEAD)..]])?;
            }
        }
        if *filled >= HEAD && head != expected {
            return Err(LinkError::Unexpected(*head));
        }
        *is_awaited = *filled < HEAD + bytes;
        Ok(!*is_awaited)
    }

    fn envelope(&mut self, peer: Rank) -> LinkResult<Option<Envelope>> {
        let Some(open) = self.connection(peer)? else { return Ok(None) };
        if open.filled < HEAD {
            open.filled += open
                .stream
                .reader
                .read([&mut bytemuck::bytes_of_mut(&mut open.head)[open.filled..], &mut []])?;
        }
        open.is_awaited = open.filled < HEAD;
        Ok((!open.is_awaited).then_some(open.head))
    }

    fn peek(&mut self, peer: Rank, _: Role) -> LinkResult<Incoming> {
        Ok(Incoming::stable(self.connected(peer).payload))
    }

    unsafe fn commit(
        &mut self,
        peer: Rank,
        message: &Outgoing,
        payload: *const u8,
    ) -> LinkResult<()> {
        // SAFETY: the caller vouches for the payload.
        let body = unsafe { std::slice::from_raw_parts(payload, message.envelope.bytes as usize) };
        let writer = &mut self.connected(peer).stream.writer;
        writer.flush()?;
        writer.write(bytemuck::bytes_of(message.envelope), body)?;
        if writer.backlog() > 0 && !self.behind.contains(&peer) {
            self.behind.push(peer);
        }
        Ok(())
    }

    fn release(&mut self, peer: Rank, _: Role) {
        self.connected(peer).filled = 0;
    }

    fn settle(&mut self) -> Result<Option<Rank>, (Rank, LinkError)> {
        for at in (0..self.behind.len()).rev() {
            let peer = self.behind[at];
            if self.connected(peer).stream.writer.flush().map_err(|error| (peer, error.into()))?
                == 0
            {
                self.behind.swap_remove(at);
            }
        }
        Ok(self.behind.first().copied())
    }

    fn has_backlog(&self) -> bool {
        !self.behind.is_empty()
    }

    fn sleep(&mut self, peer: Rank, limit: Duration) {
        if self.connections[peer.index()].is_none() {
            let limit = if self.has_backlog() { Duration::from_millis(1) } else { limit };
            return self.connector.sleep_until_arrival(self.key(peer), limit);
        }
        let connection = |peer: Rank| self.connections[peer.index()].as_deref();
        let readable =
            connection(peer).filter(|open| open.is_awaited).map(|open| (open, PollFlags::IN));
        let writable =
            self.behind.iter().filter_map(|&peer| Some((connection(peer)?, PollFlags::OUT)));
        let mut events: SmallVec<_, 16> = writable
            .chain(readable)
            .map(|(open, flags)| PollFd::new(&***open.stream.socket(), flags))
            .collect();
        if !events.is_empty() {
            let _ = poll(&mut events, limit.try_into().ok().as_ref());
        }
    }

    fn presence(&self, peer: Rank) -> Presence {
        if self.connections[peer.index()].is_some() {
            Presence::Connected
        } else {
            Presence::Unconnected
        }
    }

    fn check(&self, peer: Rank) -> LinkResult<()> {
        let connection = self.connections[peer.index()].as_ref();
        Ok(connection.map_or(Ok(()), |open| check_answers(open.stream.socket()))?)
    }

    fn withdraw(&mut self) {
        for connection in self.connections.iter().flatten() {
            let _ = connection.stream.socket().shutdown(Shutdown::Write);
        }
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        self.connections.clear();
        self.connector.tidy();
    }
}
