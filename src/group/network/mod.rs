//! Runs the [protocol](super::protocol)'s machines on real sockets.
//!
//! | Files | Job |
//! |---|---|
//! | [`connection`], [`listener`] | Control connections, and accepting them |
//! | [`driver`] | One thread that feeds a machine with events and carries out its actions |
//! | [`orchestrator`], [`rendezvous`] | The meeting point, and getting there |
//! | [`membership`], [`registry`] | A process's node, and the groups that it serves |

mod connection;
mod deadline;
mod driver;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod listener;
mod membership;
mod orchestrator;
mod registry;
mod rendezvous;

pub(super) use deadline::Deadline;
pub(super) use membership::{Admission, Membership, Registration};
pub use orchestrator::{Orchestrator, start_global_orchestrator};
pub(super) use rendezvous::Rendezvous;
