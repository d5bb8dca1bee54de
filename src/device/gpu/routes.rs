//! Chooses the route for a call on device memory.

use parking_lot::Mutex;

use super::buffers::{DeviceBuffers, DeviceCall};
use super::cuda::CudaRoutes;
use super::one_device::OneDevice;
use super::staged::{self, Pace};
use crate::device::agreement::{Agreement, DeviceId};
use crate::error::Result;
use crate::executor::CallSpec;
use crate::group::Endpoint;
use crate::signature::Signature;

/// What one rank's routes keep from call to call.
#[derive(Default)]
pub struct Routes {
    agreement: Agreement,
    one_device: Mutex<OneDevice>,
    cuda: Mutex<CudaRoutes>,
}

impl Routes {
    #[inline]
    pub fn announce_host(&self, endpoint: &Endpoint, signature: Signature) -> Result<()> {
        self.agreement.announce_host(endpoint, signature)
    }

    pub fn run(&self, endpoint: &Endpoint, spec: CallSpec, buffers: &DeviceBuffers) -> Result<()> {
        let call = &DeviceCall { endpoint, spec, buffers };
        // Only the executor can run a plan.
        if endpoint.group().settings.catalog.bound().is_some() {
            return staged::run(call, Pace::AtOnce);
        }
        // Calls in the background come first, and need the locks that are taken below.
        endpoint.flush()?;
        let prepared = self.cuda.lock().prepare(call)?;
        let id = buffers.device.to_id();
        let runtime = u32::from(id.type_id) + 1;
        let own = DeviceId { runtime, index: id.index_id.into(), uuid: prepared.uuid };
        let Some(devices) = self.agreement.announce_device(endpoint, spec.signature, own)? else {
            return staged::run(call, Pace::AtOnce);
        };
        if endpoint.topology().is_one_process() && devices.iter().all(|device| *device == own) {
            return self.one_device.lock().run(call);
        }
        if self.cuda.lock().run(call, &devices, prepared)? {
            return Ok(());
        }
        staged::run(call, Pace::InBlocks)
    }
}
