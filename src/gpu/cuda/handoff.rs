//! Hands a call to the vendor's library.
//!
//! Where its own answer would differ from ours, it only moves the data, and our kernel reduces.

use std::ops::Range;

use super::driver::{Driver, Pinned, pin, settle};
use crate::communicator::Communicator;
use crate::config::VendorChoice;
use crate::element::ReduceOperation;
use crate::error::{CollectiveError, Result};
use crate::executor::{Call, Cut, Vigil};
use crate::gpu::moves::Transfers;
use crate::gpu::{OnDevice, device_error};
use crate::kernels::device::{Reduction, Region, Terms};
use crate::strategies::Pattern;
use crate::vendor::{self, Native, Operation, Vendor};

pub type Link = Option<Box<dyn Vendor>>;

/// `None` on every rank if one of them lacks the library.
pub fn connect(comm: &Communicator, call: &Call) -> Result<Link> {
    let tickets = comm.share(call.signature, &vendor::ticket(comm.rank() == 0))?;
    let mut refusals =
        tickets.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.as_ref().err()?)));
    match (refusals.next(), &tickets[0]) {
        (None, Ok(ticket)) => {
            let joined = vendor::join(ticket, comm.rank(), comm.size());
            let mut vendor = joined.map_err(|cause| failure(comm, cause))?;
            wait(comm, comm.vigil(call.signature), || vendor.is_ready())?;
            Ok(Some(vendor))
        }
        (Some((rank, cause)), _) if comm.settings().vendor == VendorChoice::Nccl => {
            Err(comm.abort(CollectiveError::system(format!("load NCCL on rank {rank}"), cause)))
        }
        _ => Ok(None),
    }
}

fn failure(comm: &Communicator, cause: String) -> CollectiveError {
    let action = format!("use NCCL on rank {} (BURN_CCL_VENDOR=off avoids it)", comm.rank());
    comm.abort(comm.inquest(CollectiveError::system(action, cause)))
}

fn wait(
    comm: &Communicator,
    mut vigil: Vigil,
    mut is_done: impl FnMut() -> Result<bool, String>,
) -> Result<()> {
    while !is_done().map_err(|cause| failure(comm, cause))? {
        vigil.pause().map_err(|error| comm.abort(error))?;
    }
    Ok(())
}

struct Handoff<'a> {
    comm: &'a Communicator,
    call: &'a Call<'a>,
    memory: &'a OnDevice,
    driver: &'a Driver,
    vendor: &'a mut dyn Vendor,
    input: u64,
    output: u64,
}

/// `buffers` are the input and the output.
pub fn carry(
    comm: &Communicator,
    call: &Call,
    memory: &OnDevice,
    buffers: &[Pinned; 2],
    driver: &Driver,
    vendor: &mut dyn Vendor,
) -> Result<()> {
    let (input, output) = (buffers[0].address, buffers[1].address);
    let mut handoff = Handoff { comm, call, memory, driver, vendor, input, output };
    let transfers = Transfers::of(call, comm.rank(), comm.size());
    match (handoff.native(&transfers), call.cut) {
        (Some(native), _) => handoff.natively(native, &transfers),
        (None, Cut::Whole(bytes)) if call.pattern.reduces() => handoff.in_shares(bytes, &transfers),
        (None, _) if call.pattern.reduces() => {
            handoff.reduce(&transfers.sent, transfers.received[0].clone())
        }
        (None, _) => handoff.swap((input, &transfers.sent), (output, &transfers.received)),
    }
}

impl Handoff<'_> {
    /// The same on every rank, as it depends on the signature alone.
    fn native(&self, transfers: &Transfers) -> Option<Native> {
        let (pattern, data_type) = (self.call.pattern, self.memory.data_type);
        let (bytes, is_even) = match (pattern, self.call.cut) {
            (_, Cut::Whole(bytes)) => (bytes, true),
            (Pattern::AllGather | Pattern::ReduceScatter, _) => {
                let blocks = if pattern.reduces() { &transfers.sent } else { &transfers.received };
                (blocks[0].len(), blocks.iter().all(|block| block.len() == blocks[0].len()))
            }
            _ => return None,
        };
        // A float's mean is its sum, divided by our kernel.
        let is_float_mean =
            data_type.is_float() && self.call.signature.op() == Some(ReduceOperation::Mean);
        let op = if is_float_mean { Some(ReduceOperation::Sum) } else { self.call.signature.op() };
        let is_exact = op.is_none_or(|op| self.vendor.is_exact(data_type, op));
        (is_even && is_exact).then_some(Native {
            pattern,
            data_type,
            op,
            bytes,
            input: self.input,
            output: self.output,
        })
    }

    fn natively(&mut self, native: Native, transfers: &Transfers) -> Result<()> {
        self.run(&[Operation::Native(native)])?;
        if native.op != self.call.signature.op() {
            let length = self.memory.data_type.count(transfers.received[0].len());
            self.memory.reduction(self.call).divide(
                Region::of(&self.memory.output),
                length,
                self.comm.size(),
            );
        }
        Ok(())
    }

    /// Each rank reduces one share, and sends it to those that need the result.
    fn in_shares(&mut self, bytes: usize, whole: &Transfers) -> Result<()> {
        let length = bytes.div_ceil(self.comm.size()).next_multiple_of(256);
        let share = |rank: usize| bytes.min(rank * length)..bytes.min((rank + 1) * length);
        let (own, shares) =
            (share(self.comm.rank()), Vec::from_iter((0..self.comm.size()).map(share)));
        self.reduce(&shares, own.clone())?;
        settle(&self.memory.client, &self.memory.output)
            .map_err(|error| device_error(self.comm, error))?;
        let only_if = |needed: &Range<usize>, range: Range<usize>| {
            if needed.is_empty() { 0..0 } else { range }
        };
        let sent = Vec::from_iter(whole.sent.iter().map(|needed| only_if(needed, own.clone())));
        let received = Vec::from_iter(
            whole.received.iter().zip(shares).map(|(needed, share)| only_if(needed, share)),
        );
        self.swap((self.output, &sent), (self.output, &received))
    }

    /// Sends each rank its range of the input, and reduces what arrives into `result`.
    fn reduce(&mut self, sent: &[Range<usize>], result: Range<usize>) -> Result<()> {
        let (memory, count) = (self.memory, self.comm.size());
        let length = memory.data_type.count(result.len());
        let stride = Reduction::stride(length);
        let layer = stride * memory.data_type.size();
        let stack = memory.client.empty(count * layer);
        let [pinned] =
            pin(&memory.client, [&stack]).map_err(|error| device_error(self.comm, error))?;
        let layers =
            Vec::from_iter((0..count).map(|rank| rank * layer..rank * layer + result.len()));
        self.swap((self.input, sent), (pinned.address, &layers))?;
        let result =
            Region { handle: memory.output.clone(), start: memory.data_type.count(result.start) };
        let terms = Terms::Stacked { first: Region::of(&stack), count, stride };
        memory.reduction(self.call).run(terms, &[result], length);
        Ok(())
    }

    /// Each side is a buffer's address, and its range for every rank.
    fn swap(
        &mut self,
        sent: (u64, &[Range<usize>]),
        received: (u64, &[Range<usize>]),
    ) -> Result<()> {
        let mut operations = Vec::new();
        for (peer, (from, to)) in sent.1.iter().zip(received.1).enumerate() {
            let (source, destination) = (sent.0 + from.start as u64, received.0 + to.start as u64);
            if peer != self.comm.rank() || source != destination {
                operations
                    .extend((!from.is_empty()).then(|| Operation::Send(peer, source, from.len())));
                operations.extend(
                    (!to.is_empty()).then(|| Operation::Receive(peer, destination, to.len())),
                );
            }
        }
        self.run(&operations)
    }

    fn run(&mut self, operations: &[Operation]) -> Result<()> {
        let Self { comm, driver, vendor, .. } = self;
        // SAFETY: the callers hold the buffers until this returns, and by then the operations have
        // ended or been aborted.
        let started = unsafe { vendor.start(operations, driver.stream().cast()) };
        let outcome = started.map_err(|cause| failure(comm, cause)).and_then(|()| {
            let is_idle = || driver.is_idle().map_err(|error| error.to_string());
            wait(comm, comm.vigil(self.call.signature), || Ok(vendor.is_ready()? && is_idle()?))
        });
        outcome.inspect_err(|_| vendor.abort())
    }
}
