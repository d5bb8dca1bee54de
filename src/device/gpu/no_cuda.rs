//! Stands in for the CUDA routes in a build without them.

use std::convert::Infallible;

use cubecl::Device;
use cubecl::client::Client;
use cubecl_environment::stream::StreamId;
use serde::{Deserialize, Serialize};

use super::buffers::{DeviceBuffers, DeviceCall};
use crate::device::agreement::DeviceId;
use crate::device::route::{Reason, Route};
use crate::device::vendor::Vendor;
use crate::error::Result;

pub fn uuid(_: &Device) -> Result<[u8; 16], Infallible> {
    Ok([0; 16])
}

pub fn enter(_: &Device) -> Result<(), Infallible> {
    Ok(())
}

pub fn wait_for_stream(_: &Client, _: &Device) -> Option<Result<(), Infallible>> {
    None
}

pub enum CudaRoute {}

impl CudaRoute {
    pub fn start(
        _: &DeviceCall,
        _: Route,
        _: Option<Box<dyn Vendor>>,
        _: &[DeviceId],
    ) -> Result<Self> {
        unreachable!("this rank has announced no CUDA device")
    }

    pub fn takes(&mut self, _: &DeviceCall) -> bool {
        match *self {}
    }

    pub fn run(&mut self, _: &DeviceCall) -> Result<bool> {
        match *self {}
    }

    pub fn refusal(&self) -> Option<&Reason> {
        match *self {}
    }
}

const NO_CUDA: Result<(), &str> = Err("this build has no CUDA");

pub struct Pinned {}

#[derive(Serialize, Deserialize)]
pub struct ProcessOffer {}

impl ProcessOffer {
    pub fn new(_: &DeviceBuffers) -> Option<(Self, Pinned)> {
        None
    }
}

#[derive(Default)]
pub struct Fetcher {}

impl Fetcher {
    pub fn fetch(&self, _: &ProcessOffer, _: &DeviceBuffers) -> Result<(), &'static str> {
        NO_CUDA
    }
}

pub fn copy_between_devices(
    _: &DeviceBuffers,
    _: StreamId,
    _: &DeviceBuffers,
) -> Result<(), &'static str> {
    NO_CUDA
}
