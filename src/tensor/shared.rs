//! Flex tensors in memory that the processes of a host share.

use burn::tensor::Tensor;
use burn::tensor::kind::Basic;

use super::flat::Flat;
use super::host::Host;
use super::storage::into_bytes;
use crate::communicator::Communicator;
use crate::error::Result;

impl Communicator {
    /// Copies a Flex tensor into [shared memory](Self::shared_slice), where all-reduce, reduce and
    /// broadcast need no staging. It stays there for as long as Burn works on it in place. A tensor
    /// of another backend is returned as it is.
    pub fn shared_tensor<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>> {
        if tensor.device().without_autodiff() != burn::tensor::Device::flex() {
            return Ok(tensor);
        }
        let (flat, home) = Flat::of(tensor, self)?;
        let host = flat.into_host(self)?;
        let mut slice = self.shared_slice(host.bytes().len())?;
        slice.copy_from_slice(host.bytes());
        Ok(home.receive(Flat::Host(Host::from_bytes(into_bytes(slice), &host.description()))))
    }
}
