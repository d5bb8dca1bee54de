//! The groups of one node, and the way from the node to their ranks and back.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::driver::Driver;
use crate::global::{Connector, DataSockets};
use crate::group::protocol::{Delivery, GroupId, Node};
use crate::health::{Health, Notice, Uplink, WaitNews, WaitUplink, Waits};
use crate::rank::Rank;

/// Between two reads from a rank that has left, while its data keeps coming.
const DRAIN_PERIOD: Duration = Duration::from_millis(5);

type Groups = Mutex<HashMap<GroupId, (Weak<Health>, Weak<Connector>)>>;

pub struct Registry {
    groups: Arc<Groups>,
    pub waits: Arc<Waits>,
    pub sockets: Arc<DataSockets>,
}

impl Registry {
    pub fn new(driver: &Arc<Driver<Node>>) -> Self {
        let waits = Arc::new(Waits::new(driver.with(|node| node.id().0)));
        let groups = Arc::<Groups>::default();
        waits.connect(JobUplink { driver: driver.clone(), groups: groups.clone() });
        Self { groups, waits, sockets: Arc::default() }
    }

    pub fn add(
        &self,
        driver: &Arc<Driver<Node>>,
        health: &Arc<Health>,
        connector: &Arc<Connector>,
    ) {
        let (driver, sockets) = (driver.clone(), self.sockets.clone());
        health.connect(GroupUplink { driver, group: health.group, sockets });
        self.groups
            .lock()
            .insert(health.group, (Arc::downgrade(health), Arc::downgrade(connector)));
    }

    pub fn remove(&self, group: GroupId) {
        self.groups.lock().remove(&group);
    }

    pub fn connector(&self, group: GroupId) -> Option<Arc<Connector>> {
        self.groups.lock().get(&group)?.1.upgrade()
    }

    fn health(&self, group: GroupId) -> Option<Arc<Health>> {
        self.groups.lock().get(&group)?.0.upgrade()
    }

    /// Passes on what the node has for its ranks. Returns how soon to do so again.
    pub fn serve(&self, driver: &Driver<Node>) -> Duration {
        for delivery in driver.with(Node::take_deliveries) {
            match delivery {
                Delivery::Notice(group, notice) => self.deliver(group, &notice),
                Delivery::Missing(group, rank, cause) => {
                    self.health(group)
                        .into_iter()
                        .for_each(|it| it.note_missing(rank, cause.clone()));
                }
                Delivery::Waits(news) => self.waits.note(&news),
                Delivery::Inquiry => self.answer_inquiry(driver),
            }
        }
        if self.sockets.tend() { DRAIN_PERIOD } else { Duration::MAX }
    }

    fn deliver(&self, group: GroupId, notice: &Notice) {
        match notice {
            Notice::Fault { .. } => self.sockets.note_failure(),
            Notice::Left { rank, .. } => self.sockets.note_departure(group, *rank),
            _ => {}
        }
        if let Some(health) = self.health(group) {
            health.note(notice);
        }
    }

    fn answer_inquiry(&self, driver: &Driver<Node>) {
        let groups: Vec<_> = self.groups.lock().values().filter_map(|it| it.0.upgrade()).collect();
        let mut activities = Vec::new();
        for health in groups {
            activities.extend(health.activities().into_iter().map(|it| (health.group, it)));
        }
        activities.retain(|(_, it)| it.is_worth_showing());
        driver.with(|node| node.answer_inquiry(activities));
    }
}

struct GroupUplink {
    driver: Arc<Driver<Node>>,
    group: GroupId,
    sockets: Arc<DataSockets>,
}

impl Uplink for GroupUplink {
    fn publish(&self, notice: Notice) {
        if matches!(notice, Notice::Fault { .. }) {
            self.sockets.note_failure();
        }
        self.driver.with(|node| node.publish(self.group, notice));
    }

    fn watch(&self, rank: Rank) {
        self.driver.with(|node| node.watch(self.group, rank));
    }
}

struct JobUplink {
    driver: Arc<Driver<Node>>,
    groups: Arc<Groups>,
}

impl WaitUplink for JobUplink {
    fn publish(&self, news: WaitNews) {
        self.driver.with(|node| node.publish_waits(news));
    }

    fn is_quiet(&self, group: GroupId) -> bool {
        let connector = self.groups.lock().get(&group).and_then(|it| it.1.upgrade());
        connector.is_none_or(|connector| connector.is_quiet())
    }
}
