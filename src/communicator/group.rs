//! What the ranks of one process share of their group.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::regroup::Survivors;
use crate::config::Settings;
use crate::global::{GroupId, Membership, Rendezvous, Switchboard};
use crate::health::Health;
use crate::local::Segment;
use crate::rank::Rank;
use crate::strategies::Topology;

pub struct Group {
    pub topology: Arc<Topology>,
    /// The peer id of every rank.
    pub ids: Vec<u64>,
    pub settings: Settings,
    pub health: Arc<Health>,
    /// How many times a wait looks before it gives the core away.
    pub spins: u32,
    pub threads: Arc<Segment>,
    /// Set if other processes share this one's memory.
    pub host: Option<Arc<Segment>>,
    /// Set if the group has other processes.
    pub network: Option<Network>,
    /// Whether every process was built with a GPU feature.
    #[cfg_attr(not(feature = "gpu"), expect(dead_code))]
    pub is_gpu_aware: bool,
    /// Where ranks leave things for their fellow threads.
    pub handover: Mutex<HashMap<Rank, Box<dyn Any + Send>>>,
    pub survivors: Mutex<Survivors>,
    pub lineage: Lineage,
}

pub struct Network {
    pub switchboard: Arc<Switchboard>,
    pub membership: Membership,
    /// The first rank of each process.
    pub nodes: Vec<Rank>,
    /// The number that this process was launched with.
    pub slot: Option<usize>,
    /// Where the job meets.
    pub venue: Rendezvous,
}

/// A group's place in the series that a job forms as ranks fail and join.
#[derive(Default)]
pub struct Lineage {
    pub id: GroupId,
    pub generation: u64,
    /// Earlier groups that must still answer, or a rank that missed their end would take all others
    /// for dead. The last always must; an older one if it left out a rank that may be alive.
    ancestors: Vec<(Arc<Switchboard>, bool)>,
}

impl Lineage {
    pub fn successor(&self, own: Option<Arc<Switchboard>>, has_absentees: bool) -> Self {
        let older = self.ancestors.iter().filter(|ancestor| ancestor.1).cloned();
        let ancestors = older.chain(own.map(|own| (own, has_absentees))).collect();
        Self { id: 0, generation: self.generation + 1, ancestors }
    }
}

impl Group {
    pub fn segments(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.host.iter().chain([&self.threads])
    }
}
