//! Which bytes of the caller's buffers a chunk stands for in each round.

use std::ops::Range;

use super::call::{Blocks, Cut};
use super::geometry::{ALIGNMENT, Geometry};
use super::program::Program;
use crate::strategies::{Operand, Span};

const SHORTEST_STRIPE: usize = 32 << 10;

/// A cut, at one round.
pub struct Tiling<'a> {
    scheme: Scheme<'a>,
    pub tile: usize,
    /// What a mean divides by.
    pub group_size: usize,
    /// How far each round moves on, and how far this channel's next one lies.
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

impl<'a> Tiling<'a> {
    #[inline]
    pub fn new(
        cut: &Cut<'a>,
        program: &Program,
        stripe: Option<(usize, usize)>,
        group_size: usize,
    ) -> Self {
        let &Program { chunks, widest, geometry: Geometry { tile, mut chunk }, .. } = program;
        let (channel, channels) = stripe.unwrap_or((0, 1));
        if channels > 1 {
            // Every channel gets a round, unless its messages would be too short to pay.
            chunk = chunk.min(share(cut.total(), chunks * channels).max(SHORTEST_STRIPE));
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
        Self {
            scheme,
            tile,
            group_size,
            stride,
            leap: stride * channels,
            start: stride * channel,
            end,
        }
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
