//! Which bytes of the caller's buffers a chunk stands for in each round.

use std::ops::Range;

use super::program::Program;
use crate::link::{DEPTH, largest_message};
use crate::strategies::{Operand, Span, Topology, WINDOW};

/// Chunks start on cache lines, and so on whole elements.
const ALIGNMENT: usize = 64;

/// How finely data is cut. The same on every rank.
#[derive(Clone, Copy)]
pub struct Geometry {
    /// The bytes in one message.
    tile: usize,
    /// The most bytes that a step moves in one round.
    step: usize,
}

impl Geometry {
    pub fn of(topology: &Topology) -> Self {
        // Measured on a 2-core AMD EPYC (Zen 5, 1 MiB of L2 a core). Staged tiles must stay in L2;
        // on a network, several in flight cover the round trip.
        let (tile, tiles) = match topology.hosts().len() {
            1 if topology.is_one_process() => (256 << 10, 2),
            1 => (128 << 10, 2),
            _ => (512 << 10, 2),
        };
        assert!(tiles * WINDOW <= DEPTH / 2, "links keep the other half for batching");
        let tile = largest_message(topology.size()).min(tile);
        Self { tile, step: tile * tiles }
    }
}

/// How a call's buffers divide into a plan's chunks.
#[derive(Clone, Copy)]
pub(crate) enum Cut<'a> {
    /// Input and output are this many bytes, which the chunks share evenly.
    Whole(usize),
    /// Chunk `i` is the block of rank `i`.
    Blocks { input: Blocks<'a>, output: Blocks<'a>, total: usize },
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
            Self::Whole(total) | Self::Blocks { total, .. } => total,
        }
    }
}

/// A cut, at one round.
pub struct Layout<'a> {
    scheme: Scheme<'a>,
    pub tile: usize,
    /// What a mean divides by.
    pub group_size: usize,
    /// How far each round moves on.
    stride: usize,
    /// Where this round starts, and where the last one ends.
    start: usize,
    end: usize,
}

enum Scheme<'a> {
    /// Each round takes the next part of every block.
    Blocks { input: Blocks<'a>, output: Blocks<'a> },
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
    pub fn new(cut: &Cut<'a>, program: &Program, geometry: Geometry, group_size: usize) -> Self {
        let &Program { chunks, widest, .. } = program;
        let (scheme, stride, end) = match *cut {
            Cut::Blocks { input, output, .. } => (
                Scheme::Blocks { input, output },
                geometry.step,
                input.longest().max(output.longest()),
            ),
            Cut::Whole(total) if widest == 1 => {
                (Scheme::Shares { total }, geometry.step, share(total, chunks))
            }
            Cut::Whole(total) => {
                (Scheme::Stretches { chunks }, share(geometry.step, widest) * chunks, total)
            }
        };
        Self { scheme, tile: geometry.tile, group_size, stride, start: 0, end }
    }

    pub fn is_first_round(&self) -> bool {
        self.start == 0
    }

    /// Moves on, unless this round was the last.
    pub fn next_round(&mut self) -> bool {
        let more = self.end - self.start > self.stride;
        self.start += if more { self.stride } else { 0 };
        more
    }

    /// The bytes of `span` in the input or the output.
    #[inline]
    pub fn range(&self, buffer: Operand, span: Span) -> Range<usize> {
        let (base, length, limit) = match self.scheme {
            _ if span == Span::SIGNAL => return 0..0,
            Scheme::Blocks { input, output } => {
                let block = if buffer == Operand::Input { input } else { output }.get(span.start);
                (block.start, self.stride, block.end)
            }
            Scheme::Shares { total } => {
                (span.start * self.end, self.stride, total.min((span.start + 1) * self.end))
            }
            Scheme::Stretches { chunks } => {
                let chunk = share(self.stride.min(self.end - self.start), chunks);
                (span.start * chunk, span.count * chunk, self.end)
            }
        };
        let start = base + self.start;
        start.min(limit)..(start + length).min(limit)
    }
}
