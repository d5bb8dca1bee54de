//! The routes that need CUDA's own driver.
//!
//! CubeCL does not give out its streams. So work here runs on a stream of our own, and the host
//! waits wherever one stream follows the other.

mod driver;
mod handoff;
mod ipc;

use std::any::Any;
use std::collections::HashSet;

use cubecl::Device;

pub(super) use self::driver::uuid;
use self::driver::{Driver, Pinned};
use super::{OnDevice, device_error};
use crate::communicator::Communicator;
use crate::config::VendorChoice;
use crate::error::Result;
use crate::executor::Call;

/// What a rank keeps for as long as every rank stays on its device.
struct Session {
    devices: Vec<[u8; 16]>,
    vendor: handoff::Link,
    ipc: Option<ipc::Link>,
    driver: Driver,
}

/// If the vendor's library took the last call, pins the buffers of this one early. Once another
/// rank has started the library's kernel on a shared device, the wait for them takes longer.
pub fn prepare(comm: &Communicator, memory: &OnDevice) -> Result<Option<[Pinned; 2]>> {
    let is_handed = |kept: &(dyn Any + Send)| {
        kept.downcast_ref::<Session>().is_some_and(|it| it.vendor.is_some())
    };
    let is_expected = comm.attachment().as_deref().is_some_and(is_handed);
    (is_expected && matches!(memory.device, Device::Cuda(_))).then(|| pin(comm, memory)).transpose()
}

fn pin(comm: &Communicator, memory: &OnDevice) -> Result<[Pinned; 2]> {
    driver::pin(&memory.client, [&memory.input, &memory.output])
        .map_err(|error| device_error(comm, error))
}

/// Returns whether it has taken the call, which is the same on every rank.
pub fn carry(
    comm: &Communicator,
    call: &Call,
    memory: &OnDevice,
    devices: &[[u8; 16]],
    prepared: Option<[Pinned; 2]>,
) -> Result<bool> {
    if devices.contains(&[0; 16]) {
        return Ok(false);
    }
    let mut attachment = comm.attachment();
    let kept = attachment.take().and_then(|kept| kept.downcast::<Session>().ok());
    let mut session = match kept.filter(|session| session.devices == devices) {
        Some(session) => session,
        None => Box::new(Session::start(comm, call, memory, devices)?),
    };
    let Session { vendor, ipc, driver, .. } = &mut *session;
    driver.enter().map_err(|error| device_error(comm, error))?;
    let is_taken = match (vendor, ipc) {
        (Some(vendor), _) => {
            let buffers = prepared.map_or_else(|| pin(comm, memory), Ok)?;
            handoff::carry(comm, call, memory, &buffers, driver, &mut **vendor).map(|()| true)?
        }
        (None, Some(link)) => link.carry(comm, call, memory, driver)?,
        (None, None) => false,
    };
    if !is_taken {
        // What the system has refused once is not asked for again.
        session.ipc = None;
    }
    *attachment = Some(session);
    Ok(is_taken)
}

impl Session {
    fn start(
        comm: &Communicator,
        call: &Call,
        memory: &OnDevice,
        devices: &[[u8; 16]],
    ) -> Result<Self> {
        let driver = Driver::open(&memory.device).map_err(|error| device_error(comm, error))?;
        let distinct = HashSet::<_>::from_iter(devices).len();
        let settings = comm.settings();
        let is_wanted = match settings.vendor {
            VendorChoice::Auto => distinct == devices.len() && settings.catalog.is_unconstrained(),
            VendorChoice::Nccl => true,
            VendorChoice::Off => false,
        };
        let vendor = if is_wanted { handoff::connect(comm, call)? } else { None };
        let ipc = (comm.topology().hosts().len() == 1).then(|| ipc::Link::new(distinct == 1));
        Ok(Self { devices: devices.into(), vendor, ipc, driver })
    }
}
