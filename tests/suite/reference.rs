//! The one plain reference, and seeded inputs for it.

use std::fmt::Debug;

use burn_ccl::Element;
use burn_ccl::ReduceOperation::{self, *};
use half::{bf16, f16};
use rand::RngExt;
use rand::rngs::SmallRng;

pub trait Value: Element + PartialEq + Debug {
    /// Integers take any value. Floats take those whose results do not depend on the order.
    fn draw(rng: &mut SmallRng) -> Self;
    fn reduce(terms: impl Iterator<Item = Self>, op: ReduceOperation) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn draw(rng: &mut SmallRng) -> Self {
                rng.random()
            }

            fn reduce(terms: impl Iterator<Item = Self>, op: ReduceOperation) -> Self {
                let terms = terms.map(i128::from);
                (match op {
                    Sum => terms.sum(),
                    Mean => {
                        let (sum, count) = terms.fold((0, 0), |(sum, count), term| (sum + term, count + 1));
                        sum / count
                    }
                    Prod => terms.fold(1, i128::wrapping_mul),
                    Min => terms.min().unwrap(),
                    Max => terms.max().unwrap(),
                }) as Self
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty: $from:expr),*) => {$(
        impl Value for $type {
            fn draw(rng: &mut SmallRng) -> Self {
                // Nine of these multiply exactly in `f32`, and their sums need rounding in `bf16`.
                let value = f64::from(rng.random_range(-5..=5)) * [0.03125, 1.0, 64.0][rng.random_range(0..3)];
                $from(value)
            }

            fn reduce(terms: impl Iterator<Item = Self>, op: ReduceOperation) -> Self {
                let terms = terms.map(f64::from);
                $from(match op {
                    Sum => terms.sum(),
                    Mean => {
                        let (sum, count) = terms.fold((0.0, 0.0), |(sum, count), term| (sum + term, count + 1.0));
                        sum / count
                    }
                    Prod => terms.product(),
                    Min => terms.fold(f64::INFINITY, f64::min),
                    Max => terms.fold(f64::NEG_INFINITY, f64::max),
                })
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);
floats!(
    f64: |value: f64| value,
    f32: |value: f64| value as f32,
    f16: |value: f64| f16::from_f32(value as f32),
    bf16: |value: f64| bf16::from_f32(value as f32)
);

impl Value for bool {
    fn draw(rng: &mut SmallRng) -> Self {
        rng.random()
    }

    fn reduce(_: impl Iterator<Item = Self>, _: ReduceOperation) -> Self {
        unreachable!("bool is only moved")
    }
}

/// Every rank's input. Ranks that seed `rng` alike get the same.
pub fn inputs<T: Value>(rng: &mut SmallRng, size: usize, length: usize) -> Vec<Vec<T>> {
    Vec::from_fn(size, |_| Vec::from_fn(length, |_| T::draw(rng)))
}

pub fn reduced<T: Value>(inputs: &[Vec<T>], op: ReduceOperation) -> Vec<T> {
    (0..inputs[0].len()).map(|at| T::reduce(inputs.iter().map(|input| input[at]), op)).collect()
}

/// The block of `rank` in `whole`.
pub fn block<'a, T>(whole: &'a [T], counts: &[usize], rank: usize) -> &'a [T] {
    &whole[counts[..rank].iter().sum()..][..counts[rank]]
}

/// Calls a function that is generic over the element, once for each numeric type.
macro_rules! for_each_number {
    ($function:ident $arguments:tt) => {
        for_each_number!($function $arguments: f64, f32, half::f16, half::bf16, i64, i32, i16, i8, u64, u32, u16, u8)
    };
    ($function:ident $arguments:tt: $($type:ty),*) => {{
        $($function::<$type> $arguments;)*
    }};
}

pub(crate) use for_each_number;
