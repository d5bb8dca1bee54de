//! Between processes and hosts: meeting at the orchestrator, and the TCP link.
//!
//! Every connection starts with a [`handshake`] that proves the job's secret. A process then
//! keeps one control connection to the orchestrator, and its ranks open data connections to
//! each other when a plan first needs them.

mod acceptor;
mod desk;
mod fork;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod handshake;
mod meeting;
mod membership;
mod orchestrator;
mod protocol;
mod rendezvous;
mod secret;
mod succession;
mod switchboard;
mod tcp;
mod wire;

pub(crate) use membership::{Candidate, Membership};
pub use orchestrator::{Orchestrator, start_global_orchestrator};
pub(crate) use protocol::{Application, GroupId, Member, ProcessId, Role, Site};
pub(crate) use rendezvous::{Patience, Rendezvous};
pub use secret::Secret;
pub(crate) use secret::random_id;
pub(crate) use succession::{Decision, Standing, Summons, decide};
pub(crate) use switchboard::Switchboard;
pub(crate) use tcp::TcpLink;
