//! CubeCL's streams and buffers, as the driver knows them.

use cubecl::client::Client;
use cubecl::device_handle::DeviceHandle;
use cubecl::server::{Handle, ServerStorage};
use cubecl_environment::stream::StreamId;
use cubecl_server::stream::WriteScoped;
use cudarc::driver::{result, sys};

use super::driver::DriverResult;

type Server = <cubecl::cuda::CudaRuntime as cubecl::__private::Runtime>::Server;

/// The address of a buffer, which CubeCL neither moves nor frees while this lives.
///
/// CubeCL's pool gives memory out again while queued kernels still use it. So the address is for
/// work on the same [`Stream`], or for any once that has been waited for.
#[derive(Default)]
pub struct Pinned {
    pub address: u64,
    _resource: Option<Box<dyn Send>>,
}

/// CubeCL's own stream. Its launches wait in a queue on the host first, so what is put here comes
/// after only those that were made before [`current`](Self::current) or [`follow`](Self::follow).
#[derive(Clone, Copy)]
pub struct Stream(sys::CUstream);

// SAFETY: any thread may use a stream, and CubeCL never destroys one.
unsafe impl Send for Stream {}

impl Stream {
    /// This thread's, and the addresses of `handles`. Fails if a kernel that was to write one has.
    pub fn current<const N: usize>(
        client: &Client,
        handles: [&Handle; N],
    ) -> DriverResult<(Self, [Pinned; N])> {
        let id = StreamId::current();
        let look_up = |server: &mut Server| {
            let mut all = [(); N].map(|()| Pinned::default());
            for (pinned, handle) in all.iter_mut().zip(handles) {
                if handle.size_in_used() > 0 {
                    let resource = server.get_resource(handle.clone().binding(), id)?;
                    let address = resource.resource().ptr;
                    *pinned = Pinned { address, _resource: Some(Box::new(resource)) };
                }
            }
            // This only makes the stream, if it has had no work yet.
            let stream = server.write_streams().resolve(id, [].into_iter())?.current().sys;
            Ok((Self(stream), all))
        };
        let server = DeviceHandle::<Server>::new(client.service_id().device);
        server.submit_blocking(look_up).map_err(|error| format!("{error:?}"))?
    }

    /// Returns once the launches so far are on the stream. Fails if one that was to write `handle` has.
    pub fn follow(self, client: &Client, handle: &Handle) -> DriverResult<()> {
        Ok(client.check([handle].into_iter().filter(|it| it.size_in_used() > 0))?)
    }

    /// # Safety
    ///
    /// Both addresses are device memory of that length, until the stream has run the copy.
    pub unsafe fn copy(self, from: u64, to: u64, bytes: usize) -> DriverResult<()> {
        if from != to {
            // SAFETY: the caller vouches for the memory.
            unsafe { result::memcpy_dtod_async(to, from, bytes, self.0)? };
        }
        Ok(())
    }

    /// Unlike CubeCL's fences, this puts no work on an idle stream, and so does not take the device
    /// from another process.
    pub fn wait(self) -> DriverResult<()> {
        // SAFETY: the stream is valid.
        Ok(unsafe { result::stream::synchronize(self.0) }?)
    }
}
