//! A node from its request to join until the orchestrator lets it in.

use std::time::Duration;

use super::machine::{Action, Closure, ConnectionId, Event, Time};
use super::roster::ProcessId;
use super::wire::{Message, Welcome};
use crate::error::CollectiveError;

/// The longest that the orchestrator gets to say who is missing.
const LAST_WORD: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub enum JoinFailure {
    Refused(CollectiveError),
    /// The orchestrator has gone. It had served an earlier group, so another may take its place.
    TryAgain,
}

pub struct Joining {
    pub connection: ConnectionId,
    /// What is left of `limit`, which counts from the first attempt.
    time_left: Duration,
    limit: Duration,
    has_given_up: bool,
    may_try_again: bool,
    pub outcome: Option<Result<Welcome, JoinFailure>>,
}

impl Joining {
    pub fn new(connection: ConnectionId, time_left: Duration, limit: Duration) -> Self {
        Self {
            connection,
            time_left,
            limit,
            has_given_up: false,
            may_try_again: true,
            outcome: None,
        }
    }

    pub fn orchestrators_process(&self) -> Option<ProcessId> {
        Some(self.outcome.as_ref()?.as_ref().ok()?.host)
    }

    pub fn is_about_orchestrator(&self, event: &Event) -> bool {
        matches!(event, Event::Received(id, _) | Event::Closed(id, _) if *id == self.connection)
    }

    pub fn handle(&mut self, event: Event) {
        let failure = match event {
            Event::Received(_, Message::Queued { is_reused }) => {
                return self.may_try_again = is_reused;
            }
            Event::Received(_, Message::Welcome(welcome)) => {
                return self.outcome = Some(Ok(*welcome));
            }
            Event::Received(_, Message::Refused(error)) => JoinFailure::Refused(error),
            Event::Closed(..) if self.may_try_again => JoinFailure::TryAgain,
            Event::Closed(_, closure) => {
                let cause = match closure {
                    Closure::Ended => "its process has ended".into(),
                    Closure::Broken(cause) => cause,
                };
                let cause = format!("{cause}, before all had joined; it may have run in rank 0");
                JoinFailure::Refused(CollectiveError::OrchestratorLost(cause))
            }
            _ => return,
        };
        self.outcome = Some(Err(failure));
    }

    pub fn advance(&mut self, now: Time) -> Option<Action> {
        let overdue =
            now.checked_sub(self.time_left).filter(|_| !matches!(self.outcome, Some(Err(_))))?;
        if overdue > LAST_WORD.min(self.limit) {
            let awaited = "an answer from rank 0 or the orchestrator";
            let error = CollectiveError::join_timeout(self.limit, awaited);
            self.outcome = Some(Err(JoinFailure::Refused(error)));
        }
        // The orchestrator knows who is missing, and tells everyone.
        let is_first_time = !std::mem::replace(&mut self.has_given_up, true);
        is_first_time.then_some(Action::Send(self.connection, Message::GiveUp(self.limit)))
    }
}
