//! The link over a [`Segment`]: a ring of cells for each pair, and a pool of tiles for each sender.
//!
//! A small payload travels in its cell. A larger one is written once to a tile that all its
//! receivers read, or not copied at all if they can reach the sender's own memory. The reply to a
//! loan overwrites it, and the loan's release is the only message back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::bell::Armed;
use super::heap::Window;
use super::pool::Pool;
use super::segment::{Cell, Head, INLINE, Ring, Segment};
use crate::link::{DEPTH, Envelope, Link, LinkResult, Outgoing, Queue, Role, Trouble};
use crate::rank::Rank;

/// Below this, a copy costs less than waiting for the peer to finish with the original. A loan is
/// waited for anyway.
const SMALLEST_UNCOPIED: usize = 16 << 10;

/// Small messages are released this many at a time, since a sender that has run ahead watches the
/// counter, and each store to it then misses the cache. Plans need only the other half of a ring.
const BATCH: u32 = DEPTH as u32 / 2;
const LARGEST_BATCHED: usize = 32 << 10;

/// Where a message's payload is.
#[derive(Clone, Copy, PartialEq)]
enum Carrier {
    Inline,
    Tile {
        index: usize,
        skew: usize,
    },
    /// In the sender's own memory: the payload's place, then the reply's. Addresses between
    /// threads, and offsets into the shared heap between processes.
    Resting([u64; 2]),
}

impl Carrier {
    /// Marks a loan, which its receiver may write to.
    const LOAN: u16 = 0x100;

    fn encode(self) -> (u16, [u64; 2]) {
        match self {
            Self::Inline => (0, [0; 2]),
            Self::Tile { index, skew } => (1, [index as u64, skew as u64]),
            Self::Resting(places) => (2, places),
        }
    }

    fn decode(kind: u16, words: [u64; 2]) -> Self {
        match kind & !Self::LOAN {
            0 => Self::Inline,
            1 => Self::Tile { index: words[0] as usize, skew: words[1] as usize },
            _ => Self::Resting(words),
        }
    }
}

struct Loan {
    number: u32,
    carrier: Carrier,
    reply: *const u8,
}

/// Message numbers wrap around, so they are only ever subtracted.
struct Peer {
    sent: u32,
    /// How many of the messages sent the peer has released.
    released: u32,
    /// Of each message in flight.
    carriers: [Carrier; DEPTH],
    loans: VecDeque<Loan>,
    received: u32,
    /// The length of the message that has arrived.
    bytes: usize,
    is_borrowed: bool,
    is_loan: bool,
    /// Where the reply belongs, if the message being peeked at is a loan.
    reply: Option<*mut u8>,
    window: Window,
}

pub(crate) struct LocalLink {
    segment: Arc<Segment>,
    queue: Queue,
    seat: usize,
    /// Of every rank of the group that has one.
    seats: Vec<usize>,
    peers: Vec<Peer>,
    pool: Pool,
    /// The tile that the step under way writes for all its plain destinations.
    common_tile: Option<usize>,
    /// How many messages in flight point at the caller's memory.
    resting: usize,
    armed: Option<Armed>,
}

// SAFETY: the pointers lead into the segment, or to a peer's memory during one step.
unsafe impl Send for LocalLink {}

impl LocalLink {
    /// The end of `rank` for one rail of collectives, or for its messages to or from one `partner`.
    pub fn new(segment: Arc<Segment>, rank: Rank, queue: Queue, partner: Option<Rank>) -> Self {
        let mut seats = vec![usize::MAX; segment.ranks().last().map_or(0, |last| last.index() + 1)];
        for (seat, rank) in segment.ranks().iter().enumerate() {
            seats[rank.index()] = seat;
        }
        let tiles = match partner.map(|partner| seats[partner.index()]) {
            None => 0..segment.tiles_per_seat(),
            Some(seat) => seat * DEPTH..(seat + 1) * DEPTH,
        };
        let peer = |_| Peer {
            sent: 0,
            released: 0,
            carriers: [Carrier::Inline; DEPTH],
            loans: VecDeque::with_capacity(DEPTH),
            received: 0,
            bytes: 0,
            is_borrowed: false,
            is_loan: false,
            reply: None,
            window: Window::default(),
        };
        Self {
            queue,
            seat: seats[rank.index()],
            seats,
            peers: segment.ranks().iter().map(peer).collect(),
            pool: Pool::new(tiles),
            common_tile: None,
            resting: 0,
            armed: None,
            segment,
        }
    }

    fn to(&self, seat: usize) -> &Ring {
        self.segment.ring(self.queue, self.seat, seat)
    }

    fn from(&self, seat: usize) -> &Ring {
        self.segment.ring(self.queue, seat, self.seat)
    }

    /// Takes note that a peer has released the messages before number `released`, modulo 2^16.
    fn acknowledge(&mut self, seat: usize, released: u16) {
        let peer = &mut self.peers[seat];
        let newly = u32::from(released.wrapping_sub(peer.released as u16));
        if newly > peer.sent.wrapping_sub(peer.released) {
            return;
        }
        for _ in 0..newly {
            match peer.carriers[peer.released as usize % DEPTH] {
                Carrier::Inline => {}
                Carrier::Tile { index, .. } => self.pool.let_go(index),
                Carrier::Resting(_) => self.resting -= 1,
            }
            peer.released = peer.released.wrapping_add(1);
        }
    }

    /// Whether `holds` of a peer, looking at its shared counter only if it does not seem to.
    fn check(&mut self, seat: usize, holds: impl Fn(&Peer) -> bool) -> bool {
        holds(&self.peers[seat]) || {
            self.acknowledge(seat, self.to(seat).released.seen() as u16);
            holds(&self.peers[seat])
        }
    }

    /// How the peers of this link would name the memory that `message` rests in.
    fn places(&self, message: &Outgoing) -> Option<[u64; 2]> {
        let bytes = message.envelope.bytes as usize;
        let resting =
            message.resting.filter(|_| bytes >= SMALLEST_UNCOPIED || message.role == Role::Loan)?;
        let reply = if message.role == Role::Loan { resting.reply } else { resting.payload };
        let name = |place: *const u8| match self.segment.heap() {
            Some(heap) => heap.locate(place, bytes),
            None => Some(place.expose_provenance() as u64),
        };
        Some([name(resting.payload)?, name(reply)?])
    }

    /// Starts to use a peer's own memory.
    fn borrow(&mut self, seat: usize, places: [u64; 2], bytes: usize) -> LinkResult<[*mut u8; 2]> {
        self.peers[seat].is_borrowed = true;
        if !self.from(seat).borrowing.begin(&self.segment.station(seat).closed) {
            return Err(Trouble::Broken("it has withdrawn from the call".into()));
        }
        match self.segment.heap() {
            Some(heap) => (self.peers[seat].window)
                .reach(heap, self.segment.ranks().len(), places, bytes)
                .map_err(|error| Trouble::Broken(error.to_string())),
            // Only threads of this process can write to a segment without a heap.
            None => Ok(places.map(|place| std::ptr::with_exposed_provenance_mut(place as usize))),
        }
    }
}

/// Starts to load the cell that a sender who has run ahead will have filled.
fn prefetch(_cell: &Cell) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it is only a hint.
    unsafe {
        std::arch::x86_64::_mm_prefetch(
            std::ptr::from_ref(_cell).cast(),
            std::arch::x86_64::_MM_HINT_T0,
        );
    }
}

fn garbled() -> Trouble {
    Trouble::Broken("it wrote a message that makes no sense".into())
}

impl Link for LocalLink {
    fn has_room(&mut self, peer: Rank, role: Role) -> LinkResult<bool> {
        let has_room = |peer: &Peer| {
            let is_recent = |number| peer.sent.wrapping_sub(number) < DEPTH as u32;
            is_recent(peer.released) && peer.loans.front().is_none_or(|loan| is_recent(loan.number))
        };
        Ok(role == Role::Reply || self.check(self.seats[peer.index()], has_room))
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
            let is_back = |peer: &Peer| peer.released.wrapping_sub(number) as i32 > 0;
            return Ok(matches!(carrier, Carrier::Resting(_)) || self.check(seat, is_back));
        }
        let number = self.peers[seat].received;
        let cell = &self.from(seat).cells[number as usize % DEPTH];
        if cell.stamp.seen() != number.wrapping_add(1) {
            return Ok(false);
        }
        // SAFETY: the stamp says that the sender is done with the cell; any bytes are a valid head.
        let head = unsafe { (*cell.body.get()).head };
        if head.envelope != *expected {
            return Err(Trouble::Unexpected(head.envelope));
        }
        prefetch(&self.from(seat).cells[(number as usize + 1) % DEPTH]);
        self.acknowledge(seat, head.released);
        self.peers[seat].bytes = expected.bytes as usize;
        Ok(true)
    }

    fn peek(&mut self, peer: Rank, role: Role) -> LinkResult<*const u8> {
        let seat = self.seats[peer.index()];
        if role == Role::Loan {
            return Ok(self.peers[seat].loans[0].reply);
        }
        let Peer { received, bytes, .. } = self.peers[seat];
        let body = self.from(seat).cells[received as usize % DEPTH].body.get();
        // SAFETY: as in `arrived`. What is read here is checked below, and not read again.
        let (kind, tail) = unsafe { ((*body).head.carrier, (&raw mut (*body).tail).cast::<u8>()) };
        // SAFETY: the tail is longer than two words.
        let words = unsafe { tail.cast::<[u64; 2]>().read_unaligned() };
        let [payload, reply] = match Carrier::decode(kind, words) {
            Carrier::Inline if bytes <= INLINE => [tail; 2],
            Carrier::Inline => return Err(garbled()),
            Carrier::Tile { index, skew } => {
                [self.segment.tile(self.queue, seat, index, skew, bytes).ok_or_else(garbled)?; 2]
            }
            Carrier::Resting(places) => self.borrow(seat, places, bytes)?,
        };
        let peer = &mut self.peers[seat];
        peer.is_loan = kind & Carrier::LOAN != 0;
        peer.reply = peer.is_loan.then_some(reply);
        Ok(payload)
    }

    fn reserve(&mut self, peer: Rank, message: &Outgoing) -> LinkResult<Option<*mut u8>> {
        let (seat, bytes) = (self.seats[peer.index()], message.envelope.bytes as usize);
        if message.role == Role::Reply {
            return self.peers[seat].reply.take().map(Some).ok_or_else(garbled);
        }
        let (mut fresh, skew) = (None, message.skew);
        let carrier = match (self.places(message), message.role, self.common_tile) {
            (Some(places), ..) => Carrier::Resting(places),
            (None, Role::Plain, _) if bytes <= INLINE => Carrier::Inline,
            (None, Role::Plain, Some(index)) => Carrier::Tile { index, skew },
            (None, role, _) => {
                let index = self.pool.take();
                self.common_tile = (role == Role::Plain).then_some(index);
                fresh = Some(
                    self.segment
                        .tile(self.queue, self.seat, index, skew, bytes)
                        .ok_or_else(garbled)?,
                );
                Carrier::Tile { index, skew }
            }
        };
        let peer = &mut self.peers[seat];
        peer.carriers[peer.sent as usize % DEPTH] = carrier;
        if message.role == Role::Loan {
            let reply = fresh.or(message.resting.map(|resting| resting.reply));
            let reply = reply.expect("a loan is in a tile or at rest").cast_const();
            peer.loans.push_back(Loan { number: peer.sent, carrier, reply });
        }
        Ok(fresh)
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
            let body = cell.body.get();
            let tail = (&raw mut (*body).tail).cast::<u8>();
            match carrier {
                Carrier::Inline => {
                    tail.copy_from_nonoverlapping(payload, message.envelope.bytes as usize)
                }
                _ => tail.cast::<[u64; 2]>().write_unaligned(words),
            }
            let carrier = if is_loan { kind | Carrier::LOAN } else { kind };
            (*body).head = Head { carrier, released: received as u16, envelope: *message.envelope };
        }
        cell.stamp.pass(sent.wrapping_add(1));
        self.segment.station(seat).bell.ring();

        self.peers[seat].sent = sent.wrapping_add(1);
        self.common_tile = None;
        match carrier {
            Carrier::Inline => {}
            // A loan's tile is held until it is released, and until its reply has been read.
            Carrier::Tile { index, .. } => {
                (0..=usize::from(is_loan)).for_each(|_| self.pool.hold(index))
            }
            Carrier::Resting(_) => self.resting += 1,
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
            self.segment.station(seat).bell.ring();
        }
    }

    fn settle(&mut self) -> Result<Option<Rank>, (Rank, Trouble)> {
        let holds_nothing = |peer: &Peer| {
            let carrier = |age| peer.carriers[peer.released.wrapping_add(age) as usize % DEPTH];
            let mut in_flight = (0..peer.sent.wrapping_sub(peer.released)).map(carrier);
            !in_flight.any(|carrier| matches!(carrier, Carrier::Resting(_)))
        };
        if self.resting == 0 {
            return Ok(None);
        }
        let holder = (0..self.peers.len()).find(|&seat| !self.check(seat, holds_nothing));
        Ok(holder.map(|seat| self.segment.ranks()[seat]))
    }

    fn sleep(&mut self, _: Rank, limit: Duration) {
        self.segment.station(self.seat).bell.sleep(&mut self.armed, limit);
    }

    fn is_gone(&self, peer: Rank, _: bool) -> bool {
        let seat = self.seats[peer.index()];
        self.segment.station(seat).closed.is_raised() || self.segment.has_exited(seat)
    }

    fn withdraw(&mut self) {
        self.segment.close(self.segment.ranks()[self.seat]);
        for seat in 0..self.peers.len() {
            if std::mem::take(&mut self.peers[seat].is_borrowed) {
                self.from(seat).borrowing.end();
            }
        }
    }

    /// A borrower never waits while it borrows, so this takes one kernel run at most. Another
    /// process may be stopped or dead, but can only reach the shared heap, which stays valid.
    fn reclaim(&mut self) {
        for seat in (0..self.peers.len()).filter(|_| self.segment.heap().is_none()) {
            while self.to(seat).borrowing.is_active() {
                std::thread::yield_now();
            }
        }
    }
}
