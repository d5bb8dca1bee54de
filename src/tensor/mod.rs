//! Burn tensors as buffers. Those of Flex and of the GPU backends are used where they lie; any
//! other backend's are copied through `TensorData`.

pub(crate) mod blocks;
mod broadcast;
pub(crate) mod bucket;
mod buffer_pool;
mod calls;
mod checksum;
mod description;
#[cfg(feature = "gpu")]
mod device_tensor;
mod devices;
mod downcast;
mod dtype;
mod flat;
#[cfg(feature = "gpu")]
mod fusion;
mod host_tensor;
mod many;
mod messages;
mod primitive;
mod shared;
mod storage;

pub(crate) use self::checksum::{PendingChecksum, start_checksum};
pub(crate) use self::flat::track;
pub(crate) use self::primitive::{broadcast_primitive, lend_primitive};
