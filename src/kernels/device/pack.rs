//! Copies many regions into one bucket, or back, in few launches.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{
    NEVER, Region, argument, count_as_read, element_type, grid, most_buffers, vector_width,
};
use crate::element::DataType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum PackDirection {
    Pack,
    Unpack,
}

/// Each piece is a region, its offset in the bucket, and its length.
pub(crate) fn pack(
    client: &Client,
    data_type: DataType,
    bucket: &Handle,
    pieces: &[(Region, usize, usize)],
    direction: PackDirection,
) {
    let element = data_type.size();
    let holds = |handle: &Handle, end: usize| (end * element) as u64 <= handle.size_in_used();
    for pieces in pieces.chunks(most_buffers(client) - 1) {
        assert!(pieces.iter().all(|(region, place, length)| {
            holds(&region.handle, region.start + length) && holds(bucket, place + length)
        }));
        let longest = pieces.iter().map(|piece| piece.2).max().unwrap_or(0);
        let counts =
            || pieces.iter().flat_map(|(region, place, length)| [region.start, *place, *length]);
        let width = if longest == 0 { 1 } else { vector_width(client, element, counts()) };
        let handles = || pieces.iter().map(|piece| &piece.0.handle);
        let (cubes, dim, address) =
            grid(client, longest / width, element, handles().chain([bucket]));
        // SAFETY: the assertion above keeps every piece within both its buffers.
        unsafe {
            pack_kernel::launch_unchecked(
                client,
                cubes,
                dim,
                address,
                width,
                argument(bucket, element),
                handles().map(|handle| argument(handle, element)).collect(),
                counts().map(|count| count / width).collect(),
                NEVER,
                pieces.len(),
                direction,
                element_type(data_type),
            );
        }
    }
}

/// Makes this stream wait, on the device, for all that other streams did before they allocated
/// `marks`.
///
/// CubeCL orders a launch after the allocation of its buffers, and not after later writes to them.
/// So only a newly allocated buffer can serve as a marker for all earlier work.
pub(crate) fn follow<'a>(client: &Client, marks: impl Iterator<Item = &'a Handle>) {
    let nothing = Vec::from_iter(marks.map(|mark| (Region::of(mark), 0, 0)));
    pack(client, DataType::U32, &client.empty(4), &nothing, PackDirection::Pack);
}

/// `counts` has three numbers for each piece: its start, its offset in the bucket and its length.
#[cube(launch_unchecked, address_type = "dynamic")]
fn pack_kernel<E: Numeric, N: Size>(
    bucket: &mut [Vector<E, N>],
    pieces: &mut Sequence<Box<[Vector<E, N>]>>,
    counts: Sequence<usize>,
    never: u32,
    #[comptime] count: usize,
    #[comptime] direction: PackDirection,
    #[define(E)] _type: ElemType,
) {
    if comptime![direction == PackDirection::Pack] {
        count_as_read(bucket, never);
    }
    #[unroll]
    for index in 0..count {
        if ABSOLUTE_POS < *counts.index(comptime![3 * index + 2]) {
            let own = *counts.index(comptime![3 * index]) + ABSOLUTE_POS;
            let place = *counts.index(comptime![3 * index + 1]) + ABSOLUTE_POS;
            if comptime![direction == PackDirection::Pack] {
                bucket[place] = pieces.index(index)[own];
            } else {
                let piece = pieces.index_mut(index);
                piece[own] = bucket[place];
            }
        }
    }
}
