//! Small collectives that the library makes for itself. They are always on host memory, and carry
//! the signature of the call that they are part of.

use bytemuck::Pod;

use super::endpoint::Endpoint;
use crate::collective::Collective;
use crate::element::{DataType, Element, ReduceOperation};
use crate::error::Result;
use crate::executor::{Buffers, CallSpec, Cut};
use crate::rank::Rank;
use crate::signature::Signature;

/// Returns once every rank has called it with this signature.
pub(crate) fn barrier(endpoint: &Endpoint, signature: Signature) -> Result<()> {
    in_place(endpoint, signature, Collective::AllReduce, Cut::Whole(0), &mut [])
}

/// Gives every rank all ranks' values. This connects every pair of ranks.
pub(crate) fn all_gather<T: Pod>(
    endpoint: &Endpoint,
    signature: Signature,
    own: T,
) -> Result<Vec<T>> {
    let mut all = vec![own; endpoint.size()];
    let cut = Cut::even(size_of::<T>(), endpoint.size());
    in_place(endpoint, signature, Collective::AllGather, cut, bytemuck::cast_slice_mut(&mut all))?;
    Ok(all)
}

/// Replaces each value with the greatest that any rank has there.
pub(crate) fn maximum<T: Element + Pod>(
    endpoint: &Endpoint,
    signature: Signature,
    values: &mut [T],
) -> Result<()> {
    let signature =
        signature.with_op(ReduceOperation::Max).on(DataType::of::<T>(), &[values.len()]);
    let cut = Cut::Whole(size_of_val(values));
    in_place(endpoint, signature, Collective::AllReduce, cut, bytemuck::cast_slice_mut(values))
}

pub(crate) fn broadcast(
    endpoint: &Endpoint,
    signature: Signature,
    bytes: &mut [u8],
    root: Rank,
) -> Result<()> {
    let (collective, cut) = (Collective::Broadcast(root.as_root()), Cut::Whole(bytes.len()));
    in_place(endpoint, signature, collective, cut, bytes)
}

pub(super) fn in_place(
    endpoint: &Endpoint,
    signature: Signature,
    collective: Collective,
    cut: Cut,
    bytes: &mut [u8],
) -> Result<()> {
    endpoint.execute(&CallSpec { signature, collective, cut }.on(Buffers::in_place(bytes)))
}
