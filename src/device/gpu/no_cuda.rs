//! Stands in for the CUDA routes in a build without them.

use super::buffers::DeviceCall;
use crate::device::agreement::DeviceId;
use crate::error::Result;

#[derive(Default)]
pub struct CudaRoutes {}

pub struct Prepared {
    pub uuid: [u8; 16],
}

impl CudaRoutes {
    pub fn prepare(&self, _: &DeviceCall) -> Result<Prepared> {
        Ok(Prepared { uuid: [0; 16] })
    }

    pub fn run(&mut self, _: &DeviceCall, _: &[DeviceId], _: Prepared) -> Result<bool> {
        Ok(false)
    }
}
