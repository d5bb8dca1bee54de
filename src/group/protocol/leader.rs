//! The proposing side of an [election](super::election).
//!
//! A quorum is a majority of the old group's nodes, or else all that are not proved to be gone. Any
//! two quorums share a node, unless all of the earlier one are gone. Then only newcomers could be
//! carrying its decision on, and those get in through the orchestrator. So a quorum that is no
//! majority first hears the orchestrator out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::machine::{Limits, Time};
use super::mesh::Mesh;
use super::roster::{NodeId, Roster};
use super::slots;
use super::wire::{Applicant, Candidacy, ElectionMessage, Fact, Message, Promise, Term};
use crate::error::CollectiveError;
use crate::rank::MAX_RANKS;
use crate::signature::digest;

const REPEAT_PERIOD: Duration = Duration::from_secs(1);
/// Two nodes that cannot reach each other may both lead. One that is outbid pauses for this long,
/// times its place in line.
const PAUSE: Duration = Duration::from_millis(400);

/// The nodes of the old group, and the way to them.
pub struct Electorate<'a> {
    pub mesh: &'a mut Mesh,
    pub roster: &'a Roster,
    /// Those that have said that they take no more part.
    pub absent: &'a BTreeSet<NodeId>,
    pub applicants: &'a [Applicant],
    pub limits: Limits,
}

impl Electorate<'_> {
    pub fn send(&mut self, to: NodeId, message: ElectionMessage) {
        self.mesh.send(to, Message::Election(self.roster.id, message));
    }

    /// In order, those that are not proved to be gone.
    pub fn remaining(&self) -> Vec<NodeId> {
        let nodes = self.roster.workers().iter().map(|member| member.node);
        nodes
            .filter(|node| !self.absent.contains(node) && self.mesh.ending(*node).is_none())
            .collect()
    }

    pub fn no_quorum(&self, silent: &[NodeId]) -> CollectiveError {
        let members = self.roster.workers().iter().filter(|member| silent.contains(&member.node));
        CollectiveError::NoQuorum { silent: members.map(|it| it.ranks[0].index()).collect() }
    }

    fn is_majority(&self, has_voted: impl Fn(&NodeId) -> bool) -> bool {
        is_majority(self.roster.workers().iter().map(|member| member.node), has_voted)
    }

    fn is_unanimous(&self, has_voted: impl Fn(&NodeId) -> bool) -> bool {
        self.remaining().iter().all(has_voted)
    }
}

/// Of two equal halves, the one with the first node counts as the larger.
fn is_majority(nodes: impl Iterator<Item = NodeId>, counts: impl Fn(&NodeId) -> bool) -> bool {
    let votes: Vec<_> = nodes.map(|node| counts(&node)).collect();
    let ayes = votes.iter().filter(|&&vote| vote).count();
    2 * ayes + usize::from(votes.first() == Some(&true)) > votes.len()
}

pub struct Leader {
    since: Time,
    /// The latest term that it has been outbid by, and when.
    outbid: Option<(Term, Time)>,
    attempt: Option<Attempt>,
    /// Since when nobody is awaited, and there is still no decision.
    stalled: Option<Time>,
}

struct Attempt {
    term: Term,
    promises: BTreeMap<NodeId, Promise>,
    proposal: Option<Arc<Roster>>,
    acceptances: BTreeSet<NodeId>,
    last_sent: Option<Time>,
    /// How many nodes remained when the orchestrator was pinged, and the ping's number.
    fence: Option<(usize, u64)>,
}

impl Leader {
    pub fn new(now: Time) -> Self {
        Self { since: now, outbid: None, attempt: None, stalled: None }
    }

    pub fn receive(&mut self, from: NodeId, message: ElectionMessage, voters: &mut Electorate) {
        let Some(attempt) = &mut self.attempt else { return };
        match message {
            // The caller may have become a candidate since its last promise.
            ElectionMessage::Call => voters.send(from, attempt.request()),
            ElectionMessage::Promise(term, promise) if term == attempt.term => {
                attempt.promises.insert(from, promise);
            }
            ElectionMessage::Accepted(term) if term == attempt.term => {
                attempt.acceptances.insert(from);
            }
            ElectionMessage::Outbid(term) if term > attempt.term => {
                (self.outbid, self.attempt) = (Some((term, voters.mesh.now)), None);
            }
            _ => {}
        }
    }

    /// `promised` is the latest term that this node has heard of as a voter.
    pub fn advance(&mut self, promised: Term, voters: &mut Electorate) {
        let (own, now, remaining) = (voters.mesh.own, voters.mesh.now, voters.remaining());
        let place = remaining.iter().position(|&node| node == own).unwrap_or(0);
        if self.outbid.is_some_and(|(_, at)| now - at < PAUSE * (place as u32 + 1).min(8)) {
            return;
        }
        let attempt = self.attempt.get_or_insert_with(|| {
            let latest = self.outbid.map_or(promised, |(term, _)| term.max(promised));
            Attempt::new(Term { round: latest.round.saturating_add(1), leader: own })
        });

        let is_awaiting = attempt.is_awaiting(now - self.since, voters);
        if attempt.proposal.is_none() && !is_awaiting {
            attempt.proposal = attempt.choose(voters);
            if attempt.proposal.is_some() {
                (attempt.last_sent, self.stalled) = (None, None);
            }
        }
        if attempt.last_sent.is_none_or(|at| now - at >= REPEAT_PERIOD) {
            attempt.last_sent = Some(now);
            for &node in remaining.iter().filter(|node| !attempt.has_answered(node)) {
                voters.send(node, attempt.request());
            }
        }
        if let Some(successor) = attempt.decision(voters) {
            return voters.mesh.broadcast(Fact::Formed(attempt.term, successor));
        }

        if is_awaiting {
            self.stalled = None;
        } else if now - *self.stalled.get_or_insert(now) > 2 * voters.limits.answer() {
            let (present, silent): (Vec<_>, Vec<_>) =
                remaining.iter().partition(|node| attempt.has_answered(node));
            for node in present {
                voters.send(node, ElectionMessage::NoQuorum(silent.clone()));
            }
            self.stalled = None;
        }
    }
}

impl Attempt {
    fn new(term: Term) -> Self {
        let (promises, acceptances) = Default::default();
        Self { term, promises, proposal: None, acceptances, last_sent: None, fence: None }
    }

    fn request(&self) -> ElectionMessage {
        match &self.proposal {
            None => ElectionMessage::Prepare(self.term),
            Some(roster) => ElectionMessage::Propose(self.term, roster.clone()),
        }
    }

    fn candidacy(&self, node: &NodeId) -> Option<&Candidacy> {
        self.promises.get(node)?.candidacy.as_ref()
    }

    fn has_answered(&self, node: &NodeId) -> bool {
        match self.proposal {
            None => self.candidacy(node).is_some(),
            Some(_) => self.acceptances.contains(node),
        }
    }

    /// Whether some node may yet answer. One that a failure names may be stuck, so it gets less time.
    fn is_awaiting(&self, waited: Duration, voters: &mut Electorate) -> bool {
        let candidacies = self.promises.keys().filter_map(|node| self.candidacy(node));
        let blamed: BTreeSet<_> = candidacies.filter_map(|candidacy| candidacy.blamed).collect();
        let (limits, mut is_awaiting) = (voters.limits, false);
        for node in voters.remaining().into_iter().filter(|node| !self.has_answered(node)) {
            let is_busy = self.promises.contains_key(&node) && self.proposal.is_none();
            let limit = if blamed.contains(&node) { limits.answer() } else { limits.busy() };
            let is_silent = voters.mesh.probe(node).is_silent_for(limits.answer());
            is_awaiting |= !is_silent && (!is_busy || waited < limit);
        }
        is_awaiting
    }

    fn choose(&self, voters: &Electorate) -> Option<Arc<Roster>> {
        let has_promised = |node: &NodeId| self.promises.contains_key(node);
        if !voters.is_majority(has_promised) && !voters.is_unanimous(has_promised) {
            return None;
        }
        // An earlier proposal may have been chosen, so it stands.
        let earlier = self.promises.values().filter_map(|promise| promise.accepted.as_ref());
        if let Some((_, roster)) = earlier.max_by_key(|(term, _)| *term) {
            return Some(roster.clone());
        }
        let remaining = voters.remaining();
        if !is_majority(remaining.iter().copied(), |node| self.candidacy(node).is_some()) {
            return None;
        }
        let candidates = remaining.iter().filter_map(|node| Some((*node, self.candidacy(node)?)));
        Some(Arc::new(successor(self.term, without_cuts(candidates.collect()), voters)))
    }

    fn decision(&mut self, voters: &mut Electorate) -> Option<Arc<Roster>> {
        let proposal = self.proposal.clone()?;
        let has_accepted = |node: &NodeId| self.acceptances.contains(node);
        if voters.is_majority(has_accepted) {
            return Some(proposal);
        } else if !voters.is_unanimous(has_accepted) {
            return None;
        }
        let remaining = voters.remaining().len();
        self.fence.take_if(|(then, _)| *then != remaining);
        let (_, ping) =
            *self.fence.get_or_insert_with(|| (remaining, voters.mesh.ping(NodeId::ORCHESTRATOR)));
        let is_heard_out = voters.roster.is_subgroup
            || voters.mesh.has_answered(NodeId::ORCHESTRATOR, ping)
            || voters.mesh.ending(NodeId::ORCHESTRATOR).is_some();
        is_heard_out.then_some(proposal)
    }
}

/// Two nodes that cannot reach each other would only fail again. Drops the one that is in the most
/// such pairs, or else the later one, until there are none.
fn without_cuts(mut candidates: Vec<(NodeId, &Candidacy)>) -> Vec<(NodeId, &Candidacy)> {
    loop {
        let places: BTreeMap<_, _> = candidates.iter().map(|it| it.0).zip(0..).collect();
        let mut cuts = vec![0; candidates.len()];
        for (place, (_, candidacy)) in candidates.iter().enumerate() {
            let other = candidacy.blamed.filter(|_| candidacy.is_cut_off_from_blamed);
            if let Some(&other) = other.and_then(|node| places.get(&node)) {
                cuts[place] += 1;
                cuts[other] += 1;
            }
        }
        match (0..cuts.len()).max_by_key(|&place| cuts[place]).filter(|&place| cuts[place] > 0) {
            Some(worst) => _ = candidates.remove(worst),
            None => return candidates,
        }
    }
}

fn successor(term: Term, candidates: Vec<(NodeId, &Candidacy)>, voters: &Electorate) -> Roster {
    let old = voters.roster;
    let admits = candidates.iter().any(|(_, candidacy)| candidacy.admits);
    let survivor =
        |(node, it): (NodeId, &Candidacy)| Some(old.member(node)?.survivor(&it.ids, it.memory));
    let mut members: Vec<_> = candidates.into_iter().filter_map(survivor).collect();

    let is_wanted = |it: &&Applicant| !old.is_subgroup && (admits || it.member.is_server());
    let mut applicants: Vec<_> = voters.applicants.iter().filter(is_wanted).collect();
    applicants.sort_by_key(|it| (it.member.is_server(), it.info.launcher_rank));
    let mut size: usize = members.iter().map(|member| member.ids.len()).sum();
    for Applicant { member, .. } in applicants {
        if size + member.ids.len() <= MAX_RANKS {
            size += member.ids.len();
            members.push(member.clone());
        }
    }
    let info = |node| voters.mesh.info(node).map(Arc::as_ref);
    slots::assign(&mut members, &old.departed, info);
    Roster {
        id: digest([old.id, term.round, term.leader.0]),
        predecessor: Some(old.id),
        generation: old.generation.saturating_add(1),
        is_subgroup: old.is_subgroup,
        departed: slots::departed(old, &members, info),
        members: Roster::count_off(members),
    }
}
