//! The sizes of a plan's messages and chunks.

use crate::link::{DEPTH, largest_message};
use crate::strategies::{Plan, Protocol, Topology, WINDOW};

/// Chunks start on cache lines, and so on whole elements.
pub const ALIGNMENT: usize = 64;

/// A step's chunks go in this many messages at most.
const TILES: usize = 2;
const _: () = assert!(TILES * WINDOW <= DEPTH / 2, "links keep the other half for batching");
const LARGEST_SCRATCH: usize = 16 << 20;

/// How finely data is cut. The same on every rank.
#[derive(Clone, Copy)]
pub struct Geometry {
    /// The bytes in one message.
    pub tile: usize,
    /// The most bytes of one chunk in a round.
    pub chunk: usize,
}

impl Geometry {
    /// The tile for a call of `bytes`, unless a tuning table has another.
    pub fn usual_tile(topology: &Topology, protocol: Protocol, bytes: usize) -> usize {
        // Measured on 2-core AMD EPYCs (Zen 3 and 5). Staged tiles must stay in L2. On a network,
        // long ones cover the round trip, which takes no time to speak of within a machine.
        match (topology.hosts().len(), protocol) {
            (1, Protocol::Packets) => 192,
            (_, Protocol::Packets) => 8 << 10,
            (1, _) if topology.is_one_process() => 256 << 10,
            (1, _) => 128 << 10,
            // With its envelope, this fills one or two of loopback's packets.
            _ if topology.is_one_machine() && bytes <= 4 << 20 => 60 << 10,
            _ if topology.is_one_machine() => 120 << 10,
            _ => 512 << 10,
        }
    }

    pub fn new(topology: &Topology, plan: &Plan, tile: usize) -> Self {
        let most =
            largest_message(topology.size()).min(LARGEST_SCRATCH / TILES / plan.scratch.max(1));
        let least = (plan.widest * ALIGNMENT).div_ceil(TILES).next_multiple_of(ALIGNMENT);
        let tile = (tile.min(most) / ALIGNMENT * ALIGNMENT).max(least);
        Self { tile, chunk: TILES * tile / plan.widest / ALIGNMENT * ALIGNMENT }
    }

    /// The most bytes that a step moves in one round.
    pub fn step(self) -> usize {
        TILES * self.tile
    }
}
