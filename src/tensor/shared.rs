//! Flex tensors in memory that the processes of a host share.

use burn::tensor::Tensor;
use burn::tensor::kind::Basic;

use super::flat::Flat;
use super::host_tensor::HostTensor;
use super::storage::into_bytes;
use crate::communicator::Communicator;
use crate::error::Result;

pub fn copy_to_shared_memory<const D: usize, K: Basic>(
    comm: &Communicator,
    tensor: Tensor<D, K>,
) -> Result<Tensor<D, K>> {
    if tensor.device().without_autodiff() != burn::tensor::Device::flex() {
        return Ok(tensor);
    }
    let (flat, origin) = Flat::of(tensor, comm)?;
    let host = flat.into_host(comm)?;
    let mut slice = comm.shared_slice(host.bytes().len())?;
    slice.copy_from_slice(host.bytes());
    Ok(origin.restore(Flat::Host(HostTensor::from_bytes(into_bytes(slice), &host.description()))))
}
