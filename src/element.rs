//! The element types that can travel, and the operators that combine them.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// How the ranks' values at one position are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ReduceOperation {
    /// The sum. Integers wrap around; `f16` and `bf16` are summed in `f32` and rounded once.
    Sum,
    /// The mean. Integers give the true mean, rounded toward zero, even if the sum would not fit.
    Mean,
    /// The product. Integers wrap around.
    Prod,
    /// The least value, or NaN if any rank has NaN.
    Min,
    /// The greatest value, or NaN if any rank has NaN.
    Max,
}

impl ReduceOperation {
    /// Every operator.
    pub const ALL: [Self; 5] = [Self::Sum, Self::Mean, Self::Prod, Self::Min, Self::Max];
}

/// A type whose slices can be passed to a collective: a float, an integer or `bool`.
pub trait Element: Copy + Send + Sync + bytemuck::NoUninit + bytemuck::Zeroable + Sealed {}

pub trait Sealed {
    const DATA_TYPE: DataType;
}

macro_rules! data_types {
    ($($variant:ident: $type:ident),*) => {
        /// An [`Element`] type as a value, for [`Untyped`](crate::Untyped) memory.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($type), "`.")] $variant),*
        }

        impl DataType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The bytes in one element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }
        }

        impl fmt::Display for DataType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => stringify!($type)),*
                })
            }
        }

        $(
            impl Element for $type {}
            impl Sealed for $type {
                const DATA_TYPE: DataType = DataType::$variant;
            }
        )*
    };
}

data_types!(
    F64: f64, F32: f32, F16: f16, BF16: bf16, I64: i64, I32: i32, I16: i16, I8: i8,
    U64: u64, U32: u32, U16: u16, U8: u8, Bool: bool
);

impl DataType {
    /// That of `T`.
    pub fn of<T: Element>() -> Self {
        T::DATA_TYPE
    }

    /// How many elements `bytes` hold. Every size is a power of two, which spares a division.
    pub(crate) fn count(self, bytes: usize) -> usize {
        bytes >> self.size().trailing_zeros()
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether a partial result would lose something by being stored in this type, so that all
    /// ranks' values must meet in a single step.
    pub(crate) fn needs_single_step(self, op: ReduceOperation) -> bool {
        use ReduceOperation::{Max, Mean, Min};
        match self {
            Self::F64 | Self::F32 => false,
            Self::F16 | Self::BF16 => !matches!(op, Min | Max),
            _ => op == Mean,
        }
    }
}
