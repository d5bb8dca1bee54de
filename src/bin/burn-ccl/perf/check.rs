//! The inputs, and a reference that shares no code with the library.

use burn_ccl::{Element, ReduceOperation};
use half::{bf16, f16};

use super::case::Case;

/// The reference works in `f64`, where all its results are exact, and rounds once.
pub trait Sample: Element + PartialEq {
    fn from_exact(value: f64) -> Self;
}

macro_rules! samples {
    ($($type:ty),* => $convert:expr) => {$(
        impl Sample for $type {
            fn from_exact(value: f64) -> Self {
                $convert(value) as Self
            }
        }
    )*};
}

samples!(f32, f64 => std::convert::identity);
samples!(f16 => f16::from_f64);
samples!(bf16 => bf16::from_f64);
// Truncates as an integer mean does, then wraps as a sum or a product does.
samples!(i8, i16, i32, i64, u8, u16, u32, u64 => |value: f64| (value % 2f64.powi(64)) as i128);

/// A whole number that depends on all its arguments, and that every type holds exactly.
fn value(case: &Case, round: usize, rank: usize, position: usize) -> f64 {
    let seed = (position as u64 + 1) ^ (rank as u64) << 40 ^ (round as u64) << 56;
    let hash = (seed ^ seed >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    match case.op {
        // Powers of two multiply exactly in any order. Few ranks have one, so nothing overflows.
        Some(ReduceOperation::Prod) if (rank + position) % case.size < 4 => {
            f64::from(1 << (hash % 3))
        }
        Some(ReduceOperation::Prod) => 1.0,
        _ => ((hash * 101) >> 32) as f64,
    }
}

pub fn input<T: Sample>(case: &Case, round: usize) -> impl Iterator<Item = T> {
    (0..case.input_length())
        .map(move |position| T::from_exact(value(case, round, case.rank, position)))
}

pub fn expected<T: Sample>(case: &Case, round: usize) -> impl Iterator<Item = T> {
    case.sources().into_iter().flat_map(move |source| {
        source.positions.map(move |position| {
            let terms = source.ranks.clone().map(|rank| value(case, round, rank, position));
            T::from_exact(match case.op {
                None | Some(ReduceOperation::Sum) => terms.sum(),
                Some(ReduceOperation::Mean) => terms.sum::<f64>() / case.size as f64,
                Some(ReduceOperation::Prod) => terms.product(),
                Some(ReduceOperation::Min) => terms.fold(f64::INFINITY, f64::min),
                Some(ReduceOperation::Max) => terms.fold(0.0, f64::max),
            })
        })
    })
}

/// How many elements of `output` are wrong, missing or too many.
pub fn count_wrong<T: Sample>(case: &Case, round: usize, output: &[T]) -> usize {
    let differing =
        expected::<T>(case, round).zip(output).filter(|(expected, found)| expected != *found);
    differing.count() + output.len().abs_diff(case.output_length())
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::super::case::Benchmark;
    use super::*;

    #[test]
    fn the_check_fails_on_every_kind_of_wrong_output() {
        for &benchmark in Benchmark::value_variants() {
            let op = benchmark.reduces().then_some(ReduceOperation::Sum);
            let case = Case {
                benchmark,
                count: 300,
                op,
                root: benchmark.has_root().then_some(1),
                rank: 1,
                size: 3,
            };
            let right: Vec<f32> = expected(&case, 0).collect();
            assert_eq!(count_wrong(&case, 0, &right), 0);

            let mut changed = right.clone();
            changed[7] += 1.0;
            assert_eq!(count_wrong(&case, 0, &changed), 1);
            assert_eq!(count_wrong(&case, 0, &right[..right.len() - 2]), 2);

            let shifted = [&right[1..], &right[..1]].concat();
            let stale: Vec<f32> = expected(&case, 1).collect();
            let others: Vec<f32> = input(&Case { rank: 2, root: Some(2), ..case }, 0).collect();
            for wrong in [shifted, stale, others] {
                assert!(count_wrong(&case, 0, &wrong) > right.len() / 2, "{benchmark:?}");
            }
        }
    }
}
