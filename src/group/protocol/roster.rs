//! Who is in a group, and where each process is.

use std::net::SocketAddr;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::global::secret::random;
use crate::local::{FileHandle, HostId};
use crate::rank::{MAX_RANKS, Rank};

pub(crate) type GroupId = u64;

/// A process within one job. It is random, and lasts through all of the job's groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl NodeId {
    pub const ORCHESTRATOR: Self = Self(0);
}

/// Where a node is, and how others reach it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: NodeId,
    pub process: ProcessId,
    /// For control and data connections.
    pub address: SocketAddr,
    pub host_id: Option<HostId>,
    /// Nodes with different labels are on different hosts, whatever their `host_id`.
    pub label: String,
    /// The cores that the node may run on, one bit each.
    pub cores: Vec<u64>,
    /// How many connections a pair should have, if the node was told.
    pub connections: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// Random, since process numbers repeat between hosts.
    pub nonce: u64,
}

impl ProcessId {
    pub fn own() -> Result<Self> {
        static NONCE: OnceLock<Result<u64>> = OnceLock::new();
        let nonce = NONCE.get_or_init(|| random().map(u64::from_le_bytes)).clone()?;
        Ok(Self { pid: std::process::id(), nonce })
    }
}

/// One node's part in a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub node: NodeId,
    /// In rising order. A server has one, which follows those of the group.
    pub ranks: Vec<Rank>,
    /// The peer id of each rank. Empty for a server.
    pub ids: Vec<u64>,
    /// The file that the node offers its host, if it can share memory.
    pub memory: Option<FileHandle>,
}

impl Member {
    /// Its ranks are left to [`Roster::count_off`].
    pub fn new(node: NodeId, ids: Vec<u64>, memory: Option<FileHandle>) -> Self {
        Self { node, ranks: Vec::new(), ids, memory }
    }

    pub fn is_server(&self) -> bool {
        self.ids.is_empty()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    pub id: GroupId,
    /// The group whose place this one takes.
    pub predecessor: Option<GroupId>,
    pub generation: u64,
    /// Whether it comes from a split. Only the other groups take in newcomers and servers.
    pub is_subgroup: bool,
    /// The servers come last.
    pub members: Vec<Member>,
}

impl Roster {
    /// Numbers the ranks, member by member.
    pub fn count_off(mut members: Vec<Member>) -> Vec<Member> {
        let mut next = (0..).map(Rank);
        for member in &mut members {
            member.ranks = next.by_ref().take(member.ids.len().max(1)).collect();
        }
        members
    }

    /// The members that are no servers.
    pub fn workers(&self) -> &[Member] {
        &self.members[..self.members.iter().take_while(|member| !member.is_server()).count()]
    }

    pub fn size(&self) -> usize {
        self.workers().iter().map(|member| member.ranks.len()).sum()
    }

    pub fn member(&self, node: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.node == node)
    }

    pub fn owner_of(&self, rank: Rank) -> Option<&Member> {
        self.members.iter().find(|member| member.ranks.binary_search(&rank).is_ok())
    }

    /// Whether the ranks count from 0 without gaps, with the servers after them.
    pub fn is_valid(&self) -> bool {
        let (workers, size) = (self.workers(), self.size());
        let mut ranks: Vec<_> = workers.iter().flat_map(|member| &member.ranks).collect();
        ranks.sort_unstable();
        let servers = self.members[workers.len()..].iter().zip(size as u32..);
        (1..=MAX_RANKS).contains(&size)
            && self.members.len() <= 2 * MAX_RANKS
            && ranks.into_iter().zip(0..).all(|(rank, at)| rank.0 == at)
            && workers.iter().all(|it| it.ids.len() == it.ranks.len() && it.ranks.is_sorted())
            && servers.into_iter().all(|(it, rank)| it.is_server() && it.ranks == [Rank(rank)])
    }
}
