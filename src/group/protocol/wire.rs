//! The messages on control connections. Any change here needs a new version in the handshake.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::roster::{GroupId, Member, NodeId, NodeInfo, ProcessId, Roster};
use crate::error::CollectiveError;
use crate::health::{Activity, Notice, WaitNews, WireError};
use crate::local::FileHandle;
use crate::strategies::TuningTable;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    // To the orchestrator.
    Join(Box<JoinRequest>),
    /// The node has waited this long to get in, and will wait no longer.
    GiveUp(Duration),
    /// The sender has entered this group, so its newcomers may be let in.
    Admit(GroupId),
    /// Somebody asks what the ranks are doing.
    Status,
    /// One node's answer to [`Fact::Inquiry`].
    Activities(Vec<(GroupId, Activity)>),

    // From the orchestrator.
    /// With `is_reused`, it has served this job before, so another may soon take its place.
    Queued {
        is_reused: bool,
    },
    Refused(#[serde(with = "WireError")] CollectiveError),
    /// The job's facts follow.
    Welcome(Box<Welcome>),
    /// The answer to `Status`, for people.
    Text(String),

    // Between any two of a job.
    /// The first message of a node that has dialled another.
    Hello {
        job: GroupId,
        from: NodeId,
        to: NodeId,
    },
    Ping(u64),
    Pong(u64),
    Broadcast(Arc<Broadcast>),
    /// Asks for a `Recap`.
    Query(GroupId),
    /// The faults and departures that the sender knows of.
    Recap(GroupId, Vec<Notice>),
    /// The sender takes no more part in this group, nor in any that replaces it.
    Absent(GroupId),
    Election(GroupId, ElectionMessage),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum JoinKind {
    Founder,
    /// A founder, unless its job is running: then it waits to be admitted.
    Elastic,
    /// An aggregation server, for whichever group forms next.
    Server,
}

/// One process's request to be a node of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    /// Tells apart jobs that share a secret.
    pub job: String,
    pub kind: JoinKind,
    /// The number that the process was launched with. Nodes without one are numbered by their
    /// lowest peer id.
    pub node: Option<usize>,
    pub nodes: usize,
    /// How many aggregation servers to wait for.
    pub servers: usize,
    /// The peer id of each of the node's ranks.
    pub ids: Vec<u64>,
    pub memory: Option<FileHandle>,
    /// Names and values that all nodes must agree on.
    pub settings: Vec<(String, String)>,
    /// The first node's counts for all.
    pub tuning: TuningTable,
    pub info: NodeInfo,
}

impl JoinRequest {
    pub fn applicant(&self) -> Applicant {
        Applicant {
            member: Member::new(self.info.id, self.ids.clone(), self.memory),
            info: Arc::new(self.info.clone()),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// The job goes by the id of its first group.
    pub job: GroupId,
    /// The group that takes the node in.
    pub group: GroupId,
    /// Where the orchestrator runs.
    pub host: ProcessId,
    pub tuning: TuningTable,
}

/// A node that wants to get into a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Applicant {
    pub member: Member,
    pub info: Arc<NodeInfo>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Broadcast {
    pub origin: NodeId,
    /// Counts the origin's broadcasts from 1.
    pub number: u64,
    pub fact: Fact,
}

/// What every node of a job gets to hear.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fact {
    Applied(Applicant),
    /// The record of a decision, with the term in which it was made.
    Formed(Term, Arc<Roster>),
    Ended(NodeId, Ending),
    /// The origin's connection to this node has broken, so the others should try theirs.
    Suspect(NodeId),
    /// The origin is ready for this group's calls, with or without its host's memory.
    Mapped(GroupId, bool),
    Notice(GroupId, Notice),
    Waits(WaitNews),
    /// Asks for [`Message::Activities`].
    Inquiry,
}

/// How a node has ended. A later variant says more than an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ending {
    /// Nobody saw it go, so it may have finished.
    Vanished,
    /// Its connection closed, and it had not said that it leaves.
    Died,
    Left,
}

/// One attempt to choose a successor. The leader makes it unique.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term {
    pub round: u64,
    pub leader: NodeId,
}

impl Term {
    pub const NONE: Self = Self { round: 0, leader: NodeId::ORCHESTRATOR };
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ElectionMessage {
    /// The sender wants an election, and takes the receiver for its leader.
    Call,
    Prepare(Term),
    /// The sender will accept nothing of an earlier term.
    Promise(Term, Promise),
    Propose(Term, Arc<Roster>),
    Accepted(Term),
    /// The sender has promised this later term.
    Outbid(Term),
    /// The leader gives up, since it has not heard from these.
    NoQuorum(Vec<NodeId>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Promise {
    pub accepted: Option<(Term, Arc<Roster>)>,
    /// `None` while the node's ranks have yet to ask for a new group.
    pub candidacy: Option<Candidacy>,
}

/// What a node brings to the next group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Candidacy {
    pub ids: Vec<u64>,
    pub memory: Option<FileHandle>,
    /// Whether the group is to take in those that wait.
    pub admits: bool,
    /// The node that the failure names.
    pub blamed: Option<NodeId>,
    /// Whether that one cannot be reached from here.
    pub is_cut_off_from_blamed: bool,
}
