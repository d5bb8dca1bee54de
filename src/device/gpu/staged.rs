//! Through host memory: the executor runs the call on the pinned buffers that CubeCL reads into,
//! and reuses.

use std::ops::Range;

use cubecl::Device;
use cubecl::future::reader::read_sync;
use cubecl_environment::bytes::Bytes;

use super::buffers::{DeviceCall, device_error, part};
use crate::collective::Collective;
use crate::error::Result;
use crate::executor::{Buffers, CallSpec, Cut};

/// Long enough to hide a copy's latency, and short enough to stay in the host's last cache.
const BLOCK: usize = 4 << 20;

#[derive(PartialEq)]
pub enum Pace {
    /// One call, the same as a rank with host memory makes.
    AtOnce,
    /// A call for each block, while the device copies out the next and copies in the last.
    InBlocks,
}

pub fn run(&DeviceCall { endpoint, spec, buffers }: &DeviceCall, pace: Pace) -> Result<()> {
    let fetch = |range: Range<usize>| {
        let copy = (!range.is_empty())
            .then(|| buffers.client.read_async(vec![part(&buffers.input, range)]));
        move || match copy.map(read_sync) {
            Some(read) => {
                read.map(|mut all| all.remove(0)).map_err(|error| device_error(endpoint, error))
            }
            None => Ok(Bytes::from_bytes_vec(Vec::new())),
        }
    };
    let store = |range: Range<usize>, bytes: Bytes| {
        let gets_nothing =
            matches!(spec.collective, Collective::Reduce(root) if endpoint.rank() != root.into());
        if !range.is_empty() && !gets_nothing {
            buffers.client.write(&part(&buffers.output, range), bytes);
        }
    };

    let Cut::Whole(total) = spec.cut else {
        let input = fetch(0..buffers.input_bytes)()?;
        let mut output = vec![0; buffers.output_bytes];
        endpoint.execute(&spec.on(Buffers::apart(&input, &mut output)))?;
        store(0..output.len(), Bytes::from_bytes_vec(output));
        return Ok(());
    };
    let length = if pace == Pace::InBlocks { BLOCK } else { total };
    let block_from = |start: usize| start..total.min(start + length);
    let mut range = block_from(0);
    let mut coming = fetch(range.clone());
    loop {
        let next = block_from(range.end);
        let mut bytes = std::mem::replace(&mut coming, fetch(next.clone()))()?;
        let block = CallSpec { cut: Cut::Whole(range.len()), ..spec };
        if matches!(buffers.device, Device::Cuda(_) | Device::Hip(_)) {
            endpoint.execute(&block.on(Buffers::in_place(&mut bytes)))?;
        } else {
            // Other runtimes lend a mapping that is for reading only.
            let mut output = vec![0; bytes.len()];
            endpoint.execute(&block.on(Buffers::apart(&bytes, &mut output)))?;
            bytes = Bytes::from_bytes_vec(output);
        }
        store(std::mem::replace(&mut range, next), bytes);
        if range.is_empty() {
            return Ok(());
        }
    }
}
