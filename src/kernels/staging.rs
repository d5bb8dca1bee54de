//! Copies data for another core to read, with ordinary or with streaming (non-temporal) stores.
//!
//! Between cores that share a cache, ordinary stores are fastest. Between others, each store must
//! first take its cache line back from the last reader, and streaming to memory is up to three
//! times as fast (measured on an AMD EPYC, Zen 3). Threads migrate, and a virtual machine hides
//! which cores share a cache, so both methods are timed as they are used.

use std::time::Instant;

/// A shorter copy is over too soon to be timed.
pub(crate) const SMALLEST_STAGED: usize = 8 << 10;
/// One copy in this many tries the method that seems slower.
const TRIAL_PERIOD: u32 = 64;
/// Streaming must take less than this share of the time, since it also slows the reader down.
const MARGIN: f32 = 0.75;

#[derive(Default)]
pub(crate) struct Stager {
    copies: u32,
    /// Seconds per byte: with ordinary stores, and with streaming stores.
    costs: [f32; 2],
}

impl Stager {
    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    pub unsafe fn copy(&mut self, source: *const u8, destination: *mut u8, bytes: usize) {
        let (streams, start) = (self.next_streams(), Instant::now());
        // SAFETY: both ask for what the caller promises.
        unsafe {
            match streams {
                true => stream(source, destination, bytes),
                false => std::ptr::copy_nonoverlapping(source, destination, bytes),
            }
        }
        self.learn(streams, start.elapsed().as_secs_f32() / bytes as f32);
    }

    fn next_streams(&mut self) -> bool {
        self.copies = self.copies.wrapping_add(1);
        (self.costs[1] < MARGIN * self.costs[0]) != self.copies.is_multiple_of(TRIAL_PERIOD)
    }

    fn learn(&mut self, streamed: bool, cost: f32) {
        let known = &mut self.costs[usize::from(streamed)];
        // An interrupt or a page fault can make one copy slow, but nothing makes one fast by chance.
        *known = if *known == 0.0 { cost } else { cost.min(1.25 * *known) };
    }
}

/// As [`std::ptr::copy_nonoverlapping`], without loading the destination into a cache.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(source: *const u8, destination: *mut u8, bytes: usize) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
    let head = destination.align_offset(64).min(bytes);
    let tail = head + (bytes - head) / 64 * 64;
    // SAFETY: the three parts cover `bytes` once, and the middle one is aligned. Every x86-64
    // processor has the instructions. The fence orders these stores before the one that announces
    // them.
    unsafe {
        destination.copy_from_nonoverlapping(source, head);
        destination.add(tail).copy_from_nonoverlapping(source.add(tail), bytes - tail);
        for at in (head..tail).step_by(64) {
            let line = source.add(at).cast::<[__m128i; 4]>().read_unaligned();
            for (index, part) in line.into_iter().enumerate() {
                _mm_stream_si128(destination.add(at).cast::<__m128i>().add(index), part);
            }
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
use std::ptr::copy_nonoverlapping as stream;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_exactly_its_bytes_at_any_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (offset, bytes) in (0..64).flat_map(|at| (0..255).map(move |bytes| (at, bytes))) {
            let (mut found, mut expected) = ([0; 384], [0; 384]);
            expected[offset..][..bytes].copy_from_slice(&source[..bytes]);
            // SAFETY: both are long enough.
            unsafe { stream(source.as_ptr(), found[offset..].as_mut_ptr(), bytes) };
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn the_faster_way_is_found_again_after_each_change() {
        let mut stager = Stager::default();
        for (costs, is_faster) in [([1.0, 2.0], false), ([6.0, 2.0], true), ([1.0, 2.0], false)] {
            let mut streams = || {
                let streams = stager.next_streams();
                stager.learn(streams, costs[usize::from(streams)]);
                streams
            };
            let ways = Vec::from_iter((0..3 * TRIAL_PERIOD).map(|_| streams()));
            let last_period = &ways[2 * TRIAL_PERIOD as usize..];
            assert_eq!(last_period.iter().filter(|&&way| way != is_faster).count(), 1);
        }
    }
}
