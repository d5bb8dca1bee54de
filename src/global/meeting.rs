//! One group at the orchestrator, from its first application on. No sockets and no clock: each
//! event returns the messages to send.

use std::collections::HashSet;

use super::protocol::{Application, Member, ToNode, ToOrchestrator};
use super::secret::Secret;
use crate::error::CollectiveError;
use crate::health::Notice;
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
        let nodes = application.nodes;
        self.seats.push(Seat {
            caller,
            application,
            ranks: Vec::new(),
            mapped: None,
            is_connected: true,
        });
        match (&self.stage, conflict) {
            (Stage::Failed(error), _) => vec![(caller, ToNode::Refused(error.clone()))],
            (_, Some(error)) => self.fail(error),
            _ if self.seats.len() < nodes => Vec::new(),
            _ => self.seat_everyone().unwrap_or_else(|error| self.fail(error)),
        }
    }

    fn conflict(&self, new: &Application) -> Option<CollectiveError> {
        if new.nodes > MAX_RANKS || new.node.unwrap_or(0) >= new.nodes || new.ids.is_empty() {
            return Some(CollectiveError::Conflict(format!(
                "{} has no place in a group of {}",
                name(new),
                new.nodes
            )));
        }
        let differs = |what: &str, first: &Application, values: [&dyn std::fmt::Display; 2]| {
            let ([a, b], [x, y]) = ([first, new].map(name), values);
            Some(CollectiveError::Conflict(format!("{what} is {x} on {a}, but {y} on {b}")))
        };
        let first = &self.seats.first()?.application;
        if first.nodes != new.nodes {
            return differs("the group's size", first, [&first.nodes, &new.nodes]);
        }
        if let Some((ours, theirs)) = first.settings.iter().zip(&new.settings).find(|(a, b)| a != b)
        {
            return differs(&ours.0, first, [&ours.1, &theirs.1]);
        }
        if first.node.is_some() != new.node.is_some() {
            let state = |node: Option<usize>| if node.is_some() { "set" } else { "not set" };
            return differs("the node's rank", first, [&state(first.node), &state(new.node)]);
        }
        new.node
            .filter(|_| self.seats.iter().any(|seat| seat.application.node == new.node))
            .map(claimed_twice)
    }

    fn seat_everyone(&mut self) -> Result<Replies, CollectiveError> {
        let size: usize = self.seats.iter().map(|seat| seat.application.ids.len()).sum();
        if size > MAX_RANKS {
            return Err(CollectiveError::Conflict(format!(
                "{size} ranks are more than the limit of {MAX_RANKS}"
            )));
        }
        self.seats.sort_by_key(|Seat { application, .. }| {
            (application.node, application.ids[0], application.site.address.ip())
        });
        let mut next = Rank::all(size);
        for Seat { application, ranks, .. } in &mut self.seats {
            let rank =
                |(&id, counted)| if application.ids_are_ranks { Rank(id as u32) } else { counted };
            *ranks = application.ids.iter().zip(&mut next).map(rank).collect();
        }
        self.stage = Stage::Mapping;
        let member = |seat: &Seat| Member {
            ranks: seat.ranks.clone(),
            ids: seat.application.ids.clone(),
            site: seat.application.site.clone(),
        };
        let members: Vec<_> = self.seats.iter().map(member).collect();
        let secret = Secret::generate()?;
        let roster = |(node, seat): (_, &Seat)| {
            (
                seat.caller,
                ToNode::Roster { node, members: members.clone(), secret: secret.expose().into() },
            )
        };
        Ok(self.seats.iter().enumerate().map(roster).collect())
    }

    pub fn hear(&mut self, caller: Caller, message: ToOrchestrator) -> Replies {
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
                let missing = slow.map(|seat| seat.ranks[0].index()).collect();
                self.fail(CollectiveError::NeverJoined { missing, seconds })
            }
            (Stage::Running, ToOrchestrator::Notice(notice)) => {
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

    fn never_joined(&self, seconds: f64) -> CollectiveError {
        let present: HashSet<_> =
            self.seats.iter().filter_map(|seat| seat.application.node).collect();
        let Application { nodes, node, .. } = self.seats[0].application;
        if node.is_none() {
            let joined = self.seats.len();
            return CollectiveError::Conflict(format!(
                "timed out after {seconds} s: only {joined} of {nodes} nodes joined"
            ));
        }
        let missing = (0..nodes).filter(|node| !present.contains(node)).collect();
        CollectiveError::NeverJoined { missing, seconds }
    }

    /// The node of `caller`, once it is known.
    pub fn node_of(&self, caller: Caller) -> Option<usize> {
        self.seats.iter().find(|seat| seat.caller == caller)?.application.node
    }

    pub fn hang_up(&mut self, caller: Caller, cause: String) -> Replies {
        self.seat(caller).is_connected = false;
        let seat = self.seats.iter().find(|seat| seat.caller == caller).expect("it has a seat");
        match self.stage {
            Stage::Gathering | Stage::Mapping => {
                let cause =
                    format!("{} went away before all had joined: {cause}", name(&seat.application));
                self.fail(CollectiveError::Conflict(cause))
            }
            Stage::Running => match seat.ranks.iter().find(|rank| !self.left.contains(rank)) {
                Some(rank) => self.to_all(ToNode::Notice(Notice::lost(*rank, cause))),
                None => Vec::new(),
            },
            Stage::Failed(_) => Vec::new(),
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

fn name(application: &Application) -> String {
    match application.node {
        Some(node) => format!("rank {node}"),
        None => format!("the node at {}", application.site.address.ip()),
    }
}

fn claimed_twice(node: usize) -> CollectiveError {
    CollectiveError::Conflict(format!("two processes claim to be rank {node}"))
}
