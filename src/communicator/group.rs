//! What the ranks of one process share of their group.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::Settings;
use crate::global::{Membership, Switchboard};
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
}

pub struct Network {
    pub switchboard: Arc<Switchboard>,
    pub membership: Membership,
}

impl Group {
    pub fn segments(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.host.iter().chain([&self.threads])
    }
}
