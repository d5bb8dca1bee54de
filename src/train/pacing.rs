//! How large buckets are and when they leave, unless the user says.

use serde::{Deserialize, Serialize};

use super::buckets::LARGEST_BUCKET;
use super::parameters::Parameter;
use crate::communicator::Communicator;
use crate::device::{AgreedRoute, Route};
use crate::tensor::bucket::DeviceBucket;

const MIB: usize = 1 << 20;

/// Ranks must have the same buckets, so all take rank 0's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pacing {
    pub bucket_bytes: usize,
    /// False where the ranks' own device does the averaging, and so has no time to spare for it.
    pub gains_by_overlap: bool,
}

impl Pacing {
    /// Small enough that little is left to send when the backward pass ends, and large enough that a
    /// call's latency is negligible, on networks from 1 to 100 Gbit/s.
    pub const ON_HOST: Self = Self { bucket_bytes: 2 * MIB, gains_by_overlap: true };

    /// For parameters that have just been broadcast, which has settled their route.
    pub fn of(comm: &Communicator, all: &[Parameter]) -> Self {
        if !all.iter().any(|it| DeviceBucket::can_hold(&it.device, it.dtype)) {
            return Self::ON_HOST;
        }
        let staged = AgreedRoute { route: Route::Staged, is_on_one_device: false };
        let AgreedRoute { route, is_on_one_device } = comm.router.agreed_route().unwrap_or(staged);
        let (bucket_bytes, gains_by_overlap) = match route {
            // These come from CubeCL's pool, whose pages grow with its largest buffer.
            Route::OneDevice => (32 * MIB, false),
            // Each call makes the device switch between the processes.
            Route::Ipc if is_on_one_device => (LARGEST_BUCKET, false),
            // PyTorch's size for NCCL.
            Route::Ipc | Route::Nccl => (25 * MIB, true),
            // The link is the slowest part, so it should start early.
            Route::NcclWithinHosts | Route::Staged => (8 * MIB, true),
        };
        Self { bucket_bytes, gains_by_overlap }
    }
}
