//! Reduces N regions in their order, and writes the result to M.

use cubecl::prelude::*;

use super::{
    NEVER, PackDirection, Region, argument, count_as_read, element_type, grid, most_buffers, pack,
    vector_width,
};
use crate::element::{DataType, ReduceOperation};

/// Where the terms of a reduction lie.
pub(crate) enum Sources<'a> {
    Apart(&'a [Region]),
    /// One after the other, `stride` elements apart.
    Stacked {
        first: Region,
        count: usize,
        stride: usize,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct ReduceKernel<'a> {
    pub client: &'a Client,
    pub data_type: DataType,
    /// Ignored if there is only one source, which is copied.
    pub op: ReduceOperation,
}

/// What a kernel is compiled for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Specialization {
    /// The buffer of each source, then of each destination.
    buffers: Vec<usize>,
    sources: usize,
    is_stacked: bool,
    op: ReduceOperation,
    is_integer_mean: bool,
}

impl ReduceKernel<'_> {
    /// The stride, in elements, that keeps every term of a stack aligned for any vector width.
    pub fn stride(length: usize) -> usize {
        length.next_multiple_of(16)
    }

    /// A destination may be the same memory as a term, but regions must not overlap otherwise.
    pub fn run(self, terms: Sources, destinations: &[Region], length: usize) {
        let (sources, stack) = match &terms {
            Sources::Apart(sources) => (*sources, (1, 0)),
            Sources::Stacked { first, count, stride } => {
                (std::slice::from_ref(first), (*count, *stride))
            }
        };
        let (most, count) = (most_buffers(self.client), sources.len() * stack.0);
        if length == 0 || distinct(sources.iter().chain(destinations)).0.len() <= most {
            self.in_vectors(sources, stack, destinations, length, count);
        } else if sources.len() >= most {
            let stride = Self::stride(length);
            let stack = self.client.empty(count * stride * self.data_type.size());
            let pieces =
                sources.iter().zip(0..).map(|(term, at)| (term.clone(), at * stride, length));
            pack(self.client, self.data_type, &stack, &Vec::from_iter(pieces), PackDirection::Pack);
            self.run(
                Sources::Stacked { first: Region::of(&stack), count, stride },
                destinations,
                length,
            );
        } else {
            let (first, rest) = destinations.split_at(1);
            self.in_vectors(sources, stack, first, length, count);
            rest.chunks(most - 1).for_each(|some| self.in_vectors(first, (1, 0), some, length, 1));
        }
    }

    /// Turns sums of `terms` floats into their means, in place.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub fn divide(self, sums: Region, length: usize, terms: usize) {
        let sums = [sums];
        self.in_vectors(&sums, (1, 0), &sums, length, terms);
    }

    /// One launch for the whole vectors, and one for what is left of an odd length.
    fn in_vectors(
        self,
        sources: &[Region],
        (count, stride): (usize, usize),
        destinations: &[Region],
        length: usize,
        terms: usize,
    ) {
        let (regions, element) = (|| sources.iter().chain(destinations), self.data_type.size());
        let (buffers, indices) = distinct(regions());
        assert!(regions().zip(0..).all(|(region, at)| {
            let end =
                region.start + length + if at < sources.len() { (count - 1) * stride } else { 0 };
            length == 0 || (end * element) as u64 <= region.handle.size_in_used()
        }));
        let spec = Specialization {
            buffers: indices,
            sources: sources.len(),
            is_stacked: count > 1,
            op: if terms == 1 { ReduceOperation::Sum } else { self.op },
            is_integer_mean: terms > 1
                && self.op == ReduceOperation::Mean
                && !self.data_type.is_float(),
        };
        let types = types(self.data_type, spec.op, terms).map(element_type);

        let widest =
            vector_width(self.client, element, regions().map(|it| it.start).chain([stride]));
        let body = length / widest * widest;
        for (range, width) in [(0..body, widest), (body..length, 1)] {
            if range.is_empty() {
                continue;
            }
            let handles = || buffers.iter().map(|buffer| &buffer.handle);
            let (cubes, dim, address) = grid(self.client, range.len() / width, element, handles());
            // SAFETY: the assertion above keeps every region within its buffer.
            unsafe {
                reduce_kernel::launch_unchecked(
                    self.client,
                    cubes,
                    dim,
                    address,
                    width,
                    handles().map(|handle| argument(handle, element)).collect(),
                    regions().map(|region| (region.start + range.start) / width).collect(),
                    range.len() / width,
                    stride / width,
                    terms as u32,
                    NEVER,
                    spec.clone(),
                    types,
                );
            }
        }
    }
}

/// The buffers that `regions` lie in, and which one each lies in. A buffer that is written must
/// not be bound twice.
fn distinct<'a>(regions: impl Iterator<Item = &'a Region>) -> (Vec<&'a Region>, Vec<usize>) {
    let mut buffers: Vec<&Region> = Vec::new();
    let indices = Vec::from_iter(regions.map(|region| {
        buffers.iter().position(|known| known.shares_buffer(region)).unwrap_or_else(|| {
            buffers.push(region);
            buffers.len() - 1
        })
    }));
    (buffers, indices)
}

/// The type to load and store, and the type to work in.
fn types(data_type: DataType, op: ReduceOperation, terms: usize) -> [DataType; 2] {
    use DataType::*;
    // Only unsigned integers are promised to wrap around.
    let wraps = matches!(op, ReduceOperation::Sum | ReduceOperation::Prod);
    match data_type {
        _ if terms == 1 => [data_type; 2],
        F16 | BF16 => [data_type, F32],
        I8 if wraps => [U8, U32],
        I16 if wraps => [U16, U32],
        I32 if wraps => [U32; 2],
        I64 if wraps => [U64; 2],
        I8 | I16 => [data_type, I32],
        U8 | U16 => [data_type, U32],
        _ => [data_type; 2],
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn reduce_kernel<E: Numeric, W: Numeric, N: Size>(
    buffers: &mut Sequence<Box<[Vector<E, N>]>>,
    starts: Sequence<usize>,
    vectors: usize,
    stride: usize,
    terms: u32,
    never: u32,
    #[comptime] spec: Specialization,
    #[define(E, W)] _types: [ElemType; 2],
) {
    if ABSOLUTE_POS >= vectors {
        terminate!();
    }
    let count = Vector::<W, N>::cast_from(terms);
    let first = *starts.index(0usize) + ABSOLUTE_POS;
    let mut total = Vector::<W, N>::cast_from(buffers.index(0usize)[first]);
    // The sum of integers may overflow, so their mean adds quotients and remainders separately.
    let mut rest = Vector::<W, N>::from_int(0);
    if comptime![spec.is_integer_mean] {
        rest = total - total / count * count;
        total /= count;
    }

    #[unroll]
    for source in 1..comptime![spec.sources] {
        let buffer = buffers.index(comptime![spec.buffers[source]]);
        let term = Vector::cast_from(buffer[*starts.index(source) + ABSOLUTE_POS]);
        combine(&mut total, &mut rest, term, count, comptime![spec.clone()]);
    }
    if comptime![spec.is_stacked] {
        for layer in 1..terms as usize {
            let term = Vector::cast_from(buffers.index(0usize)[first + layer * stride]);
            combine(&mut total, &mut rest, term, count, comptime![spec.clone()]);
        }
    }

    if comptime![spec.is_integer_mean] {
        total = toward_zero(total + rest / count, rest - rest / count * count);
    } else if comptime![spec.op == ReduceOperation::Mean] {
        total /= count;
    }
    let result = Vector::<E, N>::cast_from(total);
    #[unroll]
    for destination in comptime![spec.sources]..comptime![spec.buffers.len()] {
        let buffer = buffers.index_mut(comptime![spec.buffers[destination]]);
        count_as_read(buffer, never);
        buffer[*starts.index(destination) + ABSOLUTE_POS] = result;
    }
}

#[cube]
fn combine<W: Numeric, N: Size>(
    total: &mut Vector<W, N>,
    rest: &mut Vector<W, N>,
    term: Vector<W, N>,
    count: Vector<W, N>,
    #[comptime] spec: Specialization,
) {
    let old = *total;
    if comptime![spec.is_integer_mean] {
        *rest += term - term / count * count;
        *total = old + term / count;
    } else if comptime![spec.op == ReduceOperation::Prod] {
        *total = old * term;
    } else if comptime![spec.op == ReduceOperation::Min] {
        // With a NaN both comparisons fail, and the sum propagates the NaN.
        let other = select_many(term.less_than(&old), term, old + term);
        *total = select_many(old.less_equal(&term), old, other);
    } else if comptime![spec.op == ReduceOperation::Max] {
        let other = select_many(old.less_than(&term), term, old + term);
        *total = select_many(term.less_equal(&old), old, other);
    } else {
        *total = old + term;
    }
}

/// `whole` plus a fraction that has the sign of `rest`, rounded toward zero.
#[cube]
fn toward_zero<W: Numeric, N: Size>(whole: Vector<W, N>, rest: Vector<W, N>) -> Vector<W, N> {
    let zero = Vector::<W, N>::from_int(0);
    let one = Vector::<W, N>::from_int(1);
    let if_positive = select_many(rest.less_than(&zero), whole - one, whole);
    let if_negative = select_many(zero.less_than(&rest), whole + one, whole);
    select_many(
        zero.less_than(&whole),
        if_positive,
        select_many(whole.less_than(&zero), if_negative, whole),
    )
}
