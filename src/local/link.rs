//! The link over shared memory: a ring of cells for each pair, and a pool of tiles for each sender.
//!
//! A small payload travels in its cell. A larger one is written once to a tile that all its
//! receivers read, or not copied at all if they can reach the sender's own memory. The reply to a
//! loan overwrites it, and the loan's release is the only message back.

use std::sync::Arc;
use std::time::Duration;

use super::bell::Armed;
use super::carrier::Carrier;
use super::memory::Memory;
use super::peer::{Loan, Peer};
use super::pool::Pool;
use super::ring::{BodyCell, Head, INLINE, Ring};
use crate::link::{DEPTH, Envelope, Incoming, Link, LinkError, LinkResult, Outgoing, Queue, Role};
use crate::rank::Rank;

/// Below this, a copy costs less than waiting for the peer to finish with the original. A loan is
/// waited for anyway.
const SMALLEST_UNCOPIED: usize = 16 << 10;

/// Small messages are released this many at a time, since a sender that has run ahead watches the
/// counter, and each store to it then misses the cache. Plans need only the other half of a ring.
const BATCH: u32 = DEPTH as u32 / 2;
const LARGEST_BATCHED: usize = 32 << 10;

pub(crate) struct LocalLink<M: Memory> {
    memory: Arc<M>,
    queue: Queue,
    seat: usize,
    /// Of every rank of the group that has one.
    seats: Vec<usize>,
    peers: Vec<Peer<M::Window>>,
    pool: Pool,
    /// The tile that the step under way writes for all its plain destinations.
    common_tile: Option<usize>,
    /// How many messages in flight point at the caller's memory.
    zero_copy: usize,
    armed: Option<Armed>,
}

// SAFETY: the pointers lead into the shared memory, to the buffers of the call under way, or to a
// peer's memory during one step.
unsafe impl<M: Memory> Send for LocalLink<M> {}

impl<M: Memory> LocalLink<M> {
    /// The end of `rank` for one channel of collectives, or for its messages to or from one `partner`.
    pub fn new(memory: Arc<M>, rank: Rank, queue: Queue, partner: Option<Rank>) -> Self {
        let mut seats = vec![usize::MAX; memory.ranks().last().map_or(0, |last| last.index() + 1)];
        for (seat, rank) in memory.ranks().iter().enumerate() {
            seats[rank.index()] = seat;
        }
        let tiles = match partner.map(|partner| seats[partner.index()]) {
            None => 0..memory.tiles_per_seat(),
            Some(seat) => seat * DEPTH..(seat + 1) * DEPTH,
        };
        Self {
            queue,
            seat: seats[rank.index()],
            seats,
            peers: memory.ranks().iter().map(|_| Peer::new()).collect(),
            pool: Pool::new(tiles),
            common_tile: None,
            zero_copy: 0,
            armed: None,
            memory,
        }
    }

    fn to(&self, seat: usize) -> &Ring<M> {
        self.memory.ring(self.queue, self.seat, seat)
    }

    fn from(&self, seat: usize) -> &Ring<M> {
        self.memory.ring(self.queue, seat, self.seat)
    }

    /// Takes note that a peer has released the messages before number `released`, of which
    /// only the bits that fit a [`Head`] count. Old news is ignored.
    fn acknowledge(&mut self, seat: usize, released: u32) {
        let peer = &mut self.peers[seat];
        let newly = released.wrapping_sub(peer.released) % Head::COUNTS;
        if newly > peer.sent.wrapping_sub(peer.released) {
            return;
        }
        for _ in 0..newly {
            match peer.carriers[peer.released as usize % DEPTH] {
                Carrier::Inline => {}
                Carrier::Tile { index, .. } => self.pool.let_go(index),
                Carrier::ZeroCopy(_) => self.zero_copy -= 1,
            }
            peer.released = peer.released.wrapping_add(1);
        }
    }

    /// Whether `holds` of a peer, looking at its shared counter only if it does not seem to.
    fn check(&mut self, seat: usize, holds: impl Fn(&Peer<M::Window>) -> bool) -> bool {
        holds(&self.peers[seat]) || {
            self.acknowledge(seat, self.to(seat).released.seen());
            holds(&self.peers[seat])
        }
    }

    /// How the peers of this link would name the memory that `message` rests in.
    fn places(&self, message: &Outgoing) -> Option<[u64; 2]> {
        let bytes = message.envelope.bytes as usize;
        let zero_copy = message
            .zero_copy
            .filter(|_| bytes >= SMALLEST_UNCOPIED || message.role == Role::Loan)?;
        let reply = if message.role == Role::Loan { zero_copy.reply } else { zero_copy.payload };
        Some([self.memory.name(zero_copy.payload, bytes)?, self.memory.name(reply, bytes)?])
    }

    /// Starts to use a peer's own memory.
    fn borrow(&mut self, seat: usize, places: [u64; 2], bytes: usize) -> LinkResult<[*mut u8; 2]> {
        if !self.from(seat).borrowing.begin(&self.memory.station(seat).closed) {
            return Err(withdrawn());
        }
        let peer = &mut self.peers[seat];
        peer.is_borrowed = true;
        let reached = self.memory.reach(&mut peer.window, places, bytes);
        reached.map_err(|error| LinkError::Broken(error.to_string()))
    }
}

/// Starts to load the cell that a sender who has run ahead will have filled.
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

impl<M: Memory> Link for LocalLink<M> {
    fn has_room(&mut self, peer: Rank, role: Role) -> LinkResult<bool> {
        Ok(role == Role::Reply || self.check(self.seats[peer.index()], Peer::has_room))
    }

    unsafe fn arrived(
        &mut self,
        peer: Rank,
        role: Role,
        expected: &Envelope,
        _: Option<*mut u8>,
    ) -> LinkResult<bool> {
        let seat = self.seats[peer.index()];
        if role == Role::Loan {
            let &Loan { number, carrier, .. } =
                self.peers[seat].loans.front().ok_or_else(garbled)?;
            // A reply that goes straight to the caller's memory is not needed until the call ends.
            let is_back = |peer: &Peer<_>| peer.has_released(number);
            return Ok(matches!(carrier, Carrier::ZeroCopy(_)) || self.check(seat, is_back));
        }
        let number = self.peers[seat].received;
        let cell = &self.from(seat).cells[number as usize % DEPTH];
        if cell.stamp.seen() != number.wrapping_add(1) {
            return Ok(false);
        }
        // SAFETY: the stamp says that the sender is done with the cell; any bytes are a valid head.
        let head = unsafe { (*cell.body.for_reading()).head };
        if head.envelope != *expected {
            return Err(LinkError::Unexpected(head.envelope));
        }
        prefetch(&self.from(seat).cells[(number as usize + 1) % DEPTH]);
        self.acknowledge(seat, head.released());
        self.peers[seat].bytes = expected.bytes as usize;
        Ok(true)
    }

    fn peek(&mut self, peer: Rank, role: Role) -> LinkResult<Incoming> {
        let seat = self.seats[peer.index()];
        if role == Role::Loan {
            return Ok(Incoming::stable(self.peers[seat].loans[0].reply));
        }
        let Peer { received, bytes, .. } = self.peers[seat];
        let body = self.from(seat).cells[received as usize % DEPTH].body.for_reading();
        // SAFETY: as in `arrived`. What is read here is checked below, and not read again.
        let (kind, tail) = unsafe { ((*body).head.kind(), (&raw const (*body).tail).cast::<u8>()) };
        // SAFETY: the tail is longer than two words.
        let words = unsafe { tail.cast::<[u64; 2]>().read_unaligned() };
        let is_loan = kind & Carrier::LOAN != 0;
        let [payload, reply] = match Carrier::decode(kind, words) {
            Carrier::Inline if bytes <= INLINE && !is_loan => [tail.cast_mut(); 2],
            Carrier::Inline => return Err(garbled()),
            Carrier::Tile { index, skew } => {
                [self.memory.tile(self.queue, seat, index, skew, bytes).ok_or_else(garbled)?; 2]
            }
            Carrier::ZeroCopy(places) => self.borrow(seat, places, bytes)?,
        };
        let peer = &mut self.peers[seat];
        peer.is_loan = is_loan;
        peer.reply = is_loan.then_some(reply);
        let is_revocable = peer.is_borrowed && self.memory.is_between_processes();
        Ok(Incoming { payload, is_revocable })
    }

    fn reserve(&mut self, peer: Rank, message: &Outgoing) -> LinkResult<Option<*mut u8>> {
        let (seat, bytes) = (self.seats[peer.index()], message.envelope.bytes as usize);
        if message.role == Role::Reply {
            return self.peers[seat].reply.take().map(Some).ok_or_else(garbled);
        }
        let (mut fresh, skew) = (None, message.skew);
        let carrier = match (self.places(message), message.role, self.common_tile) {
            (Some(places), ..) => Carrier::ZeroCopy(places),
            (None, Role::Plain, _) if bytes <= INLINE => Carrier::Inline,
            (None, Role::Plain, Some(index)) => Carrier::Tile { index, skew },
            (None, role, _) => {
                let index = self.pool.take();
                self.common_tile = (role == Role::Plain).then_some(index);
                fresh = Some(
                    self.memory
                        .tile(self.queue, self.seat, index, skew, bytes)
                        .ok_or_else(garbled)?,
                );
                Carrier::Tile { index, skew }
            }
        };
        let peer = &mut self.peers[seat];
        peer.carriers[peer.sent as usize % DEPTH] = carrier;
        if message.role == Role::Loan {
            let reply = fresh.or(message.zero_copy.map(|zero_copy| zero_copy.reply));
            let reply = reply.expect("a loan is in a tile or at rest").cast_const();
            peer.loans.push_back(Loan { number: peer.sent, carrier, reply });
        }
        if let (Carrier::ZeroCopy(_), Some(zero_copy)) = (carrier, message.zero_copy) {
            let reply = std::ptr::slice_from_raw_parts_mut(zero_copy.reply, bytes);
            peer.writable[peer.sent as usize % DEPTH] =
                (message.role == Role::Loan).then_some(reply);
        }
        Ok(fresh)
    }

    fn confirm(&mut self, peer: Rank) -> LinkResult<()> {
        let seat = self.seats[peer.index()];
        let closed = &self.memory.station(seat).closed;
        let is_revoked = match self.peers[seat] {
            Peer { is_borrowed: false, .. } => false,
            Peer { is_loan: false, .. } => closed.is_raised_after_reads(),
            Peer { is_loan: true, .. } => closed.is_raised_after_writes(),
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
        let seat = self.seats[peer.index()];
        let Peer { sent, received, .. } = self.peers[seat];
        let carrier = self.peers[seat].carriers[sent as usize % DEPTH];
        let (kind, words) = carrier.encode();
        let is_loan = message.role == Role::Loan;
        let cell = &self.to(seat).cells[sent as usize % DEPTH];
        // SAFETY: `has_room` said that the peer has released this cell. The caller vouches for the
        // payload, and `reserve` made it inline only if it fits.
        unsafe {
            let body = cell.body.for_writing();
            let tail = (&raw mut (*body).tail).cast::<u8>();
            match carrier {
                Carrier::Inline => {
                    tail.copy_from_nonoverlapping(payload, message.envelope.bytes as usize)
                }
                _ => tail.cast::<[u64; 2]>().write_unaligned(words),
            }
            let kind = if is_loan { kind | Carrier::LOAN } else { kind };
            (*body).head = Head::new(kind, received, *message.envelope);
        }
        cell.stamp.pass(sent.wrapping_add(1));
        self.memory.station(seat).bell.ring();

        self.peers[seat].sent = sent.wrapping_add(1);
        self.common_tile = None;
        match carrier {
            Carrier::Inline => {}
            // A loan's tile is held until it is released, and until its reply has been read.
            Carrier::Tile { index, .. } => {
                (0..=usize::from(is_loan)).for_each(|_| self.pool.hold(index))
            }
            Carrier::ZeroCopy(_) => self.zero_copy += 1,
        }
        Ok(())
    }

    fn release(&mut self, peer: Rank, role: Role) {
        let seat = self.seats[peer.index()];
        let peer = &mut self.peers[seat];
        if role == Role::Loan {
            if let Some(Loan { carrier: Carrier::Tile { index, .. }, .. }) = peer.loans.pop_front()
            {
                self.pool.let_go(index);
            }
            return;
        }
        peer.received = peer.received.wrapping_add(1);
        let (received, was_borrowed) = (peer.received, std::mem::take(&mut peer.is_borrowed));
        let is_awaited = was_borrowed || peer.is_loan || peer.bytes > LARGEST_BATCHED;
        let ring = self.from(seat);
        if was_borrowed {
            ring.borrowing.end();
        }
        if is_awaited || received % BATCH == 0 {
            ring.released.pass(received);
            self.memory.station(seat).bell.ring();
        }
    }

    fn settle(&mut self) -> Result<Option<Rank>, (Rank, LinkError)> {
        if self.zero_copy == 0 {
            return Ok(None);
        }
        let holds_nothing = |peer: &Peer<_>| peer.resting_cells().next().is_none();
        let holder = (0..self.peers.len()).find(|&seat| !self.check(seat, holds_nothing));
        Ok(holder.map(|seat| self.memory.ranks()[seat]))
    }

    fn sleep(&mut self, _: Rank, limit: Duration) {
        self.memory.station(self.seat).bell.sleep(&mut self.armed, limit);
    }

    fn is_gone(&self, peer: Rank, _: bool) -> bool {
        let seat = self.seats[peer.index()];
        self.memory.station(seat).closed.is_raised() || self.memory.has_exited(seat)
    }

    fn withdraw(&mut self) {
        self.memory.station(self.seat).closed.raise();
        for seat in 0..self.peers.len() {
            if std::mem::take(&mut self.peers[seat].is_borrowed) {
                self.from(seat).borrowing.end();
            }
        }
    }

    /// A borrower never waits while it borrows, so a thread is done within one kernel run. Another
    /// process may be stopped. Its reads will not be confirmed, and its writes are cut off.
    fn reclaim(&mut self) {
        for (seat, peer) in self.peers.iter().enumerate() {
            let borrowing = &self.to(seat).borrowing;
            if !self.memory.is_between_processes() {
                borrowing.await_end();
            } else if borrowing.is_active() {
                for lent in peer.resting_cells().filter_map(|cell| peer.writable[cell]) {
                    // SAFETY: `reserve` had a name for it. A call settles its loans, so this one is
                    // of the call under way, which leaves it to this one peer.
                    unsafe { self.memory.detach(self.seat, lent) };
                }
            }
        }
    }
}
