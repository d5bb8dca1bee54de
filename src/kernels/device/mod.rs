//! The N-to-M reduce, the packing and scaling of buckets and a checksum, for every CubeCL runtime.
//!
//! Launches go to the caller's stream, and nothing here waits for the device.

mod checksum;
mod pack;
mod reduce;
mod scale;

use cubecl::ir::{ElemType, FloatKind, IntKind, UIntKind};
use cubecl::prelude::*;
use cubecl::server::Handle;

pub(crate) use self::checksum::partial_checksums;
pub(crate) use self::pack::{PackDirection, follow, pack};
pub(crate) use self::reduce::{ReduceKernel, Sources};
pub(crate) use self::scale::scale;
use crate::element::DataType;

/// A place in device memory.
#[derive(Clone)]
pub(crate) struct Region {
    pub handle: Handle,
    /// In elements.
    pub start: usize,
}

impl Region {
    pub fn of(handle: &Handle) -> Self {
        Self { handle: handle.clone(), start: 0 }
    }

    fn shares_buffer(&self, other: &Self) -> bool {
        self.handle.clone().binding().claim_key() == other.handle.clone().binding().claim_key()
    }
}

fn element_type(data_type: DataType) -> ElemType {
    match data_type {
        DataType::F64 => ElemType::Float(FloatKind::F64),
        DataType::F32 => ElemType::Float(FloatKind::F32),
        DataType::F16 => ElemType::Float(FloatKind::F16),
        DataType::BF16 => ElemType::Float(FloatKind::BF16),
        DataType::I64 => ElemType::Int(IntKind::I64),
        DataType::I32 => ElemType::Int(IntKind::I32),
        DataType::I16 => ElemType::Int(IntKind::I16),
        DataType::I8 => ElemType::Int(IntKind::I8),
        DataType::U64 => ElemType::UInt(UIntKind::U64),
        DataType::U32 => ElemType::UInt(UIntKind::U32),
        DataType::U16 => ElemType::UInt(UIntKind::U16),
        DataType::U8 => ElemType::UInt(UIntKind::U8),
        DataType::Bool => ElemType::Bool,
    }
}

/// How many buffers one launch may name. CubeCL takes up to two bindings for its own use.
fn most_buffers(client: &Client) -> usize {
    (client.properties().hardware.max_bindings as usize).clamp(4, 34) - 2
}

/// The widest vector that the device loads well, and that divides all of `counts`.
fn vector_width(client: &Client, element: usize, counts: impl Iterator<Item = usize>) -> usize {
    let bits = counts.fold(0, |bits, count| bits | count);
    client.io_optimized_vector_sizes(element).find(|width| bits % width == 0).unwrap_or(1)
}

fn argument(handle: &Handle, element: usize) -> BufferArg {
    // SAFETY: the length is the handle's own.
    unsafe { BufferArg::from_raw_parts(handle.clone(), handle.size_in_used() as usize / element) }
}

/// A launch grid with one unit (GPU thread) for each vector, and an index type wide enough for all
/// of `handles`.
fn grid<'a>(
    client: &Client,
    vectors: usize,
    element: usize,
    handles: impl Iterator<Item = &'a Handle>,
) -> (CubeCount, CubeDim, AddressType) {
    let longest = handles.map(|handle| handle.size_in_used() as usize / element).max();
    let dim = CubeDim::new(client, vectors.max(1));
    let count = cubecl::calculate_cube_count_elemwise(client, vectors.max(1), dim);
    // The grid is rounded up, so its last units lie past the longest buffer.
    (count, dim, AddressType::from_len(2 * longest.unwrap_or(0)))
}

/// An argument that the compiler cannot know to be zero.
const NEVER: u32 = 0;

/// For a kernel that writes only part of `buffer`. CubeCL marks the output of a failed launch, and
/// a later launch clears the mark on all that it binds, unless it reads that too.
#[cube]
fn count_as_read<E: Numeric, N: Size>(buffer: &mut [Vector<E, N>], never: u32) {
    if never != 0 {
        buffer[0] = buffer[never as usize];
    }
}
