//! Hands a call to the vendor's library.
//!
//! Where its own answer would differ from ours, it only moves the data, and our kernel reduces.

use std::ops::Range;

use cubecl::server::Handle;
use cudarc::driver::{CudaStream, sys};

use super::stream::{Pinned, Stream};
use crate::collective::Collective;
use crate::device::gpu::buffers::{DeviceCall, device_error};
use crate::device::schedule::{ChunkRanges, Schedule, Slot, Stage};
use crate::device::vendor::{Native, Operation, Vendor, is_exact};
use crate::element::ReduceOperation;
use crate::error::{CollectiveError, Result};
use crate::executor::{Cut, Poller, WaitContext};
use crate::kernels::device::{ReduceKernel, Region, Sources};
use crate::rank::Rank;

/// Makes buffers safe for the library's stream, by waiting for CubeCL's.
pub fn pin<const N: usize>(call: &DeviceCall, handles: [&Handle; N]) -> Result<[Pinned; N]> {
    Stream::current(&call.buffers.client, handles)
        .and_then(|(stream, pinned)| stream.wait().map(|()| pinned))
        .map_err(|error| device_error(call.endpoint, error))
}

/// The library's own form of the call, if its result is ours. The same on every rank, as it depends
/// on the signature alone.
pub fn native(call: &DeviceCall, [input, output]: [u64; 2]) -> Option<Native> {
    let (spec, data_type) = (call.spec, call.buffers.data_type);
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
    let native = Native { collective: spec.collective, data_type, op, bytes, input, output };
    op.is_none_or(|op| is_exact(data_type, op)).then_some(native)
}

pub struct VendorCall<'a> {
    pub call: &'a DeviceCall<'a>,
    pub context: WaitContext<'a>,
    pub stream: &'a CudaStream,
    pub vendor: &'a mut dyn Vendor,
}

/// A device address, and a length in bytes.
type Extent = (u64, usize);

fn extent(buffer: u64, range: &Range<usize>) -> Extent {
    (buffer + range.start as u64, range.len())
}

impl VendorCall<'_> {
    pub fn native(&mut self, native: Native) -> Result<()> {
        self.submit(&[Operation::Native(native)])
    }

    /// `input` and `output` are the addresses of the call's buffers.
    pub fn schedule(&mut self, schedule: &Schedule, [input, output]: [u64; 2]) -> Result<()> {
        let ranges = ChunkRanges::new(self.call.spec.cut, schedule.chunks);
        let of_caller = |slot| match slot {
            Slot::Input(chunk) => extent(input, &ranges.input[chunk]),
            Slot::Output(chunk) => extent(output, &ranges.output[chunk]),
            Slot::Term(_) | Slot::Result => unreachable!("nothing is reduced"),
        };
        let Some(reduction) = schedule.reduction else {
            return self.transfer(&schedule.before, of_caller);
        };
        let &DeviceCall { endpoint, buffers, .. } = self.call;
        let (client, data_type) = (&buffers.client, buffers.data_type);

        // The terms arrive in a stack. A result that this rank does not keep replaces the first.
        let bytes = ranges.input[reduction.chunk].len();
        let stride = ReduceKernel::stride(data_type.count(bytes));
        let stack = client.empty(reduction.terms * stride * data_type.size());
        let [pinned] = pin(self.call, [&stack])?;
        let term =
            |index: usize| (pinned.address + (index * stride * data_type.size()) as u64, bytes);
        let (result, region) = if reduction.is_kept {
            let start = data_type.count(ranges.output[reduction.chunk].start);
            (
                of_caller(Slot::Output(reduction.chunk)),
                Region { handle: buffers.output.clone(), start },
            )
        } else {
            (term(0), Region::of(&stack))
        };
        let locate = |slot| match slot {
            Slot::Term(index) => term(index),
            Slot::Result => result,
            Slot::Input(_) | Slot::Output(_) => of_caller(slot),
        };

        self.transfer(&schedule.before, locate)?;
        let terms = Sources::Stacked { first: Region::of(&stack), count: reduction.terms, stride };
        self.call.reduction().run(terms, std::slice::from_ref(&region), data_type.count(bytes));
        let Stage { sends, receives } = &schedule.after;
        if sends.iter().chain(receives).any(|&(peer, _)| peer != endpoint.rank()) {
            pin(self.call, [&region.handle])?;
            self.transfer(&schedule.after, locate)?;
        }
        Ok(())
    }

    fn transfer(&mut self, stage: &Stage, locate: impl Fn(Slot) -> Extent) -> Result<()> {
        let locate = |&(peer, slot): &(Rank, Slot)| (peer, locate(slot));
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
        // SAFETY: the callers hold the buffers until this returns, and by then the operations have
        // ended or been aborted.
        let started = unsafe { self.vendor.start(operations, self.stream.cu_stream().cast()) };
        let outcome = started.map_err(|cause| self.failure(cause)).and_then(|()| self.wait());
        outcome.inspect_err(|_| self.vendor.abort())
    }

    fn wait(&mut self) -> Result<()> {
        let mut poller = Poller::new(self.context, self.call.spec.signature);
        while !self.is_done().map_err(|cause| self.failure(cause))? {
            poller.pause(None)?;
        }
        Ok(())
    }

    fn is_done(&mut self) -> Result<bool, String> {
        if !self.vendor.is_ready()? {
            return Ok(false);
        }
        // SAFETY: the stream is valid.
        match unsafe { sys::cuStreamQuery(self.stream.cu_stream()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.result().map(|()| true).map_err(|error| error.to_string()),
        }
    }

    fn failure(&self, cause: String) -> CollectiveError {
        let action = format!("use NCCL on {} (BURN_CCL_VENDOR=off avoids it)", self.context.rank);
        self.context.root_cause(None, CollectiveError::library(action, cause))
    }
}
