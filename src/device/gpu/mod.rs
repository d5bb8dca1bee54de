//! The routes for device memory. All ranks take the same one:
//!
//! | Where the memory lies | Route |
//! |---|---|
//! | On one device, in one process | [`one_device`]: one rank launches for all |
//! | Each on a CUDA device of its own | `cuda::vendor_route`: NCCL, at least within hosts |
//! | On CUDA devices of one host | `cuda::ipc`: ranks reach each other's memory |
//! | Anywhere else | [`staged`]: through host memory and the executor |

mod buffers;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod messages;
mod one_device;
mod routes;
mod staged;
mod streams;

pub(crate) use self::buffers::{DeviceBuffers, device_error, part};
pub(crate) use self::messages::{OfferTaker, OfferedSend};
pub(super) use self::routes::Routes;
pub(crate) use self::streams::{follow_streams, wait_for_stream};
