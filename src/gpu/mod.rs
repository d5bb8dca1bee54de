//! Calls on device memory.
//!
//! Before a call on tensors, ranks tell each other where theirs lie. All then take the same route:
//!
//! | Where the tensors lie | Route |
//! |---|---|
//! | On one device, in one process | [`together`]: one rank launches for all |
//! | Each on a CUDA device of its own | `cuda::handoff`: the vendor's library |
//! | On CUDA devices of one host | `cuda::ipc`: ranks reach each other's memory |
//! | Anywhere else | [`staged`]: through host memory and the executor |

#[cfg(feature = "cuda")]
mod cuda;
mod moves;
mod staged;
mod streams;
mod together;

use bytemuck::{Pod, Zeroable};
use cubecl::Device;
use cubecl::client::Client;
use cubecl::server::Handle;

pub(crate) use self::staged::part;
pub(crate) use self::streams::follow_streams;
use crate::communicator::{Carrier, Communicator};
use crate::element::{DataType, ReduceOperation};
use crate::error::{CollectiveError, Result};
use crate::executor::Call;
use crate::kernels::device::Reduction;

/// The device memory of one call. In place, input and output are one handle.
#[derive(Clone)]
pub(crate) struct OnDevice {
    pub client: Client,
    pub device: Device,
    pub data_type: DataType,
    pub input: Handle,
    pub output: Handle,
}

/// Stands for a tensor in host memory, whose rank must still hear where the others' are.
pub(crate) struct OnHost;

/// Where a rank's tensor lies. All zeros mean the host.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    /// The device's kind plus one, and its number within the process.
    device: [u32; 2],
    /// Names a CUDA device in every process.
    uuid: [u8; 16],
}

impl Offer {
    /// `None` if some process of the group was built without GPU features, and makes no offers.
    fn exchange(self, comm: &Communicator, call: &Call) -> Result<Option<Vec<Self>>> {
        if !comm.is_gpu_aware() {
            return Ok(None);
        }
        let mut offers = vec![self; comm.size()];
        comm.all_gather_bytes(call.signature.offering(), bytemuck::cast_slice_mut(&mut offers))?;
        Ok(Some(offers))
    }
}

impl Carrier for OnHost {
    fn carry(&self, comm: &Communicator, call: &Call) -> Result<()> {
        Offer::zeroed().exchange(comm, call)?;
        comm.execute(call)
    }
}

impl Carrier for OnDevice {
    fn carry(&self, comm: &Communicator, call: &Call) -> Result<()> {
        let id = self.device.to_id();
        #[cfg(feature = "cuda")]
        let uuid = cuda::uuid(&self.device).map_err(|error| device_error(comm, error))?;
        #[cfg(feature = "cuda")]
        let prepared = cuda::prepare(comm, self)?;
        #[cfg(not(feature = "cuda"))]
        let uuid = [0; 16];
        let own = Offer { device: [u32::from(id.type_id) + 1, id.index_id.into()], uuid };
        let offers = own.exchange(comm, call)?.filter(|offers| !offers.contains(&Offer::zeroed()));
        // Only the executor can run a plan.
        let Some(offers) = offers.filter(|_| !comm.is_bound_to_plan()) else {
            return staged::carry(comm, call, self, staged::Pace::AtOnce);
        };
        if comm.topology().is_one_process() && offers.iter().all(|offer| *offer == own) {
            return together::carry(comm, call, self);
        }
        #[cfg(feature = "cuda")]
        if cuda::carry(
            comm,
            call,
            self,
            &Vec::from_iter(offers.iter().map(|offer| offer.uuid)),
            prepared,
        )? {
            return Ok(());
        }
        staged::carry(comm, call, self, staged::Pace::InBlocks)
    }
}

impl OnDevice {
    fn reduction(&self, call: &Call) -> Reduction<'_> {
        let op = call.signature.op().unwrap_or(ReduceOperation::Sum);
        Reduction { client: &self.client, data_type: self.data_type, op }
    }
}

/// Fails the group over something that this rank's device refused.
pub(crate) fn device_error(comm: &Communicator, cause: impl ToString) -> CollectiveError {
    comm.abort(CollectiveError::system(format!("use the GPU of rank {}", comm.rank()), cause))
}
