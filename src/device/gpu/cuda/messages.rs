//! Copies a message from the memory of another process, or of another GPU.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use cubecl::Device;
use cubecl_environment::stream::StreamId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::driver::{self, DriverResult};
use super::pages::{Export, Exporter, Imports};
use super::stream::{Pinned, Stream};
use crate::device::gpu::buffers::DeviceBuffers;

#[derive(Serialize, Deserialize)]
pub struct ProcessOffer {
    export: Export,
    exporter: Exporter,
}

impl ProcessOffer {
    /// Waits for the input of `buffers`. `None` if CUDA cannot export that.
    pub fn new(buffers: &DeviceBuffers) -> Option<(Self, Pinned)> {
        let pinned = await_input(buffers).ok()?;
        let export = Export::of(pinned.address).ok()?;
        Some((Self { export, exporter: Exporter::this() }, pinned))
    }
}

/// The senders' pages, for each device that has received.
#[derive(Default)]
pub struct Fetcher(Mutex<HashMap<usize, Imports>>);

impl Fetcher {
    pub fn fetch(&self, offer: &ProcessOffer, buffers: &DeviceBuffers) -> DriverResult<()> {
        let index = index_of(&buffers.device)?;
        let mut by_device = self.0.lock();
        let imports = match by_device.entry(index) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Imports::new(driver::context(index)?)),
        };
        imports.unmap_freed(&offer.exporter);
        let bytes = buffers.output_bytes as u64;
        let (address, _mapping) = imports.map(&offer.exporter, &offer.export, bytes)?;
        drop(by_device);
        // SAFETY: the mapping has that many bytes there.
        unsafe { copy_to_output(address, buffers) }
    }
}

/// From the input of `from`, which is being made on `stream`, to the output of `to`.
pub fn copy_between_devices(
    from: &DeviceBuffers,
    stream: StreamId,
    to: &DeviceBuffers,
) -> DriverResult<()> {
    assert_eq!(from.input_bytes, to.output_bytes);
    // Without it the copy only takes longer.
    _ = driver::enable_peer_access(index_of(&to.device)?, index_of(&from.device)?);
    let input = stream.executes(|| await_input(from))?;
    // SAFETY: the input is pinned, and as long as the output.
    unsafe { copy_to_output(input.address, to) }
}

fn index_of(device: &Device) -> DriverResult<usize> {
    match device {
        Device::Cuda(device) => Ok(device.index),
        _ => Err("it is no CUDA device".into()),
    }
}

fn await_input(buffers: &DeviceBuffers) -> DriverResult<Pinned> {
    driver::context(index_of(&buffers.device)?)?.bind_to_thread()?;
    let (stream, [input]) = Stream::current(&buffers.client, [&buffers.input])?;
    stream.wait().map(|()| input)
}

/// # Safety
///
/// `address` is device memory as long as the output, until this returns.
unsafe fn copy_to_output(address: u64, buffers: &DeviceBuffers) -> DriverResult<()> {
    driver::enter(&buffers.device)?;
    let (stream, [output]) = Stream::current(&buffers.client, [&buffers.output])?;
    // SAFETY: the caller vouches for the source, and the copy is waited for.
    unsafe { stream.copy(address, output.address, buffers.output_bytes)? };
    stream.wait()
}
