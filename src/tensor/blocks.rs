//! The collectives that split and join tensors along a dimension.
//!
//! Each moves that dimension to the front, where the parts lie end to end, runs the collective on
//! slices, and moves it back.

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use super::broadcast::{Announced, announce};
use super::description::Description;
use super::flat::Flat;
use crate::collective::Collective;
use crate::communicator::{Communicator, Counts, blocks, whole};
use crate::element::ReduceOperation;
use crate::error::Result;
use crate::group::values;
use crate::signature::Signature;

/// An all-gather or a gather. Also returns how much came from each rank.
pub fn gather<const D: usize, K: Basic>(
    comm: &Communicator,
    collective: Collective,
    tensor: Tensor<D, K>,
    dim: usize,
) -> Result<(Tensor<D, K>, Vec<usize>)> {
    check_dim::<D>(comm, dim)?;
    let signature = Signature::of(collective).with_dim(dim);
    let (own, origin) = Flat::of(tensor, comm)?;
    let all = values::all_gather(&comm.endpoint, signature, &own.description())?;
    Description::check_alike(&all, dim, signature, comm)?;
    let lengths: Vec<_> = all.iter().map(|part| part.shape[dim]).collect();
    let whole = all[0].resized(dim, total(&lengths));
    let parts = Parts { signature, collective, whole, dim, lengths };
    Ok((origin.restore(parts.run(comm, own)?), parts.lengths))
}

/// Parts have these `lengths`, if there are any.
pub fn reduce_scatter<const D: usize, K: Basic>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
    op: ReduceOperation,
    dim: usize,
    lengths: Option<Vec<usize>>,
) -> Result<Tensor<D, K>> {
    let (own, origin) = Flat::of(tensor, comm)?;
    whole::check_reducible(&comm.endpoint, own.data_type())?;
    check_dim::<D>(comm, dim)?;
    let collective = Collective::ReduceScatter;
    let signature = Signature::of(collective).with_op(op).with_dim(dim);
    let whole = own.description();
    let lengths = lengths.unwrap_or_else(|| balanced(whole.shape[dim], comm.size()));
    let parts = Parts { signature, collective, whole, dim, lengths };
    Ok(origin.restore(parts.run(comm, own)?))
}

pub fn scatter<const D: usize, K: Basic>(
    comm: &Communicator,
    root: usize,
    tensor: Option<Tensor<D, K>>,
    dim: usize,
    device: &Device,
) -> Result<Tensor<D, K>> {
    check_dim::<D>(comm, dim)?;
    let root = comm.endpoint.check_rank("root", root)?;
    let collective = Collective::Scatter(root.as_root());
    let signature = Signature::of(collective).with_dim(dim);
    let Announced { own, description: whole, placeholder, origin } =
        announce(comm, signature, root, tensor, device)?;
    let input = match own {
        Some(own) => own.move_to(&placeholder, comm)?,
        None => placeholder.allocate(&whole.resized(dim, 0), comm)?,
    };
    let lengths = balanced(whole.shape[dim], comm.size());
    let parts = Parts { signature, collective, whole, dim, lengths };
    Ok(origin.restore(parts.run(comm, input)?))
}

/// Parts have these `lengths`, if there are any. Also returns how much came from each rank.
pub fn all_to_all<const D: usize, K: Basic>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
    split_dim: usize,
    join_dim: usize,
    lengths: Option<Vec<usize>>,
) -> Result<(Tensor<D, K>, Vec<usize>)> {
    check_dim::<D>(comm, split_dim)?;
    check_dim::<D>(comm, join_dim)?;
    let mut signature = Signature::of(Collective::AllToAll).with_dim(split_dim);
    if join_dim != split_dim {
        signature = signature.with_parts([join_dim]);
    }
    let (own, origin) = Flat::of(tensor, comm)?;
    let (length, size) = (own.shape()[split_dim], comm.size());
    let lengths = lengths.unwrap_or_else(|| balanced(length, size));
    if lengths.len() != size || total(&lengths) != length {
        let reason =
            format!("it needs {size} lengths that add up to {length}, but passed {lengths:?}");
        return Err(comm.endpoint.invalid(reason));
    }
    let (joined, lengths) = exchange_parts(comm, signature, own, lengths, split_dim, join_dim)?;
    Ok((origin.restore(joined), lengths))
}

fn exchange_parts(
    comm: &Communicator,
    signature: Signature,
    own: Flat,
    lengths: Vec<usize>,
    split: usize,
    join: usize,
) -> Result<(Flat, Vec<usize>)> {
    let sent = counts(&own.description(), split, &lengths);
    let all = values::all_gather(&comm.endpoint, signature, &(own.description(), lengths))?;
    Description::check_alike(all.iter().map(|(whole, _)| whole), join, signature, comm)?;
    let part = |(whole, lengths): &(Description, Vec<usize>)| {
        whole.resized(split, lengths.get(comm.rank()).copied().unwrap_or(0))
    };
    let parts: Vec<_> = all.iter().map(part).collect();
    let received: Vec<_> = parts.iter().map(Description::elements).collect();
    let lengths: Vec<_> = parts.iter().map(|part| part.shape[join]).collect();
    let is_even = all.iter().all(|(whole, lengths)| {
        *whole == all[0].0 && lengths.iter().all(|length| Some(length) == all[0].1.first())
    });
    let joined = parts[0].resized(join, total(&lengths));

    let (data_type, own) = (own.data_type(), own.swap_to_front(split));
    let mut result = own.allocate(&joined.swap_to_front(join), comm)?;
    result.fill(Some(&own), None, |view| {
        blocks::all_to_all_by_counts(
            comm,
            signature.on(data_type, &[]),
            view,
            &sent,
            &received,
            is_even,
        )
    })?;
    if split != join {
        // Each part has arrived with `split` in front, and needs `join` there.
        let mut start = 0;
        for (part, length) in parts.into_iter().zip(received) {
            let mut arrived = own.allocate(&part.swap_to_front(split), comm)?;
            arrived.assign(0, &result, start..start + length);
            result.assign(start, &arrived.swap_to_front(split).swap_to_front(join), 0..length);
            start += length;
        }
    }
    Ok((result.swap_to_front(join), lengths))
}

/// A call between a whole and its parts, which have these lengths along `dim`.
struct Parts {
    signature: Signature,
    collective: Collective,
    whole: Description,
    dim: usize,
    lengths: Vec<usize>,
}

impl Parts {
    fn run(&self, comm: &Communicator, input: Flat) -> Result<Flat> {
        let &Self { signature, collective, ref whole, dim, ref lengths } = self;
        let kept = match collective {
            Collective::Gather(root) if usize::from(root) != comm.rank() => 0,
            Collective::Gather(_) | Collective::AllGather => whole.shape[dim],
            _ => lengths[comm.rank()],
        };
        let input = input.swap_to_front(dim);
        let mut output = input.allocate(&whole.resized(dim, kept).swap_to_front(dim), comm)?;
        output.fill(Some(&input), Some(&whole.shape), |view| {
            let counts = counts(whole, dim, lengths);
            blocks::between_whole_and_block(
                comm,
                signature,
                collective,
                view,
                Counts::PerRank(&counts),
            )
        })?;
        Ok(output.swap_to_front(dim))
    }
}

fn check_dim<const D: usize>(comm: &Communicator, dim: usize) -> Result<()> {
    if dim >= D {
        return Err(comm
            .endpoint
            .invalid(format!("it names dimension {dim} of a tensor that has {D}")));
    }
    Ok(())
}

/// Divides `length` among `size` ranks. The first get one more.
fn balanced(length: usize, size: usize) -> Vec<usize> {
    (0..size).map(|rank| length / size + usize::from(rank < length % size)).collect()
}

fn total(lengths: &[usize]) -> usize {
    lengths.iter().fold(0, |sum, &length| sum.saturating_add(length))
}

/// The elements in each part of `whole`, cut along `dim` into these lengths.
fn counts(whole: &Description, dim: usize, lengths: &[usize]) -> Vec<usize> {
    let layer = whole.resized(dim, 1).elements();
    lengths.iter().map(|length| length.saturating_mul(layer)).collect()
}
