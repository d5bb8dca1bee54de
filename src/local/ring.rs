//! The state that both ends of a link share. Zeroed memory is its initial state.

use std::cell::UnsafeCell;

use crossbeam_utils::CachePadded;

use super::event_count::EventCount;
use super::protocol::{Borrowing, Closed, Sequence, Word};
use crate::link::{DEPTH, Envelope};

/// The largest payload that travels in its cell.
pub const INLINE: usize = 204;

/// The types that shared state is made of: those of `std`, or in tests those of loom.
pub trait Primitives {
    type Word: Word;
    type Body: BodyCell;
}

/// Holds the body of a cell, which its stamp guards.
pub trait BodyCell {
    fn for_reading(&self) -> *const Body;
    fn for_writing(&self) -> *mut Body;
}

impl BodyCell for UnsafeCell<Body> {
    #[inline(always)]
    fn for_reading(&self) -> *const Body {
        self.get()
    }

    #[inline(always)]
    fn for_writing(&self) -> *mut Body {
        self.get()
    }
}

/// The messages from one rank to another.
#[repr(C)]
pub struct Ring<P: Primitives> {
    pub cells: [Cell<P>; DEPTH],
    /// How many messages the receiver is done with.
    pub released: CachePadded<Sequence<P::Word>>,
    pub borrowing: CachePadded<Borrowing<P::Word>>,
}

/// One message. A payload of up to 12 bytes shares a cache line with the stamp.
#[repr(C, align(256))]
pub struct Cell<P: Primitives> {
    /// The message's number plus one, stored last.
    pub stamp: Sequence<P::Word>,
    pub body: P::Body,
}

#[repr(C)]
pub struct Body {
    pub header: CellHeader,
    /// The payload, or two numbers that say where it is.
    pub tail: [u8; INLINE],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct CellHeader {
    /// The kind in the low byte, and the count of releases above it.
    packed: u32,
    pub envelope: Envelope,
}

impl CellHeader {
    /// The count of releases wraps around here. A message is read in the round in which it is sent,
    /// and no plan has this many in a round, so a stale count is never mistaken for a new one.
    pub const COUNTS: u32 = 1 << 24;

    #[inline]
    pub fn new(kind: u8, released: u32, envelope: Envelope) -> Self {
        Self { packed: released << 8 | u32::from(kind), envelope }
    }

    /// The encoded kind of the message's [`Delivery`](super::delivery::Delivery).
    #[inline]
    pub fn kind(&self) -> u8 {
        self.packed as u8
    }

    /// How many messages the sender has released in the other direction, which spares the receiver
    /// a load of [`Ring::released`].
    #[inline]
    pub fn released(&self) -> u32 {
        self.packed >> 8
    }
}

/// What others need to know of a rank.
#[repr(C, align(256))]
pub struct RankState<P: Primitives> {
    pub wakeup: EventCount,
    pub closed: Closed<P::Word>,
}
