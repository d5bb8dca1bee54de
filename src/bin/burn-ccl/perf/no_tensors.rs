//! Takes the place of `tensors.rs` in a build without Burn, where no device can be opened.

use burn_ccl::Communicator;

pub use super::check::Sample as TensorSample;
use super::workload::{Setup, Workload};
use crate::error::Result;

pub enum TensorDevice {}

impl TensorDevice {
    pub fn open(_: &Communicator, _: &str) -> Result<Self> {
        Err("--tensor and --device time Burn tensors, but this build lacks the Cargo feature `burn`".into())
    }

    pub fn supports<T: TensorSample>(&self) -> bool {
        match *self {}
    }

    pub fn workload<T: TensorSample>(&self, _: Setup) -> Option<Box<dyn Workload>> {
        match *self {}
    }
}
