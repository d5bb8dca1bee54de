//! One rank's end of the real link, called in the order in which the executor calls it.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::memory::Model;
use crate::link::{
    Envelope, Link, LinkError, LinkResult, Outgoing, Presence, Queue, Role, ZeroCopy,
};
use crate::local::LocalLink;
use crate::rank::Rank;

pub struct End {
    pub model: Arc<Model>,
    link: LocalLink<Model>,
}

fn envelope(bytes: u32) -> Envelope {
    Envelope { bytes, ..Envelope::zeroed() }
}

impl End {
    pub fn group<const SIZE: usize>(is_between_processes: bool) -> [Self; SIZE] {
        let model = Arc::new(Model::new(SIZE, is_between_processes));
        std::array::from_fn(|rank| {
            let link = LocalLink::new(model.clone(), Rank::new(rank), Queue::Collectives(0), None);
            Self { model: model.clone(), link }
        })
    }

    /// Sends a copy of `value` to each of `peers`, in one step.
    pub fn send(&mut self, peers: &[Rank], role: Role, bytes: u32, value: u32) -> LinkResult<()> {
        self.step(peers, role, bytes, value, None)
    }

    /// Puts `value` into a buffer, and lets `peer` use it there.
    pub fn lend(
        &mut self,
        peer: Rank,
        role: Role,
        bytes: u32,
        value: u32,
        buffer: usize,
    ) -> LinkResult<()> {
        let place = self.model.buffer(buffer);
        self.model.write(place, value);
        self.step(&[peer], role, bytes, value, Some(ZeroCopy { payload: place, reply: place }))
    }

    pub fn receive(&mut self, peer: Rank, bytes: u32) -> LinkResult<u32> {
        self.take(peer, Role::Plain, bytes, None)
    }

    /// Receives a loan, and replies with `reply`.
    pub fn answer(&mut self, peer: Rank, bytes: u32, reply: u32) -> LinkResult<u32> {
        self.take(peer, Role::Plain, bytes, Some(reply))
    }

    /// Takes the reply to a loan in a tile.
    pub fn reply(&mut self, peer: Rank, bytes: u32) -> LinkResult<u32> {
        self.take(peer, Role::Loan, bytes, None)
    }

    /// Ends a call in which buffers were lent to `peer`.
    pub fn settle(&mut self, peer: Rank) -> LinkResult<()> {
        self.wait(peer, |link| Ok(link.settle().map_err(|failure| failure.1)?.is_none()))
    }

    /// Ends a call that has failed.
    pub fn close(&mut self) {
        self.link.withdraw();
        self.link.reclaim();
    }

    fn wait(
        &mut self,
        peer: Rank,
        mut is_ready: impl FnMut(&mut LocalLink<Model>) -> LinkResult<bool>,
    ) -> LinkResult<()> {
        while !is_ready(&mut self.link)? {
            if self.link.presence(peer) == Presence::Gone && !is_ready(&mut self.link)? {
                return Err(LinkError::Broken("it has gone".into()));
            }
            loom::thread::yield_now();
        }
        Ok(())
    }

    fn step(
        &mut self,
        peers: &[Rank],
        role: Role,
        bytes: u32,
        value: u32,
        zero_copy: Option<ZeroCopy>,
    ) -> LinkResult<()> {
        let message = Outgoing { envelope: &envelope(bytes), role, zero_copy, skew: 0 };
        for &peer in peers {
            self.wait(peer, |link| link.has_room(peer, role))?;
        }
        for &peer in peers {
            if let Some(place) = self.link.reserve(peer, &message)? {
                self.model.write(place, value);
            }
        }
        for &peer in peers {
            // SAFETY: the tests' inline payloads are one number, and loom checks the buffers.
            unsafe { self.link.commit(peer, &message, (&raw const value).cast())? };
        }
        Ok(())
    }

    fn take(&mut self, peer: Rank, role: Role, bytes: u32, reply: Option<u32>) -> LinkResult<u32> {
        let envelope = &envelope(bytes);
        // SAFETY: there is no landing.
        self.wait(peer, |link| unsafe { link.arrived(peer, role, envelope, None) })?;
        let incoming = self.link.peek(peer, role)?;
        let value = self.model.read(incoming.payload);
        if let Some(reply) = reply {
            let message = Outgoing { envelope, role: Role::Reply, zero_copy: None, skew: 0 };
            let place = self.link.reserve(peer, &message)?.expect("a reply has its place");
            self.model.write(place, reply);
        }
        if incoming.is_revocable {
            self.link.confirm(peer)?;
        }
        self.link.release(peer, role);
        Ok(value)
    }
}
