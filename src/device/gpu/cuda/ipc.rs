//! Ranks of one host, which reach each other's device memory.
//!
//! On one device, rank 0 works for all, since each switch between processes costs the device time.
//! CubeCL's kernels reach only its own buffers, so other ranks' terms are first copied there.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::driver::{self, DriverResult};
use super::pages::{Export, Exporter, Imports, Mapping};
use super::stream::{Pinned, Stream};
use crate::collective::Collective;
use crate::device::agreement::DeviceId;
use crate::device::gpu::buffers::{DeviceCall, device_error};
use crate::device::ipc_policy::{self, Retries};
use crate::device::route::{AgreedRoute, Reason, Route};
use crate::device::schedule::{ALIGNMENT, ChunkRanges, Moves, Reducers};
use crate::error::Result;
use crate::group::{Endpoint, control, values};
use crate::kernels::device::{Region, Sources};
use crate::rank::Rank;

/// Copying this much takes the device longer than the host needs to queue the next copy.
const LARGEST_SCRATCH: usize = 32 << 20;

/// What a rank tells the others before a call.
#[derive(Serialize, Deserialize)]
struct Offer {
    input: OfferedBuffer,
    output: OfferedBuffer,
    ranges: ChunkRanges,
    exporter: Exporter,
}

#[derive(Serialize, Deserialize)]
struct OfferedBuffer {
    /// For threads of the same process.
    address: u64,
    export: Export,
    bytes: u64,
}

pub struct IpcRoute {
    is_one_device: bool,
    moves: HashMap<Collective, Arc<Moves>>,
    imports: Imports,
    retries: Retries,
    refusal: Option<Reason>,
}

impl IpcRoute {
    pub fn new(endpoint: &Endpoint, devices: &[DeviceId]) -> DriverResult<Self> {
        let own = devices[endpoint.rank().index()].index as usize;
        for other in
            ipc_policy::other_devices_of_process(endpoint.topology(), devices, endpoint.rank())
        {
            if let Err(error) = driver::enable_peer_access(own, other as usize) {
                tracing::info!("GPU {own} reaches GPU {other} only through the host: {error}");
            }
        }
        Ok(Self {
            is_one_device: AgreedRoute::new(Route::Ipc, devices).is_on_one_device,
            moves: HashMap::new(),
            imports: Imports::new(driver::context(own)?),
            retries: Retries::default(),
            refusal: None,
        })
    }

    /// Small calls come here too. On a shared H100, staging 4 KiB took twice as long, since every
    /// process's small copy makes the device switch to it.
    pub fn takes(&mut self) -> bool {
        self.retries.is_due()
    }

    pub fn refusal(&self) -> Option<&Reason> {
        self.refusal.as_ref()
    }

    /// Returns false on every rank, with nothing changed, if the system refuses any of them.
    pub fn run(&mut self, call: &DeviceCall) -> Result<bool> {
        let &DeviceCall { endpoint, buffers, .. } = call;
        let (stream, pinned) = Stream::current(&buffers.client, [&buffers.input, &buffers.output])
            .and_then(|(stream, pinned)| stream.wait().map(|()| (stream, pinned)))
            .map_err(|error| device_error(endpoint, error))?;
        let outcome = self.run_pinned(call, stream, &pinned);
        if outcome.is_err() {
            // A rank that is only stalled may yet write here, so this must never be reused.
            std::mem::forget(pinned);
        }
        self.refusal = outcome?.err().map(Reason::fallback);
        self.retries.note(self.refusal.is_none());
        Ok(self.refusal.is_none())
    }

    /// The inner error is the first refusal of any rank.
    fn run_pinned(
        &mut self,
        call: &DeviceCall,
        stream: Stream,
        pinned: &[Pinned; 2],
    ) -> Result<Result<(), String>> {
        let &DeviceCall { endpoint, spec, .. } = call;
        let reducers = if self.is_one_device { Reducers::One } else { Reducers::All };
        let derive = || Arc::new(Moves::new(spec.collective, reducers, endpoint.size()));
        let moves = self.moves.entry(spec.collective).or_insert_with(derive).clone();

        let offers = match all_or_refusal(call, Offer::new(call, pinned, moves.chunks))? {
            Ok(offers) => offers,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let mut work = Work::default();
        let resolved = self.resolve(endpoint, &moves, &offers, &mut work);
        if let Err(refusal) = all_or_refusal(call, resolved)? {
            return Ok(Err(refusal));
        }
        let queued = work.tasks.iter().try_for_each(|task| task.queue(call, stream, pinned));
        // Even after an error, the mappings must outlast the copies.
        queued.and(stream.wait()).map_err(|error| device_error(endpoint, error))?;
        control::barrier(endpoint, spec.signature).map(Ok)
    }

    /// Adds this rank's part of the call to `work`.
    fn resolve(
        &mut self,
        endpoint: &Endpoint,
        moves: &Moves,
        offers: &[Offer],
        work: &mut Work,
    ) -> DriverResult<()> {
        let has_all_chunks =
            |it: &Offer| [it.ranges.input.len(), it.ranges.output.len()] == [moves.chunks; 2];
        if !offers.iter().all(has_all_chunks) {
            return Err("a rank described another group".into());
        }
        offers.iter().for_each(|offer| self.imports.unmap_freed(&offer.exporter));
        let process = |rank| endpoint.topology().location(rank).process;
        for each in &moves.all {
            let worker = if self.is_one_device { Rank(0) } else { each.worker };
            let (first, chunk) = each.sources[0];
            let bytes = offers[first.index()].ranges.input[chunk].len();
            if worker != endpoint.rank() || bytes == 0 {
                continue;
            }
            let mut address = |rank: Rank, buffer: &OfferedBuffer, offset: usize| {
                if offset.saturating_add(bytes) as u64 > buffer.bytes {
                    return Err("a rank named memory outside its buffer".into());
                } else if process(rank) == process(endpoint.rank()) {
                    return Ok(buffer.address + offset as u64);
                }
                let exporter = &offers[rank.index()].exporter;
                let (start, mapping) = self.imports.map(exporter, &buffer.export, buffer.bytes)?;
                work.mappings.push(mapping);
                DriverResult::Ok(start + offset as u64)
            };
            let mut task = Task { sources: Vec::new(), destinations: Vec::new(), bytes };
            for &(rank, chunk) in &each.sources {
                let Offer { input, ranges, .. } = &offers[rank.index()];
                task.sources.push(address(rank, input, ranges.input[chunk].start)?);
            }
            for &(rank, chunk) in &each.destinations {
                let Offer { output, ranges, .. } = &offers[rank.index()];
                task.destinations.push(address(rank, output, ranges.output[chunk].start)?);
            }
            work.tasks.push(task);
        }
        Ok(())
    }
}

/// Every rank's value, or else what the first that has none was refused.
fn all_or_refusal<T: Serialize + for<'de> Deserialize<'de>>(
    call: &DeviceCall,
    own: DriverResult<T>,
) -> Result<Result<Vec<T>, String>> {
    let rank = call.endpoint.rank();
    let own = own.map_err(|cause| format!("CUDA IPC was refused on {rank}: {cause}"));
    Ok(values::all_gather(call.endpoint, call.spec.signature, &own)?.into_iter().collect())
}

impl Offer {
    fn new(call: &DeviceCall, pinned: &[Pinned; 2], chunks: usize) -> DriverResult<Self> {
        let &DeviceCall { endpoint, spec, buffers } = call;
        let offer = |&Pinned { address, .. }: &Pinned, bytes: u64| {
            let is_mapped = bytes > 0 && !endpoint.topology().is_one_process();
            let export = if is_mapped { Export::of(address)? } else { Export::default() };
            DriverResult::Ok(OfferedBuffer { address, export, bytes })
        };
        Ok(Self {
            input: offer(&pinned[0], buffers.input.size_in_used())?,
            output: offer(&pinned[1], buffers.output.size_in_used())?,
            ranges: ChunkRanges::new(spec.cut, chunks),
            exporter: Exporter::this(),
        })
    }
}

#[derive(Default)]
struct Work {
    tasks: Vec<Task>,
    mappings: Vec<Arc<Mapping>>,
}

/// A move between addresses that have been checked for this length.
struct Task {
    sources: Vec<u64>,
    destinations: Vec<u64>,
    bytes: usize,
}

impl Task {
    /// `pinned` are this rank's input and output.
    fn queue(&self, call: &DeviceCall, stream: Stream, pinned: &[Pinned; 2]) -> DriverResult<()> {
        let buffers = call.buffers;
        // SAFETY: the task has been checked, and its owners wait for the call to end. The pool
        // gives the scratch buffer only to later work on the same stream.
        let copy = |from, to, bytes| unsafe { stream.copy(from, to, bytes) };
        if let [source] = self.sources[..] {
            return self.destinations.iter().try_for_each(|&to| copy(source, to, self.bytes));
        }
        let count = |bytes: u64| buffers.data_type.count(bytes as usize);
        let own = |address: u64, side: usize| {
            let handle = [&buffers.input, &buffers.output][side];
            let offset = address.checked_sub(pinned[side].address)?;
            let region = || Region { handle: handle.clone(), start: count(offset) };
            (offset < handle.size_in_used()).then(region)
        };
        let foreign =
            self.sources.iter().filter(|&&source| own(source, 0).is_none()).count().max(1);
        let stride = self.bytes.min(LARGEST_SCRATCH / foreign).next_multiple_of(ALIGNMENT);
        let scratch = buffers.client.empty(foreign * stride);
        let (_, [base]) = Stream::current(&buffers.client, [&scratch])?;
        for done in (0..self.bytes).step_by(stride) {
            let (bytes, mut used) = (stride.min(self.bytes - done), 0);
            let mut terms = Vec::new();
            for source in self.sources.iter().map(|source| source + done as u64) {
                let term = own(source, 0);
                if term.is_none() {
                    copy(source, base.address + used, bytes)?;
                    terms.push(Region { handle: scratch.clone(), start: count(used) });
                    used += stride as u64;
                }
                terms.extend(term);
            }
            let destinations = || self.destinations.iter().map(|to| to + done as u64);
            let near = destinations().find_map(|to| Some((to, own(to, 1)?)));
            let (result, region) = near.unwrap_or((base.address, Region::of(&scratch)));
            let regions = std::slice::from_ref(&region);
            call.reduction().run(Sources::Apart(&terms), regions, count(bytes as u64));
            stream.follow(&buffers.client, &region.handle)?;
            destinations().try_for_each(|to| copy(result, to, bytes))?;
        }
        Ok(())
    }
}
