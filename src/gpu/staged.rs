//! Through host memory: the executor runs the call on the pinned buffers that CubeCL reads into,
//! and reuses.

use std::ops::Range;

use burn::backend::read_sync;
use burn::tensor::Bytes;
use cubecl::Device;
use cubecl::server::Handle;

use super::{OnDevice, device_error};
use crate::communicator::Communicator;
use crate::error::Result;
use crate::executor::{Buffers, Call, Cut};
use crate::strategies::Pattern;

/// Long enough to hide a copy's latency, and short enough to stay in the host's last cache.
const BLOCK: usize = 4 << 20;

#[derive(PartialEq)]
pub enum Pace {
    /// One call, the same as a rank with host memory makes.
    AtOnce,
    /// A call for each block, while the device copies out the next and copies in the last.
    InBlocks,
}

pub fn carry(comm: &Communicator, call: &Call, memory: &OnDevice, pace: Pace) -> Result<()> {
    let fetch = |range: Range<usize>| {
        let copy =
            (!range.is_empty()).then(|| memory.client.read_async(vec![part(&memory.input, range)]));
        move || match copy.map(read_sync) {
            Some(read) => {
                read.map(|mut all| all.remove(0)).map_err(|error| device_error(comm, error))
            }
            None => Ok(Bytes::from_bytes_vec(Vec::new())),
        }
    };
    let store = |range: Range<usize>, bytes: Bytes| {
        let is_bystander =
            matches!(call.pattern, Pattern::Reduce(root) if root.index() != comm.rank());
        if !range.is_empty() && !is_bystander {
            memory.client.write(&part(&memory.output, range), bytes);
        }
    };

    let Cut::Whole(total) = call.cut else {
        let input = fetch(0..call.buffers.input_bytes())()?;
        let mut output = vec![0; call.buffers.output_bytes()];
        comm.execute(&Call { buffers: Buffers::apart(&input, &mut output), ..*call })?;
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
        if !matches!(memory.device, Device::Cuda(_) | Device::Hip(_)) {
            // Other runtimes lend a mapping that is for reading only.
            bytes = Bytes::from_bytes_vec(bytes.to_vec());
        }
        let (cut, buffers) = (Cut::Whole(range.len()), Buffers::in_place(&mut bytes));
        comm.execute(&Call { cut, buffers, ..*call })?;
        store(std::mem::replace(&mut range, next), bytes);
        if range.is_empty() {
            return Ok(());
        }
    }
}

pub(crate) fn part(handle: &Handle, bytes: Range<usize>) -> Handle {
    let after = handle.size_in_used() - bytes.end as u64;
    handle.clone().offset_start(bytes.start as u64).offset_end(after)
}
