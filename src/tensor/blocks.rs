//! The collectives that split and join tensors along a dimension.
//!
//! Each moves that dimension to the front, where the parts lie end to end, runs the collective on
//! slices, and moves it back.

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor};

use super::Announced;
use super::description::Description;
use super::flat::Flat;
use crate::communicator::{Communicator, Counts};
use crate::element::ReduceOperation;
use crate::error::Result;
use crate::signature::{Collective, Signature};
use crate::strategies::Pattern;

impl Communicator {
    /// Gives every rank all ranks' tensors, joined along `dim` in rank order. They may differ in
    /// length along `dim`.
    ///
    /// ```
    /// # use burn::tensor::{Device, Tensor};
    /// # let comm = burn_ccl::Communicator::from_env()?;
    /// let columns = Tensor::<2>::ones([4, 3], &Device::flex());
    /// assert_eq!(comm.all_gather(columns, 1)?.dims(), [4, 3 * comm.size()]);
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn all_gather<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        dim: usize,
    ) -> Result<Tensor<D, K>> {
        Ok(self.all_gather_with_lengths(tensor, dim)?.0)
    }

    /// Also returns how much came from each rank.
    pub(crate) fn all_gather_with_lengths<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        dim: usize,
    ) -> Result<(Tensor<D, K>, Vec<usize>)> {
        let signature = self.along::<D>(Signature::new(Collective::AllGather), dim)?;
        let (flat, home) = Flat::of(tensor, self)?;
        let (whole, lengths) = self.gather_along(signature, Pattern::AllGather, flat, dim)?;
        Ok((home.receive(whole), lengths))
    }

    /// Like [`all_gather`](Self::all_gather), but only `root` gets the result.
    pub fn gather<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        dim: usize,
        root: usize,
    ) -> Result<Option<Tensor<D, K>>> {
        let root = self.named("root", root)?;
        let signature = self.along::<D>(Signature::new(Collective::Gather).with_root(root), dim)?;
        let (flat, home) = Flat::of(tensor, self)?;
        let (whole, _) = self.gather_along(signature, Pattern::Gather(root), flat, dim)?;
        Ok((root.index() == self.rank()).then(|| home.receive(whole)))
    }

    /// Reduces all ranks' tensors, and gives each rank its part of the result along `dim`. Where
    /// that does not divide evenly, the first ranks get one more.
    pub fn reduce_scatter<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        op: ReduceOperation,
        dim: usize,
    ) -> Result<Tensor<D, K>> {
        self.reduce_scatter_by(tensor, op, dim, None)
    }

    /// Parts have these `lengths`, if there are any.
    pub(crate) fn reduce_scatter_by<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        op: ReduceOperation,
        dim: usize,
        lengths: Option<Vec<usize>>,
    ) -> Result<Tensor<D, K>> {
        let (flat, home) = Flat::of(tensor, self)?;
        let signature =
            self.along::<D>(self.reduction(Collective::ReduceScatter, flat.data_type(), op)?, dim)?;
        let whole = flat.description();
        let lengths = lengths.unwrap_or_else(|| self.balanced(whole.shape[dim]));
        let parts = Parts { signature, pattern: Pattern::ReduceScatter, whole, dim, lengths };
        Ok(home.receive(parts.run(self, flat)?))
    }

    /// Splits the tensor that `root` passes as [`reduce_scatter`](Self::reduce_scatter) does, and
    /// gives each rank its part on `device`. The others pass `None`.
    pub fn scatter<const D: usize, K: Basic>(
        &self,
        root: usize,
        tensor: Option<Tensor<D, K>>,
        dim: usize,
        device: &Device,
    ) -> Result<Tensor<D, K>> {
        let signature = self.along::<D>(Signature::new(Collective::Scatter), dim)?;
        let Announced { values, description, token, home } =
            self.announce_tensor(signature, root, tensor, device)?;
        let root = self.named("root", root)?;
        let flat = match values {
            Some(values) => values.beside(&token, self)?,
            None => token.blank(&description.resized(dim, 0), self)?,
        };
        let (signature, lengths) =
            (signature.with_root(root), self.balanced(description.shape[dim]));
        let parts =
            Parts { signature, pattern: Pattern::Scatter(root), whole: description, dim, lengths };
        Ok(home.receive(parts.run(self, flat)?))
    }

    /// Splits `tensor` along `split_dim` as [`reduce_scatter`](Self::reduce_scatter) does, sends
    /// part `i` to rank `i`, and joins what it receives along `join_dim`. The ranks' tensors may
    /// differ in length along `join_dim`.
    pub fn all_to_all<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        split_dim: usize,
        join_dim: usize,
    ) -> Result<Tensor<D, K>> {
        Ok(self.all_to_all_by(tensor, split_dim, join_dim, None)?.0)
    }

    /// Parts have these `lengths`, if there are any. Also returns how much came from each rank.
    pub(crate) fn all_to_all_by<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        split_dim: usize,
        join_dim: usize,
        lengths: Option<Vec<usize>>,
    ) -> Result<(Tensor<D, K>, Vec<usize>)> {
        let signature = self.along::<D>(Signature::new(Collective::AllToAll), split_dim)?;
        self.along::<D>(signature, join_dim)?;
        let signature =
            if join_dim == split_dim { signature } else { signature.with_parts([join_dim]) };
        let (flat, home) = Flat::of(tensor, self)?;
        let length = flat.shape()[split_dim];
        let lengths = lengths.unwrap_or_else(|| self.balanced(length));
        if lengths.len() != self.size() || total(&lengths) != length {
            let size = self.size();
            return Err(self.invalid(format!(
                "it needs {size} lengths that add up to {length}, but passed {lengths:?}"
            )));
        }
        let (joined, lengths) = self.swap_parts(signature, flat, lengths, split_dim, join_dim)?;
        Ok((home.receive(joined), lengths))
    }

    /// Sends the next `lengths[i]` of `tensor` along `dim` to rank `i`. Returns what it receives,
    /// joined along `dim`, and how much of that came from each rank.
    pub fn all_to_all_v<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        dim: usize,
        lengths: &[usize],
    ) -> Result<(Tensor<D, K>, Vec<usize>)> {
        self.all_to_all_by(tensor, dim, dim, Some(lengths.into()))
    }

    fn along<const D: usize>(&self, signature: Signature, dim: usize) -> Result<Signature> {
        match dim < D {
            true => Ok(signature.with_dim(dim)),
            false => {
                Err(self.invalid(format!("it names dimension {dim} of a tensor that has {D}")))
            }
        }
    }

    fn balanced(&self, length: usize) -> Vec<usize> {
        (0..self.size())
            .map(|rank| length / self.size() + usize::from(rank < length % self.size()))
            .collect()
    }

    fn gather_along(
        &self,
        signature: Signature,
        pattern: Pattern,
        own: Flat,
        dim: usize,
    ) -> Result<(Flat, Vec<usize>)> {
        let all = self.share(signature, &own.description())?;
        Description::check_alike(&all, dim, signature, self)?;
        let lengths = Vec::from_iter(all.iter().map(|part| part.shape[dim]));
        let parts =
            Parts { signature, pattern, whole: all[0].resized(dim, total(&lengths)), dim, lengths };
        Ok((parts.run(self, own)?, parts.lengths))
    }

    fn swap_parts(
        &self,
        signature: Signature,
        own: Flat,
        lengths: Vec<usize>,
        split: usize,
        join: usize,
    ) -> Result<(Flat, Vec<usize>)> {
        let sent = counts(&own.description(), split, &lengths);
        let all = self.share(signature, &(own.description(), lengths))?;
        Description::check_alike(all.iter().map(|(whole, _)| whole), join, signature, self)?;
        let part = |(whole, lengths): &(Description, Vec<usize>)| {
            whole.resized(split, lengths.get(self.rank()).copied().unwrap_or(0))
        };
        let parts: Vec<_> = all.iter().map(part).collect();
        let received: Vec<_> = parts.iter().map(Description::elements).collect();
        let lengths: Vec<_> = parts.iter().map(|part| part.shape[join]).collect();
        let is_even = all.iter().all(|(whole, lengths)| {
            *whole == all[0].0 && lengths.iter().all(|length| Some(length) == all[0].1.first())
        });
        let joined = parts[0].resized(join, total(&lengths));

        let (data_type, own) = (own.data_type(), own.led_by(split));
        let mut result = own.blank(&joined.led_by(join), self)?;
        result.fill(Some(&own), None, |view| {
            self.all_to_all_view(signature.on(data_type, &[]), view, &sent, &received, is_even)
        })?;
        if split != join {
            // Each part has arrived with `split` in front, and needs `join` there.
            let mut start = 0;
            for (part, length) in parts.into_iter().zip(received) {
                let mut arrived = own.blank(&part.led_by(split), self)?;
                arrived.assign(0, &result, start..start + length);
                result.assign(start, &arrived.led_by(split).led_by(join), 0..length);
                start += length;
            }
        }
        Ok((result.led_by(join), lengths))
    }
}

/// A call between a whole and its parts, which have these lengths along `dim`.
struct Parts {
    signature: Signature,
    pattern: Pattern,
    whole: Description,
    dim: usize,
    lengths: Vec<usize>,
}

impl Parts {
    fn run(&self, comm: &Communicator, input: Flat) -> Result<Flat> {
        let &Self { signature, pattern, ref whole, dim, ref lengths } = self;
        let kept = match pattern {
            Pattern::Gather(root) if root.index() != comm.rank() => 0,
            Pattern::Gather(_) | Pattern::AllGather => whole.shape[dim],
            _ => lengths[comm.rank()],
        };
        let input = input.led_by(dim);
        let mut output = input.blank(&whole.resized(dim, kept).led_by(dim), comm)?;
        output.fill(Some(&input), Some(&whole.shape), |view| {
            comm.run_blocks(signature, pattern, view, Counts::PerRank(&counts(whole, dim, lengths)))
        })?;
        Ok(output.led_by(dim))
    }
}

fn total(lengths: &[usize]) -> usize {
    lengths.iter().fold(0, |sum, &length| sum.saturating_add(length))
}

/// The elements in each part of `whole`, cut along `dim` into these lengths.
fn counts(whole: &Description, dim: usize, lengths: &[usize]) -> Vec<usize> {
    let layer = whole.resized(dim, 1).elements();
    lengths.iter().map(|length| length.saturating_mul(layer)).collect()
}
