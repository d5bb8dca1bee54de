//! Device memory, and a call on it.

use std::ops::Range;

use cubecl::Device;
use cubecl::client::Client;
use cubecl::server::Handle;

use crate::device::route::Route;
use crate::element::{DataType, ReduceOperation};
use crate::error::{CollectiveError, Result};
use crate::executor::CallSpec;
use crate::group::Endpoint;
use crate::kernels::device::ReduceKernel;

/// The device memory of one call. Input and output may be one handle, unless the call has blocks.
#[derive(Clone)]
pub(crate) struct DeviceBuffers {
    pub client: Client,
    pub device: Device,
    pub data_type: DataType,
    pub input: Handle,
    pub input_bytes: usize,
    pub output: Handle,
    pub output_bytes: usize,
}

/// What every route is given.
#[derive(Clone, Copy)]
pub struct DeviceCall<'a> {
    pub endpoint: &'a Endpoint,
    pub spec: CallSpec<'a>,
    pub buffers: &'a DeviceBuffers,
}

impl DeviceCall<'_> {
    /// Shows `work` in traces as this call on `route`.
    pub fn trace<T>(&self, route: Route, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let bytes = self.buffers.input_bytes.max(self.buffers.output_bytes);
        self.endpoint.trace_device_call(self.spec.signature, bytes, route, work)
    }

    /// The call's kernel.
    pub fn reduction(&self) -> ReduceKernel<'_> {
        let op = self.spec.signature.op().unwrap_or(ReduceOperation::Sum);
        ReduceKernel { client: &self.buffers.client, data_type: self.buffers.data_type, op }
    }
}

/// Fails the group over something that this rank's device refused.
pub(crate) fn device_error(endpoint: &Endpoint, cause: impl ToString) -> CollectiveError {
    endpoint.fail(CollectiveError::library(format!("use the GPU of {}", endpoint.rank()), cause))
}

pub(crate) fn part(handle: &Handle, bytes: Range<usize>) -> Handle {
    let after = handle.size_in_used() - bytes.end as u64;
    handle.clone().offset_start(bytes.start as u64).offset_end(after)
}
