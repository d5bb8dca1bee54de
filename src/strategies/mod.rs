//! Algorithms as data: each strategy is a pure function from a rank list to a [`Plan`].
//!
//! Nothing here does I/O or touches a buffer. [`select`] picks a [`Recipe`] for a call, and
//! [`Recipe::plan`] writes one rank's steps for it.

#![forbid(unsafe_code)]

mod choice;
mod direct;
mod halving_doubling;
mod hierarchical;
mod plan;
mod recipe;
mod ring;
mod selector;
mod topology;
mod tree;
#[cfg(test)]
mod verifier;

pub(crate) use choice::Preferences;
pub use choice::{AllReduceStrategy, BlockStrategy, BroadcastStrategy, ReduceStrategy};
pub(crate) use plan::{Operand, Plan, Span, Step, WINDOW};
pub(crate) use recipe::{Pattern, Recipe};
pub(crate) use selector::{Request, select};
pub(crate) use topology::{Place, Topology};
