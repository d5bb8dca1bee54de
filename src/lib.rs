//! Collective communication for [Burn](https://burn.dev): all-reduce and its relatives, over
//! threads, processes and hosts.
//!
//! ```
//! use burn_ccl::{Communicator, ReduceOperation};
//!
//! // One rank under a launcher such as `burn-ccl run`; without one, a group of one.
//! let comm = Communicator::from_env()?;
//!
//! # #[cfg(feature = "burn")] {
//! use burn::tensor::{Device, Tensor};
//! let gradient = Tensor::<2>::ones([2, 3], &Device::flex());
//! let gradient = comm.all_reduce(gradient, ReduceOperation::Mean)?;
//! # }
//!
//! let mut losses = [0.25_f32, 0.5];
//! comm.all_reduce(&mut losses[..], ReduceOperation::Max)?;
//! # Ok::<(), burn_ccl::CollectiveError>(())
//! ```
//!
//! Start at [`Communicator`]. `register` and `all_reduce` offer the same by peer id, in the
//! shape of burn-collective 0.21.
//!
//! # A map of the crate
//!
//! An algorithm is data: a strategy is a pure function that returns a plan, and one executor runs
//! any plan over any link. Each module uses only those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `train` | Data-parallel and tensor-parallel training |
//! | `registry` | The peer interface: a table from peer ids to communicators |
//! | `tensor` | Burn tensors as buffers |
//! | `communicator` | The calls that users make |
//! | `device` | Host or device memory, and the routes for the latter: one device, IPC, NCCL, staging |
//! | `group` | Forms, splits and shrinks groups; the orchestrator; a rank's endpoint |
//! | `config` | Settings, from code and from the environment |
//! | `executor` | Runs one rank's plan over links and kernels; holds the one way to wait |
//! | `global` | Between hosts: handshake, encrypted streams, TCP link |
//! | `local` | Within a host: one link, over the heap or a shared mapping |
//! | `trace` | Totals, trace files and `tracing` events |
//! | `health` | Faults, departures, cycles of waits and each rank's last calls |
//! | `kernels` | The N-to-M reduce, in vector code and in CubeCL |
//! | `strategies` | Plans, their generators, the selector, the verifier and plan files |
//! | `link`, `signature`, `collective`, `element`, `rank`, `error` | The words that the others share |
//!
//! The first three are the default feature `burn`. Without it the crate has no part of Burn or
//! CubeCL, and offers [`Slices`], [`Untyped`] memory, `serde` values and [plans](plan).

#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
#![cfg_attr(
    not(feature = "burn"),
    allow(dead_code, unused_imports, reason = "the build with Burn finds what nothing uses")
)]

#[cfg(all(doctest, feature = "burn"))]
#[doc = include_str!("../README.md")]
struct Readme;

mod collective;
mod communicator;
mod config;
mod device;
mod element;
mod error;
mod executor;
mod global;
mod group;
mod health;
mod kernels;
mod link;
mod local;
mod rank;
#[cfg(feature = "burn")]
mod registry;
mod signature;
mod strategies;
#[cfg(feature = "burn")]
mod tensor;
mod trace;
#[cfg(feature = "burn")]
pub mod train;

pub use communicator::{Buffer, Communicator, Counts, Handle, SharedSlice, Slices, Untyped};
pub use config::{CollectiveConfig, LinkChoice, VendorChoice};
pub use element::{DataType, Element, ReduceOperation};
pub use error::CollectiveError;
pub use global::Secret;
#[cfg(fuzzing)]
pub use group::fuzzing;
pub use group::{Orchestrator, serve_aggregation, start_global_orchestrator};
pub use rank::MAX_RANKS;
#[cfg(feature = "burn")]
pub use registry::{
    PeerId, all_reduce, broadcast, finish_collective, reduce, register, reset_collective,
};
pub use strategies::{
    AllReduceStrategy, BlockStrategy, BroadcastStrategy, ExecutionPlan, ReduceStrategy,
};
pub use trace::Totals;

/// Algorithms of your own, and measured choices among all that there are.
pub mod plan {
    pub use crate::collective::Collective;
    pub use crate::communicator::Finding;
    pub use crate::strategies::{
        ExecutionPlan, Place, PlanBuilder, Protocol, Transfer, TuningTable,
    };
}
