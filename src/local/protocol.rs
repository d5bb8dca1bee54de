//! Every atomic operation of the link. Each is generic over the word, so that loom can model it.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

pub trait Word {
    fn get(&self, order: Ordering) -> u32;
    fn set(&self, value: u32, order: Ordering);
    fn fence(order: Ordering);
    fn yield_now();
}

macro_rules! word {
    ($library:ident) => {
        impl Word for $library::sync::atomic::AtomicU32 {
            #[inline(always)]
            fn get(&self, order: Ordering) -> u32 {
                self.load(order)
            }

            #[inline(always)]
            fn set(&self, value: u32, order: Ordering) {
                self.store(value, order);
            }

            #[inline(always)]
            fn fence(order: Ordering) {
                $library::sync::atomic::fence(order);
            }

            fn yield_now() {
                $library::thread::yield_now();
            }
        }
    };
}

word!(std);
#[cfg(test)]
word!(loom);

/// A count that hands memory from one side to the other: a cell's stamp from the sender to the
/// receiver, and a ring's count of releases back.
#[derive(Default)]
#[repr(transparent)]
pub struct Sequence<W>(W);

impl<W: Word> Sequence<W> {
    /// Call this after the last access to the memory that is handed over.
    #[inline(always)]
    pub fn publish(&self, count: u32) {
        self.0.set(count, Release);
    }

    /// Call this before the first access to that memory.
    #[inline(always)]
    pub fn observe(&self) -> u32 {
        self.0.get(Acquire)
    }
}

/// Raised once a rank has failed or left. Peers must then not touch its own memory.
#[derive(Default)]
#[repr(transparent)]
pub struct Closed<W>(W);

/// Raised while a receiver touches the sender's own memory.
#[derive(Default)]
#[repr(transparent)]
pub struct Borrowing<W>(W);

impl<W: Word> Closed<W> {
    /// The owner may reuse its memory once it has seen [`Borrowing::is_active`] false after this.
    pub fn raise(&self) {
        self.0.set(1, Release);
        W::fence(SeqCst);
    }

    pub fn is_raised(&self) -> bool {
        self.0.get(Acquire) != 0
    }

    /// If false, the reads before this call saw nothing that the owner wrote after raising the
    /// flag.
    #[inline]
    pub fn is_raised_after_reads(&self) -> bool {
        W::fence(Acquire);
        self.is_raised()
    }

    /// If false, the owner also sees the writes before this call, whenever it raises the flag.
    #[inline]
    pub fn is_raised_after_writes(&self) -> bool {
        W::fence(SeqCst);
        self.is_raised()
    }
}

impl<W: Word> Borrowing<W> {
    /// Whether the memory may be touched, until [`end`](Self::end). Either this sees that the
    /// lender has closed, or the lender sees this.
    #[inline]
    pub fn begin(&self, lender: &Closed<W>) -> bool {
        self.0.set(1, Relaxed);
        let is_refused = lender.is_raised_after_writes();
        if is_refused {
            self.end();
        }
        !is_refused
    }

    #[inline]
    pub fn end(&self) {
        self.0.set(0, Release);
    }

    pub fn is_active(&self) -> bool {
        self.0.get(Acquire) != 0
    }

    pub fn await_end(&self) {
        while self.is_active() {
            W::yield_now();
        }
    }
}
