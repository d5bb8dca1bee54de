//! Sends a call on device memory down the route that the ranks have agreed on.

use parking_lot::Mutex;

use super::buffers::{DeviceBuffers, DeviceCall, device_error};
use super::cuda::{self, CudaRoute};
use super::one_device::OneDevice;
use super::staged::{self, Pace};
use crate::device::agreement::{Agreement, DeviceId};
use crate::device::report::report;
use crate::device::route::{AgreedRoute, Reason, Route};
use crate::device::selection::select;
use crate::error::Result;
use crate::executor::CallSpec;
use crate::group::Endpoint;
use crate::signature::Signature;

/// What one rank's routes keep from call to call.
#[derive(Default)]
pub struct Routes {
    agreement: Agreement,
    session: Mutex<Option<Session>>,
    /// That of the session, which is locked throughout a call.
    agreed: Mutex<Option<AgreedRoute>>,
}

/// What a rank keeps for as long as every rank stays on its device.
struct Session {
    devices: Vec<DeviceId>,
    route: Route,
    reason: Reason,
    runner: Runner,
}

enum Runner {
    OneDevice(OneDevice),
    Cuda(Box<CudaRoute>),
    Staged,
}

impl Routes {
    #[inline]
    pub fn announce_host(&self, endpoint: &Endpoint, signature: Signature) -> Result<()> {
        self.agreement.announce_host(endpoint, signature)
    }

    pub fn agreed(&self) -> Option<AgreedRoute> {
        *self.agreed.lock()
    }

    pub fn run(&self, endpoint: &Endpoint, spec: CallSpec, buffers: &DeviceBuffers) -> Result<()> {
        let call = &DeviceCall { endpoint, spec, buffers };
        let stage_at_once = |reason: &str| {
            report(endpoint, Route::Staged, &Reason::expected(reason));
            call.trace(Route::Staged, || staged::run(call, Pace::AtOnce))
        };
        if endpoint.group().settings.catalog.bound().is_some() {
            return stage_at_once("only the host can run a plan");
        }
        // Calls in the background come first, and need the lock that is taken below.
        endpoint.flush()?;
        let uuid = cuda::uuid(&buffers.device).map_err(|error| device_error(endpoint, error))?;
        let id = buffers.device.to_id();
        let own = DeviceId { runtime: u32::from(id.type_id) + 1, index: id.index_id.into(), uuid };
        let Some(devices) = self.agreement.announce_device(endpoint, spec.signature, own)? else {
            return stage_at_once("some rank has passed host memory");
        };

        let mut kept = self.session.lock();
        let mut session = match kept.take().filter(|session| session.devices == devices) {
            Some(session) => session,
            None => {
                let session = Session::start(call, devices)?;
                *self.agreed.lock() = Some(AgreedRoute::new(session.route, &session.devices));
                session
            }
        };
        // After an error the session is dropped, which ends NCCL's communicator.
        session.run(call)?;
        *kept = Some(session);
        Ok(())
    }
}

impl Session {
    fn start(call: &DeviceCall, devices: Vec<DeviceId>) -> Result<Self> {
        let endpoint = call.endpoint;
        cuda::enter(&call.buffers.device).map_err(|error| device_error(endpoint, error))?;
        let selection = select(endpoint, call.spec.signature, &devices)?;
        let (route, reason) = (selection.route, selection.reason);
        let runner = match route {
            Route::OneDevice => Runner::OneDevice(OneDevice::default()),
            Route::Staged => Runner::Staged,
            Route::Ipc | Route::Nccl | Route::NcclWithinHosts => {
                Runner::Cuda(CudaRoute::start(call, route, selection.vendor, &devices)?.into())
            }
        };
        Ok(Self { devices, route, reason, runner })
    }

    fn run(&mut self, call: &DeviceCall) -> Result<()> {
        let stage = || call.trace(Route::Staged, || staged::run(call, Pace::InBlocks));
        let mut refusal = None;
        match &mut self.runner {
            Runner::OneDevice(route) => call.trace(Route::OneDevice, || route.run(call))?,
            Runner::Staged => stage()?,
            Runner::Cuda(route) => {
                if !route.takes(call) || !call.trace(self.route, || route.run(call))? {
                    stage()?;
                }
                refusal = route.refusal();
            }
        }
        match refusal {
            Some(refusal) => report(call.endpoint, Route::Staged, refusal),
            None => report(call.endpoint, self.route, &self.reason),
        }
        Ok(())
    }
}
