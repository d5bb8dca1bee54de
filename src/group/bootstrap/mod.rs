//! How processes meet: the orchestrator's side, the node's side, and the messages between them.
//!
//! [`meeting`] and [`coordinator`] are state machines with no socket. [`orchestrator`] drives them,
//! and [`membership`] is the other end of its connections.

mod coordinator;
mod deadline;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod meeting;
mod membership;
mod orchestrator;
mod protocol;
mod rendezvous;

pub(crate) use deadline::Deadline;
pub(crate) use membership::{Membership, PendingNode};
pub use orchestrator::{Orchestrator, start_global_orchestrator};
pub(crate) use protocol::{GroupId, JoinKind, JoinRequest, NodeInfo, ProcessId, RosterEntry};
pub(crate) use rendezvous::Rendezvous;
