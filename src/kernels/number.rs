//! The types that kernels work in, and the operators over them.

pub trait Number: bytemuck::Pod {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    /// Turns sums of `count` terms into means.
    fn divide<const N: usize>(block: &mut [Self; N], count: usize);
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn mul(self, other: Self) -> Self { self * other }
            // Unlike the standard `min` and `max`, these keep a NaN from either side.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                if (self < other) | self.is_nan() { self } else { other }
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                if (self > other) | self.is_nan() { self } else { other }
            }
            #[inline(always)]
            fn divide<const N: usize>(block: &mut [Self; N], count: usize) {
                // Only a power of two has an exact reciprocal.
                if count.is_power_of_two() {
                    let reciprocal = 1.0 / count as Self;
                    for lane in block { *lane *= reciprocal }
                } else {
                    for lane in block { *lane /= count as Self }
                }
            }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty),* => $divide:expr) => {$(
        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn mul(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn least(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self { self.max(other) }
            #[inline(always)]
            fn divide<const N: usize>(block: &mut [Self; N], count: usize) {
                for lane in block { *lane = $divide(*lane as _, count) as Self }
            }
        }
    )*};
}

floats!(f32, f64);
integers!(i8, i16, i32, i64, u8, u16, u32, u64 => divide_small);
integers!(i128 => divide_large);

/// Processors have vector division for floats, but not for integers. This is exact for sums of
/// 32-bit values: they fit in 53 bits, and a fractional quotient is too far from any integer to be
/// rounded to it.
#[inline(always)]
fn divide_small(sum: f64, count: usize) -> i64 {
    // Adding 1.5 * 2^52 leaves a whole number in the low bits; `as` would not be vectorised.
    const SHIFT: f64 = (3u64 << 51) as f64;
    ((sum / count as f64).trunc() + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i64
}

#[inline(always)]
fn divide_large(sum: i128, count: usize) -> i128 {
    match i64::try_from(sum) {
        Ok(sum) => (sum / count as i64).into(),
        Err(_) => sum / count as i128,
    }
}

pub trait Operator {
    fn combine<W: Number>(left: W, right: W) -> W;

    #[inline(always)]
    fn finish<W: Number, const N: usize>(_block: &mut [W; N], _divisor: usize) {}
}

macro_rules! operators {
    ($($name:ident: $method:ident $({ $($finish:tt)* })?),*) => {$(
        pub struct $name;

        impl Operator for $name {
            #[inline(always)]
            fn combine<W: Number>(left: W, right: W) -> W {
                left.$method(right)
            }

            $($($finish)*)?
        }
    )*};
}

operators!(Sum: add, Prod: mul, Min: least, Max: greatest, Mean: add {
    #[inline(always)]
    fn finish<W: Number, const N: usize>(block: &mut [W; N], divisor: usize) {
        W::divide(block, divisor);
    }
});
