//! Memory for large results, which comes back when its tensor is dropped.
//!
//! Fresh pages cost several times what a collective takes to fill them, and the allocator returns
//! large blocks to the system. So each thread keeps its last few.

use std::collections::VecDeque;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use memmap2::MmapMut;
use parking_lot::Mutex;

/// The allocator reuses smaller blocks itself.
pub const SMALLEST_SPARE: usize = 128 << 10;
const MOST_SPARES: usize = 4;
const MOST_BYTES: usize = 128 << 20;

/// The one that came back last comes last.
type Shelf = Mutex<VecDeque<MmapMut>>;

thread_local! {
    static SHELF: Arc<Shelf> = Arc::default();
}

/// Holds zeros, or an earlier result.
pub struct Spare {
    /// Until it is dropped.
    map: Option<MmapMut>,
    bytes: usize,
    home: Weak<Shelf>,
}

impl Spare {
    pub fn take(bytes: usize) -> io::Result<Self> {
        let shelf = SHELF.try_with(Arc::clone).unwrap_or_default();
        let fits = |map: &MmapMut| (bytes..=bytes.saturating_add(bytes / 4)).contains(&map.len());
        let mut spares = shelf.lock();
        let map = spares.iter().rposition(fits).and_then(|at| spares.remove(at));
        let map = map.map_or_else(|| fresh(bytes), Ok)?;
        Ok(Self { map: Some(map), bytes, home: Arc::downgrade(&shelf) })
    }
}

fn fresh(bytes: usize) -> io::Result<MmapMut> {
    let map = MmapMut::map_anon(bytes)?;
    // Only a wish: large pages take far fewer faults.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

impl Drop for Spare {
    fn drop(&mut self) {
        let Some(shelf) = self.home.upgrade() else { return };
        let mut spares = shelf.lock();
        spares.extend(self.map.take().filter(|map| map.len() <= MOST_BYTES));
        while spares.len() > MOST_SPARES
            || spares.iter().map(|map| map.len()).sum::<usize>() > MOST_BYTES
        {
            spares.pop_front();
        }
    }
}

impl Deref for Spare {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.map.as_ref().map_or(&[], |map| &map[..self.bytes])
    }
}

impl DerefMut for Spare {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.map.as_mut().map_or(&mut [], |map| &mut map[..self.bytes])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_reused_only_once_dropped_and_little_is_kept() {
        let mut first = Spare::take(SMALLEST_SPARE).unwrap();
        first[0] = 7;
        assert_eq!(Spare::take(SMALLEST_SPARE).unwrap()[0], 0);
        drop(first);
        assert_eq!(Spare::take(SMALLEST_SPARE - 1).unwrap()[0], 7);

        let kept = |bytes| {
            drop(Vec::from_iter((0..9).map(|_| Spare::take(bytes).unwrap())));
            SHELF.with(|shelf| shelf.lock().len())
        };
        assert_eq!(kept(SMALLEST_SPARE), MOST_SPARES);
        assert_eq!(kept(MOST_BYTES / 2), 2);
    }
}
