//! Arithmetic in which half types neither overflow nor are rounded on the way.
//!
//! None is done on an empty tensor. Burn's fusion may put that in one kernel with a tensor of one
//! element, and then computes neither.

use burn::tensor::{DType, Tensor};

pub fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype {
        tensor
    } else if is_empty(&tensor) {
        Tensor::empty(tensor.shape(), (&tensor.device(), dtype))
    } else {
        tensor.cast(dtype)
    }
}

/// Half types become `f32`.
pub fn widen<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    match tensor.dtype() {
        DType::F16 | DType::BF16 => cast(tensor, DType::F32),
        _ => tensor,
    }
}

/// The product is [widened](widen), unless there is nothing to do.
pub fn scale<const D: usize>(tensor: Tensor<D>, factor: f64) -> Tensor<D> {
    if factor == 1.0 || is_empty(&tensor) { tensor } else { widen(tensor) * factor }
}

/// The [widened](widen) sum.
pub fn add(left: Tensor<1>, right: Tensor<1>) -> Tensor<1> {
    if is_empty(&left) { left } else { widen(left) + widen(right) }
}

fn is_empty<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.dims().contains(&0)
}
