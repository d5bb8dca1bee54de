//! The caller's memory for the length of one call.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::strategies::Operand;

/// Raw pointers, since input and output may be the same memory and peers may write to it.
pub(crate) struct Buffers<'a> {
    input: *const [u8],
    output: *mut [u8],
    /// If not empty, these make up the one buffer of a call in place.
    pieces: &'a [Piece<'a>],
    /// The piece that was located last. The next is nearly always that or the one after.
    last_piece: AtomicUsize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: the channels of a call take different rounds, and so touch different bytes.
unsafe impl Sync for Buffers<'_> {}

/// One of several slices that a call treats as if they lay end to end.
pub(crate) struct Piece<'a> {
    offset: usize,
    bytes: *mut [u8],
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Piece<'a> {
    pub fn join(slices: impl IntoIterator<Item = &'a mut [u8]>) -> Vec<Self> {
        let mut end = 0;
        let piece = |bytes: &'a mut [u8]| {
            let offset = end;
            end += bytes.len();
            Self { offset, bytes, borrow: PhantomData }
        };
        slices.into_iter().map(piece).collect()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    fn end(&self) -> usize {
        self.offset + self.bytes.len()
    }
}

impl<'a> Buffers<'a> {
    /// In place, unless there is an `input`.
    #[inline]
    pub fn new(input: Option<&'a [u8]>, output: &'a mut [u8]) -> Self {
        match input {
            Some(input) => Self::apart(input, output),
            None => Self::in_place(output),
        }
    }

    pub fn in_place(bytes: &'a mut [u8]) -> Self {
        let output = std::ptr::from_mut(bytes);
        Self { input: output, output, pieces: &[], last_piece: 0.into(), borrow: PhantomData }
    }

    pub fn apart(input: &'a [u8], output: &'a mut [u8]) -> Self {
        Self { input, output, pieces: &[], last_piece: 0.into(), borrow: PhantomData }
    }

    /// Every piece must be a whole number of elements.
    pub fn fused(pieces: &'a mut [Piece<'_>]) -> Self {
        Self { pieces, ..Self::in_place(&mut []) }
    }

    /// The same memory, for one channel. With `input`, that takes the place of the caller's.
    pub fn share<'b>(&'b self, input: Option<&'b [u8]>) -> Buffers<'b> {
        let input = input.map_or(self.input, std::ptr::from_ref);
        Buffers {
            input,
            output: self.output,
            pieces: self.pieces,
            last_piece: 0.into(),
            borrow: PhantomData,
        }
    }

    pub fn copy_of_input(&self) -> Vec<u8> {
        let mut copy = Vec::with_capacity(self.input_bytes());
        for bytes in self.pieces.iter().map(|piece| piece.bytes.cast_const()).chain([self.input]) {
            // SAFETY: the caller has lent this memory, and no run has started on it.
            copy.extend_from_slice(unsafe { &*bytes });
        }
        copy
    }

    pub fn is_in_place(&self) -> bool {
        std::ptr::eq(self.input, self.output)
    }

    pub fn input_bytes(&self) -> usize {
        self.pieces.last().map_or(self.input.len(), Piece::end)
    }

    pub fn output_bytes(&self) -> usize {
        self.pieces.last().map_or(self.output.len(), Piece::end)
    }

    #[inline(never)]
    fn piece_at(&self, offset: usize) -> &Piece<'a> {
        let holds = |&index: &usize| {
            self.pieces
                .get(index)
                .is_some_and(|piece| (piece.offset..piece.end()).contains(&offset))
        };
        let near = [self.last_piece.load(Relaxed), self.last_piece.load(Relaxed) + 1]
            .into_iter()
            .find(holds);
        self.last_piece.store(
            near.unwrap_or_else(|| self.pieces.partition_point(|piece| piece.end() <= offset)),
            Relaxed,
        );
        &self.pieces[self.last_piece.load(Relaxed)]
    }

    /// How far into a cache line `offset` of a buffer lies, if the buffer reaches that far.
    #[inline]
    pub(super) fn skew(&self, buffer: Operand, offset: usize) -> usize {
        let length =
            if buffer == Operand::Input { self.input_bytes() } else { self.output_bytes() };
        if offset < length { self.locate(buffer, offset..offset + 1).0.addr() % 64 } else { 0 }
    }

    /// Where `range` of a buffer starts, and how much of it lies there without a gap.
    #[inline(always)]
    pub(super) fn locate(&self, buffer: Operand, range: Range<usize>) -> (*mut u8, usize) {
        let (bytes, start, length) = if self.pieces.is_empty()
            || range.is_empty()
            || buffer == Operand::Input && !self.is_in_place()
        {
            let bytes = if buffer == Operand::Input { self.input.cast_mut() } else { self.output };
            assert!(range.is_empty() || range.end <= bytes.len());
            (bytes, range.start.min(bytes.len()), range.len())
        } else {
            let piece = self.piece_at(range.start);
            (piece.bytes, range.start - piece.offset, range.end.min(piece.end()) - range.start)
        };
        (bytes.cast::<u8>().wrapping_add(start), length)
    }
}
