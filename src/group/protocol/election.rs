//! One node's part in choosing the group that replaces another: single-decree Paxos among the old
//! group's nodes. The [leader](super::leader) makes the proposals.
//!
//! A node votes whether or not its ranks have noticed the failure. The decision is broadcast as a
//! lasting fact, so a node that was left out hears of it from whomever it reaches.

use std::sync::Arc;
use std::time::Duration;

use super::leader::{Electorate, Leader};
use super::machine::Time;
use super::mesh::Reach;
use super::roster::{NodeId, Roster};
use super::wire::{Candidacy, ElectionMessage, Promise, Term};
use crate::error::{CollectiveError, Result};

const CALL_PERIOD: Duration = Duration::from_secs(1);

pub struct Election {
    promised: Term,
    accepted: Option<(Term, Arc<Roster>)>,
    candidate: Option<Candidate>,
    /// When another node last asked this one to lead.
    last_called: Option<Time>,
    /// Whom this node last asked to lead, and when.
    last_call: Option<(NodeId, Time)>,
    leader: Option<Leader>,
    /// The successor, if this node is in it.
    pub outcome: Option<Result<Arc<Roster>>>,
}

/// Set once the node's own ranks ask for a new group.
struct Candidate {
    candidacy: Candidacy,
    since: Time,
    /// Whether it has found out if it can reach the node that it blames.
    is_ready: bool,
}

impl Election {
    pub fn new() -> Self {
        Self {
            promised: Term::NONE,
            accepted: None,
            candidate: None,
            last_called: None,
            last_call: None,
            leader: None,
            outcome: None,
        }
    }

    pub fn stand(&mut self, candidacy: Candidacy, now: Time) {
        self.candidate.get_or_insert(Candidate { candidacy, since: now, is_ready: false });
    }

    pub fn is_under_way(&self) -> bool {
        self.outcome.is_none() && (self.candidate.is_some() || self.last_called.is_some())
    }

    /// Takes the decision, and returns whether this node enters the new group.
    pub fn learn(&mut self, term: Term, successor: &Arc<Roster>, own: NodeId) -> bool {
        if self.outcome.is_some() {
            return false;
        }
        // All who voted for it have died, and the rest may meanwhile have chosen again. Only their
        // leader knows that they have not.
        let is_overruled = self.accepted.as_ref().is_some_and(|(later, other)| {
            *later > term && other.id != successor.id && later.leader != own
        });
        let enters = self.candidate.is_some() && successor.member(own).is_some() && !is_overruled;
        self.outcome =
            Some(if enters { Ok(successor.clone()) } else { Err(CollectiveError::Excluded) });
        enters
    }

    pub fn receive(&mut self, from: NodeId, message: ElectionMessage, voters: &mut Electorate) {
        match message {
            ElectionMessage::Prepare(term) | ElectionMessage::Propose(term, _)
                if term < self.promised =>
            {
                voters.send(from, ElectionMessage::Outbid(self.promised));
            }
            ElectionMessage::Prepare(term) => {
                self.promised = term;
                let ready = self.candidate.as_ref().filter(|candidate| candidate.is_ready);
                let candidacy = ready.map(|candidate| candidate.candidacy.clone());
                let promise = Promise { accepted: self.accepted.clone(), candidacy };
                voters.send(from, ElectionMessage::Promise(term, promise));
            }
            ElectionMessage::Propose(term, roster) => {
                (self.promised, self.accepted) = (term, Some((term, roster)));
                voters.send(from, ElectionMessage::Accepted(term));
            }
            ElectionMessage::NoQuorum(silent) => {
                let is_own_leader = self.last_call.is_some_and(|(leader, _)| leader == from);
                if self.candidate.is_some() && is_own_leader {
                    self.outcome = Some(Err(voters.no_quorum(&silent)));
                }
            }
            message => {
                if matches!(message, ElectionMessage::Call) && from != voters.mesh.own {
                    self.last_called = Some(voters.mesh.now);
                }
                if let Some(leader) = &mut self.leader {
                    leader.receive(from, message, voters);
                }
            }
        }
    }

    pub fn advance(&mut self, voters: &mut Electorate) {
        let now = voters.mesh.now;
        self.last_called.take_if(|called| now - *called > 3 * CALL_PERIOD);
        if !self.is_under_way() {
            return self.leader = None;
        }
        let has_news = self.candidate.as_mut().is_some_and(|it| it.get_ready(voters));
        let leader = voters.mesh.leader(voters.remaining());
        let is_current = |(called, at)| called == leader && now - at < CALL_PERIOD;
        if has_news || !self.last_call.is_some_and(is_current) {
            self.last_call = Some((leader, now));
            voters.send(leader, ElectionMessage::Call);
        }
        if leader == voters.mesh.own {
            self.leader.get_or_insert_with(|| Leader::new(now)).advance(self.promised, voters);
        } else {
            self.leader = None;
        }
        if self.candidate.as_ref().is_some_and(|it| now - it.since > voters.limits.election()) {
            let mut silent = voters.remaining();
            silent.retain(|&node| voters.mesh.probe(node) != Reach::Answers);
            self.outcome = Some(Err(voters.no_quorum(&silent)));
        }
    }
}

impl Candidate {
    /// Returns whether it has just become ready.
    fn get_ready(&mut self, voters: &mut Electorate) -> bool {
        if self.is_ready {
            return false;
        }
        let reach = self.candidacy.blamed.map_or(Reach::Answers, |node| voters.mesh.probe(node));
        self.candidacy.is_cut_off_from_blamed = reach.is_silent_for(voters.limits.answer());
        self.is_ready = reach == Reach::Answers || self.candidacy.is_cut_off_from_blamed;
        self.is_ready
    }
}
