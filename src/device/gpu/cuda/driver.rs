//! CUDA's devices and their primary contexts, which CubeCL uses too.

use std::collections::BTreeMap;
use std::sync::Arc;

use cubecl::Device;
use cudarc::driver::{CudaContext, result, sys};
use parking_lot::Mutex;

pub type DriverResult<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// All zeros for a device of another runtime.
pub fn uuid(device: &Device) -> DriverResult<[u8; 16]> {
    let Device::Cuda(device) = device else { return Ok([0; 16]) };
    let uuid = result::device::get_uuid(result::device::get(device.index as i32)?)?;
    Ok(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
}

pub fn context(index: usize) -> DriverResult<Arc<CudaContext>> {
    static CONTEXTS: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());
    let mut contexts = CONTEXTS.lock();
    if let Some(context) = contexts.get(&index) {
        return Ok(context.clone());
    }
    Ok(contexts.entry(index).or_insert(CudaContext::new(index)?).clone())
}

/// Makes a CUDA device this thread's current one.
pub fn enter(device: &Device) -> DriverResult<()> {
    let Device::Cuda(device) = device else { return Ok(()) };
    Ok(context(device.index)?.bind_to_thread()?)
}

/// Lets the device `own` reach the memory of `other` directly. Where it cannot, the driver copies
/// between them through the host.
pub fn enable_peer_access(own: usize, other: usize) -> DriverResult<()> {
    let (other, own) = (context(other)?, context(own)?);
    own.bind_to_thread()?;
    // SAFETY: both contexts live as long as the process.
    match unsafe { sys::cuCtxEnablePeerAccess(other.cu_ctx(), 0) } {
        sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
        status => Ok(status.result()?),
    }
}
