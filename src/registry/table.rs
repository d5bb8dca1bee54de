//! One backend's peers, and the registration that gathers them into a group.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use super::PeerId;
use crate::communicator::{Communicator, Seats};
use crate::config::CollectiveConfig;
use crate::error::{CollectiveError, Result};
use crate::global::Role;

/// How long a mistake is held against a registration that is, or is about to be, under way.
const MEMORY: Duration = Duration::from_secs(2);

type Device = Box<dyn Any + Send + Sync>;

pub struct Peer {
    pub comm: Communicator,
    pub device: Device,
}

#[derive(Default)]
pub struct Table {
    peers: RwLock<HashMap<PeerId, Arc<Peer>>>,
    lobby: Mutex<Lobby>,
    changed: Condvar,
}

#[derive(Default)]
struct Lobby {
    gathering: Option<Gathering>,
    /// The last peer that made a call without registering. It may be the one that is awaited.
    stray: Option<(PeerId, Instant)>,
}

struct Gathering {
    config: CollectiveConfig,
    since: Instant,
    /// Counts those that were refused too.
    arrivals: usize,
    devices: BTreeMap<PeerId, Device>,
    outcome: Arc<OnceLock<Result<()>>>,
    failed: Option<Instant>,
}

impl Gathering {
    fn fail(&mut self, error: CollectiveError) {
        let _ = self.outcome.set(Err(error));
        self.failed.get_or_insert_with(Instant::now);
    }

    /// A failed one stays for those who are still to come, so that they do not wait in vain.
    fn is_over(&self) -> bool {
        let is_past =
            |failed: Instant| self.arrivals >= self.config.devices() || failed.elapsed() > MEMORY;
        self.failed.is_some_and(is_past)
    }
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
        let peer = self.peers.read().get(&id).cloned();
        peer.ok_or_else(|| {
            self.lobby.lock().stray = Some((id, Instant::now()));
            CollectiveError::NotRegistered(id.0)
        })
    }

    pub fn finish(&self, id: PeerId) -> Result<()> {
        let peer = self.peers.write().remove(&id);
        peer.map(drop).ok_or(CollectiveError::NotRegistered(id.0))
    }

    pub fn reset(&self) {
        let mut lobby = self.lobby.lock();
        if let Some(mut gathering) = std::mem::take(&mut *lobby).gathering {
            gathering
                .fail(CollectiveError::Conflict("`reset_collective` was called meanwhile".into()));
        }
        let peers = std::mem::take(&mut *self.peers.write());
        drop((lobby, peers));
        self.changed.notify_all();
    }

    pub fn register(&self, id: PeerId, device: Device, config: CollectiveConfig) -> Result<()> {
        let timeout = config.settings()?.join_timeout;
        let mut lobby = self.lobby.lock();
        if self.peers.read().contains_key(&id) {
            return Err(CollectiveError::AlreadyRegistered(id.0));
        }
        let outcome = lobby.admit(id, device, config)?;
        let is_last = |gathering: &Gathering| gathering.arrivals == gathering.config.devices();
        if outcome.get().is_none() && lobby.gathering.as_ref().is_some_and(is_last) {
            self.form(&mut lobby);
        }
        self.changed.notify_all();
        while outcome.get().is_none() {
            self.changed.wait_for(&mut lobby, Duration::from_millis(100));
            lobby.check_patience(timeout);
        }
        drop(lobby);
        outcome.wait().clone()?;
        self.peer(id).map(|peer| peer.comm.adopt())
    }

    /// Run by the last peer to arrive, for all of them.
    fn form(&self, lobby: &mut MutexGuard<Lobby>) {
        let gathering = lobby.gathering.as_ref().expect("the caller has just joined it");
        let (config, outcome) = (gathering.config.clone(), gathering.outcome.clone());
        let seats = Seats::Counted(gathering.devices.keys().map(|id| id.0).collect());
        let formed = MutexGuard::unlocked(lobby, || {
            let interruption = || outcome.get()?.clone().err();
            Communicator::found(&config, Role::Founder, seats, &interruption)
        });
        // Unless it was reset meanwhile.
        if let Some(gathering) = lobby.gathering.take_if(|it| Arc::ptr_eq(&it.outcome, &outcome)) {
            let _ = outcome.set(formed.map(|comms| {
                let peer = |((id, device), comm)| (id, Arc::new(Peer { comm, device }));
                self.peers.write().extend(gathering.devices.into_iter().zip(comms).map(peer));
            }));
        }
    }
}

impl Lobby {
    fn admit(
        &mut self,
        id: PeerId,
        device: Device,
        config: CollectiveConfig,
    ) -> Result<Arc<OnceLock<Result<()>>>> {
        self.gathering.take_if(|gathering| gathering.is_over());
        let gathering = self.gathering.get_or_insert_with(|| Gathering {
            config: config.clone(),
            since: Instant::now(),
            arrivals: 0,
            devices: BTreeMap::new(),
            outcome: Arc::default(),
            failed: None,
        });
        let devices = gathering.config.devices();
        if gathering.arrivals == devices {
            return Err(CollectiveError::Conflict(format!(
                "{id} is one more than the {devices} devices that this node has"
            )));
        }
        gathering.arrivals += 1;
        if let Some(first) = gathering.devices.keys().next().filter(|_| config != gathering.config)
        {
            let (setting, theirs, ours) = gathering.config.difference(&config);
            gathering.fail(CollectiveError::Conflict(format!(
                "{setting} is {theirs} for {first}, but {ours} for {id}"
            )));
        }
        if gathering.devices.insert(id, device).is_some() {
            gathering.fail(CollectiveError::AlreadyRegistered(id.0));
        }
        Ok(gathering.outcome.clone())
    }

    /// Ends a wait for threads of this process that are not coming.
    fn check_patience(&mut self, timeout: Duration) {
        let Some(gathering) =
            self.gathering.as_mut().filter(|it| it.arrivals < it.config.devices())
        else {
            return;
        };
        let is_awaited = |&(id, at): &(PeerId, Instant)| {
            !gathering.devices.contains_key(&id)
                && at + MEMORY > gathering.since
                && at.elapsed() > MEMORY
        };
        if let Some((id, _)) = self.stray.filter(is_awaited) {
            gathering.fail(CollectiveError::NotRegistered(id.0));
        } else if gathering.since.elapsed() > timeout {
            let (seconds, devices) = (timeout.as_secs_f64(), gathering.config.devices());
            let present: Vec<_> = gathering.devices.keys().map(|id| id.0).collect();
            let reason = format!(
                "timed out after {seconds} s: of {devices} peers, only {present:?} called `register`"
            );
            gathering.fail(CollectiveError::Conflict(reason));
        } else {
            return;
        }
        // Whoever is missing has had its time, and a new attempt starts afresh.
        self.gathering = None;
    }
}
