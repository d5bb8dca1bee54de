//! Multiplies floats by a factor, and converts them to another type.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{argument, element_type, grid, vector_width};
use crate::element::DataType;

/// Writes `length` elements of `from`, times `factor`, to `to`, or without that in place. Each is
/// rounded once.
pub(crate) fn scale(
    client: &Client,
    from: (&Handle, DataType),
    to: Option<(&Handle, DataType)>,
    length: usize,
    factor: f64,
) {
    let (target, target_type) = to.unwrap_or(from);
    let holds = |(handle, data_type): (&Handle, DataType)| {
        (length * data_type.size()) as u64 <= handle.size_in_used()
    };
    assert!(holds(from) && holds((target, target_type)));
    if length == 0 {
        return;
    }
    let types = [from.1, target_type];
    let work_type = if types.contains(&DataType::F64) { DataType::F64 } else { DataType::F32 };
    let sizes = types.map(DataType::size);
    let width = vector_width(client, sizes[0].max(sizes[1]), [length].into_iter());
    let handles = [from.0, target].into_iter();
    let (cubes, dim, address) = grid(client, length / width, sizes[0].min(sizes[1]), handles);
    let source = to.map(|_| argument(from.0, sizes[0]));
    // SAFETY: the assertion above keeps the kernel within both buffers.
    unsafe {
        scale_kernel::launch_unchecked(
            client,
            cubes,
            dim,
            address,
            width,
            source.into_iter().collect(),
            argument(target, sizes[1]),
            InputScalar::new(factor, element_type(work_type)),
            length / width,
            to.is_none(),
            [from.1, target_type, work_type].map(element_type),
        );
    }
}

/// `source` is empty in place, since a buffer that is written must not be bound twice.
#[cube(launch_unchecked, address_type = "dynamic")]
fn scale_kernel<S: Float, T: Float, W: Float, N: Size>(
    source: &Sequence<Box<[Vector<S, N>]>>,
    target: &mut [Vector<T, N>],
    factor: InputScalar,
    vectors: usize,
    #[comptime] is_in_place: bool,
    #[define(S, T, W)] _types: [ElemType; 3],
) {
    if ABSOLUTE_POS >= vectors {
        terminate!();
    }
    let value = if comptime![is_in_place] {
        Vector::<W, N>::cast_from(target[ABSOLUTE_POS])
    } else {
        Vector::<W, N>::cast_from(source.index(0usize)[ABSOLUTE_POS])
    };
    target[ABSOLUTE_POS] = Vector::cast_from(value * Vector::<W, N>::new(factor.get::<W>()));
}
