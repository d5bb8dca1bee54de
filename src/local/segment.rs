//! The memory that the ranks of a process or of a host share, and its layout.
//!
//! All of it starts as zeros, and only the pages that a plan touches take up memory.

use std::cell::UnsafeCell;
use std::io;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};

use super::heap::{Heap, PeerMapping};
use super::memory::LinkMemory;
use super::ring::{Body, Cell, Primitives, RankState, Ring};
use super::{FileHandle, MemoryFile, Owner, system};
use crate::link::{DEPTH, Queue};
use crate::rank::Rank;

/// Extra bytes in each tile, so that the largest payload can start anywhere in a cache line.
const SLACK: usize = 4096;

const _: () = assert!(size_of::<Cell<Segment>>() == 256);

pub(crate) struct Segment {
    map: MmapRaw,
    /// In rising order. Rings, tiles and states are indexed by position in this list.
    ranks: Vec<Rank>,
    layout: Layout,
    /// Set if other processes map this too.
    interprocess: Option<Interprocess>,
}

struct Interprocess {
    heap: Heap,
    /// The process of each rank, by position.
    processes: Vec<Owner>,
    own: Owner,
}

#[derive(Clone, Copy)]
struct Layout {
    rank_count: usize,
    tile: usize,
    channels: usize,
}

impl Layout {
    fn rings(self) -> usize {
        self.rank_count * size_of::<RankState<Segment>>()
    }

    fn tiles(self) -> usize {
        (self.rings() + self.pairs() * size_of::<Ring<Segment>>()).next_multiple_of(4096)
    }

    fn bytes(self) -> usize {
        self.tiles() + self.pairs() * DEPTH * (self.tile + SLACK)
    }

    /// Ordered pairs of ranks, once for each queue.
    fn pairs(self) -> usize {
        (1 + self.channels) * self.rank_count * self.rank_count
    }

    fn pair(self, queue: Queue, from: usize, to: usize) -> usize {
        let queue = match queue {
            Queue::Messages => 0,
            Queue::Collectives(channel) => 1 + usize::from(channel),
        };
        assert!(queue <= self.channels && from < self.rank_count && to < self.rank_count);
        (queue * self.rank_count + from) * self.rank_count + to
    }
}

impl Segment {
    /// For the threads of one process, with messages of up to `tile` bytes.
    pub fn private(ranks: Vec<Rank>, tile: usize, channels: usize) -> io::Result<Self> {
        let layout = Layout { rank_count: ranks.len(), tile, channels };
        let map = MmapOptions::new().len(layout.bytes()).no_reserve_swap().map_anon()?.into();
        Ok(Self { map, ranks, layout, interprocess: None })
    }

    /// For the ranks of one host, each with its process. `own` is a rank of this process.
    pub fn shared(
        file: FileHandle,
        ranks: Vec<(Rank, impl Into<Owner>)>,
        own: Rank,
        tile: usize,
        channels: usize,
        answer_limit: Duration,
    ) -> io::Result<Self> {
        let (ranks, processes): (Vec<_>, Vec<_>) =
            ranks.into_iter().map(|(rank, process)| (rank, process.into())).unzip();
        let layout = Layout { rank_count: ranks.len(), tile, channels };
        let file = MemoryFile::open(file, Heap::file_bytes(layout.rank_count), answer_limit)?;
        let map = file.map(0, layout.bytes())?;
        let position = ranks.binary_search(&own).expect("the rank is on its host");
        let (heap, own) = (Heap::new(file, position), processes[position]);
        Ok(Self { map, ranks, layout, interprocess: Some(Interprocess { heap, processes, own }) })
    }

    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    pub fn heap(&self) -> Option<&Heap> {
        self.interprocess.as_ref().map(|shared| &shared.heap)
    }

    /// Tells the others that `rank` will send nothing more, and that they must not touch its
    /// memory.
    pub fn close(&self, rank: Rank) {
        let position = self.ranks.binary_search(&rank).expect("the rank is in the segment");
        self.rank_state(position).closed.raise();
    }
}

impl Primitives for Segment {
    type Word = AtomicU32;
    type Body = UnsafeCell<Body>;
}

impl LinkMemory for Segment {
    type PeerMapping = PeerMapping;

    fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    #[inline]
    fn rank_state(&self, position: usize) -> &RankState<Self> {
        assert!(position < self.layout.rank_count);
        // SAFETY: within the map and aligned; the state is atomics, for which any bytes are valid.
        unsafe { &*self.map.as_ptr().cast::<RankState<Self>>().add(position) }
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
        (index < self.tiles_per_rank() && skew < SLACK && bytes <= self.layout.tile).then(|| {
            let index = self.layout.pair(queue, owner, 0) * DEPTH + index;
            self.map
                .as_mut_ptr()
                .wrapping_add(self.layout.tiles() + index * (self.layout.tile + SLACK) + skew)
        })
    }

    #[inline]
    fn is_between_processes(&self) -> bool {
        self.interprocess.is_some()
    }

    fn has_exited(&self, position: usize) -> Option<bool> {
        let Some(Interprocess { processes, own, .. }) = &self.interprocess else {
            return Some(false);
        };
        processes[position].pid_for(*own).map(system::has_exited)
    }

    #[inline]
    fn export(&self, place: *const u8, bytes: usize) -> Option<u64> {
        match self.heap() {
            Some(heap) => heap.locate(place, bytes),
            None => Some(place.expose_provenance() as u64),
        }
    }

    #[inline]
    fn import(
        &self,
        mapping: &mut PeerMapping,
        exported: [u64; 2],
        bytes: usize,
    ) -> io::Result<[*mut u8; 2]> {
        match self.heap() {
            Some(heap) => mapping.import(heap, self.ranks.len(), exported, bytes),
            // Only threads of this process can write to a segment without a heap.
            None => {
                Ok(exported.map(|address| std::ptr::with_exposed_provenance_mut(address as usize)))
            }
        }
    }

    unsafe fn detach(&self, position: usize, lent: *mut [u8]) {
        let Some(Interprocess { heap, processes, .. }) = &self.interprocess else { return };
        // Detaching makes whole pages private, and other ranks of this process may have lent parts
        // of them.
        for sibling in (0..processes.len()).filter(|&it| processes[it] == processes[position]) {
            self.rank_state(sibling).closed.raise();
        }
        // SAFETY: the caller promises the same.
        unsafe { heap.detach(lent) }
    }
}
