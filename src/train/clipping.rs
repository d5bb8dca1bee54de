//! Clipping by the norm of all gradients together.

use burn::tensor::{DType, Tensor};

use super::parameters::Gradient;
use super::precision::{cast, widen};
use crate::communicator::Communicator;
use crate::element::ReduceOperation::Max;
use crate::error::Result;

/// `gradients` are the same on every rank, and stay so.
pub fn clip(
    comm: &Communicator,
    gradients: Vec<Option<Gradient>>,
    max_norm: f64,
) -> Result<Vec<Option<Gradient>>> {
    let mut flat: Vec<_> = gradients.into_iter().map(|it| it.map(Gradient::into_flat)).collect();
    clip_flat(comm, &mut flat, max_norm)?;
    Ok(flat.into_iter().map(|it| it.map(Gradient::flat)).collect())
}

fn clip_flat(
    comm: &Communicator,
    gradients: &mut [Option<Tensor<1>>],
    max_norm: f64,
) -> Result<()> {
    let filled = gradients.iter().flatten().filter(|gradient| gradient.dims() != [0]);
    let squares = filled.map(|gradient| cast(gradient.clone(), DType::F32).square().sum());
    let Some(sum) = squares.reduce(|sum, square| square.to_device(&sum.device()) + sum) else {
        return Ok(());
    };
    // Devices may sum in different orders, and the ranks must not drift apart by a bit.
    let norm = comm.all_reduce(sum.sqrt(), Max)?;
    let factor = ((norm + 1e-6).recip() * max_norm).clamp_max(1.0);
    for gradient in gradients.iter_mut().flatten().filter(|gradient| gradient.dims() != [0]) {
        gradient.inplace(|gradient| {
            let (dtype, wide) = (gradient.dtype(), widen(gradient));
            let factor = cast(factor.clone().to_device(&wide.device()), wide.dtype());
            cast(wide * factor, dtype)
        });
    }
    Ok(())
}
