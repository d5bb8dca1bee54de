//! One call, with its types erased.

use std::ops::Range;

use super::buffers::Buffers;
use crate::collective::Collective;
use crate::signature::Signature;
use crate::strategies::Request;

/// What a call does, whichever memory it does it on.
#[derive(Clone, Copy)]
pub(crate) struct CallSpec<'a> {
    pub signature: Signature,
    pub collective: Collective,
    pub cut: Cut<'a>,
}

/// A call on host memory.
pub(crate) struct Call<'a> {
    pub spec: CallSpec<'a>,
    pub buffers: Buffers<'a>,
}

impl<'a> CallSpec<'a> {
    #[inline]
    pub fn on(self, buffers: Buffers<'a>) -> Call<'a> {
        Call { spec: self, buffers }
    }

    #[inline]
    pub fn request(&self) -> Request {
        let reduction = self.signature.data_type().zip(self.signature.op());
        Request {
            collective: self.collective,
            bytes: self.cut.total(),
            single_step: reduction.is_some_and(|(data_type, op)| data_type.needs_single_step(op)),
            is_even: !matches!(self.cut, Cut::Ragged { .. }),
        }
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

    pub(super) fn longest(self) -> usize {
        match self {
            Self::Even(length) | Self::Own(length) => length,
            Self::Uneven(offsets) => {
                offsets.windows(2).map(|ends| ends[1] - ends[0]).max().unwrap_or(0)
            }
        }
    }
}

impl Cut<'_> {
    /// Input and output are `count` blocks of this many `bytes`.
    pub fn even(bytes: usize, count: usize) -> Self {
        Self::Blocks {
            input: Blocks::Even(bytes),
            output: Blocks::Even(bytes),
            total: bytes * count,
        }
    }

    /// The size by which a strategy is chosen.
    pub(super) fn total(&self) -> usize {
        match *self {
            Self::Whole(total) | Self::Blocks { total, .. } | Self::Ragged { total, .. } => total,
        }
    }
}
