//! How processes form groups, notice failures, and agree on who goes on. Everything here is a state
//! [`Machine`] with no socket, thread or clock, so that the `simulation` can run it.
//!
//! | Files | Job |
//! |---|---|
//! | [`machine`], [`wire`], [`roster`] | What goes into a machine and comes out, and what travels |
//! | [`mesh`] | A job's control connections, and the facts that spread over them |
//! | [`coordinator`], [`meeting`], [`running_job`] | The orchestrator: all its jobs, one that gathers, one that runs |
//! | [`node`], [`joining`], [`group_state`] | A process: all of it, before its first group, in each group |
//! | [`election`], [`leader`] | Which group takes the place of one that has failed |
//! | [`slots`] | Which device each rank of a roster takes |

mod coordinator;
mod election;
mod group_state;
mod joining;
mod leader;
mod machine;
mod meeting;
mod mesh;
mod node;
mod roster;
mod running_job;
#[cfg(test)]
mod simulation;
mod slots;
mod wire;

pub(super) use coordinator::{Coordinator, REFUSAL_PERIOD};
pub(super) use group_state::Delivery;
pub(super) use joining::JoinFailure;
pub(super) use machine::{Action, Closure, ConnectionId, Event, Limits, Machine, Time};
pub(super) use node::Node;
pub(crate) use roster::GroupId;
pub(super) use roster::{DeviceSlot, Member, NodeId, NodeInfo, ProcessId, Roster};
pub(crate) use wire::JoinKind;
pub(super) use wire::{Candidacy, JoinRequest, Message};
