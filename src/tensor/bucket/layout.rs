//! Where tensors lie in a bucket. Ranks without a device must send the same layout.

use burn::tensor::{DType, Device, Tensor};

use crate::communicator::Communicator;
use crate::element::ReduceOperation::Mean;
use crate::error::Result;

/// In elements. A GPU binds a view only at a multiple of up to 256 bytes.
pub const ALIGNMENT: usize = 128;

/// How many elements follow a tensor of `length` before the next begins.
pub fn padding(length: usize) -> usize {
    length.next_multiple_of(ALIGNMENT) - length
}

/// Burn's fusion may drop other work along with that of filling an empty tensor.
pub fn zeros(length: usize, device: &Device, dtype: DType) -> Tensor<1> {
    match length {
        0 => Tensor::empty([0], (device, dtype)),
        _ => Tensor::zeros([length], (device, dtype)),
    }
}

/// Makes the same call as a rank that has packed `tensors` into a bucket on its device.
pub fn average_with_padding(
    comm: &Communicator,
    tensors: Vec<Tensor<1>>,
) -> Result<Vec<Tensor<1>>> {
    let with_padding = tensors.into_iter().flat_map(|tensor| {
        let zeros = zeros(padding(tensor.dims()[0]), &tensor.device(), tensor.dtype());
        [tensor, zeros]
    });
    let means = comm.all_reduce_many(with_padding.collect(), Mean)?;
    Ok(means.into_iter().step_by(2).collect())
}
