//! The routes that need CUDA's own driver.
//!
//! CubeCL does not give out its streams. So work here runs on a stream of our own, and the host
//! waits wherever one stream follows the other.

mod driver;
mod ipc;
mod vendor_route;

use std::collections::HashSet;

use cubecl::Device;

use self::driver::{Driver, Pinned};
use self::ipc::IpcRoute;
use self::vendor_route::VendorRoute;
use super::buffers::{DeviceCall, device_error};
use crate::config::VendorChoice;
use crate::device::agreement::DeviceId;
use crate::error::Result;

#[derive(Default)]
pub struct CudaRoutes {
    session: Option<Session>,
}

/// What a rank keeps for as long as every rank stays on its device.
struct Session {
    uuids: Vec<[u8; 16]>,
    vendor: Option<VendorRoute>,
    ipc: Option<IpcRoute>,
    driver: Driver,
}

/// What a rank works out before it hears where the others' memory lies.
pub struct Prepared {
    pub uuid: [u8; 16],
    /// The input and the output, if the vendor's library took the last call. Once another rank has
    /// started the library's kernel on a shared device, pinning them takes longer.
    pinned: Option<[Pinned; 2]>,
}

impl CudaRoutes {
    pub fn prepare(&self, call: &DeviceCall) -> Result<Prepared> {
        let device = &call.buffers.device;
        let uuid = driver::uuid(device).map_err(|error| device_error(call.endpoint, error))?;
        let expects_vendor = self.session.as_ref().is_some_and(|session| session.vendor.is_some());
        let pinned = (expects_vendor && matches!(device, Device::Cuda(_))).then(|| pin(call));
        Ok(Prepared { uuid, pinned: pinned.transpose()? })
    }

    /// Returns whether it has taken the call, which is the same on every rank.
    pub fn run(
        &mut self,
        call: &DeviceCall,
        devices: &[DeviceId],
        prepared: Prepared,
    ) -> Result<bool> {
        let uuids: Vec<_> = devices.iter().map(|device| device.uuid).collect();
        if uuids.contains(&[0; 16]) {
            return Ok(false);
        }
        // After an error the session is dropped, which ends the vendor's communicator.
        let mut session = match self.session.take().filter(|session| session.uuids == uuids) {
            Some(session) => session,
            None => Session::start(call, uuids)?,
        };
        let Session { vendor, ipc, driver, .. } = &mut session;
        driver.enter().map_err(|error| device_error(call.endpoint, error))?;
        let is_taken = match (vendor, ipc) {
            (Some(vendor), _) => {
                let pinned = prepared.pinned.map_or_else(|| pin(call), Ok)?;
                vendor.run(call, &pinned, driver).map(|()| true)?
            }
            (None, Some(ipc)) => ipc.run(call, driver)?,
            (None, None) => false,
        };
        if !is_taken {
            // What the system has refused once is not asked for again.
            session.ipc = None;
        }
        self.session = Some(session);
        Ok(is_taken)
    }
}

fn pin(DeviceCall { endpoint, buffers, .. }: &DeviceCall) -> Result<[Pinned; 2]> {
    driver::pin(&buffers.client, [&buffers.input, &buffers.output])
        .map_err(|error| device_error(endpoint, error))
}

impl Session {
    fn start(call: &DeviceCall, uuids: Vec<[u8; 16]>) -> Result<Self> {
        let (endpoint, settings) = (call.endpoint, &call.endpoint.group().settings);
        let driver =
            Driver::open(&call.buffers.device).map_err(|error| device_error(endpoint, error))?;
        let distinct = uuids.iter().collect::<HashSet<_>>().len();
        let has_chosen_strategy = settings.catalog.preferences != Default::default();
        let wants_vendor = match settings.vendor {
            VendorChoice::Auto => distinct == uuids.len() && !has_chosen_strategy,
            VendorChoice::Nccl => true,
            VendorChoice::Off => false,
        };
        let vendor = if wants_vendor { VendorRoute::connect(call)? } else { None };
        let ipc = (endpoint.topology().hosts().len() == 1).then(|| IpcRoute::new(distinct == 1));
        Ok(Self { uuids, vendor, ipc, driver })
    }
}
