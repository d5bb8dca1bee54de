//! Algorithms as data: each strategy is a pure function from a rank list to a [`Plan`].
//!
//! Nothing here does I/O or touches a buffer. The [`Catalog`] makes a [`Choice`] for a call, and
//! writes one rank's steps for it.

#![forbid(unsafe_code)]

mod aggregated;
mod catalog;
mod choice;
mod direct;
mod flat;
mod halving_doubling;
mod hierarchical;
mod loaded;
mod plan;
mod recipe;
mod ring;
mod rule;
mod selector;
#[cfg(test)]
mod tests;
mod topology;
mod tree;
mod tuning;
pub(crate) mod verifier;

pub(crate) use catalog::{Catalog, Choice};
pub(crate) use choice::Preferences;
pub use choice::{AllReduceStrategy, BlockStrategy, BroadcastStrategy, ReduceStrategy};
pub use loaded::{ExecutionPlan, Place, PlanBuilder, Protocol};
pub(crate) use plan::{Operand, Plan, Span, Step, WINDOW};
pub(crate) use recipe::Algorithm;
pub(crate) use rule::Rule;
pub(crate) use selector::Request;
pub(crate) use topology::{Location, Topology};
pub use tuning::TuningTable;
pub use verifier::Transfer;
