//! Groups: how they form, split, shrink and grow, and what one rank holds of its group.
//!
//! | Files | Job |
//! |---|---|
//! | [`bootstrap`], [`join`], [`placement`], [`form`] | From a process to a group |
//! | [`mod@split`], [`mod@shrink`], [`election`] | From a group to the next |
//! | [`gathering`] | The threads of a process meet, and one acts for all |
//! | [`state`], [`endpoint`] | What a process holds of a group, and what a rank does |
//! | [`control`], [`values`], [`messages`] | The calls that these and the upper layers build on |
//! | [`hooks`], [`panics`] | Noticing a rank that ends without leaving |
//! | [`server`] | An aggregation server |

mod bootstrap;
pub(crate) mod control;
mod election;
mod endpoint;
mod form;
mod gathering;
mod hooks;
mod join;
mod messages;
mod panics;
mod placement;
mod server;
mod shrink;
mod split;
mod state;
pub(crate) mod values;

pub(crate) use bootstrap::JoinKind;
#[cfg(fuzzing)]
pub use bootstrap::fuzzing;
pub use bootstrap::{Orchestrator, start_global_orchestrator};
pub(crate) use endpoint::Endpoint;
pub(crate) use form::{form_first, status};
pub(crate) use gathering::Gathering;
pub(crate) use messages::Exchange;
pub use server::serve_aggregation;
pub(crate) use shrink::{admit, shrink};
pub(crate) use split::{bind_plan, split};
pub(crate) use state::Traffic;
