//! Who is in a group, and where each process is.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::global::secret::random;
use crate::local::{FileHandle, HostId, VisibleGpus};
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
    /// The number that the process was launched with.
    pub launcher_rank: Option<usize>,
    /// For control and data connections.
    pub address: SocketAddr,
    pub host_id: Option<HostId>,
    /// Nodes with different labels are on different hosts, whatever their `host_id`.
    pub label: String,
    /// The cores that the node may run on, one bit each.
    pub cores: Vec<u64>,
    pub gpus: VisibleGpus,
    /// How many connections a pair should have, if the node was told.
    pub connections: Option<usize>,
}

/// Equal for the nodes of one kernel, whatever containers they are in.
#[derive(PartialEq, Eq, Hash)]
pub enum MachineId<'a> {
    Kernel { boot_id: &'a str, label: &'a str },
    Address { ip: IpAddr, label: &'a str },
}

impl NodeInfo {
    pub fn machine(&self) -> MachineId<'_> {
        let label = &self.label;
        match &self.host_id {
            Some(host_id) => MachineId::Kernel { boot_id: &host_id.machine, label },
            None => MachineId::Address { ip: self.address.ip(), label },
        }
    }

    #[cfg(test)]
    pub fn described(id: NodeId, host_id: HostId) -> Self {
        Self {
            id,
            process: ProcessId { pid: 1, nonce: id.0 },
            launcher_rank: None,
            address: ([127, 0, 0, 1], 1).into(),
            host_id: Some(host_id),
            label: String::new(),
            cores: Vec::new(),
            gpus: VisibleGpus::default(),
            connections: None,
        }
    }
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

/// A rank's turn at the devices that it sees. See [`slots`](super::slots).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceSlot(pub u32);

/// One node's part in a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub node: NodeId,
    /// In rising order. A server has one, which follows those of the group.
    pub ranks: Vec<Rank>,
    /// The peer id of each rank. Empty for a server.
    pub ids: Vec<u64>,
    /// One for each of `ids`.
    pub slots: Vec<DeviceSlot>,
    /// The file that the node offers its host, if it can share memory.
    pub memory: Option<FileHandle>,
}

impl Member {
    /// Its ranks are left to [`Roster::count_off`], and its slots to [`slots`](super::slots).
    pub fn new(node: NodeId, ids: Vec<u64>, memory: Option<FileHandle>) -> Self {
        Self { node, ranks: Vec::new(), ids, slots: Vec::new(), memory }
    }

    /// The same node in the next group, with those of its ranks that have these `ids`.
    pub fn survivor(&self, ids: &[u64], memory: Option<FileHandle>) -> Self {
        let slots = self.ids.iter().zip(&self.slots).filter(|(id, _)| ids.contains(id));
        let slots = slots.map(|(_, &slot)| slot).collect();
        Self { slots, ..Self::new(self.node, ids.into(), memory) }
    }

    pub fn slot_of(&self, rank: Rank) -> DeviceSlot {
        self.slots[self.ranks.binary_search(&rank).expect("the rank is of this node")]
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
    /// Members of earlier groups, which get their slots back if they are restarted.
    pub departed: Vec<Member>,
}

impl Roster {
    /// A job's first group, which counts off its `members`.
    pub fn first(id: GroupId, members: Vec<Member>) -> Self {
        let (members, departed) = (Self::count_off(members), Vec::new());
        Self { id, predecessor: None, generation: 0, is_subgroup: false, members, departed }
    }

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
            && workers.iter().all(|it| it.slots.len() == it.ranks.len())
            && servers.into_iter().all(|(it, rank)| it.is_server() && it.ranks == [Rank(rank)])
    }
}
