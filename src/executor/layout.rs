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
        assert!(tiles * WINDOW <= DEPTH);
        let tile = largest_message(topology.size()).min(tile);
        Self { tile, step: tile * tiles }
    }
}

/// How a call's buffers divide into a plan's chunks.
pub(crate) enum Cut<'a> {
    /// Input and output are this many bytes. Each round takes the next stretch, and cuts it evenly.
    Stretches(usize),
    /// Chunk `i` is the block of rank `i`. Each round takes the next part of every block.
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
            Self::Stretches(total) | Self::Blocks { total, .. } => total,
        }
    }
}

/// A cut, at one round.
pub struct Layout<'a> {
    cut: &'a Cut<'a>,
    pub tile: usize,
    /// What a mean divides by.
    pub group_size: usize,
    chunks: usize,
    /// The bytes that a round takes from the stretch, or from each block.
    stride: usize,
    /// Where the last round ends.
    end: usize,
    /// Where this round starts.
    start: usize,
    /// The length of a chunk of this round's stretch.
    chunk: usize,
}

impl<'a> Layout<'a> {
    #[inline]
    pub fn new(cut: &'a Cut<'a>, program: &Program, geometry: Geometry, group_size: usize) -> Self {
        let (stride, end) = match *cut {
            Cut::Stretches(bytes) if program.widest == 1 => (geometry.step * program.chunks, bytes),
            Cut::Stretches(bytes) => {
                let chunk = geometry.step / program.widest;
                (chunk.next_multiple_of(ALIGNMENT) * program.chunks, bytes)
            }
            Cut::Blocks { input, output, .. } => {
                (geometry.step, input.longest().max(output.longest()))
            }
        };
        let (tile, chunks) = (geometry.tile, program.chunks);
        let mut layout = Self { cut, tile, group_size, chunks, stride, end, start: 0, chunk: 0 };
        layout.cut_stretch();
        layout
    }

    fn cut_stretch(&mut self) {
        let stretch = self.stride.min(self.end - self.start);
        let share = if self.chunks == 1 { stretch } else { stretch.div_ceil(self.chunks) };
        self.chunk = share.next_multiple_of(ALIGNMENT);
    }

    pub fn is_first_round(&self) -> bool {
        self.start == 0
    }

    /// Moves on, unless this round was the last.
    pub fn next_round(&mut self) -> bool {
        let more = self.end - self.start > self.stride;
        if more {
            self.start += self.stride;
            self.cut_stretch();
        }
        more
    }

    /// The bytes of `span` in the input or the output.
    #[inline]
    pub fn range(&self, buffer: Operand, span: Span) -> Range<usize> {
        let (start, length, end) = match *self.cut {
            _ if span == Span::SIGNAL => return 0..0,
            Cut::Stretches(end) => {
                (self.start + span.start * self.chunk, span.count * self.chunk, end)
            }
            Cut::Blocks { input, output, .. } => {
                let block = if buffer == Operand::Input { input } else { output }.get(span.start);
                (block.start + self.start, self.stride, block.end)
            }
        };
        start.min(end)..(start + length).min(end)
    }
}
