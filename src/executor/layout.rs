//! Which bytes of the caller's buffers a chunk stands for in each round.

use std::ops::Range;

use super::program::Program;
use crate::link::{DEPTH, largest_message};
use crate::strategies::{Operand, Plan, Protocol, Span, Topology, WINDOW};

/// Chunks start on cache lines, and so on whole elements.
const ALIGNMENT: usize = 64;

/// A step's chunks go in this many messages at most.
const TILES: usize = 2;
const _: () = assert!(TILES * WINDOW <= DEPTH / 2, "links keep the other half for batching");
const SHORTEST_STRIPE: usize = 32 << 10;
const LARGEST_SCRATCH: usize = 16 << 20;

/// How finely data is cut. The same on every rank.
#[derive(Clone, Copy)]
pub struct Geometry {
    /// The bytes in one message.
    tile: usize,
    /// The most bytes of one chunk in a round.
    chunk: usize,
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

/// How a call's buffers divide into a plan's chunks.
#[derive(Clone, Copy)]
pub(crate) enum Cut<'a> {
    /// Input and output are this many bytes, which the chunks share evenly.
    Whole(usize),
    /// Each rank has a block, all of one length, which its chunks share evenly.
    Blocks { input: Blocks<'a>, output: Blocks<'a>, total: usize },
    /// Blocks differ in length, and chunk `i` is that of rank `i`. The total is 0 where ranks do not
    /// know it.
    Ragged { input: Blocks<'a>, output: Blocks<'a>, total: usize },
}

/// Where the blocks lie in one buffer, in bytes.
#[derive(Clone, Copy)]
pub(crate) enum Blocks<'a> {
    /// One after the other, all of this length.
    Even(usize),
    /// Block `i` runs from offset `i` to offset `i + 1`.
    Uneven(&'a [usize]),
    /// The buffer is this rank's own block, of this length.
    Own(usize),
}

impl Blocks<'_> {
    pub fn get(self, index: usize) -> Range<usize> {
        match self {
            Self::Even(length) => index * length..(index + 1) * length,
            Self::Uneven(offsets) => offsets[index]..offsets[index + 1],
            Self::Own(length) => 0..length,
        }
    }

    fn longest(self) -> usize {
        match self {
            Self::Even(length) | Self::Own(length) => length,
            Self::Uneven(offsets) => {
                offsets.windows(2).map(|ends| ends[1] - ends[0]).max().unwrap_or(0)
            }
        }
    }
}

impl Cut<'_> {
    /// The size by which a strategy is chosen.
    pub(super) fn total(&self) -> usize {
        match *self {
            Self::Whole(total) | Self::Blocks { total, .. } | Self::Ragged { total, .. } => total,
        }
    }
}

/// A cut, at one round.
pub struct Layout<'a> {
    scheme: Scheme<'a>,
    pub tile: usize,
    /// What a mean divides by.
    pub group_size: usize,
    /// How far each round moves on, and how far this rail's next one lies.
    stride: usize,
    leap: usize,
    /// Where this round starts, and where the last one ends.
    start: usize,
    end: usize,
}

enum Scheme<'a> {
    /// Each round takes the next part of every chunk. A block has `per_block` of those.
    Blocks { input: Blocks<'a>, output: Blocks<'a>, per_block: usize },
    /// The same, with blocks as long as the last round's end, cut off at `total`. Each core then
    /// streams through one stretch of memory.
    Shares { total: usize },
    /// Each round takes the next stretch, and cuts it into this many chunks. A span of several
    /// chunks is then in one piece.
    Stretches { chunks: usize },
}

fn share(bytes: usize, chunks: usize) -> usize {
    bytes.div_ceil(chunks).next_multiple_of(ALIGNMENT)
}

impl<'a> Layout<'a> {
    #[inline]
    pub fn new(
        cut: &Cut<'a>,
        program: &Program,
        stripe: Option<(usize, usize)>,
        group_size: usize,
    ) -> Self {
        let &Program { chunks, widest, geometry: Geometry { tile, mut chunk }, .. } = program;
        let (rail, rails) = stripe.unwrap_or((0, 1));
        if rails > 1 {
            // Every rail gets a round, unless its messages would be too short to pay.
            chunk = chunk.min(share(cut.total(), chunks * rails).max(SHORTEST_STRIPE));
        }
        let (scheme, stride, end) = match *cut {
            Cut::Blocks { input, output, .. } | Cut::Ragged { input, output, .. } => {
                let (per_block, longest) = (
                    if chunks > group_size { chunks / group_size } else { 1 },
                    input.longest().max(output.longest()),
                );
                (
                    Scheme::Blocks { input, output, per_block },
                    chunk,
                    if per_block > 1 { share(longest, per_block) } else { longest },
                )
            }
            Cut::Whole(total) if widest == 1 => {
                (Scheme::Shares { total }, chunk, share(total, chunks))
            }
            Cut::Whole(total) => (Scheme::Stretches { chunks }, chunk * chunks, total),
        };
        Self { scheme, tile, group_size, stride, leap: stride * rails, start: stride * rail, end }
    }

    pub fn is_first_round(&self) -> bool {
        self.start == 0
    }

    /// Moves on, unless this round was the last.
    pub fn next_round(&mut self) -> bool {
        let more = self.start + self.leap < self.end;
        self.start += if more { self.leap } else { 0 };
        more
    }

    /// The bytes of `span` in the input or the output.
    #[inline(always)]
    pub fn range(&self, buffer: Operand, span: Span) -> Range<usize> {
        let (base, length, limit) = match self.scheme {
            _ if span == Span::SIGNAL => return 0..0,
            Scheme::Blocks { input, output, per_block } => {
                let side = if buffer == Operand::Input { input } else { output };
                if per_block == 1 {
                    let block = side.get(span.start);
                    (block.start, self.stride, block.end)
                } else {
                    let block = side.get(span.start / per_block);
                    let start = block.start + span.start % per_block * self.end;
                    (start, self.stride, block.end.min(start + self.end))
                }
            }
            Scheme::Shares { total } => {
                (span.start * self.end, self.stride, total.min((span.start + 1) * self.end))
            }
            Scheme::Stretches { chunks } => {
                let chunk = share(self.stride.min(self.end.saturating_sub(self.start)), chunks);
                (span.start * chunk, span.count * chunk, self.end)
            }
        };
        let start = base + self.start;
        start.min(limit)..(start + length).min(limit)
    }
}
