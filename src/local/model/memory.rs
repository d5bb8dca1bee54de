//! Memory for the real link, in which loom sees every access. A payload is one number.

use std::cell::UnsafeCell;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU32;

use crate::link::{DEPTH, Queue};
use crate::local::memory::LinkMemory;
use crate::local::ring::{Body, BodyCell, Cell, Primitives, RankState, Ring};
use crate::rank::Rank;

const BUFFERS: usize = 4;

/// Plain memory: loom fails an interleaving in which two accesses to it race.
pub struct Tracked<T> {
    value: UnsafeCell<T>,
    accesses: loom::cell::UnsafeCell<()>,
}

impl<T> Tracked<T> {
    fn new(value: T) -> Self {
        Self { value: value.into(), accesses: loom::cell::UnsafeCell::new(()) }
    }

    fn start(&self) -> *mut u8 {
        self.value.get().cast()
    }

    fn holds(&self, place: *const u8) -> bool {
        place.addr().wrapping_sub(self.start().addr()) < size_of::<T>()
    }
}

impl BodyCell for Tracked<Body> {
    fn for_reading(&self) -> *const Body {
        self.accesses.with(|_| self.value.get())
    }

    fn for_writing(&self) -> *mut Body {
        self.accesses.with_mut(|_| self.value.get())
    }
}

/// A caller's memory.
struct CallerBuffer {
    private: Tracked<u32>,
    /// What other processes reach. They may race with the owner, so this is an atomic.
    in_file: AtomicU32,
    /// Whether the owner's address still maps the file.
    is_shared: AtomicBool,
}

impl CallerBuffer {
    fn place_in_file(&self) -> *mut u8 {
        std::ptr::from_ref(&self.in_file).cast_mut().cast()
    }
}

pub struct Model {
    ranks: Vec<Rank>,
    is_between_processes: bool,
    rank_states: Vec<RankState<Self>>,
    rings: Vec<Ring<Self>>,
    tiles: Vec<Tracked<u32>>,
    buffers: Vec<CallerBuffer>,
}

// SAFETY: loom runs one thread at a time, and checks every access.
unsafe impl Sync for Model {}

impl Model {
    pub fn new(size: usize, is_between_processes: bool) -> Self {
        let cell = |_| {
            // SAFETY: a body is plain numbers.
            let body = Tracked::new(unsafe { std::mem::zeroed() });
            Cell { stamp: Default::default(), body }
        };
        let ring = |_| Ring {
            cells: std::array::from_fn(cell),
            released: Default::default(),
            borrowing: Default::default(),
        };
        let rank_state = |_| RankState { wakeup: Default::default(), closed: Default::default() };
        let buffer = |_| CallerBuffer {
            private: Tracked::new(0),
            in_file: AtomicU32::new(0),
            is_shared: is_between_processes.into(),
        };
        Self {
            ranks: Rank::all(size).collect(),
            is_between_processes,
            rank_states: (0..size).map(rank_state).collect(),
            rings: (0..size * size).map(ring).collect(),
            tiles: (0..size * size * DEPTH).map(|_| Tracked::new(0)).collect(),
            buffers: (0..BUFFERS).map(buffer).collect(),
        }
    }

    /// The owner's address of a buffer.
    pub fn buffer(&self, index: usize) -> *mut u8 {
        self.buffers[index].private.start()
    }

    pub fn read(&self, place: *const u8) -> u32 {
        match self.in_file(place) {
            Some(atomic) => atomic.load(Relaxed),
            // SAFETY: `accesses` has found the place within the model.
            None => self.accesses(place).with(|_| unsafe { place.cast::<u32>().read_unaligned() }),
        }
    }

    pub fn write(&self, place: *mut u8, value: u32) {
        match self.in_file(place) {
            Some(atomic) => atomic.store(value, Relaxed),
            // SAFETY: `accesses` has found the place within the model.
            None => self.accesses(place).with_mut(|_| unsafe { place.cast::<u32>().write(value) }),
        }
    }

    fn in_file(&self, place: *const u8) -> Option<&AtomicU32> {
        let leads_to_file = |buffer: &&CallerBuffer| {
            place == buffer.place_in_file()
                || buffer.private.holds(place) && buffer.is_shared.load(Relaxed)
        };
        self.buffers.iter().find(leads_to_file).map(|buffer| &buffer.in_file)
    }

    fn accesses(&self, place: *const u8) -> &loom::cell::UnsafeCell<()> {
        let mut numbers = self.tiles.iter().chain(self.buffers.iter().map(|it| &it.private));
        if let Some(number) = numbers.find(|number| number.holds(place)) {
            return &number.accesses;
        }
        let mut bodies = self.rings.iter().flat_map(|ring| &ring.cells).map(|cell| &cell.body);
        &bodies.find(|body| body.holds(place)).expect("the place is in the model").accesses
    }
}

impl Primitives for Model {
    type Word = AtomicU32;
    type Body = Tracked<Body>;
}

impl LinkMemory for Model {
    type PeerMapping = ();

    fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    fn rank_state(&self, position: usize) -> &RankState<Self> {
        &self.rank_states[position]
    }

    fn ring(&self, _: Queue, from: usize, to: usize) -> &Ring<Self> {
        &self.rings[from * self.ranks.len() + to]
    }

    fn tile(&self, _: Queue, owner: usize, index: usize, _: usize, _: usize) -> Option<*mut u8> {
        Some(self.tiles[owner * self.tiles_per_rank() + index].start())
    }

    fn is_between_processes(&self) -> bool {
        self.is_between_processes
    }

    fn has_exited(&self, _: usize) -> Option<bool> {
        Some(false)
    }

    fn export(&self, place: *const u8, _: usize) -> Option<u64> {
        self.buffers.iter().position(|buffer| buffer.private.holds(place)).map(|index| index as u64)
    }

    fn import(&self, (): &mut (), exported: [u64; 2], _: usize) -> io::Result<[*mut u8; 2]> {
        let buffers = exported.map(|index| &self.buffers[index as usize]);
        Ok(match self.is_between_processes {
            true => buffers.map(CallerBuffer::place_in_file),
            false => buffers.map(|buffer| buffer.private.start()),
        })
    }

    unsafe fn detach(&self, _: usize, lent: *mut [u8]) {
        let place = lent.cast();
        let value = self.read(place);
        let index = self.export(place, lent.len()).expect("it has been lent");
        self.buffers[index as usize].is_shared.store(false, Relaxed);
        self.write(place, value);
    }
}
