//! Collectives that autodiff can differentiate.

use burn::tensor::Tensor;

use super::{graph, weighting};
use crate::collective::Collective;
use crate::communicator::Communicator;
use crate::element::ReduceOperation::Sum;
use crate::error::Result;
use crate::group::control;
use crate::signature::{Purpose, Signature};
use crate::tensor::blocks;

/// Collectives with gradients, for layers that are split over the ranks.
///
/// The gradients are those of the **sum of all ranks' losses**. Where every rank computes the same
/// loss, divide it by the number of ranks. Among the ranks of a [`DataParallel`](super::DataParallel)
/// step, each loss counts by its samples.
///
/// Every rank must run its backward pass through the same calls. That pass cannot return an error,
/// so it panics with one.
///
/// ```
/// # use burn::tensor::{Device, Tensor};
/// # let comm = burn_ccl::Communicator::from_env()?;
/// let own = Tensor::<2>::ones([4, 3], &Device::flex().autodiff()).require_grad();
/// let all = comm.differentiable().all_gather(own.clone(), 1)?;
/// let gradients = (all.sum() / comm.size() as f64).backward();
/// assert_eq!(own.grad(&gradients).unwrap().mean().into_scalar::<f32>(), 1.0);
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Differentiable<'a>(&'a Communicator);

impl Communicator {
    /// This rank's collectives, in the form that autodiff tracks.
    pub fn differentiable(&self) -> Differentiable<'_> {
        Differentiable(self)
    }
}

impl Differentiable<'_> {
    /// The sum of all ranks' tensors.
    pub fn all_reduce<const D: usize>(self, tensor: Tensor<D>) -> Result<Tensor<D>> {
        let sum = self.0.all_reduce(tensor.clone(), Sum)?;
        self.record(&tensor, sum, |comm, gradient| comm.all_reduce(gradient, Sum))
    }

    /// Marks a tensor of which every rank has the same copy. It passes unchanged, and its gradient
    /// gets what all ranks contribute.
    pub fn replicated<const D: usize>(self, tensor: Tensor<D>) -> Result<Tensor<D>> {
        control::barrier(&self.0.endpoint, Signature::new(Purpose::Backward))?;
        self.record(&tensor, tensor.clone().detach(), |comm, gradient| {
            comm.all_reduce(gradient, Sum)
        })
    }

    /// As [`Communicator::all_gather`].
    pub fn all_gather<const D: usize>(self, tensor: Tensor<D>, dim: usize) -> Result<Tensor<D>> {
        let (whole, lengths) = blocks::gather(self.0, Collective::AllGather, tensor.clone(), dim)?;
        self.record(&tensor, whole, move |comm, gradient| {
            blocks::reduce_scatter(comm, gradient, Sum, dim, Some(lengths))
        })
    }

    /// As [`Communicator::reduce_scatter`] with a sum.
    pub fn reduce_scatter<const D: usize>(
        self,
        tensor: Tensor<D>,
        dim: usize,
    ) -> Result<Tensor<D>> {
        let part = self.0.reduce_scatter(tensor.clone(), Sum, dim)?;
        self.record(&tensor, part, move |comm, gradient| comm.all_gather(gradient, dim))
    }

    /// As [`Communicator::all_to_all`].
    pub fn all_to_all<const D: usize>(
        self,
        tensor: Tensor<D>,
        split_dim: usize,
        join_dim: usize,
    ) -> Result<Tensor<D>> {
        let (joined, lengths) =
            blocks::all_to_all(self.0, tensor.clone(), split_dim, join_dim, None)?;
        self.record(&tensor, joined, move |comm, gradient| {
            Ok(blocks::all_to_all(comm, gradient, join_dim, split_dim, Some(lengths))?.0)
        })
    }

    fn record<const D: usize>(
        self,
        input: &Tensor<D>,
        output: Tensor<D>,
        backward: impl FnOnce(&Communicator, Tensor<D>) -> Result<Tensor<D>> + Send + 'static,
    ) -> Result<Tensor<D>> {
        if !input.is_tracked() {
            return Ok(output);
        }
        // The call's number is in the signature, so that two calls of one shape are not confused
        // where the ranks' graphs differ.
        let (comm, signature) = (
            self.0.clone(),
            Signature::new(Purpose::Backward).with_parts([self.0.endpoint.calls() as usize]),
        );
        let on_gradient = move |gradient| {
            let outcome = weighting::exchange(&comm, signature, gradient, backward);
            Some(outcome.unwrap_or_else(|error| panic!("the backward pass failed: {error}")))
        };
        graph::attach(input, &input.clone().detach(), output.without_autodiff(), on_gradient)
            .ok_or_else(|| {
                self.0
                    .endpoint
                    .invalid("its tensor's backend needs the burn-ccl feature of the same name")
            })
    }
}
