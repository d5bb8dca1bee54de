//! The messages between a process and the orchestrator.
//!
//! A process asks to join, gets the roster once all have, says whether it could map its host's
//! memory, and is told to start once all have said. From then on both sides send only notices.

use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::error::{CollectiveError, Result};
use crate::global::secret::random;
use crate::health::{Notice, WireError};
use crate::local::{FileHandle, HostId};
use crate::rank::Rank;
use crate::strategies::TuningTable;

/// The first message to an orchestrator.
#[derive(Serialize, Deserialize)]
pub enum Greeting {
    Join(Box<JoinRequest>),
    /// Answered with a text for people.
    Status,
}

pub(crate) type GroupId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum JoinKind {
    Founder,
    /// A founder, unless its job is running: then it waits to be admitted.
    Elastic,
    /// A survivor of `parent`. With `admits`, the new group takes in those that wait.
    Successor {
        parent: GroupId,
        generation: u64,
        attempt: u64,
        admits: bool,
    },
    /// An aggregation server, for whichever group forms next.
    Server,
}

/// One process's request to be a node of a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    /// Tells apart jobs that share a secret.
    pub job: String,
    pub kind: JoinKind,
    /// The number that the process was launched with, which outlasts its groups.
    pub launcher_rank: Option<usize>,
    /// This node's number. Nodes without one are numbered by their lowest peer id.
    pub node: Option<usize>,
    pub nodes: usize,
    /// How many aggregation servers to wait for.
    pub servers: usize,
    /// The peer id of each of the node's ranks.
    pub ids: Vec<u64>,
    /// Whether the ids are the ranks. Otherwise ranks are counted off node by node.
    pub ids_are_ranks: bool,
    /// Names and values that all nodes must agree on.
    pub settings: Vec<(String, String)>,
    /// The node's tuning table. The first node's counts for all.
    pub tuning: TuningTable,
    pub info: NodeInfo,
}

/// Where a node is, and how others reach it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NodeInfo {
    pub process: ProcessId,
    /// For data connections.
    pub address: SocketAddr,
    pub host_id: Option<HostId>,
    /// Nodes with different labels are on different hosts, whatever their `host_id`.
    pub label: String,
    /// The file that the node offers its host, if it can share memory.
    pub memory: Option<FileHandle>,
    /// The cores that the node may run on, one bit each.
    pub cores: Vec<u64>,
    /// How many connections a pair should have, if the node was told.
    pub connections: Option<usize>,
}

/// Random, since process numbers repeat between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProcessId([u8; 16]);

impl ProcessId {
    pub fn own() -> Result<Self> {
        static OWN: OnceLock<Result<ProcessId>> = OnceLock::new();
        let Self(mut id) = OWN.get_or_init(|| random().map(Self)).clone()?;
        // A forked child inherits the random part.
        id[..4].copy_from_slice(&std::process::id().to_le_bytes());
        Ok(Self(id))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RosterEntry {
    pub ranks: Vec<Rank>,
    /// Empty for a server, whose one rank follows those of the group.
    pub ids: Vec<u64>,
    pub info: NodeInfo,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub id: GroupId,
    pub generation: u64,
    /// The nodes, then the servers.
    pub entries: Vec<RosterEntry>,
    /// Admits the group's data connections.
    pub secret: String,
    pub tuning: TuningTable,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToOrchestrator {
    /// The node has waited this long for the others, and will wait no longer.
    GiveUp(Duration),
    Mapped(bool),
    WhatTime,
    Notice(Notice),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToNode {
    /// The request has been read by the orchestrator in this process.
    Queued(ProcessId),
    Refused(#[serde(with = "WireError")] CollectiveError),
    /// With the receiver's place among the entries.
    Roster(usize, Box<Roster>),
    Time(SystemTime),
    /// Which nodes could map their host's memory.
    Start(Vec<bool>),
    Notice(Notice),
}
