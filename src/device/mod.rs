//! Where a call's memory lies, and the route that the call takes from there.
//!
//! [`agreement`] and [`schedule`] know no GPU runtime, so that any build can test them. All else
//! that a GPU feature adds below the tensors is in `gpu`.

#[cfg_attr(not(feature = "gpu"), allow(dead_code))]
mod agreement;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
mod memory;
mod router;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod schedule;
mod stream;
#[cfg(any(feature = "cuda", test))]
#[cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports))]
mod vendor;

pub(crate) use memory::Memory;
pub(crate) use router::Router;
pub(crate) use stream::on_callers_stream;
