//! One group at the orchestrator, from its first application on. No sockets and no clock: each
//! event returns the messages to send.

use std::collections::{HashMap, HashSet};

use super::protocol::{Application, GroupId, Member, Role, Roster, ToNode, ToOrchestrator};
use super::secret::{Secret, random_id};
use crate::error::{CollectiveError, list};
use crate::health::{Activity, Notice};
use crate::rank::{MAX_RANKS, Rank};

/// Stands for one node's connection.
pub type Caller = u64;
pub type Replies = Vec<(Caller, ToNode)>;

struct Seat {
    caller: Caller,
    application: Application,
    ranks: Vec<Rank>,
    mapped: Option<bool>,
    is_connected: bool,
}

impl Seat {
    fn new((caller, application): (Caller, Application)) -> Self {
        Self { caller, application, ranks: Vec::new(), mapped: None, is_connected: true }
    }

    fn is_server(&self) -> bool {
        self.application.role == Role::Server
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
    seats: Vec<Seat>,
    left: HashSet<Rank>,
    has_fault: bool,
    has_heard_knock: bool,
}

impl Meeting {
    /// Whether the next application of this job belongs here.
    pub fn is_open(&self) -> bool {
        match self.stage {
            Stage::Gathering => true,
            Stage::Failed(_) => {
                self.seats.iter().any(|seat| seat.application.nodes > self.seats.len())
            }
            Stage::Mapping | Stage::Running => false,
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.stage, Stage::Failed(_))
    }

    pub fn is_deserted(&self) -> bool {
        !self.seats.iter().any(|seat| seat.is_connected)
    }

    /// Whether another process holds the place that `application` asks for. The same process may
    /// ask again, for a second group.
    pub fn objection(&self, application: &Application) -> Option<CollectiveError> {
        let mut holders =
            self.seats.iter().filter(|seat| seat.is_connected).map(|seat| &seat.application);
        let node = application.node.filter(|_| !self.has_failed())?;
        let is_taken = holders.any(|holder| {
            holder.node == Some(node) && holder.site.process != application.site.process
        });
        is_taken.then(|| claimed_twice(node))
    }

    pub fn apply(&mut self, caller: Caller, application: Application) -> Replies {
        let conflict = self.conflict(&application);
        self.seats.push(Seat::new((caller, application)));
        match (&self.stage, conflict) {
            (Stage::Failed(error), _) => vec![(caller, ToNode::Refused(error.clone()))],
            (_, Some(error)) => self.fail(error),
            _ => Vec::new(),
        }
    }

    /// Whether it can be seated, given that so many servers wait.
    pub fn is_complete(&self, servers: usize) -> bool {
        let is_met = |Seat { application, .. }: &Seat| {
            application.nodes == self.seats.len() && application.servers <= servers
        };
        matches!(self.stage, Stage::Gathering) && self.seats.iter().all(is_met)
    }

    pub fn has_ranks_at_work(&self) -> bool {
        let is_forming_anew = self.parent().is_some() && !self.has_failed();
        (is_forming_anew || matches!(self.stage, Stage::Mapping | Stage::Running))
            && self.seats.iter().any(|seat| seat.is_connected && !seat.is_server())
    }

    fn role(&self) -> Option<Role> {
        Some(self.seats.first()?.application.role)
    }

    pub fn parent(&self) -> Option<GroupId> {
        if let Role::Successor { parent, .. } = self.role()? { Some(parent) } else { None }
    }

    pub fn admits(&self) -> bool {
        matches!(self.role(), Some(Role::Successor { admits: true, .. }))
    }

    /// The launcher's numbers of its processes.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.seats.iter().filter_map(|seat| seat.application.slot)
    }

    /// The same of the processes for which this is their first group.
    pub fn new_slots(&self) -> impl Iterator<Item = usize> {
        let new = self
            .seats
            .iter()
            .filter(|seat| matches!(seat.application.role, Role::Founder | Role::Elastic));
        new.filter_map(|seat| seat.application.slot)
    }

    fn conflict(&self, new: &Application) -> Option<CollectiveError> {
        if new.nodes > MAX_RANKS || new.node.unwrap_or(0) >= new.nodes || new.ids.is_empty() {
            return Some(CollectiveError::Conflict(format!(
                "{} has no place in a group of {}",
                name(new),
                new.nodes
            )));
        }
        let first = &self.seats.first()?.application;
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
            .filter(|_| self.seats.iter().any(|seat| seat.application.node == new.node))
            .map(claimed_twice)
    }

    /// `guests` are newcomers and servers, which get the last ranks.
    pub fn seat_everyone(&mut self, mut guests: Vec<(Caller, Application)>) -> Replies {
        self.seats.sort_by_key(|Seat { application, .. }| {
            (application.node, application.ids[0], application.site.address.ip())
        });
        guests.sort_by_key(|(_, guest)| (guest.role == Role::Server, guest.slot));
        let mut replies = Vec::new();
        for guest in guests.into_iter().map(Seat::new) {
            match other_settings(&self.seats[0].application, &guest.application)
                .filter(|_| !guest.is_server())
            {
                Some(error) => replies.push((guest.caller, ToNode::Refused(error))),
                None => self.seats.push(guest),
            }
        }
        replies.extend(self.send_rosters().unwrap_or_else(|error| self.fail(error)));
        replies
    }

    fn send_rosters(&mut self) -> Result<Replies, CollectiveError> {
        let count = |seat: &Seat| if seat.is_server() { 1 } else { seat.application.ids.len() };
        let size: usize = self.seats.iter().map(count).sum();
        if size > MAX_RANKS {
            return Err(CollectiveError::Conflict(format!(
                "{size} ranks are more than the limit of {MAX_RANKS}"
            )));
        }
        let mut next = Rank::all(size);
        for seat in &mut self.seats {
            seat.ranks = next.by_ref().take(count(seat)).collect();
            if seat.application.ids_are_ranks {
                seat.ranks = seat.application.ids.iter().map(|&id| Rank(id as u32)).collect();
            }
        }
        self.stage = Stage::Mapping;
        let member = |Seat { ranks, application, .. }: &Seat| Member {
            ranks: ranks.clone(),
            ids: application.ids.clone(),
            site: application.site.clone(),
        };
        let roster = Box::new(Roster {
            id: random_id()?,
            generation: if let Some(Role::Successor { generation, .. }) = self.role() {
                generation
            } else {
                0
            },
            members: self.seats.iter().map(member).collect(),
            secret: Secret::generate()?.expose().into(),
            tuning: self.seats[0].application.tuning.clone(),
        });
        Ok(self
            .seats
            .iter()
            .zip(0..)
            .map(|(seat, node)| (seat.caller, ToNode::Roster(node, roster.clone())))
            .collect())
    }

    /// Tells a running group, once, that a process waits to be admitted.
    pub fn knock(&mut self) -> Replies {
        let is_news = matches!(self.stage, Stage::Running)
            && !std::mem::replace(&mut self.has_heard_knock, true);
        if is_news { self.to_all(ToNode::Notice(Notice::Knock)) } else { Vec::new() }
    }

    pub fn inquire(&self) -> Replies {
        let is_running = matches!(self.stage, Stage::Running);
        if is_running { self.to_all(ToNode::Notice(Notice::Inquiry)) } else { Vec::new() }
    }

    /// For people, from the answers to [`inquire`](Self::inquire).
    pub fn describe(&self, answers: &HashMap<Caller, Vec<Activity>>) -> String {
        let Stage::Running = self.stage else {
            return format!(
                "a group is forming: {}\n",
                self.absentees().map_or("some nodes are missing".into(), |ranks| format!(
                    "it waits for {}",
                    list(&ranks)
                ))
            );
        };
        let mut lines = Vec::new();
        for seat in &self.seats {
            let (answer, host) = (answers.get(&seat.caller), seat.application.site.address.ip());
            lines.extend(seat.ranks.iter().map(|rank| {
                match answer.and_then(|all| all.iter().find(|it| it.rank == *rank)) {
                    _ if self.left.contains(rank) => format!("{rank} has left\n"),
                    _ if !seat.is_connected => format!("{rank}, on {host}, is lost\n"),
                    _ if seat.is_server() => {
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

    pub fn hear(&mut self, caller: Caller, message: ToOrchestrator) -> Replies {
        if !self.seats.iter().any(|seat| seat.caller == caller) {
            return Vec::new();
        }
        match (&self.stage, message) {
            (Stage::Gathering, ToOrchestrator::GiveUp(seconds)) => {
                self.fail(self.never_joined(seconds))
            }
            (Stage::Mapping, ToOrchestrator::Mapped(mapped)) => {
                self.seat(caller).mapped = Some(mapped);
                let Some(mapped) = self.seats.iter().map(|seat| seat.mapped).collect() else {
                    return Vec::new();
                };
                self.stage = Stage::Running;
                self.to_all(ToNode::Start(mapped))
            }
            (Stage::Mapping, ToOrchestrator::GiveUp(seconds)) => {
                let slow = self.seats.iter().filter(|seat| seat.mapped.is_none());
                let missing = slow
                    .filter_map(|seat| seat.application.node.or(Some(seat.ranks.first()?.index())))
                    .collect();
                self.fail(CollectiveError::NeverJoined { missing, seconds })
            }
            (Stage::Running, ToOrchestrator::Notice(notice)) => {
                self.has_fault |= matches!(notice, Notice::Fault { .. });
                if let Notice::Left { rank, .. } = notice {
                    self.left.insert(rank);
                }
                let mut replies = self.to_all(ToNode::Notice(notice));
                replies.retain(|reply| reply.0 != caller);
                replies
            }
            _ => Vec::new(),
        }
    }

    /// `None` if nodes have no numbers.
    fn absentees(&self) -> Option<Vec<usize>> {
        let present =
            self.seats.iter().map(|seat| seat.application.node).collect::<Option<HashSet<_>>>()?;
        Some(
            (0..self.seats[0].application.nodes.min(MAX_RANKS))
                .filter(|node| !present.contains(node))
                .collect(),
        )
    }

    fn never_joined(&self, seconds: f64) -> CollectiveError {
        let (Application { nodes, servers, .. }, joined) =
            (&self.seats[0].application, self.seats.len());
        let lack = match self.absentees() {
            _ if joined == *nodes => {
                format!("fewer than {servers} aggregation servers (BURN_CCL_SERVERS) came")
            }
            Some(missing) => return CollectiveError::NeverJoined { missing, seconds },
            None => format!("only {joined} of {nodes} nodes joined"),
        };
        CollectiveError::Conflict(format!("timed out after {seconds} s: {lack}"))
    }

    /// The number that the process of `caller` was launched with.
    pub fn slot_of(&self, caller: Caller) -> Option<usize> {
        self.seats.iter().find(|seat| seat.caller == caller)?.application.slot
    }

    pub fn hang_up(&mut self, caller: Caller, cause: String) -> Replies {
        let Some(at) = self.seats.iter().position(|seat| seat.caller == caller) else {
            return Vec::new();
        };
        self.seats[at].is_connected = false;
        let seat = &self.seats[at];
        let lost = |rank: &Rank, cause| self.to_all(ToNode::Notice(Notice::lost(*rank, cause)));
        match (&self.stage, seat.ranks.iter().find(|rank| !self.left.contains(rank))) {
            (Stage::Gathering | Stage::Mapping, _) => {
                let cause =
                    format!("{} went away before all had joined: {cause}", name(&seat.application));
                self.fail(CollectiveError::Conflict(cause))
            }
            (Stage::Running, Some(rank)) if !seat.is_server() => lost(rank, cause),
            // A server leaves once the group can make no more calls.
            (Stage::Running, Some(rank)) if self.left.is_empty() && !self.has_fault => lost(
                rank,
                format!(
                    "it is the aggregation server on {}, and {cause}",
                    seat.application.site.address.ip()
                ),
            ),
            _ => Vec::new(),
        }
    }

    fn seat(&mut self, caller: Caller) -> &mut Seat {
        self.seats.iter_mut().find(|seat| seat.caller == caller).expect("it has a seat")
    }

    fn fail(&mut self, error: CollectiveError) -> Replies {
        self.stage = Stage::Failed(error.clone());
        self.to_all(ToNode::Refused(error))
    }

    fn to_all(&self, message: ToNode) -> Replies {
        let connected = self.seats.iter().filter(|seat| seat.is_connected);
        connected.map(|seat| (seat.caller, message.clone())).collect()
    }
}

fn differs(
    what: &str,
    nodes: [&Application; 2],
    [x, y]: [&dyn std::fmt::Display; 2],
) -> CollectiveError {
    let [a, b] = nodes.map(name);
    CollectiveError::Conflict(format!("{what} is {x} on {a}, but {y} on {b}"))
}

fn other_settings(first: &Application, new: &Application) -> Option<CollectiveError> {
    let (ours, theirs) = first.settings.iter().zip(&new.settings).find(|(a, b)| a != b)?;
    Some(differs(&ours.0, [first, new], [&ours.1, &theirs.1]))
}

fn name(application: &Application) -> String {
    match application.node {
        Some(node) => format!("rank {node}"),
        None => format!("the node at {}", application.site.address.ip()),
    }
}

fn claimed_twice(node: usize) -> CollectiveError {
    CollectiveError::Conflict(format!("two processes claim to be rank {node}"))
}
