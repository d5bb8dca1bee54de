//! The memory behind a buffer that a user has asked to share.

use std::io;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

use super::heap::GRANULE;
use super::segment::Segment;

/// Zeroed, page-aligned memory: on a host's heap, or private where no other process could use it.
pub(crate) struct Allocation {
    map: MmapRaw,
    host: Option<Arc<Segment>>,
    /// A forked child maps the same pages, and must not free them.
    process: u32,
}

impl Allocation {
    pub fn new(host: Option<&Arc<Segment>>, bytes: usize) -> io::Result<Self> {
        let bytes =
            bytes.max(1).checked_next_multiple_of(GRANULE).ok_or(io::ErrorKind::OutOfMemory)?;
        let map = match host.and_then(|segment| segment.heap()) {
            Some(heap) => heap.allocate(bytes)?,
            None => MmapMut::map_anon(bytes)?.into(),
        };
        Ok(Self { map, host: host.cloned(), process: std::process::id() })
    }

    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(heap) = self.host.as_ref().and_then(|segment| segment.heap())
            && self.process == std::process::id()
        {
            heap.free(&self.map);
        }
    }
}
