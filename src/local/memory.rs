//! What the link needs of the memory under it. That is a [`Segment`](super::Segment), or in tests a
//! model whose every access loom sees.

use std::io;

use super::ring::{Primitives, RankState, Ring};
use crate::link::{DEPTH, Queue};
use crate::rank::Rank;

pub(crate) trait LinkMemory: Primitives + Send + Sync + Sized {
    /// What a link keeps in order to reach one peer's own memory.
    type PeerMapping: Default + Send;

    /// In rising order. A rank's position here is its seat.
    fn ranks(&self) -> &[Rank];

    fn rank_state(&self, position: usize) -> &RankState<Self>;

    fn ring(&self, queue: Queue, from: usize, to: usize) -> &Ring<Self>;

    /// How many tiles each seat has for each queue: [`DEPTH`] for every peer.
    fn tiles_per_rank(&self) -> usize {
        self.ranks().len() * DEPTH
    }

    /// The place `skew` bytes into a tile of `owner`, if there is one with room for `bytes`.
    fn tile(
        &self,
        queue: Queue,
        owner: usize,
        index: usize,
        skew: usize,
        bytes: usize,
    ) -> Option<*mut u8>;

    fn is_between_processes(&self) -> bool;

    fn has_exited(&self, position: usize) -> bool;

    /// What peers call this place in the caller's memory, if they can reach it.
    fn export(&self, place: *const u8, bytes: usize) -> Option<u64>;

    /// The addresses of two places that a peer has named. Earlier ones become invalid.
    fn import(
        &self,
        mapping: &mut Self::PeerMapping,
        exported: [u64; 2],
        bytes: usize,
    ) -> io::Result<[*mut u8; 2]>;

    /// Keeps all later writes of other processes out of memory that `position` has lent.
    ///
    /// # Safety
    ///
    /// `lent` has a [`export`](Self::export), and no other thread of this process is using it.
    unsafe fn detach(&self, position: usize, lent: *mut [u8]);
}
