//! One group at the orchestrator, from its first request on. No sockets and no clock: each
//! event returns the messages to send.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::protocol::{
    GroupId, JoinKind, JoinRequest, Roster, RosterEntry, ToNode, ToOrchestrator,
};
use crate::error::{CollectiveError, list};
use crate::global::secret::{Secret, random_id};
use crate::health::{Activity, Notice};
use crate::rank::{MAX_RANKS, Rank};

/// Stands for one node's connection.
pub type ClientId = u64;
pub type Replies = Vec<(ClientId, ToNode)>;

struct Participant {
    client: ClientId,
    request: JoinRequest,
    ranks: Vec<Rank>,
    mapped: Option<bool>,
    is_connected: bool,
}

impl Participant {
    fn new((client, request): (ClientId, JoinRequest)) -> Self {
        Self { client, request, ranks: Vec::new(), mapped: None, is_connected: true }
    }

    fn is_server(&self) -> bool {
        self.request.kind == JoinKind::Server
    }
}

#[derive(Default)]
enum Stage {
    #[default]
    Gathering,
    Mapping,
    Running,
    /// Latecomers get the same error, and do not wait for nodes that have given up.
    Failed(CollectiveError),
}

#[derive(Default)]
pub struct Meeting {
    stage: Stage,
    /// In order of arrival while gathering, and by node from then on.
    participants: Vec<Participant>,
    left: HashSet<Rank>,
    has_fault: bool,
    knows_of_newcomer: bool,
}

impl Meeting {
    /// Whether the next request of this job belongs here.
    pub fn is_open(&self) -> bool {
        match self.stage {
            Stage::Gathering => true,
            Stage::Failed(_) => self
                .participants
                .iter()
                .any(|participant| participant.request.nodes > self.participants.len()),
            Stage::Mapping | Stage::Running => false,
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.stage, Stage::Failed(_))
    }

    pub fn has_no_clients(&self) -> bool {
        !self.participants.iter().any(|participant| participant.is_connected)
    }

    /// Whether another process holds the place that `request` asks for. The same process may
    /// ask again, for a second group.
    pub fn objection(&self, request: &JoinRequest) -> Option<CollectiveError> {
        let mut holders = self
            .participants
            .iter()
            .filter(|participant| participant.is_connected)
            .map(|participant| &participant.request);
        let node = request.node.filter(|_| !self.has_failed())?;
        let is_taken = holders
            .any(|holder| holder.node == Some(node) && holder.info.process != request.info.process);
        is_taken.then(|| claimed_twice(node))
    }

    pub fn join(&mut self, client: ClientId, request: JoinRequest) -> Replies {
        let conflict = self.conflict(&request);
        self.participants.push(Participant::new((client, request)));
        match (&self.stage, conflict) {
            (Stage::Failed(error), _) => vec![(client, ToNode::Refused(error.clone()))],
            (_, Some(error)) => self.fail(error),
            _ => Vec::new(),
        }
    }

    /// Whether ranks can be assigned, given that so many servers wait.
    pub fn is_complete(&self, servers: usize) -> bool {
        let is_met = |Participant { request, .. }: &Participant| {
            request.nodes == self.participants.len() && request.servers <= servers
        };
        matches!(self.stage, Stage::Gathering) && self.participants.iter().all(is_met)
    }

    pub fn has_ranks_at_work(&self) -> bool {
        let is_forming_anew = self.parent().is_some() && !self.has_failed();
        (is_forming_anew || matches!(self.stage, Stage::Mapping | Stage::Running))
            && self
                .participants
                .iter()
                .any(|participant| participant.is_connected && !participant.is_server())
    }

    fn kind(&self) -> Option<JoinKind> {
        Some(self.participants.first()?.request.kind)
    }

    pub fn parent(&self) -> Option<GroupId> {
        if let JoinKind::Successor { parent, .. } = self.kind()? { Some(parent) } else { None }
    }

    pub fn admits(&self) -> bool {
        matches!(self.kind(), Some(JoinKind::Successor { admits: true, .. }))
    }

    /// The launcher's numbers of its processes.
    pub fn launcher_ranks(&self) -> impl Iterator<Item = usize> {
        self.participants.iter().filter_map(|participant| participant.request.launcher_rank)
    }

    /// The launcher's numbers of the processes for which this is their first group.
    pub fn new_launcher_ranks(&self) -> impl Iterator<Item = usize> {
        let new = self.participants.iter().filter(|participant| {
            matches!(participant.request.kind, JoinKind::Founder | JoinKind::Elastic)
        });
        new.filter_map(|participant| participant.request.launcher_rank)
    }

    fn conflict(&self, new: &JoinRequest) -> Option<CollectiveError> {
        if new.nodes > MAX_RANKS || new.node.unwrap_or(0) >= new.nodes || new.ids.is_empty() {
            return Some(CollectiveError::Conflict(format!(
                "{} has no place in a group of {}",
                name(new),
                new.nodes
            )));
        }
        let first = &self.participants.first()?.request;
        if first.nodes != new.nodes {
            return Some(differs("the group's size", [first, new], [&first.nodes, &new.nodes]));
        }
        if let Some(error) = other_settings(first, new) {
            return Some(error);
        }
        if first.node.is_some() != new.node.is_some() {
            let state = |node: Option<usize>| if node.is_some() { "set" } else { "not set" };
            return Some(differs(
                "the node's rank",
                [first, new],
                [&state(first.node), &state(new.node)],
            ));
        }
        new.node
            .filter(|_| {
                self.participants.iter().any(|participant| participant.request.node == new.node)
            })
            .map(claimed_twice)
    }

    /// `extras` are newcomers and servers, which get the last ranks.
    pub fn assign_ranks(&mut self, mut extras: Vec<(ClientId, JoinRequest)>) -> Replies {
        self.participants.sort_by_key(|Participant { request, .. }| {
            (request.node, request.ids[0], request.info.address.ip())
        });
        extras.sort_by_key(|(_, extra)| (extra.kind == JoinKind::Server, extra.launcher_rank));
        let mut replies = Vec::new();
        for extra in extras.into_iter().map(Participant::new) {
            match other_settings(&self.participants[0].request, &extra.request)
                .filter(|_| !extra.is_server())
            {
                Some(error) => replies.push((extra.client, ToNode::Refused(error))),
                None => self.participants.push(extra),
            }
        }
        replies.extend(self.send_rosters().unwrap_or_else(|error| self.fail(error)));
        replies
    }

    fn send_rosters(&mut self) -> Result<Replies, CollectiveError> {
        let count = |participant: &Participant| {
            if participant.is_server() { 1 } else { participant.request.ids.len() }
        };
        let size: usize = self.participants.iter().map(count).sum();
        if size > MAX_RANKS {
            return Err(CollectiveError::Conflict(format!(
                "{size} ranks are more than the limit of {MAX_RANKS}"
            )));
        }
        let mut next = Rank::all(size);
        for participant in &mut self.participants {
            participant.ranks = next.by_ref().take(count(participant)).collect();
            if participant.request.ids_are_ranks {
                participant.ranks =
                    participant.request.ids.iter().map(|&id| Rank(id as u32)).collect();
            }
        }
        self.stage = Stage::Mapping;
        let member = |Participant { ranks, request, .. }: &Participant| RosterEntry {
            ranks: ranks.clone(),
            ids: request.ids.clone(),
            info: request.info.clone(),
        };
        let roster = Box::new(Roster {
            id: random_id()?,
            generation: if let Some(JoinKind::Successor { generation, .. }) = self.kind() {
                generation
            } else {
                0
            },
            entries: self.participants.iter().map(member).collect(),
            secret: Secret::generate()?.expose().into(),
            tuning: self.participants[0].request.tuning.clone(),
        });
        Ok(self
            .participants
            .iter()
            .zip(0..)
            .map(|(participant, node)| (participant.client, ToNode::Roster(node, roster.clone())))
            .collect())
    }

    /// Tells a running group, once, that a process waits to be admitted.
    pub fn announce_newcomer(&mut self) -> Replies {
        let is_news = matches!(self.stage, Stage::Running)
            && !std::mem::replace(&mut self.knows_of_newcomer, true);
        if is_news { self.to_all(ToNode::Notice(Notice::NewcomerWaiting)) } else { Vec::new() }
    }

    pub fn inquire(&self) -> Replies {
        let is_running = matches!(self.stage, Stage::Running);
        if is_running { self.to_all(ToNode::Notice(Notice::Inquiry)) } else { Vec::new() }
    }

    /// For people, from the answers to [`inquire`](Self::inquire).
    pub fn describe(&self, answers: &HashMap<ClientId, Vec<Activity>>) -> String {
        let Stage::Running = self.stage else {
            return format!(
                "a group is forming: {}\n",
                self.missing_nodes().map_or("some nodes are missing".into(), |ranks| format!(
                    "it waits for {}",
                    list(&ranks)
                ))
            );
        };
        let mut lines = Vec::new();
        for participant in &self.participants {
            let (answer, host) =
                (answers.get(&participant.client), participant.request.info.address.ip());
            lines.extend(participant.ranks.iter().map(|rank| {
                match answer.and_then(|all| all.iter().find(|it| it.rank == *rank)) {
                    _ if self.left.contains(rank) => format!("{rank} has left\n"),
                    _ if !participant.is_connected => format!("{rank}, on {host}, is lost\n"),
                    _ if participant.is_server() => {
                        format!("{rank}, on {host}, is an aggregation server\n")
                    }
                    Some(activity) => format!("{activity}\n"),
                    None => {
                        format!("{rank}, on {host}, does not answer: it is stopped or cut off\n")
                    }
                }
            }));
        }
        lines.concat()
    }

    pub fn receive(&mut self, client: ClientId, message: ToOrchestrator) -> Replies {
        if !self.participants.iter().any(|participant| participant.client == client) {
            return Vec::new();
        }
        match (&self.stage, message) {
            (Stage::Gathering, ToOrchestrator::GiveUp(limit)) => {
                self.fail(self.never_joined(limit))
            }
            (Stage::Mapping, ToOrchestrator::Mapped(mapped)) => {
                self.participant(client).mapped = Some(mapped);
                let Some(mapped) =
                    self.participants.iter().map(|participant| participant.mapped).collect()
                else {
                    return Vec::new();
                };
                self.stage = Stage::Running;
                self.to_all(ToNode::Start(mapped))
            }
            (Stage::Mapping, ToOrchestrator::GiveUp(limit)) => {
                let slow =
                    self.participants.iter().filter(|participant| participant.mapped.is_none());
                let missing = slow
                    .filter_map(|participant| {
                        participant.request.node.or(Some(participant.ranks.first()?.index()))
                    })
                    .collect();
                self.fail(CollectiveError::NeverJoined { missing, seconds: limit.as_secs_f64() })
            }
            (Stage::Running, ToOrchestrator::Notice(notice)) => {
                self.has_fault |= matches!(notice, Notice::Fault { .. });
                if let Notice::Left { rank, .. } = notice {
                    self.left.insert(rank);
                }
                let mut replies = self.to_all(ToNode::Notice(notice));
                replies.retain(|reply| reply.0 != client);
                replies
            }
            _ => Vec::new(),
        }
    }

    /// `None` if nodes have no numbers.
    fn missing_nodes(&self) -> Option<Vec<usize>> {
        let present = self
            .participants
            .iter()
            .map(|participant| participant.request.node)
            .collect::<Option<HashSet<_>>>()?;
        Some(
            (0..self.participants[0].request.nodes.min(MAX_RANKS))
                .filter(|node| !present.contains(node))
                .collect(),
        )
    }

    fn never_joined(&self, limit: Duration) -> CollectiveError {
        let JoinRequest { nodes, servers, .. } = self.participants[0].request;
        let joined = self.participants.len();
        let awaited = match self.missing_nodes() {
            _ if joined == nodes => {
                format!("{servers} aggregation servers; start them, or lower BURN_CCL_SERVERS")
            }
            Some(missing) => {
                return CollectiveError::NeverJoined { missing, seconds: limit.as_secs_f64() };
            }
            None => format!("the group to form: only {joined} of {nodes} nodes joined"),
        };
        CollectiveError::join_timeout(limit, awaited)
    }

    /// The number that the process of `client` was launched with.
    pub fn launcher_rank_of(&self, client: ClientId) -> Option<usize> {
        self.participants
            .iter()
            .find(|participant| participant.client == client)?
            .request
            .launcher_rank
    }

    pub fn disconnect(&mut self, client: ClientId, cause: String) -> Replies {
        let Some(at) =
            self.participants.iter().position(|participant| participant.client == client)
        else {
            return Vec::new();
        };
        self.participants[at].is_connected = false;
        let participant = &self.participants[at];
        let lost = |rank: &Rank, cause| self.to_all(ToNode::Notice(Notice::lost(*rank, cause)));
        match (&self.stage, participant.ranks.iter().find(|rank| !self.left.contains(rank))) {
            (Stage::Gathering | Stage::Mapping, _) => {
                let cause = format!(
                    "{} went away before all had joined: {cause}",
                    name(&participant.request)
                );
                self.fail(CollectiveError::Conflict(cause))
            }
            (Stage::Running, Some(rank)) if !participant.is_server() => lost(rank, cause),
            // A server leaves once the group can make no more calls.
            (Stage::Running, Some(rank)) if self.left.is_empty() && !self.has_fault => lost(
                rank,
                format!(
                    "it is the aggregation server on {}, and {cause}",
                    participant.request.info.address.ip()
                ),
            ),
            _ => Vec::new(),
        }
    }

    fn participant(&mut self, client: ClientId) -> &mut Participant {
        self.participants
            .iter_mut()
            .find(|participant| participant.client == client)
            .expect("it has a participant")
    }

    fn fail(&mut self, error: CollectiveError) -> Replies {
        self.stage = Stage::Failed(error.clone());
        self.to_all(ToNode::Refused(error))
    }

    fn to_all(&self, message: ToNode) -> Replies {
        let connected = self.participants.iter().filter(|participant| participant.is_connected);
        connected.map(|participant| (participant.client, message.clone())).collect()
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

fn other_settings(first: &JoinRequest, new: &JoinRequest) -> Option<CollectiveError> {
    let (ours, theirs) = first.settings.iter().zip(&new.settings).find(|(a, b)| a != b)?;
    Some(differs(&ours.0, [first, new], [&ours.1, &theirs.1]))
}

fn name(request: &JoinRequest) -> String {
    match request.node {
        Some(node) => format!("rank {node}"),
        None => format!("the node at {}", request.info.address.ip()),
    }
}

fn claimed_twice(node: usize) -> CollectiveError {
    CollectiveError::Conflict(format!("two processes claim to be rank {node}"))
}
