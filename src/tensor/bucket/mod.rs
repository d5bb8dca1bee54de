//! Tensors that are averaged together in one flat buffer on a device, and then used as views of it.

#[cfg_attr(not(feature = "gpu"), path = "no_device.rs")]
mod device;
mod layout;

pub use self::device::{BucketMemory, DeviceBucket};
pub use self::layout::{average_with_padding, zeros};
