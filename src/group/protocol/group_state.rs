//! What a node knows of one of its groups: whether it has started, who has left, and what has failed.
//!
//! A death or a broken connection fails the group. A node that merely cannot be dialled may have
//! finished, so that fails only a rank that waits for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::election::Election;
use super::leader::Electorate;
use super::machine::{Limits, Time};
use super::mesh::{Mesh, Reach};
use super::roster::{GroupId, Member, NodeId, Roster};
use super::wire::{Applicant, Candidacy, ElectionMessage, Ending, Fact, Message};
use crate::error::{CollectiveError, Result};
use crate::health::{Notice, WaitNews};
use crate::rank::Rank;

/// How long the news of a death is held back, so that others can complete a call in which the dead
/// rank has already done its part.
const GRACE: Duration = Duration::from_millis(200);
const AFTERMATH: Duration = Duration::from_secs(30);
/// How often a node that is awaited is asked for news.
const QUERY_PERIOD: Duration = Duration::from_secs(1);
/// A rank that still waits asks for the watch again within this time.
const WATCH_TIME: Duration = Duration::from_secs(5);

/// What a node has for its ranks.
pub enum Delivery {
    Notice(GroupId, Notice),
    /// A rank that is being watched cannot be found, for this cause.
    Missing(GroupId, Rank, String),
    Waits(WaitNews),
    Inquiry,
}

/// The parts of a node that all its groups use.
pub struct Shared {
    pub mesh: Mesh,
    pub limits: Limits,
    pub applicants: Vec<Applicant>,
    pub deliveries: Vec<Delivery>,
}

pub struct GroupState {
    pub roster: Arc<Roster>,
    opened: Time,
    /// Which members are ready for calls, and whether each has mapped its host's memory.
    mapped: BTreeMap<NodeId, bool>,
    /// The same for all members in order, once the group has started.
    pub start: Option<Result<Vec<bool>>>,
    /// The faults and departures so far.
    notices: Vec<Notice>,
    left: BTreeSet<Rank>,
    /// The first, and when it came.
    fault: Option<(Time, CollectiveError)>,
    /// Whether no call at all can succeed any more.
    is_lost: bool,
    /// A death that is being held back, and when it became known.
    death: Option<(Time, Notice)>,
    absent: BTreeSet<NodeId>,
    /// The ranks that are awaited, and when each last was.
    watched: BTreeMap<Rank, Time>,
    last_query: Time,
    pub election: Election,
}

impl GroupState {
    pub fn new(roster: Arc<Roster>, shared: &Shared) -> Self {
        let (mapped, notices, left, absent, watched) = Default::default();
        let mut group = Self {
            roster: roster.clone(),
            opened: shared.mesh.now,
            mapped,
            start: None,
            notices,
            left,
            fault: None,
            is_lost: false,
            death: None,
            absent,
            watched,
            last_query: shared.mesh.now,
            election: Election::new(),
        };
        roster.members.iter().for_each(|member| group.note_ending(member.node, shared));
        group
    }

    pub fn has_started(&self) -> bool {
        matches!(self.start, Some(Ok(_)))
    }

    /// Whether it is waiting for a moment that is near.
    pub fn is_busy(&self) -> bool {
        self.start.is_none() || self.death.is_some() || self.election.is_under_way()
    }

    /// The members that calls can still fail over.
    pub fn at_work(&self) -> impl Iterator<Item = NodeId> {
        let members = self.roster.members.iter().filter(|_| !self.is_lost);
        members.filter(|member| self.first_rank_at_work(member).is_some()).map(|member| member.node)
    }

    /// The members that can pass news on. They do for a while after a failure too, since that makes
    /// ranks leave their other groups.
    pub fn relays(&self, now: Time) -> Vec<NodeId> {
        let is_over = self.fault.as_ref().is_some_and(|(since, _)| now - *since > AFTERMATH);
        let members = self.roster.members.iter().filter(|_| !is_over);
        members
            .filter(|member| self.first_rank_at_work(member).is_some())
            .map(|it| it.node)
            .collect()
    }

    fn first_rank_at_work(&self, member: &Member) -> Option<Rank> {
        // A server leaves once the group can make no more calls.
        let is_done = member.is_server() && !self.notices.is_empty();
        member.ranks.iter().copied().find(|rank| !is_done && !self.left.contains(rank))
    }

    fn loss_of(&self, node: NodeId, cause: String, shared: &Shared) -> Option<Notice> {
        let member = self.roster.member(node).filter(|_| !self.is_lost)?;
        let cause = match shared.mesh.info(node).filter(|_| member.is_server()) {
            Some(info) => {
                format!("it is the aggregation server on {}, and {cause}", info.address.ip())
            }
            None => cause,
        };
        Some(Notice::lost(self.first_rank_at_work(member)?, cause))
    }

    fn unreachable(&self, cause: &str, shared: &Shared) -> String {
        let own = self.roster.member(shared.mesh.own).expect("a node is in its groups");
        format!("{} cannot reach it: {cause}", own.ranks[0])
    }
}

/// Events.
impl GroupState {
    /// Takes in a notice. With `is_from_own_rank`, the node's ranks know it already.
    pub fn note(&mut self, notice: &Notice, is_from_own_rank: bool, shared: &mut Shared) {
        if matches!(notice, Notice::Fault { .. } | Notice::Left { .. }) {
            // The death is the likely cause, and must come first.
            self.release_death(shared);
        }
        let is_news = match notice {
            Notice::Fault { from, error } => {
                self.fault.get_or_insert_with(|| (shared.mesh.now, error.clone()));
                self.start.get_or_insert_with(|| Err(error.clone()));
                self.is_lost |= *from == 0;
                let covers =
                    |it: &Notice| matches!(it, Notice::Fault { from: known, .. } if known <= from);
                !self.notices.iter().any(covers)
            }
            Notice::Left { rank, .. } => self.left.insert(*rank),
            _ => false,
        };
        if is_news {
            self.notices.push(notice.clone());
        }
        if !is_from_own_rank {
            shared.deliveries.push(Delivery::Notice(self.roster.id, notice.clone()));
        }
    }

    pub fn note_ending(&mut self, node: NodeId, shared: &Shared) {
        if shared.mesh.ending(node) == Some(Ending::Died) && self.death.is_none() {
            let loss = self.loss_of(node, "its process has ended".into(), shared);
            self.death = loss.map(|notice| (shared.mesh.now, notice));
        }
    }

    /// Fails the group, if it still needs `node`.
    pub fn lose(&mut self, node: NodeId, cause: &str, shared: &mut Shared) {
        if let Some(notice) = self.loss_of(node, self.unreachable(cause, shared), shared) {
            self.raise(notice, shared);
        }
    }

    pub fn note_mapped(&mut self, node: NodeId, has_mapped: bool) {
        self.mapped.insert(node, has_mapped);
        if self.start.is_none() && self.mapped.len() >= self.roster.members.len() {
            let all = self.roster.members.iter().map(|it| self.mapped.get(&it.node).copied());
            self.start = all.collect::<Option<_>>().map(Ok);
            self.watched.clear();
        }
    }

    pub fn watch(&mut self, rank: Rank, now: Time) {
        self.watched.insert(rank, now);
    }

    pub fn stand(&mut self, mut candidacy: Candidacy, now: Time) {
        let blamed = self.fault.as_ref().and_then(|(_, error)| error.blamed());
        let owner = blamed.and_then(|rank| self.roster.owner_of(rank));
        candidacy.blamed = owner.filter(|member| !member.is_server()).map(|member| member.node);
        self.election.stand(candidacy, now);
    }

    pub fn receive(&mut self, from: NodeId, message: Message, shared: &mut Shared) {
        let id = self.roster.id;
        match message {
            Message::Query(_) => shared.mesh.send(from, Message::Recap(id, self.notices.clone())),
            Message::Recap(_, notices) => {
                notices.iter().for_each(|it| self.note(it, false, shared))
            }
            Message::Absent(_) => _ = self.absent.insert(from),
            Message::Election(_, message) => self.vote(from, message, shared),
            _ => {}
        }
    }

    fn vote(&mut self, from: NodeId, message: ElectionMessage, shared: &mut Shared) {
        match self.election.outcome {
            None => self.with_voters(shared, |election, it| election.receive(from, message, it)),
            Some(Err(_)) => shared.mesh.send(from, Message::Absent(self.roster.id)),
            // The decision is on its way to the sender.
            Some(Ok(_)) => {}
        }
    }

    fn with_voters(
        &mut self,
        shared: &mut Shared,
        act: impl FnOnce(&mut Election, &mut Electorate),
    ) {
        let Shared { mesh, limits, applicants, .. } = shared;
        let (roster, absent) = (&*self.roster, &self.absent);
        act(
            &mut self.election,
            &mut Electorate { mesh, roster, absent, applicants, limits: *limits },
        );
    }

    fn release_death(&mut self, shared: &mut Shared) {
        if let Some((_, notice)) = self.death.take() {
            self.note(&notice, false, shared);
        }
    }

    fn raise(&mut self, notice: Notice, shared: &mut Shared) {
        self.note(&notice, false, shared);
        shared.mesh.broadcast(Fact::Notice(self.roster.id, notice));
    }
}

/// The passing of time.
impl GroupState {
    pub fn advance(&mut self, shared: &mut Shared) {
        let now = shared.mesh.now;
        if self.death.as_ref().is_some_and(|(since, _)| now - *since >= GRACE) {
            self.release_death(shared);
        }
        if self.start.is_none() {
            self.await_start(shared);
        }
        self.watched.retain(|_, since| now - *since < WATCH_TIME);
        if !self.watched.is_empty() && now - self.last_query >= QUERY_PERIOD {
            self.last_query = now;
            self.look_for_watched(shared);
        }
        self.with_voters(shared, Election::advance);
    }

    fn await_start(&mut self, shared: &mut Shared) {
        let waited = shared.mesh.now - self.opened;
        let limit = match self.roster.predecessor {
            None => shared.limits.join,
            Some(_) => 3 * shared.limits.answer(),
        };
        let slow = self.roster.members.iter().filter(|it| !self.mapped.contains_key(&it.node));
        let slow: Vec<_> = slow.collect();
        // The orchestrator sees a death at once, and spares a slow member a call from all others.
        let is_witnessed = shared.mesh.is_connected(NodeId::ORCHESTRATOR);
        let doubtful =
            slow.iter().find(|it| !is_witnessed || shared.mesh.ending(it.node).is_some());
        self.watched = doubtful.map(|it| (it.ranks[0], shared.mesh.now)).into_iter().collect();
        if waited > limit {
            let missing = slow.iter().map(|member| member.ranks[0].index()).collect();
            let error = CollectiveError::NeverJoined { missing, seconds: limit.as_secs_f64() };
            self.raise(Notice::Fault { from: 0, error }, shared);
        }
    }

    fn look_for_watched(&mut self, shared: &mut Shared) {
        let (id, roster) = (self.roster.id, self.roster.clone());
        for rank in Vec::from_iter(self.watched.keys().copied()) {
            let Some(&Member { node, .. }) = roster.owner_of(rank) else { continue };
            let is_starting = self.start.is_none();
            let cause = match shared.mesh.probe(node) {
                Reach::Unreachable(cause) => self.unreachable(&cause, shared),
                Reach::Ended => "its process has ended".into(),
                _ if self.absent.contains(&node) => {
                    "it has left the group, or been left out".into()
                }
                Reach::Silent(silence) if silence > QUERY_PERIOD => continue,
                Reach::Answers | Reach::Silent(_) => {
                    shared.mesh.send(node, Message::Query(id));
                    continue;
                }
            };
            self.watched.remove(&rank);
            if is_starting {
                self.raise(Notice::lost(rank, cause), shared);
            } else {
                shared.deliveries.push(Delivery::Missing(id, rank, cause));
            }
        }
    }
}
