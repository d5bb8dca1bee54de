//! The N-to-M reduce that every step runs, in vector code chosen at run time.

pub(crate) mod checksum;
#[cfg(feature = "gpu")]
pub(crate) mod device;
mod number;
mod staging;
mod widen;

use fearless_simd::{Level, Simd, dispatch};
use half::{bf16, f16};

use self::number::{Max, Mean, Min, Number, Operator, Prod, Sum};
pub(crate) use self::staging::{SMALLEST_STAGED, Stager};
use self::widen::Widen;
use crate::element::{DataType, ReduceOperation};

/// The operands of one kernel run, each `bytes` long and of any alignment.
pub(crate) struct Tile<'a> {
    pub sources: &'a [*const u8],
    pub destinations: &'a [*mut u8],
    pub bytes: usize,
    /// What a mean divides by here: the group's size, or 1 for a partial sum.
    pub divisor: usize,
}

impl Tile<'_> {
    /// The bytes to reduce first, so that the rest is stored to whole cache lines. Large
    /// allocations usually start 16 bytes into a line.
    #[inline(always)]
    fn head(&self, element: usize) -> usize {
        const WORTH_ALIGNING: usize = 8192;
        let last = self.destinations.last().filter(|_| self.bytes >= WORTH_ALIGNING);
        last.map_or(0, |last| last.addr().wrapping_neg() % 64 / element * element)
    }
}

/// An element type and an operator, erased to one function.
#[derive(Clone, Copy)]
pub(crate) struct Kernel(unsafe fn(&Tile));

impl Kernel {
    /// For calls that only move data, whose steps have one source.
    pub const COPY: Self = Self(copy);

    /// `None` for `bool`, which has no arithmetic.
    pub fn new(data_type: DataType, op: ReduceOperation) -> Option<Self> {
        // The stored type, the type to work in, the type for a mean, and the elements in a block.
        Some(Self(match data_type {
            DataType::F64 => pick::<f64, f64, f64, 32>(op),
            DataType::F32 => pick::<f32, f32, f32, 64>(op),
            DataType::F16 => pick::<f16, f32, f32, 64>(op),
            DataType::BF16 => pick::<bf16, f32, f32, 64>(op),
            DataType::I64 => pick::<i64, i64, i128, 32>(op),
            DataType::I32 => pick::<i32, i32, i64, 32>(op),
            DataType::I16 => pick::<i16, i16, i32, 64>(op),
            DataType::I8 => pick::<i8, i8, i32, 128>(op),
            DataType::U64 => pick::<u64, u64, i128, 32>(op),
            DataType::U32 => pick::<u32, u32, i64, 32>(op),
            DataType::U16 => pick::<u16, u16, i32, 64>(op),
            DataType::U8 => pick::<u8, u8, i32, 128>(op),
            DataType::Bool => return None,
        }))
    }

    /// # Safety
    ///
    /// There is at least one source. Sources are readable and destinations writable for
    /// `tile.bytes`, and no other thread writes to them. A destination may be the same memory as
    /// a source, but operands must not overlap otherwise.
    ///
    /// Another process may write to its own operands, which spoils the result and nothing else. So
    /// a kernel must take any bytes, and no address may depend on them.
    pub unsafe fn run(self, tile: &Tile) {
        let run = if tile.sources.len() == 1 { copy } else { self.0 };
        // SAFETY: both functions ask for what the caller promises.
        unsafe { run(tile) }
    }
}

unsafe fn copy(tile: &Tile) {
    let source = tile.sources[0];
    for &destination in tile.destinations {
        // SAFETY: both are valid for `bytes`, and do not overlap if they differ.
        unsafe {
            match destination.addr().wrapping_sub(source.addr()) {
                0 => {}
                // glibc's copy is ten times slower at these distances on AMD's Zen 3, and two
                // consecutive allocations of whole pages are that far apart.
                distance if (1..32).contains(&(distance % 4096)) => {
                    reduce::<u8, u8, Sum, 128>(&Tile { destinations: &[destination], ..*tile })
                }
                _ => destination.copy_from_nonoverlapping(source, tile.bytes),
            }
        }
    }
}

fn pick<T, Work, Wide, const BLOCK: usize>(op: ReduceOperation) -> unsafe fn(&Tile)
where
    T: Widen<Work> + Widen<Wide>,
    Work: Number,
    Wide: Number,
{
    match op {
        ReduceOperation::Sum => reduce::<T, Work, Sum, BLOCK>,
        ReduceOperation::Mean => reduce::<T, Wide, Mean, BLOCK>,
        ReduceOperation::Prod => reduce::<T, Work, Prod, BLOCK>,
        ReduceOperation::Min => reduce::<T, Work, Min, BLOCK>,
        ReduceOperation::Max => reduce::<T, Work, Max, BLOCK>,
    }
}

unsafe fn reduce<T: Widen<W>, W: Number, Op: Operator, const BLOCK: usize>(tile: &Tile) {
    // SAFETY: the caller promises what `Kernel::run` asks for.
    unsafe { reduce_at::<T, W, Op, BLOCK>(Level::new(), tile) }
}

#[inline(always)]
unsafe fn reduce_at<T: Widen<W>, W: Number, Op: Operator, const BLOCK: usize>(
    level: Level,
    tile: &Tile,
) {
    // SAFETY: the caller promises what `Kernel::run` asks for.
    dispatch!(level, simd => unsafe { vectorised::<_, T, W, Op, BLOCK>(simd, tile) });
}

#[inline(always)]
unsafe fn vectorised<S: Simd, T: Widen<W>, W: Number, Op: Operator, const BLOCK: usize>(
    simd: S,
    tile: &Tile,
) {
    // SAFETY: the caller promises what `Kernel::run` asks for, and no end is past the tile's.
    unsafe {
        let mut at = 0;
        for end in [tile.head(size_of::<T>()), tile.bytes] {
            if end == at {
                continue;
            }
            // Where the operands can be counted at compile time, their addresses stay in registers.
            at = match (tile.sources, tile.destinations) {
                (&[a, b], &[c]) => blocks::<S, T, W, Op, BLOCK>(
                    simd,
                    &Tile { sources: &[a, b], destinations: &[c], ..*tile },
                    at,
                    end,
                ),
                (&[a, b], &[c, d]) => blocks::<S, T, W, Op, BLOCK>(
                    simd,
                    &Tile { sources: &[a, b], destinations: &[c, d], ..*tile },
                    at,
                    end,
                ),
                _ => blocks::<S, T, W, Op, BLOCK>(simd, tile, at, end),
            };
            at = blocks::<S, T, W, Op, 4>(simd, tile, at, end);
            at = blocks::<S, T, W, Op, 1>(simd, tile, at, end);
        }
    }
}

/// Reduces whole blocks of `N` elements between bytes `at` and `end`, and returns where it stopped.
/// A block stays in registers from its first load to its last store, so a destination may be a
/// source.
#[inline(always)]
unsafe fn blocks<S: Simd, T: Widen<W>, W: Number, Op: Operator, const N: usize>(
    simd: S,
    tile: &Tile,
    mut at: usize,
    end: usize,
) -> usize {
    let &Tile { sources, destinations, divisor, .. } = tile;
    let (first, rest) = (sources[0], &sources[1..]);
    while end - at >= size_of::<[T; N]>() {
        // SAFETY: the loop's condition keeps the block within every operand.
        unsafe {
            let mut block = T::widen(simd, first.add(at).cast::<[T; N]>().read_unaligned());
            for source in rest {
                let terms = T::widen(simd, source.add(at).cast::<[T; N]>().read_unaligned());
                for lane in 0..N {
                    block[lane] = Op::combine(block[lane], terms[lane]);
                }
            }
            Op::finish(&mut block, divisor);
            let result = T::narrow(simd, block);
            for destination in destinations {
                destination.add(at).cast::<[T; N]>().write_unaligned(result);
            }
        }
        at += size_of::<[T; N]>();
    }
    at
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every level of vector code that this processor has.
    fn levels() -> Vec<Level> {
        let mut levels = vec![Level::new(), Level::baseline()];
        #[cfg(target_arch = "x86_64")]
        levels.extend(Level::new().as_avx2().map(Level::Avx2));
        levels
    }

    /// Every bit pattern of a half type, times a value that makes the product need rounding.
    fn check_all_patterns<T: Widen<f32>>(widen: fn(T) -> f32, narrow: fn(f32) -> T) {
        let left: Vec<T> = (0..=u16::MAX).map(bytemuck::cast).collect();
        let right = vec![narrow(1.7); left.len()];
        for level in levels() {
            let mut result = right.clone();
            let tile = Tile {
                sources: &[left.as_ptr().cast(), right.as_ptr().cast()],
                destinations: &[result.as_mut_ptr().cast()],
                bytes: size_of_val(&left[..]),
                divisor: 1,
            };
            // SAFETY: three separate vectors of that length.
            unsafe { reduce_at::<T, f32, Prod, 64>(level, &tile) };
            for (&left, found) in left.iter().zip(result) {
                let (found, expected) =
                    (widen(found), widen(narrow(widen(left) * widen(right[0]))));
                assert!(
                    found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(),
                    "{level:?}: {found} is not {expected}"
                );
            }
        }
    }

    #[test]
    fn copies_are_exact_at_every_distance_within_a_page() {
        for (distance, bytes) in (8192..8260).flat_map(|it| [(it, 1), (it, 133), (it, 8192)]) {
            let mut found = Vec::from_iter((0..17_000).map(|at| (at % 251) as u8));
            let mut expected = found.clone();
            expected.copy_within(..bytes, distance);
            let start = found.as_mut_ptr();
            let (sources, destinations) = (&[start.cast_const()], &[start.wrapping_add(distance)]);
            // SAFETY: both lie within the vector, and apart.
            unsafe { Kernel::COPY.run(&Tile { sources, destinations, bytes, divisor: 1 }) };
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn half_types_round_as_the_half_crate_does_at_every_level() {
        check_all_patterns(f16::to_f32, f16::from_f32);
        check_all_patterns(bf16::to_f32, bf16::from_f32);
    }
}
