//! A tensor's checksum, taken where the tensor lies.

use burn::tensor::kind::Basic;
use burn::tensor::{DType, Tensor};

use super::flat::Flat;
use crate::communicator::Communicator;
use crate::error::Result;
use crate::kernels::checksum::checksum;

/// Waits for a checksum. A device works on all that have been started meanwhile.
pub type PendingChecksum<'a> = Box<dyn FnOnce() -> Result<u32> + 'a>;

/// Tensors of equal bits have equal checksums, on whichever devices they are.
pub fn start_checksum<'a, const D: usize, K: Basic>(
    tensor: Tensor<D, K>,
    comm: &'a Communicator,
) -> Result<PendingChecksum<'a>> {
    let sum = match tensor.dtype() {
        DType::QFloat(_) => checksum(tensor.into_data().as_bytes()),
        _ => match Flat::of(tensor, comm)?.0 {
            #[cfg(feature = "gpu")]
            Flat::Device(tensor) if tensor.is_whole_words() => {
                return Ok(Box::new(tensor.start_checksum(comm)));
            }
            flat => checksum(flat.into_host(comm)?.bytes()),
        },
    };
    Ok(Box::new(move || Ok(sum)))
}
