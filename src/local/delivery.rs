//! How a message's payload reaches the receiver: in the cell, in a tile, or without a copy.

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Inline,
    Tile {
        index: usize,
        skew: usize,
    },
    /// In the sender's own memory: where the payload is, then where the reply belongs. These are
    /// addresses between threads, and offsets into the shared heap between processes.
    ZeroCopy([u64; 2]),
}

impl Delivery {
    /// A flag in the kind that marks a loan, which its receiver may write to.
    pub const LOAN: u8 = 0x80;

    /// The kind for a cell's header, and the words for its tail.
    #[inline]
    pub fn encode(self) -> (u8, [u64; 2]) {
        match self {
            Self::Inline => (0, [0; 2]),
            Self::Tile { index, skew } => (1, [index as u64, skew as u64]),
            Self::ZeroCopy(exported) => (2, exported),
        }
    }

    #[inline]
    pub fn decode(kind: u8, words: [u64; 2]) -> Self {
        match kind & !Self::LOAN {
            0 => Self::Inline,
            1 => Self::Tile { index: words[0] as usize, skew: words[1] as usize },
            _ => Self::ZeroCopy(words),
        }
    }
}
