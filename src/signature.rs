//! What a call is, in 32 bytes that travel with each of its messages.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::collective::Collective;
use crate::element::{DataType, ReduceOperation};
use crate::rank::Rank;

/// What a call is for, if its name in an error should not be that of a collective.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Barrier,
    Message,
    Split,
    Sharding,
    Backward,
    RollCall,
}

impl Purpose {
    const NAMES: [&str; 6] = [
        "barrier",
        "send or receive",
        "split",
        "Sharding::new",
        "a differentiable collective",
        ROLL_CALL,
    ];
}

pub(crate) const ROLL_CALL: &str = "a training step's roll call";

/// The calls that go before the one that moves the data.
const SIZES: u8 = 1;
const LOCATIONS: u8 = 2;

/// Ranks make the same call exactly when their signatures are equal. Any bytes are a valid
/// signature, since one may come from another process. Optional fields hold their value plus one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Signature {
    /// A collective's index. The purposes are numbered after those.
    kind: u8,
    data_type: u8,
    op: u8,
    /// 0, [`SIZES`] or [`LOCATIONS`].
    preamble: u8,
    root: u32,
    dim: u32,
    /// A digest of how the data is divided, where that is not evenly.
    parts: u32,
    /// Each dimension plus one, in LEB128. A shape that does not fit is a zero and its digest.
    shape: [u8; 16],
}

impl Signature {
    #[inline]
    pub(crate) fn of(collective: Collective) -> Self {
        let root = collective.root().map_or(0, |root| root.0 + 1);
        Self { kind: collective.index() as u8, root, ..Self::zeroed() }
    }

    pub(crate) fn new(purpose: Purpose) -> Self {
        Self { kind: Collective::ALL.len() as u8 + purpose as u8, ..Self::zeroed() }
    }

    pub(crate) fn on(self, data_type: DataType, shape: &[usize]) -> Self {
        Self { data_type: data_type as u8 + 1, shape: pack(shape), ..self }
    }

    pub(crate) fn with_op(self, op: ReduceOperation) -> Self {
        Self { op: op as u8 + 1, ..self }
    }

    /// For a call that finds out who the root is.
    pub(crate) fn without_root(self) -> Self {
        Self { root: 0, ..self }
    }

    pub(crate) fn with_dim(self, dim: usize) -> Self {
        Self { dim: dim as u32 + 1, ..self }
    }

    pub(crate) fn with_parts(self, parts: impl IntoIterator<Item = usize>) -> Self {
        Self { parts: (digest(parts.into_iter().map(|part| part as u64)) >> 32) as u32 | 1, ..self }
    }

    /// For the call in which ranks tell each other how large the data will be.
    pub(crate) fn announcing_sizes(self) -> Self {
        Self { preamble: SIZES, ..self }
    }

    /// For the call in which ranks tell each other on which device the data lies.
    pub(crate) fn announcing_locations(self) -> Self {
        Self { preamble: LOCATIONS, ..self }
    }

    fn collective(&self) -> Option<Collective> {
        Collective::ALL.get(usize::from(self.kind)).copied()
    }

    pub(crate) fn name(&self) -> &'static str {
        let mut names = Collective::ALL.map(Collective::name).into_iter().chain(Purpose::NAMES);
        names.nth(self.kind.into()).unwrap_or("an unknown collective")
    }

    /// Whether the call moves the user's data, and is no barrier or preamble.
    pub(crate) fn is_on_data(&self) -> bool {
        self.preamble == 0 && self.data_type != 0
    }

    pub(crate) fn data_type(&self) -> Option<DataType> {
        DataType::ALL.get(usize::from(self.data_type).checked_sub(1)?).copied()
    }

    pub(crate) fn op(&self) -> Option<ReduceOperation> {
        ReduceOperation::ALL.get(usize::from(self.op).checked_sub(1)?).copied()
    }

    pub(crate) fn root(&self) -> Option<Rank> {
        self.root.checked_sub(1).map(Rank)
    }

    fn shape(&self) -> Vec<u64> {
        let mut dims = Vec::new();
        let mut rest = &self.shape[..];
        while let Ok((dim @ 1.., after)) = postcard::take_from_bytes::<u64>(rest) {
            dims.push(dim - 1);
            rest = after;
        }
        dims
    }
}

fn pack(shape: &[usize]) -> [u8; 16] {
    // Built in a register: narrow stores followed by a wide load would stall every call.
    let (mut packed, mut shift) = (0u128, 0);
    for &dim in shape {
        let mut rest = dim as u128 + 1;
        while rest > 0 {
            if shift == u128::BITS {
                return (u128::from(digest(shape.iter().map(|&dim| dim as u64))) << 64)
                    .to_le_bytes();
            }
            packed |= (rest & 0x7f | if rest > 0x7f { 0x80 } else { 0 }) << shift;
            (rest, shift) = (rest >> 7, shift + 8);
        }
    }
    packed.to_le_bytes()
}

/// The same in every build, which the standard library's hasher does not promise.
#[inline]
pub(crate) fn digest(values: impl IntoIterator<Item = u64>) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |state: u64, value: u64| (state.rotate_left(29) ^ value).wrapping_mul(ODD);
    values.into_iter().fold(ODD, mix)
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if let Some(op) = self.op()
            && self.collective().is_some_and(Collective::reduces)
        {
            write!(f, "({op:?})")?;
        }
        if self.preamble == SIZES {
            f.write_str(" on data of a size that it announces")?;
        } else if let Some(data_type) = self.data_type() {
            match self.shape() {
                _ if self.shape == [0; 16] => write!(f, " on {data_type}")?,
                dims if dims.is_empty() => {
                    write!(f, " on {data_type} of shape #{:02x?}", &self.shape[8..])?
                }
                dims => write!(f, " on {data_type} {dims:?}")?,
            }
        }
        if self.parts != 0 {
            write!(f, " in parts whose sizes hash to {:08x}", self.parts)?;
        }
        if let Some(dim) = self.dim.checked_sub(1) {
            write!(f, " along dimension {dim}")?;
        }
        self.root().map_or(Ok(()), |root| write!(f, " with root {}", root.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(shape: &[usize]) -> Signature {
        Signature::of(Collective::Reduce(2)).on(DataType::BF16, shape)
    }

    #[test]
    fn reads_as_the_call_was_made() {
        let signature = of(&[0, 127, 1 << 33]).with_op(ReduceOperation::Max);
        assert_eq!(signature.to_string(), "reduce(Max) on bf16 [0, 127, 8589934592] with root 2");
    }

    #[test]
    fn shapes_too_long_to_carry_still_differ() {
        let (mut first, mut second) = ([1; 20], [1; 20]);
        (first[18], second[19]) = (2, 2);
        assert_ne!(of(&first), of(&second));
        assert_ne!(of(&first).to_string(), of(&second).to_string());
    }
}
