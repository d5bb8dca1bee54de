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
pub const SMALLEST_POOLED: usize = 128 << 10;
const MOST_BUFFERS: usize = 4;
const MOST_BYTES: usize = 128 << 20;

/// The one that came back last comes last.
type Pool = Mutex<VecDeque<MmapMut>>;

thread_local! {
    static POOL: Arc<Pool> = Arc::default();
}

/// Holds zeros, or an earlier result.
pub struct PooledBuffer {
    /// Until it is dropped.
    map: Option<MmapMut>,
    bytes: usize,
    pool: Weak<Pool>,
}

impl PooledBuffer {
    pub fn take(bytes: usize) -> io::Result<Self> {
        let pool = POOL.try_with(Arc::clone).unwrap_or_default();
        let fits = |map: &MmapMut| (bytes..=bytes.saturating_add(bytes / 4)).contains(&map.len());
        let mut buffers = pool.lock();
        let map = buffers.iter().rposition(fits).and_then(|at| buffers.remove(at));
        let map = map.map_or_else(|| fresh(bytes), Ok)?;
        Ok(Self { map: Some(map), bytes, pool: Arc::downgrade(&pool) })
    }
}

fn fresh(bytes: usize) -> io::Result<MmapMut> {
    let map = MmapMut::map_anon(bytes)?;
    // Only a hint: large pages take far fewer faults.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        let mut buffers = pool.lock();
        buffers.extend(self.map.take().filter(|map| map.len() <= MOST_BYTES));
        while buffers.len() > MOST_BUFFERS
            || buffers.iter().map(|map| map.len()).sum::<usize>() > MOST_BYTES
        {
            buffers.pop_front();
        }
    }
}

impl Deref for PooledBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.map.as_ref().map_or(&[], |map| &map[..self.bytes])
    }
}

impl DerefMut for PooledBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.map.as_mut().map_or(&mut [], |map| &mut map[..self.bytes])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_reused_only_once_dropped_and_little_is_kept() {
        let mut first = PooledBuffer::take(SMALLEST_POOLED).unwrap();
        first[0] = 7;
        assert_eq!(PooledBuffer::take(SMALLEST_POOLED).unwrap()[0], 0);
        drop(first);
        assert_eq!(PooledBuffer::take(SMALLEST_POOLED - 1).unwrap()[0], 7);

        let kept = |bytes| {
            drop(Vec::from_iter((0..9).map(|_| PooledBuffer::take(bytes).unwrap())));
            POOL.with(|pool| pool.lock().len())
        };
        assert_eq!(kept(SMALLEST_POOLED), MOST_BUFFERS);
        assert_eq!(kept(MOST_BYTES / 2), 2);
    }
}
