//! The routes through the vendor's library: for the whole group, or within each host.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::driver;
use super::vendor_call::{VendorCall, native, pin};
use crate::collective::Collective;
use crate::device::agreement::DeviceId;
use crate::device::gpu::buffers::{DeviceBuffers, DeviceCall, device_error};
use crate::device::gpu::staged::{self, Pace};
use crate::device::route::Route;
use crate::device::schedule::{Reducers, Schedule};
use crate::device::vendor::{Native, Vendor, take_turn};
use crate::error::Result;
use crate::executor::CallSpec;
use crate::group::{self, Endpoint};
use crate::kernels::device::Region;

pub struct VendorRoute {
    library: Library,
    scope: Scope,
}

struct Library {
    /// `None` on a host that has one rank.
    vendor: Option<Box<dyn Vendor>>,
    /// Not CubeCL's, whose thread could then wait for a kernel that waits for a dead rank.
    stream: Arc<CudaStream>,
    gpu: [u8; 16],
}

enum Scope {
    Group(HashMap<Collective, Schedule>),
    /// With the subgroup of the hosts' first ranks, on those.
    Host(Option<Arc<Endpoint>>),
}

impl VendorRoute {
    pub fn start(
        call: &DeviceCall,
        route: Route,
        vendor: Option<Box<dyn Vendor>>,
        devices: &[DeviceId],
    ) -> Result<Self> {
        let (endpoint, rank) = (call.endpoint, call.endpoint.rank());
        let own = devices[rank.index()];
        let stream = driver::context(own.index as usize)
            .and_then(|context| Ok(context.new_stream()?))
            .map_err(|error| device_error(endpoint, error))?;
        let scope = if route == Route::NcclWithinHosts {
            let is_first = endpoint.topology().host_of(rank)[0] == rank;
            let subgroup = group::split(endpoint, is_first.into(), rank.index())?;
            Scope::Host(is_first.then_some(subgroup))
        } else {
            Scope::Group(HashMap::new())
        };
        Ok(Self { library: Library { vendor, stream, gpu: own.uuid }, scope })
    }

    /// Within hosts the library passes partial results on, which must then be exact.
    pub fn takes(&self, call: &DeviceCall) -> bool {
        let is_exact = || native(call, [0; 2]).is_some();
        matches!(self.scope, Scope::Group(_))
            || call.spec.collective == Collective::AllReduce && is_exact()
    }

    pub fn run(&mut self, call: &DeviceCall) -> Result<()> {
        let DeviceCall { endpoint, spec, buffers } = *call;
        let pinned = pin(call, [&buffers.input, &buffers.output])?;
        let addresses = pinned.each_ref().map(|pinned| pinned.address);
        let native = native(call, addresses);
        let library = &mut self.library;
        match (&mut self.scope, native) {
            (Scope::Group(_), Some(native)) => {
                library.in_turn(call, |mut run| run.native(native))?;
                if spec.collective.root().is_none_or(|root| root == endpoint.rank()) {
                    divide_sum(call, native);
                }
                Ok(())
            }
            (Scope::Group(schedules), None) => {
                let (size, rank) = (endpoint.size(), endpoint.rank());
                let derive = || Schedule::new(spec.collective, Reducers::All, size, rank);
                let schedule = schedules.entry(spec.collective).or_insert_with(derive);
                library.in_turn(call, |mut run| run.schedule(schedule, addresses))
            }
            (Scope::Host(first_ranks), native) => {
                let native = native.expect("the route takes only such calls");
                let reduce = Native { collective: Collective::Reduce(0), ..native };
                library.in_turn(call, |mut run| run.native(reduce))?;
                if let Some(first_ranks) = first_ranks {
                    all_reduce_between_hosts(call, native, first_ranks)?;
                    divide_sum(call, native);
                    pin(call, [&buffers.output])?;
                }
                let (collective, input) = (Collective::Broadcast(0), native.output);
                let broadcast = Native { collective, op: None, input, ..native };
                library.in_turn(call, |mut run| run.native(broadcast))
            }
        }
    }
}

impl Library {
    /// A collective of the whole group, in which ranks that have a communicator do `work` on it.
    fn in_turn(
        &mut self,
        call: &DeviceCall,
        work: impl FnOnce(VendorCall) -> Result<()>,
    ) -> Result<()> {
        let _turn = take_turn(call.endpoint, call.spec.signature, self.gpu)?;
        call.endpoint.execute_elsewhere(call.spec.signature, |context| match &mut self.vendor {
            Some(vendor) => {
                work(VendorCall { call, context, stream: &self.stream, vendor: &mut **vendor })
            }
            None => Ok(()),
        })
    }
}

/// Turns the library's sum into the mean, if that is what the call asks for.
fn divide_sum(call: &DeviceCall, native: Native) {
    if native.op != call.spec.signature.op() {
        let (sums, length) =
            (Region::of(&call.buffers.output), native.data_type.count(native.bytes));
        call.reduction().divide(sums, length, call.endpoint.size());
    }
}

/// For a host's first rank, whose output has the host's result unless it is alone there.
fn all_reduce_between_hosts(
    call: &DeviceCall,
    native: Native,
    first_ranks: &Endpoint,
) -> Result<()> {
    let DeviceCall { endpoint, spec, buffers } = *call;
    let is_alone = endpoint.topology().host_of(endpoint.rank()).len() == 1;
    let input = if is_alone { &buffers.input } else { &buffers.output };
    let buffers = &DeviceBuffers { input: input.clone(), ..buffers.clone() };
    let signature = spec.signature.with_op(native.op.expect("an all-reduce has an operator"));
    let call = DeviceCall { endpoint: first_ranks, spec: CallSpec { signature, ..spec }, buffers };
    staged::run(&call, Pace::InBlocks).map_err(|error| {
        let context = endpoint.wait_context(Some(endpoint.calls() + 1));
        endpoint.fail(context.root_cause(None, error.in_other_group()))
    })
}
