//! What the link needs of the memory under it. That is a [`Segment`](super::Segment), or in tests a
//! model whose every access loom sees.

use std::io;

use super::ring::{Primitives, RankState, Ring};
use crate::link::{DEPTH, Queue};
use crate::rank::Rank;

pub(crate) trait LinkMemory: Primitives + Send + Sync + Sized {
    /// What a link keeps in order to reach one peer's own memory.
    type PeerMapping: Default + Send;

    /// In rising order. The other methods take a rank by its position in this list.
    fn ranks(&self) -> &[Rank];

    fn rank_state(&self, position: usize) -> &RankState<Self>;

    fn ring(&self, queue: Queue, from: usize, to: usize) -> &Ring<Self>;

    /// How many tiles each rank has for each queue: [`DEPTH`] for every peer.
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

    /// `None` for a process in another PID namespace.
    fn has_exited(&self, position: usize) -> Option<bool>;

    /// The address or offset by which peers can reach `place` in the caller's memory, if they can.
    fn export(&self, place: *const u8, bytes: usize) -> Option<u64>;

    /// The local addresses of two places that a peer has exported. Addresses from earlier calls
    /// become invalid.
    fn import(
        &self,
        mapping: &mut Self::PeerMapping,
        exported: [u64; 2],
        bytes: usize,
    ) -> io::Result<[*mut u8; 2]>;

    /// Keeps all later writes of other processes out of memory that the rank at `position` has
    /// lent.
    ///
    /// # Safety
    ///
    /// `lent` has been [exported](Self::export), and no other thread of this process is using it.
    unsafe fn detach(&self, position: usize, lent: *mut [u8]);
}
