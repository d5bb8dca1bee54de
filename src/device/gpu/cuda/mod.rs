//! The routes that need CUDA's own driver.

mod driver;
mod ipc;
mod messages;
mod pages;
mod stream;
mod vendor_call;
mod vendor_route;

use cubecl::Device;
use cubecl::client::Client;

use self::driver::DriverResult;
pub use self::driver::{enter, uuid};
use self::ipc::IpcRoute;
pub use self::messages::{Fetcher, ProcessOffer, copy_between_devices};
pub use self::stream::Pinned;
use self::stream::Stream;
use self::vendor_route::VendorRoute;
use super::buffers::{DeviceCall, device_error};
use crate::device::agreement::DeviceId;
use crate::device::route::{Reason, Route};
use crate::device::vendor::Vendor;
use crate::error::Result;

pub enum CudaRoute {
    Ipc(IpcRoute),
    Vendor(VendorRoute),
}

impl CudaRoute {
    pub fn start(
        call: &DeviceCall,
        route: Route,
        vendor: Option<Box<dyn Vendor>>,
        devices: &[DeviceId],
    ) -> Result<Self> {
        match route {
            Route::Ipc => IpcRoute::new(call.endpoint, devices)
                .map(Self::Ipc)
                .map_err(|error| device_error(call.endpoint, error)),
            _ => VendorRoute::start(call, route, vendor, devices).map(Self::Vendor),
        }
    }

    /// Whether to try the route for this call, which is the same on every rank.
    pub fn takes(&mut self, call: &DeviceCall) -> bool {
        match self {
            Self::Ipc(route) => route.takes(),
            Self::Vendor(route) => route.takes(call),
        }
    }

    /// Returns false on every rank, with nothing changed, if the system refuses any of them.
    pub fn run(&mut self, call: &DeviceCall) -> Result<bool> {
        enter(&call.buffers.device).map_err(|error| device_error(call.endpoint, error))?;
        match self {
            Self::Ipc(route) => route.run(call),
            Self::Vendor(route) => route.run(call).map(|()| true),
        }
    }

    /// Why calls are staged for now.
    pub fn refusal(&self) -> Option<&Reason> {
        match self {
            Self::Ipc(route) => route.refusal(),
            Self::Vendor(_) => None,
        }
    }
}

/// `None` for a device of another runtime.
pub fn wait_for_stream(client: &Client, device: &Device) -> Option<DriverResult<()>> {
    let wait = || enter(device).and_then(|()| Stream::current(client, [])?.0.wait());
    matches!(device, Device::Cuda(_)).then(wait)
}
