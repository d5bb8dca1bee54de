//! Keeps a process in its job: one port, one thread and one [`Node`], for all of the job's groups.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::deadline::Deadline;
use super::driver::{Dialler, Driver};
use super::listener::listen;
use super::orchestrator::Orchestrator;
use super::registry::Registry;
use super::rendezvous::{Arrival, Rendezvous};
use crate::config::Settings;
use crate::error::{CollectiveError, Result};
use crate::global::acceptor::Acceptor;
use crate::global::{Connector, Secret};
use crate::group::protocol::{
    Candidacy, Event, GroupId, JoinFailure, JoinRequest, Limits, Node, NodeId, NodeInfo,
    REFUSAL_PERIOD, Roster,
};
use crate::health::{AwakeClock, Health, Waits};
use crate::strategies::TuningTable;

/// How long a process that leaves waits for others, unless they still need its data.
const FAREWELL: Duration = Duration::from_secs(1);
/// Between two checks for an interruption.
const POLL_PERIOD: Duration = Duration::from_millis(50);

pub(crate) struct Membership {
    driver: Arc<Driver<Node>>,
    dialler: Arc<Dialler>,
    registry: Arc<Registry>,
    /// Whether this node listens on loopback only.
    pub is_on_loopback: bool,
    /// How long another process may take to answer.
    pub answer_limit: Duration,
    encrypts: bool,
    call_timeout: Duration,
    has_left: AtomicBool,
    _acceptor: Acceptor,
    hosted: Option<Orchestrator>,
}

/// What a process knows once it has been let in.
pub(crate) struct Admission {
    pub membership: Arc<Membership>,
    pub roster: Arc<Roster>,
    /// That of the job's first process.
    pub tuning: TuningTable,
    /// What brings this host's clock to the job's, in nanoseconds. Measured only for a trace.
    pub clock_offset: i64,
}

/// Joining.
impl Membership {
    /// Waits until a group takes this process in. `request` gets the address at which the others can
    /// reach it.
    pub fn join(
        mut rendezvous: Rendezvous,
        settings: &Settings,
        deadline: &Deadline,
        request: impl Fn(SocketAddr) -> Result<JoinRequest>,
    ) -> Result<Admission> {
        loop {
            let arrival = rendezvous.connect(deadline)?;
            let clock_offset = settings
                .trace
                .as_ref()
                .and_then(|_| rendezvous.clock_offset(&arrival))
                .unwrap_or(0);
            let membership = Self::start(&rendezvous, arrival, settings, deadline, &request)?;
            let outcome = loop {
                deadline.time_left()?;
                if let Some(outcome) = membership.driver.wait_for(POLL_PERIOD, Node::admission) {
                    break outcome;
                }
            };
            match outcome {
                Ok((welcome, roster)) => {
                    let (membership, tuning) = (Arc::new(membership), welcome.tuning);
                    return Ok(Admission { membership, roster, tuning, clock_offset });
                }
                Err(JoinFailure::TryAgain) => rendezvous.pause(deadline, &"it went away")?,
                Err(JoinFailure::Refused(error)) => {
                    let is_timeout = matches!(
                        error,
                        CollectiveError::NeverJoined { .. } | CollectiveError::Timeout { .. }
                    );
                    if let Some(orchestrator) = &rendezvous.hosted {
                        orchestrator
                            .finish_refusing(!is_timeout && deadline.limit > REFUSAL_PERIOD * 10);
                    }
                    return Err(error);
                }
            }
        }
    }

    fn start(
        rendezvous: &Rendezvous,
        Arrival { connection, meeting_point, own, listening_ip }: Arrival,
        settings: &Settings,
        deadline: &Deadline,
        request: impl Fn(SocketAddr) -> Result<JoinRequest>,
    ) -> Result<Self> {
        let mut address = own;
        address.set_ip(settings.interface.unwrap_or(listening_ip));
        address.set_port(0);
        rendezvous.check_secret_for(address.ip())?;
        let refused = |error| CollectiveError::system(format!("listen on {}", address.ip()), error);
        let listener = TcpListener::bind(address).map_err(refused)?;
        let port = listener.local_addr().map_err(refused)?.port();
        let request = request(SocketAddr::new(settings.interface.unwrap_or(own.ip()), port))?;

        let limits = Limits { join: deadline.limit, call: settings.call_timeout };
        let node = Node::new(request, 0, deadline.time_left()?, limits);
        let dialler = Arc::new(Dialler { secret: rendezvous.secret().clone(), meeting_point });
        let start = || -> io::Result<Self> {
            let driver = Driver::new(node, Some(dialler.clone()))?;
            driver.add(connection, |_| None)?;
            let registry = Arc::new(Registry::new(&driver));
            let membership = Self {
                _acceptor: Self::listen(listener, &dialler, &driver, &registry)?,
                hosted: rendezvous.hosted.clone(),
                driver,
                dialler,
                registry: registry.clone(),
                is_on_loopback: address.ip().to_canonical().is_loopback(),
                answer_limit: limits.answer(),
                encrypts: settings.encrypts,
                call_timeout: settings.call_timeout,
                has_left: AtomicBool::new(false),
            };
            membership.driver.start("burn-ccl control", move |driver| registry.serve(driver))?;
            Ok(membership)
        };
        start().map_err(|error| CollectiveError::system("join the job", error))
    }

    fn listen(
        listener: TcpListener,
        dialler: &Dialler,
        driver: &Arc<Driver<Node>>,
        registry: &Arc<Registry>,
    ) -> io::Result<Acceptor> {
        let (driver, registry) = (driver.clone(), registry.clone());
        let on_control = move |it| _ = driver.add(it, |id| Some(Event::Accepted(id)));
        let on_data = move |stream, group, key, encrypted| {
            Connector::accept(registry.connector(group).as_deref(), stream, key, encrypted);
        };
        listen(listener, dialler.secret.clone(), on_control, on_data)
    }
}

/// Serving the job's groups.
impl Membership {
    pub fn node(&self) -> NodeId {
        self.driver.with(|node| node.id())
    }

    pub fn secret(&self) -> &Secret {
        &self.dialler.secret
    }

    pub fn waits(&self) -> Arc<Waits> {
        self.registry.waits.clone()
    }

    pub fn has_newcomers(&self) -> bool {
        self.driver.with(|node| node.has_newcomers())
    }

    /// Connects a group to the node. One that comes from a `split` is new to it.
    pub fn register(self: &Arc<Self>, roster: &Arc<Roster>, health: &Arc<Health>) -> Registration {
        let infos = self.driver.with(|node| {
            if roster.is_subgroup && roster.predecessor.is_none() {
                node.open_subgroup(roster.clone());
            }
            let infos = roster.members.iter().map(|member| node.info(member.node));
            infos.collect::<Option<Vec<_>>>().expect("a node knows the members of its groups")
        });
        let mut addresses = Vec::new();
        for (member, info) in roster.members.iter().zip(&infos) {
            addresses
                .extend(member.ranks.iter().map(|&rank| (rank, self.dialler.address_of(info))));
        }
        addresses.sort_unstable();
        let addresses = addresses.into_iter().map(|(_, address)| address).collect();
        let (secret, sockets) = (self.dialler.secret.clone(), self.registry.sockets.clone());
        let connector =
            Arc::new(Connector::new(roster.id, addresses, secret, self.encrypts, sockets));
        self.registry.add(&self.driver, health, &connector);
        Registration { membership: self.clone(), group: roster.id, infos, connector }
    }

    /// Returns once the others have what this process has published and sent, so that it may exit.
    pub fn leave(&self) {
        if self.has_left.swap(true, Relaxed) {
            return;
        }
        self.driver.with(Node::leave);
        if self.hosted.is_some() {
            // It ends with this process, and the others would take that for a death.
            self.driver.wait_for(10 * FAREWELL, |node| node.has_told_orchestrator().then_some(()));
        }
        self.driver.wait_for(FAREWELL, |node| node.has_left().then_some(()));
        // Only a receiver that is stopped, or behind a slow link, makes this wait.
        let mut clock = AwakeClock::start(FAREWELL);
        loop {
            let waited = clock.elapsed();
            if waited > self.call_timeout || !self.registry.sockets.is_delivering(waited < FAREWELL)
            {
                return;
            }
            std::thread::sleep((waited / 8).clamp(Duration::from_millis(1), POLL_PERIOD));
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
        self.driver.stop();
    }
}

/// One group's hold on the node. The process takes no more part in the group once it is dropped.
pub(crate) struct Registration {
    pub membership: Arc<Membership>,
    group: GroupId,
    /// Of each member.
    pub infos: Vec<Arc<NodeInfo>>,
    pub connector: Arc<Connector>,
}

impl Registration {
    /// Says whether this node has mapped its host's memory, and hears the same of every member.
    pub fn start(&self, has_mapped: bool) -> Result<Vec<bool>> {
        self.request(|node| node.report_mapped(self.group, has_mapped), Node::start_of)
    }

    /// Returns the group that takes the place of this one, if this node is in it.
    pub fn elect_successor(&self, candidacy: Candidacy) -> Result<Arc<Roster>> {
        self.request(|node| node.stand(self.group, candidacy), Node::successor_of)
    }

    /// The node bounds the wait.
    fn request<T>(
        &self,
        ask: impl FnOnce(&mut Node),
        outcome: impl Fn(&Node, GroupId) -> Option<Result<T>>,
    ) -> Result<T> {
        let driver = &self.membership.driver;
        driver.with(ask);
        driver.wake();
        loop {
            if let Some(outcome) = driver.wait_for(FAREWELL, |node| outcome(node, self.group)) {
                return outcome;
            } else if self.membership.has_left.load(Relaxed) {
                // Another thread has made the process exit.
                return Err(CollectiveError::Excluded);
            }
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.membership.registry.remove(self.group);
        self.membership.driver.with(|node| node.close(self.group));
    }
}
