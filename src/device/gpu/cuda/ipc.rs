//! Processes of one host, which map each other's device memory.
//!
//! On one device, rank 0 works for all: a switch between processes costs the device some 200 us.
//! CubeCL's kernels reach only its own buffers, so other ranks' terms are first copied there.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};
use serde::{Deserialize, Serialize};

use super::driver::{Driver, DriverResult, Pinned};
use crate::collective::Collective;
use crate::device::gpu::buffers::{DeviceCall, device_error};
use crate::device::schedule::{ALIGNMENT, ChunkRanges, Moves, Reducers};
use crate::error::Result;
use crate::group::{Endpoint, control, values};
use crate::kernels::device::{Region, Sources};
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
    input: Export,
    output: Export,
    ranges: ChunkRanges,
}

/// Another process's page.
struct Mapping {
    handle: [[u8; 32]; 2],
    base: u64,
    bytes: u64,
    context: Arc<CudaContext>,
}

pub struct IpcRoute {
    is_one_device: bool,
    moves: HashMap<Collective, Arc<Moves>>,
    /// Our pages' handles, by the id that CUDA never gives to a second allocation.
    exported: VecDeque<(u64, [[u8; 32]; 2])>,
    /// The one used last comes last.
    mapped: VecDeque<Mapping>,
}

impl IpcRoute {
    pub fn new(is_one_device: bool) -> Self {
        let (moves, exported, mapped) = Default::default();
        Self { is_one_device, moves, exported, mapped }
    }

    /// Returns false on every rank, with nothing changed, if the system refuses any of them.
    pub fn run(&mut self, call: &DeviceCall, driver: &Driver) -> Result<bool> {
        let &DeviceCall { endpoint, buffers, .. } = call;
        let pinned = driver.pin(&buffers.client, [&buffers.input, &buffers.output]);
        let pinned = pinned.map_err(|error| device_error(endpoint, error))?;
        let outcome = self.run_pinned(call, &pinned, driver);
        if outcome.is_err() {
            // A rank that is only stalled may yet write here, so this must never be reused.
            std::mem::forget(pinned);
        }
        outcome
    }

    fn run_pinned(
        &mut self,
        call: &DeviceCall,
        pinned: &[Pinned; 2],
        driver: &Driver,
    ) -> Result<bool> {
        let &DeviceCall { endpoint, spec, buffers } = call;
        let reducers = if self.is_one_device { Reducers::One } else { Reducers::All };
        let derive = || Arc::new(Moves::new(spec.collective, reducers, endpoint.size()));
        let moves = self.moves.entry(spec.collective).or_insert_with(derive).clone();

        let input = self.export(&pinned[0], buffers.input.size_in_used()).ok();
        let output = self.export(&pinned[1], buffers.output.size_in_used()).ok();
        let ranges = ChunkRanges::new(spec.cut, moves.chunks);
        let own = input.zip(output).map(|(input, output)| Exports { input, output, ranges });
        let all = values::all_gather(endpoint, spec.signature, &own)?;
        let Some(all) = all.into_iter().collect::<Option<Vec<_>>>() else { return Ok(false) };

        let tasks = self.resolve(endpoint, &moves, &all);
        if values::all_gather(endpoint, spec.signature, &tasks.is_ok())?.contains(&false) {
            return Ok(false);
        }
        tasks
            .and_then(|tasks| {
                tasks.iter().try_for_each(|task| run_task(task, call, pinned, driver))
            })
            .and_then(|()| driver.wait())
            .map_err(|error| device_error(endpoint, error))?;
        control::barrier(endpoint, spec.signature).map(|()| true)
    }

    fn export(&mut self, buffer: &Pinned, bytes: u64) -> DriverResult<Export> {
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
    fn resolve(
        &mut self,
        endpoint: &Endpoint,
        moves: &Moves,
        all: &[Exports],
    ) -> DriverResult<Vec<Task>> {
        if all.iter().any(|it| [it.ranges.input.len(), it.ranges.output.len()] != [moves.chunks; 2])
        {
            return Err("a rank described another group".into());
        }
        // Pages that this call needs are mapped after this, and so stay.
        self.mapped.drain(..self.mapped.len().saturating_sub(MOST_PAGES));
        let process = |rank| endpoint.topology().location(rank).process;
        let mut tasks = Vec::new();
        for each in &moves.all {
            let worker = if self.is_one_device { Rank(0) } else { each.worker };
            let (first, chunk) = each.sources[0];
            let bytes = all[first.index()].ranges.input[chunk].len();
            if worker != endpoint.rank() || bytes == 0 {
                continue;
            }
            let mut address = |rank: Rank, export: &Export, offset: usize| {
                if offset.saturating_add(bytes) as u64 > export.bytes {
                    return Err("a rank named memory outside its buffer".into());
                }
                let is_near = process(rank) == process(endpoint.rank());
                let base = if is_near { export.address } else { self.map(export)? };
                DriverResult::Ok(base + offset as u64)
            };
            let mut task = Task { sources: Vec::new(), destinations: Vec::new(), bytes };
            for &(rank, chunk) in &each.sources {
                let Exports { input, ranges, .. } = &all[rank.index()];
                task.sources.push(address(rank, input, ranges.input[chunk].start)?);
            }
            for &(rank, chunk) in &each.destinations {
                let Exports { output, ranges, .. } = &all[rank.index()];
                task.destinations.push(address(rank, output, ranges.output[chunk].start)?);
            }
            tasks.push(task);
        }
        Ok(tasks)
    }

    fn map(&mut self, export: &Export) -> DriverResult<u64> {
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
    fn open(handle: [[u8; 32]; 2]) -> DriverResult<Self> {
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
fn page_of(address: u64) -> DriverResult<(u64, u64)> {
    let (mut base, mut bytes) = (0, 0);
    // SAFETY: the call only fills in the two numbers.
    unsafe { sys::cuMemGetAddressRange_v2(&mut base, &mut bytes, address) }.result()?;
    Ok((base, bytes as u64))
}

/// A move between addresses that have been checked for this length.
struct Task {
    sources: Vec<u64>,
    destinations: Vec<u64>,
    bytes: usize,
}

fn run_task(
    task: &Task,
    call: &DeviceCall,
    pinned: &[Pinned; 2],
    driver: &Driver,
) -> DriverResult<()> {
    let buffers = call.buffers;
    // SAFETY: tasks have been checked, their owners wait for the call to end, and the scratch
    // buffer is held until its copies have been waited for.
    let copy = |from, to, bytes| unsafe { driver.copy(from, to, bytes) };
    if let [source] = task.sources[..] {
        return task.destinations.iter().try_for_each(|&to| copy(source, to, task.bytes));
    }
    let count = |bytes: u64| buffers.data_type.count(bytes as usize);
    let own = |address: u64, side: usize| {
        let handle = [&buffers.input, &buffers.output][side];
        let offset =
            address.checked_sub(pinned[side].address).filter(|&at| at < handle.size_in_used())?;
        Some(Region { handle: handle.clone(), start: count(offset) })
    };
    let foreign = task.sources.iter().filter(|&&source| own(source, 0).is_none()).count().max(1);
    let stride = task.bytes.min(LARGEST_SCRATCH / foreign).next_multiple_of(ALIGNMENT);
    let scratch = buffers.client.empty(foreign * stride);
    let [base] = driver.pin(&buffers.client, [&scratch])?;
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
        call.reduction().run(
            Sources::Apart(&terms),
            std::slice::from_ref(&region),
            count(bytes as u64),
        );
        driver.synchronize_all(&buffers.client, &region.handle)?;
        destinations().try_for_each(|to| copy(result, to, bytes))?;
    }
    driver.wait()
}
