//! Hands a call to the vendor's library.
//!
//! Where its own answer would differ from ours, it only moves the data, and our kernel reduces.

use std::collections::HashMap;
use std::ops::Range;

use super::driver::{Driver, Pinned, pin, synchronize};
use crate::collective::Collective;
use crate::config::VendorChoice;
use crate::device::gpu::buffers::{DeviceCall, device_error};
use crate::device::schedule::{ChunkRanges, Reducers, Schedule, Slot, Stage};
use crate::device::vendor::{self, Native, Operation, Vendor};
use crate::element::ReduceOperation;
use crate::error::{CollectiveError, Result};
use crate::executor::{Cut, Poller, WaitContext};
use crate::group::values;
use crate::kernels::device::{ReduceKernel, Region, Sources};
use crate::rank::Rank;
use crate::signature::Signature;

pub struct VendorRoute {
    vendor: Box<dyn Vendor>,
    schedules: HashMap<Collective, Schedule>,
}

impl VendorRoute {
    /// `None` on every rank if one of them lacks the library.
    pub fn connect(call: &DeviceCall) -> Result<Option<Self>> {
        let (endpoint, own) = (call.endpoint, call.endpoint.rank().index());
        let ids = values::all_gather(endpoint, call.spec.signature, &vendor::unique_id(own == 0))?;
        let mut refusals =
            ids.iter().enumerate().filter_map(|(rank, id)| Some((rank, id.as_ref().err()?)));
        match (refusals.next(), &ids[0]) {
            (None, Ok(id)) => {
                let vendor = endpoint.execute_elsewhere(call.spec.signature, |context| {
                    let joined = vendor::join(id, own, endpoint.size());
                    let mut vendor = joined.map_err(|cause| failure(context, cause))?;
                    wait(context, call.spec.signature, || vendor.is_ready()).map(|()| vendor)
                })?;
                Ok(Some(Self { vendor, schedules: HashMap::new() }))
            }
            (Some((rank, cause)), _) if endpoint.group().settings.vendor == VendorChoice::Nccl => {
                let action = format!("load NCCL on rank {rank}");
                Err(endpoint.fail(CollectiveError::library(action, cause)))
            }
            _ => Ok(None),
        }
    }

    /// `pinned` are the input and the output.
    pub fn run(&mut self, call: &DeviceCall, pinned: &[Pinned; 2], driver: &Driver) -> Result<()> {
        let (endpoint, collective) = (call.endpoint, call.spec.collective);
        let derive = || Schedule::new(collective, Reducers::All, endpoint.size(), endpoint.rank());
        let schedule = self.schedules.entry(collective).or_insert_with(derive);
        endpoint.execute_elsewhere(call.spec.signature, |context| {
            let mut run = VendorCall {
                call,
                context,
                driver,
                vendor: &mut *self.vendor,
                ranges: ChunkRanges::new(call.spec.cut, schedule.chunks),
                input: pinned[0].address,
                output: pinned[1].address,
            };
            match run.native() {
                Some(native) => run.run_native(native),
                None => run.run_schedule(schedule),
            }
        })
    }
}

fn failure(context: WaitContext, cause: String) -> CollectiveError {
    let action = format!("use NCCL on {} (BURN_CCL_VENDOR=off avoids it)", context.rank);
    context.root_cause(None, CollectiveError::library(action, cause))
}

fn wait(
    context: WaitContext,
    signature: Signature,
    mut is_done: impl FnMut() -> Result<bool, String>,
) -> Result<()> {
    let mut poller = Poller::new(context, signature);
    while !is_done().map_err(|cause| failure(context, cause))? {
        poller.pause(None)?;
    }
    Ok(())
}

struct VendorCall<'a> {
    call: &'a DeviceCall<'a>,
    context: WaitContext<'a>,
    driver: &'a Driver,
    vendor: &'a mut dyn Vendor,
    ranges: ChunkRanges,
    /// The buffers' addresses.
    input: u64,
    output: u64,
}

/// A device address, and a length in bytes.
type Extent = (u64, usize);

fn extent(buffer: u64, range: &Range<usize>) -> Extent {
    (buffer + range.start as u64, range.len())
}

impl VendorCall<'_> {
    /// The library's own form of the call, if its result is ours. The same on every rank, as it
    /// depends on the signature alone.
    fn native(&self) -> Option<Native> {
        let (spec, data_type) = (self.call.spec, self.call.buffers.data_type);
        let bytes = match (spec.collective, spec.cut) {
            (_, Cut::Whole(bytes)) => bytes,
            (Collective::AllGather | Collective::ReduceScatter, Cut::Blocks { input, .. }) => {
                input.get(0).len()
            }
            _ => return None,
        };
        // A float's mean is its sum, divided by our kernel.
        let op = match spec.signature.op() {
            Some(ReduceOperation::Mean) if data_type.is_float() => Some(ReduceOperation::Sum),
            op => op,
        };
        let Self { input, output, .. } = *self;
        let is_exact = op.is_none_or(|op| self.vendor.is_exact(data_type, op));
        is_exact.then_some(Native {
            collective: spec.collective,
            data_type,
            op,
            bytes,
            input,
            output,
        })
    }

    fn run_native(&mut self, native: Native) -> Result<()> {
        self.submit(&[Operation::Native(native)])?;
        let DeviceCall { endpoint, spec, buffers } = self.call;
        let has_result = spec.collective.root().is_none_or(|root| root == endpoint.rank());
        if has_result && native.op != spec.signature.op() {
            let length = buffers.data_type.count(native.bytes);
            self.call.reduction().divide(Region::of(&buffers.output), length, endpoint.size());
        }
        Ok(())
    }

    fn run_schedule(&mut self, schedule: &Schedule) -> Result<()> {
        let Some(reduction) = schedule.reduction else {
            return self.transfer(&schedule.before, |_| unreachable!("nothing is reduced"));
        };
        let &DeviceCall { endpoint, buffers, .. } = self.call;
        let (client, data_type) = (&buffers.client, buffers.data_type);
        let failed = |error| device_error(endpoint, error);

        // The terms arrive in a stack. A result that this rank does not keep replaces the first.
        let bytes = self.ranges.input[reduction.chunk].len();
        let stride = ReduceKernel::stride(data_type.count(bytes));
        let stack = client.empty(reduction.terms * stride * data_type.size());
        let [pinned] = pin(client, [&stack]).map_err(failed)?;
        let term =
            |index: usize| (pinned.address + (index * stride * data_type.size()) as u64, bytes);
        let output = &self.ranges.output[reduction.chunk];
        let (result, region) = if reduction.is_kept {
            let start = data_type.count(output.start);
            (extent(self.output, output), Region { handle: buffers.output.clone(), start })
        } else {
            (term(0), Region::of(&stack))
        };
        let scratch = |slot| if let Slot::Term(index) = slot { term(index) } else { result };

        self.transfer(&schedule.before, scratch)?;
        let terms = Sources::Stacked { first: Region::of(&stack), count: reduction.terms, stride };
        self.call.reduction().run(terms, std::slice::from_ref(&region), data_type.count(bytes));
        let Stage { sends, receives } = &schedule.after;
        if sends.iter().chain(receives).any(|&(peer, _)| peer != endpoint.rank()) {
            synchronize(client, &region.handle).map_err(failed)?;
            self.transfer(&schedule.after, scratch)?;
        }
        Ok(())
    }

    /// `scratch` says where the reduction's terms and result lie.
    fn transfer(&mut self, stage: &Stage, scratch: impl Fn(Slot) -> Extent) -> Result<()> {
        let locate = |&(peer, slot): &(Rank, Slot)| match slot {
            Slot::Input(chunk) => (peer, extent(self.input, &self.ranges.input[chunk])),
            Slot::Output(chunk) => (peer, extent(self.output, &self.ranges.output[chunk])),
            Slot::Term(_) | Slot::Result => (peer, scratch(slot)),
        };
        let sends: Vec<_> = stage.sends.iter().map(locate).collect();
        let receives: Vec<_> = stage.receives.iter().map(locate).collect();
        // A stage has at most one copy within the rank, and its ends may be the same memory.
        let own = self.call.endpoint.rank();
        let [from, to] = [&sends, &receives].map(|all| all.iter().find(|it| it.0 == own));
        let is_needed =
            |&&(peer, (_, bytes)): &&(Rank, Extent)| bytes > 0 && (peer != own || from != to);
        let send = |&(peer, (at, bytes)): &(Rank, Extent)| Operation::Send(peer.index(), at, bytes);
        let receive =
            |&(peer, (at, bytes)): &(Rank, Extent)| Operation::Receive(peer.index(), at, bytes);
        let sends = sends.iter().filter(is_needed).map(send);
        let operations: Vec<_> =
            sends.chain(receives.iter().filter(is_needed).map(receive)).collect();
        self.submit(&operations)
    }

    /// Runs `operations` to their end.
    fn submit(&mut self, operations: &[Operation]) -> Result<()> {
        let Self { call, context, driver, vendor, .. } = self;
        // SAFETY: the callers hold the buffers until this returns, and by then the operations have
        // ended or been aborted.
        let started = unsafe { vendor.start(operations, driver.stream().cast()) };
        let outcome = started.map_err(|cause| failure(*context, cause)).and_then(|()| {
            let is_idle = || driver.is_idle().map_err(|error| error.to_string());
            wait(*context, call.spec.signature, || Ok(vendor.is_ready()? && is_idle()?))
        });
        outcome.inspect_err(|_| vendor.abort())
    }
}
