//! The collectives in which every rank holds the whole data.

use super::Communicator;
use super::buffer::View;
use crate::collective::Collective;
use crate::element::{DataType, Element, ReduceOperation};
use crate::error::Result;
use crate::executor::{Buffers, Cut, Piece};
use crate::group::Endpoint;
use crate::signature::Signature;

pub fn all_reduce(comm: &Communicator, view: View, op: ReduceOperation) -> Result<()> {
    check_reducible(&comm.endpoint, view.data_type)?;
    all_reduce_as(comm, Signature::of(Collective::AllReduce).with_op(op), view)
}

/// `signature` has the operator, and whatever else the ranks must agree on.
#[inline]
pub fn all_reduce_as(comm: &Communicator, signature: Signature, view: View) -> Result<()> {
    let bytes = view.equal_lengths(&comm.endpoint)?;
    run(comm, signature, Collective::AllReduce, view, bytes)
}

pub fn all_reduce_many_slices<T: Element>(
    comm: &Communicator,
    slices: &mut [impl AsMut<[T]>],
    op: ReduceOperation,
) -> Result<()> {
    check_reducible(&comm.endpoint, DataType::of::<T>())?;
    let bytes = slices.iter_mut().map(|slice| {
        let slice = slice.as_mut();
        let (length, start) = (size_of_val(slice), slice.as_mut_ptr());
        // SAFETY: `bool` has been refused, and other elements are valid with any bytes.
        unsafe { std::slice::from_raw_parts_mut(start.cast(), length) }
    });
    let mut pieces = Piece::join(bytes);
    let lengths = pieces.iter().map(Piece::bytes);
    let signature = Signature::of(Collective::AllReduce).with_op(op).with_parts(lengths);
    all_reduce_as(
        comm,
        signature,
        View::of_slices(DataType::of::<T>(), Buffers::fused(&mut pieces)),
    )
}

pub fn reduce(comm: &Communicator, view: View, op: ReduceOperation, root: usize) -> Result<()> {
    let endpoint = &*comm.endpoint;
    let root = endpoint.check_rank("root", root)?;
    check_reducible(endpoint, view.data_type)?;
    let (input, _) = view.memory.lengths();
    let bytes = if root == endpoint.rank() { view.equal_lengths(endpoint)? } else { input };
    let collective = Collective::Reduce(root.as_root());
    run(comm, Signature::of(collective).with_op(op), collective, view, bytes)
}

pub fn broadcast(comm: &Communicator, view: View, root: usize) -> Result<()> {
    let endpoint = &*comm.endpoint;
    let root = endpoint.check_rank("root", root)?;
    let (_, output) = view.memory.lengths();
    let bytes = if root == endpoint.rank() { view.equal_lengths(endpoint)? } else { output };
    let collective = Collective::Broadcast(root.as_root());
    run(comm, Signature::of(collective), collective, view, bytes)
}

#[inline]
pub fn check_reducible(endpoint: &Endpoint, data_type: DataType) -> Result<()> {
    if data_type == DataType::Bool {
        return Err(
            endpoint.invalid("bool values can be moved, but not reduced; cast them to integers")
        );
    }
    Ok(())
}

#[inline]
fn run(
    comm: &Communicator,
    signature: Signature,
    collective: Collective,
    view: View,
    bytes: usize,
) -> Result<()> {
    let signature = view.sign(signature, bytes);
    view.run(comm, signature, collective, Cut::Whole(bytes))
}
