//! Groups: how they form, split, shrink and grow, and what one rank holds of its group.
//!
//! | Files | Job |
//! |---|---|
//! | [`protocol`] | The state machines: joining, noticing failures, electing the next group |
//! | [`network`] | Their driver, on real sockets |
//! | [`join`], [`mod@split`], [`mod@shrink`] | The three ways to a roster |
//! | [`placement`], [`form`], [`fallback`] | From a roster to a group, and why it shares no memory |
//! | [`gathering`] | The threads of a process meet, and one acts for all |
//! | [`state`], [`endpoint`] | What a process holds of a group, and what a rank does |
//! | [`control`], [`values`], [`messages`], [`unclaimed`] | The calls that these and the upper layers build on |
//! | [`hooks`], [`usage`] | Noticing a rank that ends without leaving, and which threads use it |
//! | [`server`] | An aggregation server |

pub(crate) mod control;
mod endpoint;
mod fallback;
mod form;
mod gathering;
mod hooks;
mod join;
pub(crate) mod messages;
mod network;
mod placement;
mod protocol;
mod server;
mod shrink;
mod split;
mod state;
mod unclaimed;
mod usage;
pub(crate) mod values;

pub(crate) use endpoint::Endpoint;
pub(crate) use gathering::Gathering;
pub(crate) use join::{form_first, status};
#[cfg(fuzzing)]
pub use network::fuzzing;
pub use network::{Orchestrator, start_global_orchestrator};
pub(crate) use protocol::JoinKind;
pub use server::serve_aggregation;
pub(crate) use shrink::{admit, shrink};
pub(crate) use split::{bind_plan, split};
pub(crate) use state::Traffic;
pub(crate) use unclaimed::OwnedPart;
