//! Stands in for device buckets in a build without a GPU feature.

use std::convert::Infallible;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Shape, Tensor};

use crate::communicator::Communicator;
use crate::error::Result;

#[derive(Clone, Default)]
pub struct BucketMemory {}

impl BucketMemory {
    pub fn pack(&self, _: &Communicator, _: usize, _: Vec<Tensor<1>>) -> DeviceBucket {
        unreachable!("no device can hold a bucket")
    }
}

pub struct DeviceBucket(Infallible);

impl DeviceBucket {
    pub fn can_hold(_: &Device, _: DType) -> bool {
        false
    }

    pub fn view(&self, _: usize, _: &Shape) -> DispatchTensor {
        match self.0 {}
    }

    pub fn detach(&mut self) {}

    pub fn average(self, _: &Communicator, _: f64, _: DType) -> Result<()> {
        match self.0 {}
    }
}
