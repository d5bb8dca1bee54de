//! Conversions between the type that is stored and the type that a kernel works in.

use bytemuck::Pod;
use fearless_simd::Simd;
use half::{bf16, f16};

pub trait Widen<W>: Pod {
    fn widen<S: Simd, const N: usize>(simd: S, block: [Self; N]) -> [W; N];
    fn narrow<S: Simd, const N: usize>(simd: S, block: [W; N]) -> [Self; N];
}

/// `array::map` is not always inlined, and would then be compiled without the vector features.
#[inline(always)]
fn map<A: Copy, B: Pod, const N: usize>(block: [A; N], convert: impl Fn(A) -> B) -> [B; N] {
    let mut result = [B::zeroed(); N];
    for lane in 0..N {
        result[lane] = convert(block[lane]);
    }
    result
}

macro_rules! by_cast {
    ($($stored:ty => $($work:ty),+;)*) => {$($(
        impl Widen<$work> for $stored {
            #[inline(always)]
            fn widen<S: Simd, const N: usize>(_: S, block: [Self; N]) -> [$work; N] {
                map(block, |value| value as $work)
            }

            #[inline(always)]
            fn narrow<S: Simd, const N: usize>(_: S, block: [$work; N]) -> [Self; N] {
                map(block, |value| value as Self)
            }
        }
    )+)*};
}

by_cast! {
    f64 => f64; f32 => f32;
    i64 => i64, i128; i32 => i32, i64; i16 => i16, i32; i8 => i8, i32;
    u64 => u64, i128; u32 => u32, i64; u16 => u16, i32; u8 => u8, i32;
}

// The `half` crate's conversions branch on NaN, which keeps them from being vectorised. These also
// avoid shuffles: a widened block holds the low half of each 32-bit word first, then the high
// halves.
impl Widen<f32> for bf16 {
    #[inline(always)]
    fn widen<S: Simd, const N: usize>(_: S, block: [Self; N]) -> [f32; N] {
        let mut result = map(block, |value| f32::from_bits(u32::from(value.to_bits()) << 16));
        for (at, &pair) in block.as_chunks::<2>().0.iter().enumerate() {
            let word: u32 = bytemuck::cast(pair);
            result[at] = f32::from_bits(word << 16);
            result[N / 2 + at] = f32::from_bits(word & 0xffff_0000);
        }
        result
    }

    #[inline(always)]
    fn narrow<S: Simd, const N: usize>(_: S, block: [f32; N]) -> [Self; N] {
        // To nearest, ties to even. A NaN here came from a `bf16` or from the processor, so its low
        // half is zero and rounding leaves it alone.
        let round = |value: f32| value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1));
        let mut result = map(block, |value| Self::from_bits((round(value) >> 16) as u16));
        for (at, pair) in result.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            *pair = bytemuck::cast(round(block[at]) >> 16 | round(block[N / 2 + at]) & 0xffff_0000);
        }
        result
    }
}

/// Converts a block `$lanes` elements at a time with `$convert`, if the processor has `$level`.
#[cfg(target_arch = "x86_64")]
macro_rules! return_converted {
    ($level:expr, $block:ident, $lanes:literal, $convert:expr) => {
        if $level.is_some() && N % $lanes == 0 {
            use std::mem::transmute_copy;
            let mut result = [bytemuck::Zeroable::zeroed(); N];
            let parts = result.as_chunks_mut::<$lanes>().0.iter_mut();
            for (to, &from) in parts.zip($block.as_chunks::<$lanes>().0) {
                // SAFETY: the level's token proves that the instruction exists, and both types are
                // plain bytes of the vector's size.
                unsafe { *to = transmute_copy(&$convert(transmute_copy(&from))) };
            }
            return result;
        }
    };
}

#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
impl Widen<f32> for f16 {
    #[inline(always)]
    fn widen<S: Simd, const N: usize>(simd: S, block: [Self; N]) -> [f32; N] {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_mm256_cvtph_ps, _mm512_cvtph_ps};
            return_converted!(simd.level().as_avx512(), block, 16, _mm512_cvtph_ps);
            return_converted!(simd.level().as_avx2(), block, 8, _mm256_cvtph_ps);
        }
        let mut result = [0.0; N];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(&block[..], &mut result);
        result
    }

    #[inline(always)]
    fn narrow<S: Simd, const N: usize>(simd: S, block: [f32; N]) -> [Self; N] {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT as NEAREST, *};
            return_converted!(simd.level().as_avx512(), block, 16, _mm512_cvtps_ph::<NEAREST>);
            return_converted!(simd.level().as_avx2(), block, 8, _mm256_cvtps_ph::<NEAREST>);
        }
        let mut result = [Self::ZERO; N];
        half::slice::HalfFloatSliceExt::convert_from_f32_slice(&mut result[..], &block);
        result
    }
}
