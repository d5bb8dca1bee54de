//! Processes of one host, which map each other's device memory.
//!
//! On one device, rank 0 works for all: a switch between processes costs the device some 200 us.
//! CubeCL's kernels reach only its own buffers, so other ranks' terms are first copied there.

use std::collections::VecDeque;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};
use serde::{Deserialize, Serialize};

use super::driver::{Driver, Outcome, Pinned};
use crate::communicator::Communicator;
use crate::error::Result;
use crate::executor::Call;
use crate::gpu::moves::{Move, Transfers, moves};
use crate::gpu::{OnDevice, device_error};
use crate::kernels::device::{Reduction, Region, Terms};
use crate::rank::Rank;

/// CubeCL allocates in large pages, so a few cover a training run.
const MOST_PAGES: usize = 64;
const LARGEST_SCRATCH: usize = 256 << 20;

/// One buffer, as its rank describes it to the others.
#[derive(Default, Serialize, Deserialize)]
struct Export {
    /// For threads of the same process.
    address: u64,
    /// For other processes: the handle of the page, and the buffer's offset in it.
    page: ([[u8; 32]; 2], u64),
    bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Exports {
    buffers: [Export; 2],
    transfers: Transfers,
}

/// Another process's page.
struct Mapping {
    handle: [[u8; 32]; 2],
    base: u64,
    bytes: u64,
    context: Arc<CudaContext>,
}

pub struct Link {
    is_one_device: bool,
    /// Our pages' handles, by the id that CUDA never gives to a second allocation.
    exported: VecDeque<(u64, [[u8; 32]; 2])>,
    /// The one used last comes last.
    mapped: VecDeque<Mapping>,
}

impl Link {
    pub fn new(is_one_device: bool) -> Self {
        Self { is_one_device, exported: VecDeque::new(), mapped: VecDeque::new() }
    }

    /// Returns false on every rank, with nothing changed, if the system refuses any of them.
    pub fn carry(
        &mut self,
        comm: &Communicator,
        call: &Call,
        memory: &OnDevice,
        driver: &Driver,
    ) -> Result<bool> {
        let failed = |error| device_error(comm, error);
        let handles = [&memory.input, &memory.output];
        let pinned = driver.pin(&memory.client, handles).map_err(failed)?;

        let [input, output] =
            [0, 1].map(|side| self.export(&pinned[side], handles[side].size_in_used()).ok());
        let transfers = Transfers::of(call, comm.rank(), comm.size());
        let own = input.zip(output).map(|buffers| Exports { buffers: buffers.into(), transfers });
        let outcome = (|| {
            let Some(all) =
                comm.share(call.signature, &own)?.into_iter().collect::<Option<Vec<_>>>()
            else {
                return Ok(false);
            };
            let work = self.resolve(comm, call, &all);
            if comm.share(call.signature, &work.is_ok())?.contains(&false) {
                return Ok(false);
            }
            let run = |task: &Task| run(task, memory, &pinned, memory.reduction(call), driver);
            work.and_then(|work| work.iter().try_for_each(run))
                .and_then(|()| driver.wait())
                .map_err(failed)?;
            comm.synchronize(call.signature).map(|()| true)
        })();
        if outcome.is_err() {
            // A rank that is only stalled may yet write here, so this must never be reused.
            std::mem::forget(pinned);
        }
        outcome
    }

    fn export(&mut self, buffer: &Pinned, bytes: u64) -> Outcome<Export> {
        if bytes == 0 {
            return Ok(Export::default());
        }
        let (base, _) = page_of(buffer.address)?;
        let (mut id, attribute) = (0u64, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID);
        // SAFETY: this attribute is 64 bits long.
        unsafe { sys::cuPointerGetAttribute((&raw mut id).cast(), attribute, base) }.result()?;
        let known = self.exported.iter().find(|page| page.0 == id).map(|page| page.1);
        let handle = match known {
            Some(handle) => handle,
            None => {
                let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
                // SAFETY: `base` starts an allocation, and the call fills in the handle.
                unsafe { sys::cuIpcGetMemHandle(&mut handle, base) }.result()?;
                self.exported.truncate(MOST_PAGES);
                self.exported.push_front((id, bytemuck::cast(handle.reserved)));
                self.exported[0].1
            }
        };
        Ok(Export { address: buffer.address, page: (handle, buffer.address - base), bytes })
    }

    /// This rank's part of the call, as addresses that it can reach.
    fn resolve(&mut self, comm: &Communicator, call: &Call, all: &[Exports]) -> Outcome<Vec<Task>> {
        let transfers = Vec::from_iter(all.iter().map(|exports| &exports.transfers));
        if transfers.iter().any(|each| [each.sent.len(), each.received.len()] != [all.len(); 2]) {
            return Err("a rank described another group".into());
        }
        // Pages that this call needs are mapped after this, and so stay.
        self.mapped.drain(..self.mapped.len().saturating_sub(MOST_PAGES));
        let process = |rank| comm.topology().place(Rank::new(rank)).process;
        let mut tasks = Vec::new();
        for each in moves(call.pattern, &transfers) {
            let share = self.share_of(&each, comm.rank());
            let mut reach = |places: &[(usize, usize)], side: usize| {
                let address = |&(rank, offset): &(usize, usize)| {
                    let export = &all[rank].buffers[side];
                    if offset.saturating_add(each.bytes) as u64 > export.bytes {
                        return Err("a rank named memory outside its buffer".into());
                    }
                    let is_near = process(rank) == process(comm.rank());
                    let base = if is_near { export.address } else { self.map(export)? };
                    Ok(base + (offset + share.start) as u64)
                };
                places.iter().map(address).collect::<Outcome<Vec<_>>>()
            };
            if !share.is_empty() {
                let (sources, destinations) =
                    (reach(&each.sources, 0)?, reach(&each.destinations, 1)?);
                tasks.push(Task { sources, destinations, bytes: share.len() });
            }
        }
        Ok(tasks)
    }

    /// The bytes of a move that `rank` does. On several devices, its destinations share it.
    fn share_of(&self, each: &Move, rank: usize) -> std::ops::Range<usize> {
        if self.is_one_device {
            return 0..if rank == 0 { each.bytes } else { 0 };
        }
        let length = each.bytes.div_ceil(each.destinations.len()).next_multiple_of(256);
        let turn = each.destinations.iter().position(|destination| destination.0 == rank);
        turn.map_or(0..0, |turn| each.bytes.min(turn * length)..each.bytes.min((turn + 1) * length))
    }

    fn map(&mut self, export: &Export) -> Outcome<u64> {
        let (handle, offset) = export.page;
        let known = self.mapped.iter().position(|mapping| mapping.handle == handle);
        let mapping = known
            .and_then(|at| self.mapped.remove(at))
            .map_or_else(|| Mapping::open(handle), Ok)?;
        let (base, fits) = (mapping.base, offset.saturating_add(export.bytes) <= mapping.bytes);
        self.mapped.push_back(mapping);
        if fits { Ok(base + offset) } else { Err("a rank named memory outside its page".into()) }
    }
}

impl Mapping {
    fn open(handle: [[u8; 32]; 2]) -> Outcome<Self> {
        let (mut device, mut base) = (0, 0);
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let raw = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        // SAFETY: the call only fills in `device`.
        unsafe { sys::cuCtxGetDevice(&mut device) }.result()?;
        let context = CudaContext::new(device as usize)?;
        // SAFETY: the driver checks the handle, and only fills in `base`.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut base, raw, flags) }.result()?;
        let mut mapping = Self { handle, base, bytes: 0, context };
        mapping.bytes = page_of(base)?.1;
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.context.bind_to_thread().is_ok() {
            // SAFETY: every call has waited for its copies from and to this mapping.
            unsafe { sys::cuIpcCloseMemHandle(self.base) };
        }
    }
}

/// The start and length of the allocation that holds `address`.
fn page_of(address: u64) -> Outcome<(u64, u64)> {
    let (mut base, mut bytes) = (0, 0);
    // SAFETY: the call only fills in the two numbers.
    unsafe { sys::cuMemGetAddressRange_v2(&mut base, &mut bytes, address) }.result()?;
    Ok((base, bytes as u64))
}

/// A move, or part of one, between addresses that have been checked for this length.
struct Task {
    sources: Vec<u64>,
    destinations: Vec<u64>,
    bytes: usize,
}

fn run(
    task: &Task,
    memory: &OnDevice,
    pinned: &[Pinned; 2],
    reduction: Reduction,
    driver: &Driver,
) -> Outcome<()> {
    // SAFETY: tasks have been checked, their owners wait for the call to end, and the scratch
    // buffer is held until its copies have been waited for.
    let copy = |from, to, bytes| unsafe { driver.copy(from, to, bytes) };
    if let [source] = task.sources[..] {
        return task.destinations.iter().try_for_each(|&to| copy(source, to, task.bytes));
    }
    let count = |bytes: u64| memory.data_type.count(bytes as usize);
    let own = |address: u64, side: usize| {
        let handle = [&memory.input, &memory.output][side];
        let offset =
            address.checked_sub(pinned[side].address).filter(|&at| at < handle.size_in_used())?;
        Some(Region { handle: handle.clone(), start: count(offset) })
    };
    let foreign = task.sources.iter().filter(|&&source| own(source, 0).is_none()).count().max(1);
    let stride = task.bytes.min(LARGEST_SCRATCH / foreign).next_multiple_of(256);
    let scratch = memory.client.empty(foreign * stride);
    let [base] = driver.pin(&memory.client, [&scratch])?;
    for done in (0..task.bytes).step_by(stride) {
        let (bytes, mut used) = (stride.min(task.bytes - done), 0);
        let mut terms = Vec::new();
        for source in task.sources.iter().map(|source| source + done as u64) {
            terms.push(
                own(source, 0).unwrap_or(Region { handle: scratch.clone(), start: count(used) }),
            );
            if own(source, 0).is_none() {
                copy(source, base.address + used, bytes)?;
                used += stride as u64;
            }
        }
        driver.wait()?;
        let destinations = || task.destinations.iter().map(|to| to + done as u64);
        let near = destinations().find_map(|to| Some((to, own(to, 1)?)));
        let (result, region) = near.unwrap_or((base.address, Region::of(&scratch)));
        reduction.run(Terms::Apart(&terms), std::slice::from_ref(&region), count(bytes as u64));
        driver.settle_all(&memory.client, &region.handle)?;
        destinations().try_for_each(|to| copy(result, to, bytes))?;
    }
    driver.wait()
}
