//! Buffers that users allocate in shared memory, which other processes use without a copy.
//!
//! The host's memory file has one stripe for the segment, then one for each rank. A process
//! allocates in the stripe of its first rank, and maps as much of the others' as it has needed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{MmapMut, MmapRaw};
use parking_lot::RwLock;

use super::MemoryFile;

const STRIPE: u64 = 1 << 40;
/// A multiple of every page size in use.
pub(super) const GRANULE: usize = 64 << 10;
const SMALLEST_PAGE: usize = 4 << 10;

pub(crate) struct Heap {
    file: MemoryFile,
    stripe: u64,
    is_used: AtomicBool,
    table: RwLock<Allocations>,
}

#[derive(Default)]
struct Allocations {
    by_address: BTreeMap<usize, FileRange>,
    /// The length of the range that is taken at each file offset.
    by_offset: BTreeMap<u64, usize>,
}

/// Where an allocation lies in the file.
struct FileRange {
    offset: u64,
    bytes: usize,
    /// The granules that are mapped privately, since another process may still write to the file.
    detached: BTreeSet<usize>,
}

impl Heap {
    pub(super) fn file_bytes(rank_count: usize) -> u64 {
        (rank_count as u64 + 1) * STRIPE
    }

    pub(super) fn new(file: MemoryFile, position: usize) -> Self {
        let stripe = (position as u64 + 1) * STRIPE;
        Self { file, stripe, is_used: AtomicBool::new(false), table: RwLock::default() }
    }

    /// The file offset of this memory, if it lies within one allocation.
    #[inline]
    pub(super) fn locate(&self, start: *const u8, bytes: usize) -> Option<u64> {
        if !self.is_used.load(Ordering::Relaxed) {
            return None;
        }
        let table = self.table.read();
        let (address, range) = table.by_address.range(..=start.addr()).next_back()?;
        let within = start.addr() - address;
        (within + bytes <= range.bytes).then_some(range.offset + within as u64)
    }

    /// Puts `lent` out of other processes' reach, at the same address and with the same values.
    /// Other threads may go on using the rest of its pages.
    ///
    /// # Safety
    ///
    /// `lent` lies within one allocation, and no other thread of this process is using it.
    pub(super) unsafe fn detach(&self, lent: *mut [u8]) {
        if lent.is_empty() {
            return;
        }
        let mut table = self.table.write();
        let before = table.by_address.range_mut(..=lent.addr()).next_back();
        let (address, range) = before.expect("the memory lies in an allocation");
        let start = lent.addr() - address;
        let (base, end) = (lent.cast::<u8>().wrapping_sub(start), start + lent.len());

        for granule in start / GRANULE..end.div_ceil(GRANULE) {
            // A second mapping would discard the pages that have been copied.
            if range.detached.insert(granule) {
                let at = granule * GRANULE;
                let offset = range.offset + at as u64;
                // SAFETY: the granule is part of the allocation, and maps the file at that offset.
                let mapped = unsafe { self.file.map_privately(base.add(at), offset, GRANULE) };
                if let Err(error) = mapped {
                    // The buffer may be unmapped now, so it must not go back to its owner.
                    eprintln!("burn-ccl: cannot take back memory lent to a process: {error}");
                    std::process::abort();
                }
            }
        }
        // A private page shows changes to the file until it is first written, so force the copy
        // now.
        for page in start / SMALLEST_PAGE..end.div_ceil(SMALLEST_PAGE) {
            let byte = base.wrapping_add(start.max(page * SMALLEST_PAGE));
            // SAFETY: the byte is one of `lent`.
            unsafe { byte.write_volatile(byte.read_volatile()) };
        }
    }

    pub(super) fn allocate(&self, bytes: usize) -> io::Result<MmapRaw> {
        let mut table = self.table.write();
        let mut offset = self.stripe;
        for (&taken, &length) in &table.by_offset {
            if taken - offset >= bytes as u64 {
                break;
            }
            offset = taken + length as u64;
        }
        if bytes as u64 > self.stripe + STRIPE - offset {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        // The kernel's overcommit check refuses an absurd size for private memory, but not for a
        // file.
        drop(MmapMut::map_anon(bytes)?);
        let map = self.file.map(offset, bytes)?;
        self.file.commit(offset, bytes)?;
        let range = FileRange { offset, bytes, detached: BTreeSet::new() };
        table.by_address.insert(map.as_ptr().addr(), range);
        table.by_offset.insert(offset, bytes);
        self.is_used.store(true, Ordering::Relaxed);
        Ok(map)
    }

    pub(super) fn free(&self, map: &MmapRaw) {
        let mut table = self.table.write();
        let Some(range) = table.by_address.remove(&map.as_ptr().addr()) else { return };
        let is_zeroed = self.file.discard(range.offset, range.bytes).is_ok();
        // A range is reused only if it is zeroed and no other process may still write to it.
        if is_zeroed && range.detached.is_empty() {
            table.by_offset.remove(&range.offset);
        }
    }
}

/// One link's view of one peer's stripe.
#[derive(Default)]
pub(crate) struct PeerMapping(Option<(u64, MmapRaw)>);

impl PeerMapping {
    /// The addresses of `bytes` at two file offsets that a peer has exported. Addresses from
    /// earlier calls become invalid.
    pub(super) fn import(
        &mut self,
        heap: &Heap,
        rank_count: usize,
        offsets: [u64; 2],
        bytes: usize,
    ) -> io::Result<[*mut u8; 2]> {
        let (low, high) = (offsets[0].min(offsets[1]), offsets[0].max(offsets[1]));
        let stripe = low / STRIPE * STRIPE;
        let end = (high - stripe).saturating_add(bytes as u64);
        if stripe == 0 || stripe >= Heap::file_bytes(rank_count) || end > STRIPE {
            return Err(io::Error::other("it named memory outside the shared heap"));
        }
        let map = match &mut self.0 {
            Some((start, map)) if *start == stripe && end <= map.len() as u64 => map,
            mapping => {
                let length = usize::try_from(end.next_power_of_two()).map_err(io::Error::other)?;
                &mut mapping.insert((stripe, heap.file.map(stripe, length)?)).1
            }
        };
        Ok(offsets.map(|offset| map.as_mut_ptr().wrapping_add((offset - stripe) as usize)))
    }
}
