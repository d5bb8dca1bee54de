//! Every atomic operation of the link. Each is generic over the word, so that loom can model it.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

pub trait Word {
    fn get(&self, order: Ordering) -> u32;
    fn set(&self, value: u32, order: Ordering);
    fn fence();
}

macro_rules! word {
    ($atomic:ident) => {
        impl Word for $atomic::sync::atomic::AtomicU32 {
            #[inline(always)]
            fn get(&self, order: Ordering) -> u32 {
                self.load(order)
            }

            #[inline(always)]
            fn set(&self, value: u32, order: Ordering) {
                self.store(value, order);
            }

            #[inline(always)]
            fn fence() {
                $atomic::sync::atomic::fence(SeqCst);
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
pub struct Turn<W>(W);

impl<W: Word> Turn<W> {
    /// After the last access to the memory.
    #[inline(always)]
    pub fn pass(&self, count: u32) {
        self.0.set(count, Release);
    }

    /// Before the first.
    #[inline(always)]
    pub fn seen(&self) -> u32 {
        self.0.get(Acquire)
    }
}

/// Raised once a rank has failed or left. Its own memory is then out of bounds.
#[derive(Default)]
#[repr(transparent)]
pub struct Closed<W>(W);

/// Raised while a receiver touches the sender's own memory.
#[derive(Default)]
#[repr(transparent)]
pub struct Borrowing<W>(W);

impl<W: Word> Closed<W> {
    /// The memory is its owner's again once [`Borrowing::is_active`] has then been seen false.
    pub fn raise(&self) {
        self.0.set(1, Release);
        W::fence();
    }

    pub fn is_raised(&self) -> bool {
        self.0.get(Acquire) != 0
    }
}

impl<W: Word> Borrowing<W> {
    /// Whether the memory may be touched. Either this sees that the lender has closed, or the
    /// lender sees this. [`end`](Self::end) must follow in both cases.
    #[inline]
    pub fn begin(&self, lender: &Closed<W>) -> bool {
        self.0.set(1, Relaxed);
        W::fence();
        !lender.is_raised()
    }

    #[inline]
    pub fn end(&self) {
        self.0.set(0, Release);
    }

    pub fn is_active(&self) -> bool {
        self.0.get(Acquire) != 0
    }
}

/// loom runs every interleaving, and fails one in which two accesses to a cell race.
#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU32;
    use loom::thread;

    use super::*;

    #[derive(Default)]
    struct Memory(UnsafeCell<u32>);

    // SAFETY: loom checks every access.
    unsafe impl Sync for Memory {}

    impl Memory {
        fn replace(&self, value: u32) -> u32 {
            // SAFETY: loom checks every access.
            self.0.with_mut(|memory| unsafe { memory.replace(value) })
        }
    }

    fn wait(until: impl Fn() -> bool) {
        while !until() {
            thread::yield_now();
        }
    }

    #[test]
    fn a_ring_hands_over_each_cell_and_gets_it_back() {
        const CELLS: u32 = 2;
        loom::model(|| {
            let ring =
                Arc::<([(Turn<AtomicU32>, Memory); CELLS as usize], Turn<AtomicU32>)>::default();
            let theirs = ring.clone();
            let sender = thread::spawn(move || {
                for number in 0..=CELLS {
                    let (stamp, body) = &theirs.0[(number % CELLS) as usize];
                    wait(|| number - theirs.1.seen() < CELLS);
                    // The receiver has written its reply over the last loan.
                    assert_eq!(body.replace(10 + number), if number < CELLS { 0 } else { 20 });
                    stamp.pass(number + 1);
                }
            });
            for number in 0..=CELLS {
                let (stamp, body) = &ring.0[(number % CELLS) as usize];
                wait(|| stamp.seen() == number + 1);
                assert_eq!(body.replace(20 + number), 10 + number);
                ring.1.pass(number + 1);
            }
            sender.join().unwrap();
        });
    }

    #[test]
    fn a_revoked_loan_is_never_touched_again() {
        loom::model(|| {
            let loan = Arc::<(Closed<AtomicU32>, Borrowing<AtomicU32>, Memory)>::default();
            let theirs = loan.clone();
            let borrower = thread::spawn(move || {
                let (closed, borrowing, memory) = &*theirs;
                for _ in 0..2 {
                    if borrowing.begin(closed) {
                        assert_ne!(memory.replace(1), 9, "the memory has been freed");
                    }
                    borrowing.end();
                }
            });
            let (closed, borrowing, memory) = &*loan;
            closed.raise();
            wait(|| !borrowing.is_active());
            memory.replace(9);
            borrower.join().unwrap();
        });
    }
}
