//! The memory that the ranks of a process or of a host share, and its layout.
//!
//! All of it starts as zeros, and only the pages that a plan touches take up memory.

use std::cell::UnsafeCell;
use std::io;
use std::sync::atomic::AtomicU32;

use crossbeam_utils::CachePadded;
use memmap2::{MmapOptions, MmapRaw};

use super::bell::Bell;
use super::heap::Heap;
use super::protocol::{Borrowing, Closed, Turn};
use super::{FileHandle, MemoryFile, system};
use crate::link::{DEPTH, Envelope, Queue};
use crate::rank::Rank;

/// The largest payload that travels in its cell.
pub const INLINE: usize = 204;

/// What a tile has beyond the largest payload, so that this can start anywhere in a cache line.
const SLACK: usize = 4096;

/// One message. A payload of up to 12 bytes shares a cache line with the stamp.
#[repr(C, align(256))]
pub struct Cell {
    /// The message's number plus one, stored last.
    pub stamp: Turn<AtomicU32>,
    pub body: UnsafeCell<Body>,
}

#[repr(C)]
pub struct Body {
    pub head: Head,
    /// The payload, or two numbers that say where it is.
    pub tail: [u8; INLINE],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Head {
    pub carrier: u16,
    /// The low half of how many messages the sender has released in the other direction, which
    /// spares the receiver a look at [`Ring::released`].
    pub released: u16,
    pub envelope: Envelope,
}

const _: () = assert!(size_of::<Cell>() == 256);

/// The messages from one rank to another.
#[repr(C)]
pub struct Ring {
    pub cells: [Cell; DEPTH],
    /// How many messages the receiver is done with.
    pub released: CachePadded<Turn<AtomicU32>>,
    pub borrowing: CachePadded<Borrowing<AtomicU32>>,
}

/// What others need to know of a rank.
#[repr(C, align(256))]
pub struct Station {
    pub bell: Bell,
    pub closed: Closed<AtomicU32>,
}

pub(crate) struct Segment {
    map: MmapRaw,
    /// In rising order. A rank's position here is its seat.
    ranks: Vec<Rank>,
    layout: Layout,
    /// Set if other processes map this too, with the process id of each seat.
    shared: Option<(Heap, Vec<u32>)>,
}

#[derive(Clone, Copy)]
struct Layout {
    seats: usize,
    tile: usize,
    rails: usize,
}

impl Layout {
    fn rings(self) -> usize {
        self.seats * size_of::<Station>()
    }

    fn tiles(self) -> usize {
        (self.rings() + self.pairs() * size_of::<Ring>()).next_multiple_of(4096)
    }

    fn bytes(self) -> usize {
        self.tiles() + self.pairs() * DEPTH * (self.tile + SLACK)
    }

    /// Ordered pairs of seats, once for each queue.
    fn pairs(self) -> usize {
        (1 + self.rails) * self.seats * self.seats
    }

    fn pair(self, queue: Queue, from: usize, to: usize) -> usize {
        let queue = match queue {
            Queue::Messages => 0,
            Queue::Collectives(rail) => 1 + usize::from(rail),
        };
        assert!(queue <= self.rails && from < self.seats && to < self.seats);
        (queue * self.seats + from) * self.seats + to
    }
}

impl Segment {
    /// For the threads of one process, with messages of up to `tile` bytes.
    pub fn private(ranks: Vec<Rank>, tile: usize, rails: usize) -> io::Result<Self> {
        let layout = Layout { seats: ranks.len(), tile, rails };
        let map = MmapOptions::new().len(layout.bytes()).no_reserve_swap().map_anon()?.into();
        Ok(Self { map, ranks, layout, shared: None })
    }

    /// For the ranks of one host, each with its process id. `own` is a rank of this process.
    pub fn shared(
        file: FileHandle,
        ranks: Vec<(Rank, u32)>,
        own: Rank,
        tile: usize,
        rails: usize,
    ) -> io::Result<Self> {
        let (ranks, pids): (Vec<_>, Vec<_>) = ranks.into_iter().unzip();
        let layout = Layout { seats: ranks.len(), tile, rails };
        let file = MemoryFile::open(file, Heap::file_bytes(layout.seats))?;
        let map = file.map(0, layout.bytes())?;
        let heap = Heap::new(file, ranks.binary_search(&own).expect("the rank is on its host"));
        Ok(Self { map, ranks, layout, shared: Some((heap, pids)) })
    }

    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    pub fn heap(&self) -> Option<&Heap> {
        self.shared.as_ref().map(|(heap, _)| heap)
    }

    /// Tells the others that `rank` will send nothing more, and that its memory is out of bounds.
    pub fn close(&self, rank: Rank) {
        let seat = self.ranks.binary_search(&rank).expect("the rank has a seat");
        self.station(seat).closed.raise();
    }

    pub(super) fn has_exited(&self, seat: usize) -> bool {
        self.shared.as_ref().is_some_and(|(_, pids)| system::has_exited(pids[seat]))
    }

    pub(super) fn station(&self, seat: usize) -> &Station {
        assert!(seat < self.layout.seats);
        // SAFETY: within the map and aligned; a station is atomics, for which any bytes are valid.
        unsafe { &*self.map.as_ptr().cast::<Station>().add(seat) }
    }

    pub(super) fn ring(&self, queue: Queue, from: usize, to: usize) -> &Ring {
        let index = self.layout.pair(queue, from, to);
        // SAFETY: within the map and aligned; a ring is atomics and plain bytes in `UnsafeCell`s.
        unsafe { &*self.map.as_ptr().add(self.layout.rings()).cast::<Ring>().add(index) }
    }

    /// How many tiles each seat has for each queue: [`DEPTH`] for every peer.
    pub(super) fn tiles_per_seat(&self) -> usize {
        self.layout.seats * DEPTH
    }

    /// The place `skew` bytes into a tile of `owner`, if there is one with room for `bytes`.
    pub(super) fn tile(
        &self,
        queue: Queue,
        owner: usize,
        index: usize,
        skew: usize,
        bytes: usize,
    ) -> Option<*mut u8> {
        (index < self.tiles_per_seat() && skew < SLACK && bytes <= self.layout.tile).then(|| {
            let index = self.layout.pair(queue, owner, 0) * DEPTH + index;
            self.map
                .as_mut_ptr()
                .wrapping_add(self.layout.tiles() + index * (self.layout.tile + SLACK) + skew)
        })
    }
}
