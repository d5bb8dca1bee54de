//! What the ranks of one process share of their group.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Communicator;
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
    /// Where the rank that forms a subgroup leaves the communicators of its fellow threads.
    pub handover: Mutex<HashMap<Rank, Communicator>>,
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
