//! The memory that the ranks of a process or of a host share, and its layout.
//!
//! All of it starts as zeros, and only the pages that a plan touches take up memory.

use std::cell::UnsafeCell;
use std::io;
use std::sync::atomic::AtomicU32;

use memmap2::{MmapOptions, MmapRaw};

use super::heap::{Heap, Window};
use super::memory::Memory;
use super::ring::{Body, Cell, Primitives, Ring, Station};
use super::{FileHandle, MemoryFile, system};
use crate::link::{DEPTH, Queue};
use crate::rank::Rank;

/// What a tile has beyond the largest payload, so that this can start anywhere in a cache line.
const SLACK: usize = 4096;

const _: () = assert!(size_of::<Cell<Segment>>() == 256);

pub(crate) struct Segment {
    map: MmapRaw,
    /// In rising order. A rank's position here is its seat.
    ranks: Vec<Rank>,
    layout: Layout,
    /// Set if other processes map this too.
    shared: Option<Shared>,
}

struct Shared {
    heap: Heap,
    /// Of each seat.
    pids: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Layout {
    seats: usize,
    tile: usize,
    channels: usize,
}

impl Layout {
    fn rings(self) -> usize {
        self.seats * size_of::<Station<Segment>>()
    }

    fn tiles(self) -> usize {
        (self.rings() + self.pairs() * size_of::<Ring<Segment>>()).next_multiple_of(4096)
    }

    fn bytes(self) -> usize {
        self.tiles() + self.pairs() * DEPTH * (self.tile + SLACK)
    }

    /// Ordered pairs of seats, once for each queue.
    fn pairs(self) -> usize {
        (1 + self.channels) * self.seats * self.seats
    }

    fn pair(self, queue: Queue, from: usize, to: usize) -> usize {
        let queue = match queue {
            Queue::Messages => 0,
            Queue::Collectives(channel) => 1 + usize::from(channel),
        };
        assert!(queue <= self.channels && from < self.seats && to < self.seats);
        (queue * self.seats + from) * self.seats + to
    }
}

impl Segment {
    /// For the threads of one process, with messages of up to `tile` bytes.
    pub fn private(ranks: Vec<Rank>, tile: usize, channels: usize) -> io::Result<Self> {
        let layout = Layout { seats: ranks.len(), tile, channels };
        let map = MmapOptions::new().len(layout.bytes()).no_reserve_swap().map_anon()?.into();
        Ok(Self { map, ranks, layout, shared: None })
    }

    /// For the ranks of one host, each with its process id. `own` is a rank of this process.
    pub fn shared(
        file: FileHandle,
        ranks: Vec<(Rank, u32)>,
        own: Rank,
        tile: usize,
        channels: usize,
    ) -> io::Result<Self> {
        let (ranks, pids): (Vec<_>, Vec<_>) = ranks.into_iter().unzip();
        let layout = Layout { seats: ranks.len(), tile, channels };
        let file = MemoryFile::open(file, Heap::file_bytes(layout.seats))?;
        let map = file.map(0, layout.bytes())?;
        let heap = Heap::new(file, ranks.binary_search(&own).expect("the rank is on its host"));
        Ok(Self { map, ranks, layout, shared: Some(Shared { heap, pids }) })
    }

    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    pub fn heap(&self) -> Option<&Heap> {
        self.shared.as_ref().map(|shared| &shared.heap)
    }

    /// Tells the others that `rank` will send nothing more, and that its memory is out of bounds.
    pub fn close(&self, rank: Rank) {
        let seat = self.ranks.binary_search(&rank).expect("the rank has a seat");
        self.station(seat).closed.raise();
    }
}

impl Primitives for Segment {
    type Word = AtomicU32;
    type Body = UnsafeCell<Body>;
}

impl Memory for Segment {
    type Window = Window;

    fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    #[inline]
    fn station(&self, seat: usize) -> &Station<Self> {
        assert!(seat < self.layout.seats);
        // SAFETY: within the map and aligned; a station is atomics, for which any bytes are valid.
        unsafe { &*self.map.as_ptr().cast::<Station<Self>>().add(seat) }
    }

    #[inline]
    fn ring(&self, queue: Queue, from: usize, to: usize) -> &Ring<Self> {
        let index = self.layout.pair(queue, from, to);
        // SAFETY: within the map and aligned; a ring is atomics and plain bytes in `UnsafeCell`s.
        unsafe { &*self.map.as_ptr().add(self.layout.rings()).cast::<Ring<Self>>().add(index) }
    }

    #[inline]
    fn tile(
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

    #[inline]
    fn is_between_processes(&self) -> bool {
        self.shared.is_some()
    }

    fn has_exited(&self, seat: usize) -> bool {
        self.shared.as_ref().is_some_and(|shared| system::has_exited(shared.pids[seat]))
    }

    #[inline]
    fn name(&self, place: *const u8, bytes: usize) -> Option<u64> {
        match self.heap() {
            Some(heap) => heap.locate(place, bytes),
            None => Some(place.expose_provenance() as u64),
        }
    }

    #[inline]
    fn reach(
        &self,
        window: &mut Window,
        names: [u64; 2],
        bytes: usize,
    ) -> io::Result<[*mut u8; 2]> {
        match self.heap() {
            Some(heap) => window.reach(heap, self.ranks.len(), names, bytes),
            // Only threads of this process can write to a segment without a heap.
            None => Ok(names.map(|name| std::ptr::with_exposed_provenance_mut(name as usize))),
        }
    }

    unsafe fn detach(&self, seat: usize, lent: *mut [u8]) {
        let Some(Shared { heap, pids }) = &self.shared else { return };
        // Whole pages leave the file, and other ranks of this process may have lent parts of them.
        for fellow in (0..pids.len()).filter(|&other| pids[other] == pids[seat]) {
            self.station(fellow).closed.raise();
        }
        // SAFETY: the caller promises the same.
        unsafe { heap.detach(lent) }
    }
}
