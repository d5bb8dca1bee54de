//! Turns one bucket of a rank's gradients into the mean over all ranks.

use burn::tensor::{DType, Tensor};

use super::precision::{cast, scale};
use super::roll_call::Tally;
use crate::communicator::Communicator;
use crate::element::ReduceOperation::Mean;
use crate::error::Result;
use crate::tensor::bucket::{DeviceBucket, average_with_padding};

/// How a rank's weighted gradients are combined, before the mean over the ranks is taken.
#[derive(Clone, Copy)]
pub enum Accumulation {
    /// They are divided by the ranks' mean weight, which gives the mean over all samples.
    Mean,
    /// They are added up, as burn-train does.
    #[cfg(feature = "train")]
    Sum,
}

/// What a rank adds to one bucket.
pub struct Contribution {
    pub gradients: Gradients,
    /// How many samples each value counts for.
    pub weight: f64,
    /// That of the parameters.
    pub dtype: DType,
    pub wire: Option<DType>,
    pub accumulation: Accumulation,
}

pub enum Gradients {
    Apart(Vec<Tensor<1>>),
    Packed(Box<DeviceBucket>),
}

impl Contribution {
    /// Returns the means, unless they are in the device's bucket.
    pub fn average(self, comm: &Communicator, tally: Tally) -> Result<Vec<Tensor<1>>> {
        let divisor = match self.accumulation {
            Accumulation::Mean => tally.mean_weight,
            #[cfg(feature = "train")]
            Accumulation::Sum => 1.0,
        };
        // A rank without samples has zeros.
        let factor = if self.weight == 0.0 { 1.0 } else { self.weight / divisor };
        let is_own_mean = tally.is_even && divisor == tally.mean_weight;
        let wire = on_wire(self.dtype, self.wire, is_own_mean);
        let gradients = match self.gradients {
            Gradients::Packed(bucket) => {
                return bucket.average(comm, factor, wire).map(|()| Vec::new());
            }
            Gradients::Apart(gradients) => gradients,
        };
        let terms = gradients.into_iter().map(|it| cast(scale(it, factor), wire)).collect();
        let means = if tally.has_device_buckets {
            average_with_padding(comm, terms)?
        } else {
            comm.all_reduce_many(terms, Mean)?
        };
        Ok(means.into_iter().map(|mean| cast(mean, self.dtype)).collect())
    }
}

/// The type in which gradients of `dtype` travel. `is_own_mean` says that each rank sends the plain
/// mean over its own samples.
fn on_wire(dtype: DType, narrower: Option<DType>, is_own_mean: bool) -> DType {
    match dtype {
        // Any other term may overflow `f16`, even where the result does not.
        DType::F16 if !is_own_mean => DType::F32,
        _ => narrower.filter(|narrower| narrower.size() < dtype.size()).unwrap_or(dtype),
    }
}
