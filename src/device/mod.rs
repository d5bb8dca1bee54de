//! Where a call's memory lies, and the route that the call takes from there.
//!
//! Only `gpu` knows a GPU runtime, so any build can test the rest.

#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod agreement;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod ipc_policy;
mod memory;
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod report;
#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod route;
mod router;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod schedule;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod selection;
mod stream;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod vendor;

pub(crate) use memory::Memory;
#[cfg(feature = "burn")]
pub(crate) use route::{AgreedRoute, Route};
pub(crate) use router::Router;
pub(crate) use stream::on_callers_stream;
#[cfg(feature = "burn")]
pub(crate) use stream::side_stream;
