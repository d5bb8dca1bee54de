//! What calls cost besides time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use burn_ccl::Counts;
use burn_ccl::ReduceOperation::{Mean, Sum};

use crate::harness::{ALL_LINKS, on_each};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn repeated_calls_on_slices_allocate_nothing() {
    for (links, size) in ALL_LINKS.into_iter().zip([2, 2, 2, 6]) {
        on_each(links, size, |comm| {
            let mut values = vec![1.0_f32; 1_200_000];
            let mut calls = || {
                let before = ALLOCATIONS.get();
                for length in [6, 6000, 1_200_000] {
                    comm.all_reduce(&mut values[..length], Mean).unwrap();
                    comm.reduce(&mut values[..length], Sum, 1).unwrap();
                    comm.broadcast(&mut values[..length], 0).unwrap();
                    comm.all_gather_slice(&mut values[..length], Counts::Even).unwrap();
                }
                comm.barrier().unwrap();
                ALLOCATIONS.get() - before
            };
            assert!(calls() > 0, "the first calls make their plans");
            // A rank that is kept waiting for 100 ms reports that, which does allocate.
            let counts = Vec::from_iter((0..10).map(|_| calls()));
            assert!(
                counts.iter().filter(|&&count| count == 0).count() > 5,
                "{links:?}: {counts:?}"
            );
        });
    }
}
