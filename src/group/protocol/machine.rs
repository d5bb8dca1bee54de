//! What a driver does for a state machine, and what it may expect back.

use std::sync::Arc;
use std::time::Duration;

use super::roster::{NodeId, NodeInfo};
use super::wire::Message;

/// Since the machine started, not counting the time for which its process was stopped.
pub type Time = Duration;

/// The driver's number for a control connection. It is reliable, and keeps its order.
pub type ConnectionId = u64;

pub trait Machine {
    /// Comes before each of the other calls.
    fn set_time(&mut self, now: Time);

    fn handle(&mut self, event: Event);

    /// Does what is due, after each series of events. Returns how soon it must be called again.
    fn advance(&mut self) -> Duration;

    fn take_actions(&mut self) -> Vec<Action>;
}

#[derive(Debug)]
pub enum Event {
    Accepted(ConnectionId),
    Dialled(ConnectionId, NodeId),
    DialFailed(NodeId, Closure),
    Received(ConnectionId, Message),
    Closed(ConnectionId, Closure),
    /// The process has been stopped for long enough that others may have gone on without it.
    Resumed,
}

/// Why a connection has ended, or never began.
#[derive(Clone, Debug)]
pub enum Closure {
    /// Proof that the other side is no more: its system has closed the connection in order, or its
    /// process was on this machine and has exited.
    Ended,
    /// A reset, a refusal or silence. A firewall causes these too, so they prove nothing.
    Broken(String),
}

#[derive(Debug)]
pub enum Action {
    /// A stopped process may take any time to answer.
    Dial(Arc<NodeInfo>),
    Send(ConnectionId, Message),
    /// The other side sees [`Closure::Broken`].
    Reset(ConnectionId),
    /// Nothing that follows may be sent before all that came earlier, on any connection. A process
    /// can die between two writes.
    Flush,
}

/// How long a machine waits, given the user's timeouts.
#[derive(Clone, Copy)]
pub struct Limits {
    pub join: Duration,
    pub call: Duration,
}

impl Limits {
    pub const SHORTEST_ANSWER: Duration = Duration::from_secs(1);

    /// For a process to answer, which needs none of its ranks.
    pub fn answer(self) -> Duration {
        self.call.clamp(Self::SHORTEST_ANSWER, Duration::from_secs(5))
    }

    /// For a rank that is alive to ask for a new group.
    pub fn busy(self) -> Duration {
        self.join.max(4 * self.answer())
    }

    /// For a whole election.
    pub fn election(self) -> Duration {
        self.busy().max(8 * self.answer()).saturating_mul(2)
    }
}
