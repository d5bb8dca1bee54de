//! A stream of our own on a rank's device, and the addresses of CubeCL's buffers.

use std::any::Any;
use std::sync::Arc;

use cubecl::Device;
use cubecl::client::Client;
use cubecl::future::reader::read_sync;
use cubecl::server::Handle;
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

pub type DriverResult<T> = Result<T, Box<dyn std::error::Error>>;
type Server = <cubecl::cuda::CudaRuntime as cubecl::__private::Runtime>::Server;

/// All zeros for a device of another runtime.
pub fn uuid(device: &Device) -> Result<[u8; 16], DriverError> {
    let Device::Cuda(device) = device else { return Ok([0; 16]) };
    let uuid = result::device::get_uuid(result::device::get(device.index as i32)?)?;
    Ok(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
}

pub struct Driver(Arc<CudaStream>);

/// The address of a buffer, which CubeCL neither moves nor frees while this lives.
///
/// CubeCL's pool gives memory out again while queued kernels still use it, which is safe only on
/// their own stream. So every way to get an address waits for those kernels, after the allocation.
pub struct Pinned {
    pub address: u64,
    _resource: Option<Box<dyn Any>>,
}

fn addresses<const N: usize>(client: &Client, handles: [&Handle; N]) -> DriverResult<[Pinned; N]> {
    let mut all = [const { Pinned { address: 0, _resource: None } }; N];
    for (pinned, handle) in all.iter_mut().zip(handles).filter(|(_, it)| it.size_in_used() > 0) {
        let resource = client.get_resource::<Server>(handle.clone())?;
        *pinned = Pinned { address: resource.resource().ptr, _resource: Some(Box::new(resource)) };
    }
    Ok(all)
}

/// Makes buffers safe for our stream, by [`synchronize`].
pub fn pin<const N: usize>(client: &Client, handles: [&Handle; N]) -> DriverResult<[Pinned; N]> {
    let pinned = addresses(client, handles)?;
    synchronize(client, handles[0])?;
    Ok(pinned)
}

/// Waits for CubeCL's stream, and fails if a kernel that was to write `handle` has.
pub fn synchronize(client: &Client, handle: &Handle) -> DriverResult<()> {
    Ok(read_sync(client.sync_buffers([handle].into_iter().filter(|it| it.size_in_used() > 0)))?)
}

impl Driver {
    /// In the device's primary context, which CubeCL uses too.
    pub fn open(device: &Device) -> DriverResult<Self> {
        let Device::Cuda(device) = device else { return Err("it is no CUDA device".into()) };
        Ok(Self(CudaContext::new(device.index)?.new_stream()?))
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.0.context()
    }

    /// Makes the device this thread's current one.
    pub fn enter(&self) -> DriverResult<()> {
        Ok(self.context().bind_to_thread()?)
    }

    pub fn stream(&self) -> sys::CUstream {
        self.0.cu_stream()
    }

    /// # Safety
    ///
    /// Both addresses are device memory of that length, until the stream has been waited for.
    pub unsafe fn copy(&self, from: u64, to: u64, bytes: usize) -> DriverResult<()> {
        if from != to {
            // SAFETY: the caller vouches for the memory.
            unsafe { result::memcpy_dtod_async(to, from, bytes, self.stream())? };
        }
        Ok(())
    }

    /// Like [`pin`], by [`synchronize_all`](Self::synchronize_all).
    pub fn pin<const N: usize>(
        &self,
        client: &Client,
        handles: [&Handle; N],
    ) -> DriverResult<[Pinned; N]> {
        let pinned = addresses(client, handles)?;
        self.synchronize_all(client, handles[0])?;
        Ok(pinned)
    }

    /// Like [`synchronize`], for all streams of the process. That puts no work on an idle device, and so
    /// does not take the device from another process. It must not wait for a vendor's kernel that
    /// waits for this thread.
    pub fn synchronize_all(&self, client: &Client, handle: &Handle) -> DriverResult<()> {
        client.check([handle].into_iter().filter(|it| it.size_in_used() > 0))?;
        Ok(self.context().synchronize()?)
    }

    /// Only for work that needs no other rank.
    pub fn wait(&self) -> DriverResult<()> {
        Ok(self.0.synchronize()?)
    }

    pub fn is_idle(&self) -> DriverResult<bool> {
        // SAFETY: the stream lives as long as `self`.
        match unsafe { sys::cuStreamQuery(self.stream()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => Ok(status.result().map(|()| true)?),
        }
    }
}
