//! The link over shared memory: a ring of cells for each pair, and a pool of tiles for each sender.
//!
//! A small payload travels in its cell. A larger one is written once to a tile that all its
//! receivers read, or not copied at all if they can reach the sender's own memory. The reply to a
//! loan overwrites it, and the loan's release is the only message back.

use std::sync::Arc;
use std::time::Duration;

use super::delivery::Delivery;
use super::event_count::Armed;
use super::memory::LinkMemory;
use super::peer::{Loan, PeerState};
use super::pool::TilePool;
use super::ring::{BodyCell, CellHeader, INLINE, Ring};
use crate::link::{
    DEPTH, Envelope, Incoming, Link, LinkError, LinkResult, Outgoing, Presence, Queue, Role,
};
use crate::rank::Rank;

/// Below this, a copy costs less than waiting for the peer to finish with the original. A loan is
/// waited for anyway.
pub(crate) const SMALLEST_UNCOPIED: usize = 16 << 10;

/// Small messages are released this many at a time, since a sender that has run ahead polls the
/// counter, and each store to it then misses the cache. Plans need only the other half of a ring.
const BATCH: u32 = DEPTH as u32 / 2;
const LARGEST_BATCHED: usize = 32 << 10;

pub(crate) struct LocalLink<M: LinkMemory> {
    memory: Arc<M>,
    queue: Queue,
    position: usize,
    /// For each rank of the group: 0, or one more than its index in `peers`. So the memory grows with
    /// the peers that plans use, and not with the square of the group's size.
    slots: Vec<u16>,
    peers: Vec<PeerState<M::PeerMapping>>,
    pool: TilePool,
    /// The tile that the step under way writes for all its plain destinations.
    common_tile: Option<usize>,
    /// How many messages in flight point at the caller's memory.
    zero_copy: usize,
    armed: Option<Armed>,
}

// SAFETY: the pointers lead into the shared memory, to the buffers of the call under way, or to a
// peer's memory during one step.
unsafe impl<M: LinkMemory> Send for LocalLink<M> {}

impl<M: LinkMemory> LocalLink<M> {
    /// `rank`'s end of the link, for one channel of collectives or for its point-to-point messages
    /// with one `partner`.
    pub fn new(memory: Arc<M>, rank: Rank, queue: Queue, partner: Option<Rank>) -> Self {
        let tiles = match partner.map(|partner| position_of(&*memory, partner)) {
            None => 0..memory.tiles_per_rank(),
            Some(position) => position * DEPTH..(position + 1) * DEPTH,
        };
        Self {
            queue,
            position: position_of(&*memory, rank),
            slots: vec![0; memory.ranks().last().map_or(0, |last| last.index() + 1)],
            peers: Vec::new(),
            pool: TilePool::new(tiles),
            common_tile: None,
            zero_copy: 0,
            armed: None,
            memory,
        }
    }

    /// The index of `peer` in `peers`.
    #[inline]
    fn slot(&mut self, peer: Rank) -> usize {
        match self.slots[peer.index()] {
            0 => self.add_peer(peer),
            slot => usize::from(slot) - 1,
        }
    }

    #[cold]
    fn add_peer(&mut self, peer: Rank) -> usize {
        self.peers.push(PeerState::new(position_of(&*self.memory, peer)));
        self.slots[peer.index()] = self.peers.len() as u16;
        self.peers.len() - 1
    }

    fn to(&self, position: usize) -> &Ring<M> {
        self.memory.ring(self.queue, self.position, position)
    }

    fn from(&self, position: usize) -> &Ring<M> {
        self.memory.ring(self.queue, position, self.position)
    }

    /// Records that a peer has released the messages before number `released`, of which only the
    /// bits that fit a [`CellHeader`] count. A stale count is ignored.
    #[inline(always)]
    fn acknowledge(&mut self, slot: usize, released: u32) {
        let peer = &mut self.peers[slot];
        let newly = released.wrapping_sub(peer.released) % CellHeader::COUNTS;
        if newly > peer.sent.wrapping_sub(peer.released) {
            return;
        }
        for _ in 0..newly {
            match peer.deliveries[peer.released as usize % DEPTH] {
                Delivery::Inline => {}
                Delivery::Tile { index, .. } => self.pool.drop_ref(index),
                Delivery::ZeroCopy(_) => self.zero_copy -= 1,
            }
            peer.released = peer.released.wrapping_add(1);
        }
    }

    /// Whether `holds` is true of a peer. Its shared counter is read only if the cached state says
    /// no.
    fn poll(&mut self, slot: usize, holds: impl Fn(&PeerState<M::PeerMapping>) -> bool) -> bool {
        holds(&self.peers[slot]) || {
            self.acknowledge(slot, self.to(self.peers[slot].position).released.observe());
            holds(&self.peers[slot])
        }
    }

    /// The exported addresses of the payload and of the reply, if `message` can go without a copy.
    fn exported(&self, message: &Outgoing) -> Option<[u64; 2]> {
        let bytes = message.envelope.bytes as usize;
        let zero_copy = message
            .zero_copy
            .filter(|_| bytes >= SMALLEST_UNCOPIED || message.role == Role::Loan)?;
        let reply = if message.role == Role::Loan { zero_copy.reply } else { zero_copy.payload };
        Some([self.memory.export(zero_copy.payload, bytes)?, self.memory.export(reply, bytes)?])
    }

    /// Starts to use a peer's own memory.
    fn borrow(
        &mut self,
        slot: usize,
        exported: [u64; 2],
        bytes: usize,
    ) -> LinkResult<[*mut u8; 2]> {
        let position = self.peers[slot].position;
        if !self.from(position).borrowing.begin(&self.memory.rank_state(position).closed) {
            return Err(withdrawn());
        }
        let peer = &mut self.peers[slot];
        peer.is_borrowed = true;
        let imported = self.memory.import(&mut peer.mapping, exported, bytes);
        imported.map_err(|error| LinkError::Broken(error.to_string()))
    }
}

fn position_of(memory: &impl LinkMemory, rank: Rank) -> usize {
    memory.ranks().binary_search(&rank).expect("the rank shares this memory")
}

/// Prefetches the next cell, which a sender that has run ahead has already filled.
fn prefetch<T>(_cell: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it is only a hint.
    unsafe {
        std::arch::x86_64::_mm_prefetch(
            std::ptr::from_ref(_cell).cast(),
            std::arch::x86_64::_MM_HINT_T0,
        );
    }
}

fn garbled() -> LinkError {
    LinkError::Broken("it wrote a message that makes no sense".into())
}

fn withdrawn() -> LinkError {
    LinkError::Broken("it has withdrawn from the call".into())
}

impl<M: LinkMemory> Link for LocalLink<M> {
    fn has_room(&mut self, peer: Rank, role: Role) -> LinkResult<bool> {
        let slot = self.slot(peer);
        Ok(role == Role::Reply || self.poll(slot, PeerState::has_room))
    }

    unsafe fn arrived(
        &mut self,
        peer: Rank,
        role: Role,
        expected: &Envelope,
        _: Option<*mut u8>,
    ) -> LinkResult<bool> {
        let slot = self.slot(peer);
        if role == Role::Loan {
            let &Loan { number, delivery, .. } =
                self.peers[slot].loans.front().ok_or_else(garbled)?;
            // A reply that goes straight to the caller's memory is not needed until the call ends.
            let is_back = |peer: &PeerState<_>| peer.has_released(number);
            return Ok(matches!(delivery, Delivery::ZeroCopy(_)) || self.poll(slot, is_back));
        }
        let PeerState { position, received: number, .. } = self.peers[slot];
        let cells = &self.from(position).cells;
        let cell = &cells[number as usize % DEPTH];
        if cell.stamp.observe() != number.wrapping_add(1) {
            return Ok(false);
        }
        // SAFETY: the stamp says that the sender is done with the cell; any bytes are a valid
        // header.
        let header = unsafe { (*cell.body.for_reading()).header };
        if header.envelope != *expected {
            return Err(LinkError::Unexpected(header.envelope));
        }
        prefetch(&cells[(number as usize + 1) % DEPTH]);
        self.acknowledge(slot, header.released());
        self.peers[slot].bytes = expected.bytes as usize;
        Ok(true)
    }

    fn envelope(&mut self, peer: Rank) -> LinkResult<Option<Envelope>> {
        let slot = self.slot(peer);
        let PeerState { position, received: number, .. } = self.peers[slot];
        let cell = &self.from(position).cells[number as usize % DEPTH];
        let has_arrived = cell.stamp.observe() == number.wrapping_add(1);
        // SAFETY: as in `arrived`.
        Ok(has_arrived.then(|| unsafe { (*cell.body.for_reading()).header.envelope }))
    }

    fn peek(&mut self, peer: Rank, role: Role) -> LinkResult<Incoming> {
        let slot = self.slot(peer);
        if role == Role::Loan {
            return Ok(Incoming::stable(self.peers[slot].loans[0].reply));
        }
        let PeerState { position, received, bytes, .. } = self.peers[slot];
        let body = self.from(position).cells[received as usize % DEPTH].body.for_reading();
        // SAFETY: as in `arrived`. What is read here is checked below, and not read again.
        let (kind, tail) =
            unsafe { ((*body).header.kind(), (&raw const (*body).tail).cast::<u8>()) };
        // SAFETY: the tail is longer than two words.
        let words = unsafe { tail.cast::<[u64; 2]>().read_unaligned() };
        let is_loan = kind & Delivery::LOAN != 0;
        let [payload, reply] = match Delivery::decode(kind, words) {
            Delivery::Inline if bytes <= INLINE && !is_loan => [tail.cast_mut(); 2],
            Delivery::Inline => return Err(garbled()),
            Delivery::Tile { index, skew } => {
                [self.memory.tile(self.queue, position, index, skew, bytes).ok_or_else(garbled)?; 2]
            }
            Delivery::ZeroCopy(exported) => self.borrow(slot, exported, bytes)?,
        };
        let peer = &mut self.peers[slot];
        peer.is_loan = is_loan;
        peer.reply = is_loan.then_some(reply);
        let is_revocable = peer.is_borrowed && self.memory.is_between_processes();
        Ok(Incoming { payload, is_revocable })
    }

    fn reserve(&mut self, peer: Rank, message: &Outgoing) -> LinkResult<Option<*mut u8>> {
        let (slot, bytes) = (self.slot(peer), message.envelope.bytes as usize);
        if message.role == Role::Reply {
            return self.peers[slot].reply.take().map(Some).ok_or_else(garbled);
        }
        let (mut fresh, skew) = (None, message.skew);
        let delivery = match (self.exported(message), message.role, self.common_tile) {
            (Some(exported), ..) => Delivery::ZeroCopy(exported),
            (None, Role::Plain, _) if bytes <= INLINE => Delivery::Inline,
            (None, Role::Plain, Some(index)) => Delivery::Tile { index, skew },
            (None, role, _) => {
                let index = self.pool.take();
                self.common_tile = (role == Role::Plain).then_some(index);
                fresh = Some(
                    self.memory
                        .tile(self.queue, self.position, index, skew, bytes)
                        .ok_or_else(garbled)?,
                );
                Delivery::Tile { index, skew }
            }
        };
        let peer = &mut self.peers[slot];
        peer.deliveries[peer.sent as usize % DEPTH] = delivery;
        if message.role == Role::Loan {
            let reply = fresh.or(message.zero_copy.map(|zero_copy| zero_copy.reply));
            let reply = reply.expect("a loan is in a tile or zero-copy").cast_const();
            peer.loans.push_back(Loan { number: peer.sent, delivery, reply });
        }
        if let (Delivery::ZeroCopy(_), Some(zero_copy)) = (delivery, message.zero_copy) {
            let reply = std::ptr::slice_from_raw_parts_mut(zero_copy.reply, bytes);
            peer.writable[peer.sent as usize % DEPTH] =
                (message.role == Role::Loan).then_some(reply);
        }
        Ok(fresh)
    }

    fn confirm(&mut self, peer: Rank) -> LinkResult<()> {
        let slot = self.slot(peer);
        let closed = &self.memory.rank_state(self.peers[slot].position).closed;
        let is_revoked = match self.peers[slot] {
            PeerState { is_borrowed: false, .. } => false,
            PeerState { is_loan: false, .. } => closed.is_raised_after_reads(),
            PeerState { is_loan: true, .. } => closed.is_raised_after_writes(),
        };
        if is_revoked { Err(withdrawn()) } else { Ok(()) }
    }

    unsafe fn commit(
        &mut self,
        peer: Rank,
        message: &Outgoing,
        payload: *const u8,
    ) -> LinkResult<()> {
        if message.role == Role::Reply {
            return Ok(());
        }
        let slot = self.slot(peer);
        let PeerState { position, sent, received, .. } = self.peers[slot];
        let delivery = self.peers[slot].deliveries[sent as usize % DEPTH];
        let (kind, words) = delivery.encode();
        let is_loan = message.role == Role::Loan;
        let cell = &self.to(position).cells[sent as usize % DEPTH];
        // SAFETY: `has_room` said that the peer has released this cell. The caller vouches for the
        // payload, and `reserve` made it inline only if it fits.
        unsafe {
            let body = cell.body.for_writing();
            let tail = (&raw mut (*body).tail).cast::<u8>();
            match delivery {
                Delivery::Inline => {
                    tail.copy_from_nonoverlapping(payload, message.envelope.bytes as usize)
                }
                _ => tail.cast::<[u64; 2]>().write_unaligned(words),
            }
            let kind = if is_loan { kind | Delivery::LOAN } else { kind };
            (*body).header = CellHeader::new(kind, received, *message.envelope);
        }
        cell.stamp.publish(sent.wrapping_add(1));
        self.memory.rank_state(position).wakeup.notify();

        self.peers[slot].sent = sent.wrapping_add(1);
        self.common_tile = None;
        match delivery {
            Delivery::Inline => {}
            // A loan's tile is held until it is released, and until its reply has been read.
            Delivery::Tile { index, .. } => {
                (0..=usize::from(is_loan)).for_each(|_| self.pool.add_ref(index))
            }
            Delivery::ZeroCopy(_) => self.zero_copy += 1,
        }
        Ok(())
    }

    fn release(&mut self, peer: Rank, role: Role) {
        let slot = self.slot(peer);
        let peer = &mut self.peers[slot];
        if role == Role::Loan {
            if let Some(Loan { delivery: Delivery::Tile { index, .. }, .. }) =
                peer.loans.pop_front()
            {
                self.pool.drop_ref(index);
            }
            return;
        }
        peer.received = peer.received.wrapping_add(1);
        let (received, was_borrowed) = (peer.received, std::mem::take(&mut peer.is_borrowed));
        let is_awaited = was_borrowed || peer.is_loan || peer.bytes > LARGEST_BATCHED;
        let position = peer.position;
        let ring = self.from(position);
        if was_borrowed {
            ring.borrowing.end();
        }
        if is_awaited || received % BATCH == 0 {
            ring.released.publish(received);
            self.memory.rank_state(position).wakeup.notify();
        }
    }

    fn settle(&mut self) -> Result<Option<Rank>, (Rank, LinkError)> {
        if self.zero_copy == 0 {
            return Ok(None);
        }
        let holds_nothing = |peer: &PeerState<_>| peer.zero_copy_cells().next().is_none();
        let holder = (0..self.peers.len()).find(|&slot| !self.poll(slot, holds_nothing));
        Ok(holder.map(|slot| self.memory.ranks()[self.peers[slot].position]))
    }

    fn sleep(&mut self, _: Rank, limit: Duration) {
        self.memory.rank_state(self.position).wakeup.sleep(&mut self.armed, limit);
    }

    fn presence(&self, peer: Rank) -> Presence {
        let position = position_of(&*self.memory, peer);
        if self.memory.rank_state(position).closed.is_raised() {
            return Presence::Gone;
        }
        match self.memory.has_exited(position) {
            Some(true) => Presence::Gone,
            Some(false) => Presence::Connected,
            None => Presence::Unconnected,
        }
    }

    fn withdraw(&mut self) {
        self.memory.rank_state(self.position).closed.raise();
        for slot in 0..self.peers.len() {
            if std::mem::take(&mut self.peers[slot].is_borrowed) {
                self.from(self.peers[slot].position).borrowing.end();
            }
        }
    }

    /// A borrower never waits while it borrows, so a thread is done within one kernel run and can
    /// be waited for. Another process may be suspended, so it cannot: its reads fail `confirm`
    /// instead, and its writes go to pages that the lender no longer maps.
    fn reclaim(&mut self) {
        for peer in &self.peers {
            let borrowing = &self.to(peer.position).borrowing;
            if !self.memory.is_between_processes() {
                borrowing.await_end();
            } else if borrowing.is_active() {
                for lent in peer.zero_copy_cells().filter_map(|cell| peer.writable[cell]) {
                    // SAFETY: `reserve` has exported it. Every call settles its loans, so this one
                    // belongs to the current call, which lends the memory to this peer alone.
                    unsafe { self.memory.detach(self.position, lent) };
                }
            }
        }
    }
}
