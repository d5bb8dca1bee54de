//! One backend's peers, and the registration that gathers them into a group.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::ShardedLock;
use parking_lot::Mutex;

use super::peer_id::PeerId;
use crate::communicator::{Communicator, communicator_of};
use crate::config::CollectiveConfig;
use crate::error::{CollectiveError, Result};
use crate::group::{Endpoint, Gathering, JoinKind, form_first};

/// How long a mistake counts against a registration that is, or is about to be, under way.
const MISTAKE_PERIOD: Duration = Duration::from_secs(2);

const NOT_POISONED: &str = "nothing panics while it changes the table";

/// The backend's own device type, which differs from table to table.
type Device = Box<dyn Any + Send + Sync>;
type Devices = BTreeMap<PeerId, Device>;
type Peers = Gathering<PeerId, Device, ()>;

/// Aligned so that no two peers' reference counts, which every call changes, share a cache line.
#[repr(align(128))]
pub struct Peer {
    pub comm: Communicator,
    pub device: Device,
}

#[derive(Default)]
pub struct Table {
    /// Sharded, since every call of every peer reads it.
    peers: ShardedLock<HashMap<PeerId, Arc<Peer>>>,
    /// Locked before `peers` and before its own gathering.
    registration: Mutex<Option<Registration>>,
    /// The last peer that made a call without registering. It may be the one that is awaited.
    unregistered: Mutex<Option<(PeerId, Instant)>>,
}

/// A group whose peers are calling `register`.
struct Registration {
    config: CollectiveConfig,
    since: Instant,
    /// Those that were refused too.
    arrivals: Vec<PeerId>,
    /// When two peers first disagreed.
    conflict: Option<Instant>,
    gathering: Arc<Peers>,
}

pub fn of<B: Any>() -> &'static Table {
    /// A list that only grows, so that finding a table writes to no shared memory.
    struct Entry(TypeId, Table, OnceLock<Box<Entry>>);
    static FIRST: OnceLock<Box<Entry>> = OnceLock::new();

    let mut link = &FIRST;
    loop {
        match &**link
            .get_or_init(|| Box::new(Entry(TypeId::of::<B>(), Table::default(), OnceLock::new())))
        {
            Entry(backend, table, _) if *backend == TypeId::of::<B>() => return table,
            Entry(.., next) => link = next,
        }
    }
}

impl Table {
    pub fn peer(&self, id: PeerId) -> Result<Arc<Peer>> {
        let peer = self.peers.read().expect(NOT_POISONED).get(&id).cloned();
        peer.ok_or_else(|| {
            *self.unregistered.lock() = Some((id, Instant::now()));
            CollectiveError::NotRegistered(id.0)
        })
    }

    pub fn finish(&self, id: PeerId) -> Result<()> {
        let peer = self.peers.write().expect(NOT_POISONED).remove(&id);
        peer.map(drop).ok_or(CollectiveError::NotRegistered(id.0))
    }

    pub fn reset(&self) {
        let mut registration = self.registration.lock();
        if let Some(Registration { gathering, .. }) = registration.take() {
            let reason = "`reset_collective` was called meanwhile";
            gathering.fail(CollectiveError::Conflict(reason.into()));
        }
        *self.unregistered.lock() = None;
        let peers = std::mem::take(&mut *self.peers.write().expect(NOT_POISONED));
        // Leaving a group may wait for the orchestrator, so the lock goes first.
        drop((registration, peers));
    }

    pub fn register(&self, id: PeerId, device: Device, config: CollectiveConfig) -> Result<()> {
        let timeout = config.settings()?.join_timeout;
        let (gathering, since) = self.enrol(id, &config)?;
        let is_complete = |arrived: &Devices| {
            if arrived.len() == config.devices() {
                Ok(true)
            } else if let Some(id) = self.peer_that_skipped_register(arrived, since) {
                Err(CollectiveError::NotRegistered(id.0))
            } else if since.elapsed() > timeout {
                let present: Vec<_> = arrived.keys().map(|id| id.0).collect();
                let awaited =
                    format!("{} peers: only {present:?} called `register`", config.devices());
                Err(CollectiveError::join_timeout(timeout, awaited))
            } else {
                Ok(false)
            }
        };
        gathering
            .join(id, device, is_complete, |devices| self.form(&config, &gathering, devices))?;
        self.peer(id).map(|peer| peer.comm.endpoint.note_use())
    }

    /// Adds `id` to the registration that is under way, or to a new one.
    fn enrol(&self, id: PeerId, config: &CollectiveConfig) -> Result<(Arc<Peers>, Instant)> {
        let mut current = self.registration.lock();
        if self.peers.read().expect(NOT_POISONED).contains_key(&id) {
            return Err(CollectiveError::AlreadyRegistered(id.0));
        }
        current.take_if(|registration| registration.has_failed_for_good());
        let registration = current.get_or_insert_with(|| Registration {
            config: config.clone(),
            since: Instant::now(),
            arrivals: Vec::new(),
            conflict: None,
            gathering: Arc::default(),
        });
        registration.add(id, config)?;
        Ok((registration.gathering.clone(), registration.since))
    }

    /// A peer that made a call without registering, and has had the time to notice and has not.
    fn peer_that_skipped_register(&self, arrived: &Devices, since: Instant) -> Option<PeerId> {
        let (id, called) = (*self.unregistered.lock())?;
        let is_relevant = !arrived.contains_key(&id) && called + MISTAKE_PERIOD > since;
        (is_relevant && called.elapsed() > MISTAKE_PERIOD).then_some(id)
    }

    /// Run by one peer for all.
    fn form(
        &self,
        config: &CollectiveConfig,
        gathering: &Peers,
        devices: Devices,
    ) -> Result<Vec<()>> {
        let ids = devices.keys().map(|id| id.0).collect();
        let ranks = form_first(config, JoinKind::Founder, ids, &|| gathering.failure())?;
        let mut peers = Vec::new();
        for ((id, device), rank) in devices.into_iter().zip(ranks) {
            peers
                .push((id, Arc::new(Peer { comm: communicator_of(Endpoint::new(rank)?), device })));
        }
        let outputs = vec![(); peers.len()];
        let mut registration = self.registration.lock();
        // Unless it was reset meanwhile.
        if gathering.failure().is_none() {
            *registration = None;
            self.peers.write().expect(NOT_POISONED).extend(peers);
        }
        Ok(outputs)
    }
}

impl Registration {
    /// A peer that does not fit in fails the gathering for all, unless there is no room for it.
    fn add(&mut self, id: PeerId, config: &CollectiveConfig) -> Result<()> {
        let devices = self.config.devices();
        if self.arrivals.len() == devices {
            let reason = format!("{id} is one more than the {devices} devices that this node has");
            return Err(CollectiveError::Conflict(reason));
        }
        let mistake = if *config != self.config {
            let (first, (setting, theirs, ours)) =
                (self.arrivals[0], self.config.difference(config));
            let reason = format!("{setting} is {theirs} for {first}, but {ours} for {id}");
            Some(CollectiveError::Conflict(reason))
        } else {
            self.arrivals.contains(&id).then_some(CollectiveError::AlreadyRegistered(id.0))
        };
        if let Some(mistake) = mistake {
            self.gathering.fail(mistake);
            self.conflict.get_or_insert_with(Instant::now);
        }
        self.arrivals.push(id);
        Ok(())
    }

    /// After a conflict it stays a while for peers still to come, so that they do not wait in vain.
    fn has_failed_for_good(&self) -> bool {
        let expects_latecomers = self.arrivals.len() < self.config.devices()
            && self.conflict.is_some_and(|at| at.elapsed() < MISTAKE_PERIOD);
        self.gathering.failure().is_some() && !expects_latecomers
    }
}
