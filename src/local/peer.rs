//! What one end of a link knows of its traffic with one peer.

use std::collections::VecDeque;

use super::delivery::Delivery;
use crate::link::DEPTH;

/// A loan whose reply has not been read.
pub struct Loan {
    pub number: u32,
    pub delivery: Delivery,
    pub reply: *const u8,
}

/// Message numbers wrap around, so they are only ever subtracted.
pub struct PeerState<Mapping> {
    /// Among the ranks that share the memory.
    pub position: usize,
    pub sent: u32,
    /// How many of the messages sent the peer has released.
    pub released: u32,
    /// How each message in flight travels, indexed by its cell.
    pub deliveries: [Delivery; DEPTH],
    /// For each zero-copy message in flight, the caller's memory that the peer may write to.
    pub writable: [Option<*mut [u8]>; DEPTH],
    pub loans: VecDeque<Loan>,
    pub received: u32,
    /// The length of the message that has arrived.
    pub bytes: usize,
    pub is_borrowed: bool,
    pub is_loan: bool,
    /// Where the reply belongs, if the message being peeked at is a loan.
    pub reply: Option<*mut u8>,
    pub mapping: Mapping,
}

impl<Mapping: Default> PeerState<Mapping> {
    pub fn new(position: usize) -> Self {
        Self {
            position,
            sent: 0,
            released: 0,
            deliveries: [Delivery::Inline; DEPTH],
            writable: [None; DEPTH],
            loans: VecDeque::with_capacity(DEPTH),
            received: 0,
            bytes: 0,
            is_borrowed: false,
            is_loan: false,
            reply: None,
            mapping: Mapping::default(),
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        let is_recent = |number| self.sent.wrapping_sub(number) < DEPTH as u32;
        is_recent(self.released) && self.loans.front().is_none_or(|loan| is_recent(loan.number))
    }

    #[inline]
    pub fn has_released(&self, number: u32) -> bool {
        self.released.wrapping_sub(number) as i32 > 0
    }

    /// The cells of the messages in flight that point at the caller's memory.
    pub fn zero_copy_cells(&self) -> impl Iterator<Item = usize> {
        let in_flight = 0..self.sent.wrapping_sub(self.released);
        let cells = in_flight.map(|age| self.released.wrapping_add(age) as usize % DEPTH);
        cells.filter(|&cell| matches!(self.deliveries[cell], Delivery::ZeroCopy(_)))
    }
}
