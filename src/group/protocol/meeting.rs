//! The founders of a job at the orchestrator, until all have come.

use std::collections::BTreeSet;
use std::time::Duration;

use super::machine::{Action, ConnectionId, Time};
use super::wire::{JoinRequest, Message};
use crate::error::{CollectiveError, list};
use crate::rank::MAX_RANKS;

pub struct Meeting {
    pub job: String,
    pub last_event: Time,
    /// In order of arrival. The connection is `None` once it has closed.
    founders: Vec<(Option<ConnectionId>, JoinRequest)>,
    /// Latecomers get the same error, and do not wait for nodes that have given up.
    failure: Option<CollectiveError>,
}

impl Meeting {
    pub fn new(job: String, now: Time) -> Self {
        Self { job, last_event: now, founders: Vec::new(), failure: None }
    }

    fn requests(&self) -> impl Iterator<Item = &JoinRequest> {
        self.founders.iter().map(|(_, request)| request)
    }

    /// Whether the next request of this job belongs here.
    pub fn is_open(&self) -> bool {
        !self.has_failed() || self.requests().any(|request| request.nodes > self.founders.len())
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn has(&self, connection: ConnectionId) -> bool {
        self.founders.iter().any(|founder| founder.0 == Some(connection))
    }

    pub fn is_deserted(&self) -> bool {
        self.founders.iter().all(|founder| founder.0.is_none())
    }

    /// Whether the job can start, given that so many servers wait.
    pub fn is_complete(&self, servers: usize) -> bool {
        let is_met = |it: &JoinRequest| it.nodes == self.founders.len() && it.servers <= servers;
        !self.has_failed() && self.requests().all(is_met)
    }

    /// In the order of their ranks.
    pub fn into_founders(self) -> Vec<(ConnectionId, JoinRequest)> {
        let connected = self.founders.into_iter().filter_map(|(id, request)| Some((id?, request)));
        let mut founders: Vec<_> = connected.collect();
        founders.sort_by_key(|(_, it)| (it.node, it.ids[0], it.info.address.ip()));
        founders
    }

    pub fn join(&mut self, connection: ConnectionId, request: JoinRequest) -> Vec<Action> {
        let conflict = self.conflict(&request);
        self.founders.push((Some(connection), request));
        match (&self.failure, conflict) {
            (Some(error), _) => vec![Action::Send(connection, Message::Refused(error.clone()))],
            (None, Some(error)) => self.fail(error),
            (None, None) => Vec::new(),
        }
    }

    fn conflict(&self, new: &JoinRequest) -> Option<CollectiveError> {
        if new.nodes > MAX_RANKS || new.node.unwrap_or(0) >= new.nodes || new.ids.is_empty() {
            let reason = format!("{} has no place in a group of {}", name(new), new.nodes);
            return Some(CollectiveError::Conflict(reason));
        }
        let size: usize = self.requests().chain([new]).map(|request| request.ids.len()).sum();
        if size > MAX_RANKS {
            let reason = format!("{size} ranks are more than the limit of {MAX_RANKS}");
            return Some(CollectiveError::Conflict(reason));
        }
        let first = self.requests().next()?;
        if first.nodes != new.nodes {
            return Some(differs("the group's size", [first, new], [&first.nodes, &new.nodes]));
        }
        if let Some(error) = other_settings(first, new) {
            return Some(error);
        }
        if first.node.is_some() != new.node.is_some() {
            let state = |node: Option<usize>| if node.is_some() { "set" } else { "not set" };
            let states = [first.node, new.node].map(state);
            return Some(differs("the node's rank", [first, new], [&states[0], &states[1]]));
        }
        new.node.filter(|_| self.requests().any(|it| it.node == new.node)).map(claimed_twice)
    }

    pub fn give_up(&mut self, limit: Duration) -> Vec<Action> {
        let JoinRequest { nodes, servers, .. } = self.founders[0].1;
        let joined = self.founders.len();
        let error = match self.missing_nodes() {
            _ if joined == nodes => CollectiveError::join_timeout(
                limit,
                format!("{servers} aggregation servers; start them, or lower BURN_CCL_SERVERS"),
            ),
            Some(missing) => CollectiveError::NeverJoined { missing, seconds: limit.as_secs_f64() },
            None => CollectiveError::join_timeout(
                limit,
                format!("the group to form: only {joined} of {nodes} nodes joined"),
            ),
        };
        self.fail(error)
    }

    /// Also returns the number that the node was launched with.
    pub fn disconnect(&mut self, id: ConnectionId, cause: &str) -> (Vec<Action>, Option<usize>) {
        let founder = self.founders.iter_mut().find(|founder| founder.0 == Some(id));
        let Some((connection, request)) = founder else { return Default::default() };
        *connection = None;
        let (node, cause) = (request.node, format!("it went away before all had joined: {cause}"));
        let error = match node {
            Some(rank) => CollectiveError::Lost { rank, cause },
            None => CollectiveError::Conflict(format!("{} is lost: {cause}", name(request))),
        };
        (self.fail(error), node)
    }

    /// For people.
    pub fn describe(&self) -> String {
        match self.missing_nodes() {
            Some(ranks) => format!("a group is forming: it waits for {}\n", list(&ranks)),
            None => "a group is forming: some nodes are missing\n".into(),
        }
    }

    /// `None` if nodes have no numbers.
    fn missing_nodes(&self) -> Option<Vec<usize>> {
        let present = self.requests().map(|it| it.node).collect::<Option<BTreeSet<_>>>()?;
        let nodes = self.requests().next()?.nodes.min(MAX_RANKS);
        Some((0..nodes).filter(|node| !present.contains(node)).collect())
    }

    fn fail(&mut self, error: CollectiveError) -> Vec<Action> {
        if self.has_failed() {
            return Vec::new();
        }
        let connections = self.founders.iter().filter_map(|founder| founder.0);
        let refusals = connections.map(|id| Action::Send(id, Message::Refused(error.clone())));
        let refusals = refusals.collect();
        self.failure = Some(error);
        refusals
    }
}

fn differs(
    what: &str,
    nodes: [&JoinRequest; 2],
    [x, y]: [&dyn std::fmt::Display; 2],
) -> CollectiveError {
    let [a, b] = nodes.map(name);
    CollectiveError::Conflict(format!("{what} is {x} on {a}, but {y} on {b}"))
}

pub fn other_settings(first: &JoinRequest, new: &JoinRequest) -> Option<CollectiveError> {
    let (ours, theirs) = first.settings.iter().zip(&new.settings).find(|(a, b)| a != b)?;
    Some(differs(&ours.0, [first, new], [&ours.1, &theirs.1]))
}

fn name(request: &JoinRequest) -> String {
    match request.node {
        Some(node) => format!("rank {node}"),
        None => format!("the node at {}", request.info.address.ip()),
    }
}

pub fn claimed_twice(node: usize) -> CollectiveError {
    CollectiveError::Conflict(format!("two processes claim to be rank {node}"))
}
