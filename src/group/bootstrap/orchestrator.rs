//! The meeting point: introduces a group's processes to each other, then relays their notices.
//! No data passes through it.

use std::collections::HashMap;
use std::net::{Shutdown, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::coordinator::{CoordinatorState, REFUSAL_PERIOD};
use super::meeting::{ClientId, Meeting, Replies};
use super::protocol::{Greeting, JoinRequest, ProcessId, ToNode, ToOrchestrator};
use crate::config::CollectiveConfig;
use crate::error::{CollectiveError, Result};
use crate::global::acceptor::{Acceptor, listening_ip};
use crate::global::handshake;
use crate::global::install_fork_handlers;
use crate::global::secret::Secret;
use crate::global::stream::{SecureStream, Writer};
use crate::health::{Activity, GRACE, Notice};

/// How long ranks get to say what they are doing.
const INQUIRY: Duration = Duration::from_secs(2);

/// A running orchestrator. It serves any number of jobs that know its secret, and stops once it
/// has been dropped and their last process has gone.
///
/// By default rank 0 runs one, so most programs never need this type.
#[derive(Clone)]
pub struct Orchestrator(Arc<Shared>);

#[derive(Default)]
struct Shared {
    acceptor: OnceLock<Acceptor>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    clients: ClientId,
    writers: HashMap<ClientId, Writer>,
    /// Each client's answer to the last inquiry.
    activities: HashMap<ClientId, Vec<Activity>>,
    coordinator: CoordinatorState,
}

/// Runs an orchestrator on `address` with [`Secret::from_env`], until the process ends.
pub fn start_global_orchestrator(address: impl ToSocketAddrs + fmt::Display) -> Result<()> {
    let _orchestrator = Orchestrator::start(address, Secret::from_env()?)?;
    loop {
        std::thread::park();
    }
}

impl Orchestrator {
    /// Starts listening on `address`, in the background. Port 0 takes any free port.
    ///
    /// This installs the [fork handlers](crate::CollectiveConfig::with_process_hooks), unless
    /// `BURN_CCL_HOOKS` is `off`.
    pub fn start(address: impl ToSocketAddrs + fmt::Display, secret: Secret) -> Result<Self> {
        if CollectiveConfig::default().installs_hooks()? {
            install_fork_handlers();
        }
        Self::listen(address, secret)
    }

    pub(crate) fn listen(
        address: impl ToSocketAddrs + fmt::Display,
        secret: Secret,
    ) -> Result<Self> {
        let public = |it: SocketAddr| {
            SocketAddr::new(listening_ip(&address.to_string(), it.ip()), it.port())
        };
        address
            .to_socket_addrs()
            .and_then(|all| TcpListener::bind(&*Vec::from_iter(all.map(public))))
            .and_then(|listener| Self::on(listener, secret, None))
            .map_err(|error| CollectiveError::system(format!("listen on {address}"), error))
    }

    pub(super) fn on(
        listener: TcpListener,
        secret: Secret,
        only_job: Option<String>,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        shared.state.lock().coordinator.only_job = only_job;
        let weak = Arc::downgrade(&shared);
        let acceptor =
            Acceptor::start(listener, secret, move |mut stream: SecureStream, request| {
                // A client that is dropped here dials again.
                let _ = Weak::upgrade(&weak).map(|shared| match request {
                    Greeting::Join(request) => shared.serve(stream, *request),
                    Greeting::Status => stream.writer.send(&shared.status()),
                });
            })?;
        let _ = shared.acceptor.set(acceptor);
        Ok(Self(shared))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.0.acceptor.get().expect("set on start").address()
    }

    /// The `BURN_CCL_RANK` of the first process to leave its group, fail or die. When ranks fail
    /// one after another, this is the one that the others followed.
    pub fn first_to_stop(&self) -> Option<usize> {
        self.0.state.lock().coordinator.first_to_stop
    }

    /// How many processes with this `BURN_CCL_RANK` have got into a group. It tells a launcher
    /// whether one that it has restarted is still waiting.
    pub fn admissions(&self, rank: usize) -> u64 {
        self.0.state.lock().coordinator.admissions.get(&rank).copied().unwrap_or(0)
    }

    /// Whether the job has re-formed without this `BURN_CCL_RANK`, and not taken it in again.
    pub fn is_left_out(&self, rank: usize) -> bool {
        self.0.state.lock().coordinator.left_out.contains(&rank)
    }

    /// Returns once all who came to a failed meeting have been told, so that this process may exit.
    pub(super) fn finish_refusing(&self, expect_latecomers: bool) {
        let is_expecting = |state: &mut State| {
            expect_latecomers
                && state.coordinator.meetings().any(|it| it.has_failed() && it.is_open())
        };
        self.0.changed.wait_while_for(&mut self.0.state.lock(), is_expecting, REFUSAL_PERIOD);
    }
}

impl Shared {
    fn serve(
        &self,
        SecureStream { mut reader, mut writer }: SecureStream,
        request: JoinRequest,
    ) -> io::Result<()> {
        handshake::limit_silence(writer.socket())?;
        writer.send(&ToNode::Queued(ProcessId::own().map_err(io::Error::other)?))?;
        let mut state = self.state.lock();
        let client = state.clients;
        state.clients += 1;
        state.writers.insert(client, writer);
        let mut replies = state.coordinator.join(client, request);

        let cause = loop {
            state.deliver(replies);
            self.changed.notify_all();
            replies = match MutexGuard::unlocked(&mut state, || reader.receive()) {
                Ok(ToOrchestrator::WhatTime) => vec![(client, ToNode::Time(SystemTime::now()))],
                Ok(ToOrchestrator::Notice(Notice::Activities(activities))) => {
                    state.activities.insert(client, activities);
                    Vec::new()
                }
                Ok(message) => state.coordinator.receive(client, message),
                Err(error) => break error,
            };
        };
        // Closing tells a node that leaves that its last notices have been passed on.
        let _ =
            state.writers.remove(&client).map(|writer| writer.socket().shutdown(Shutdown::Both));
        state.activities.remove(&client);
        let is_death =
            |reply: &(ClientId, ToNode)| matches!(reply.1, ToNode::Notice(Notice::Fault { .. }));
        let (deaths, replies): (Replies, _) =
            state.coordinator.disconnect(client, cause.to_string()).into_iter().partition(is_death);
        state.deliver(replies);
        if !deaths.is_empty() {
            MutexGuard::unlocked(&mut state, || std::thread::sleep(GRACE));
            state.deliver(deaths);
        }
        Ok(())
    }

    /// Asks every rank what it is doing, and describes each group.
    fn status(&self) -> String {
        let mut state = self.state.lock();
        state.activities.clear();
        let inquiries = Vec::from_iter(state.coordinator.meetings().flat_map(Meeting::inquire));
        let asked = Vec::from_iter(inquiries.iter().map(|inquiry| inquiry.0));
        state.deliver(inquiries);
        let is_awaited = |state: &mut State| {
            asked
                .iter()
                .any(|it| state.writers.contains_key(it) && !state.activities.contains_key(it))
        };
        self.changed.wait_while_for(&mut state, is_awaited, INQUIRY);
        let groups = state.coordinator.meetings().filter(|it| !it.has_no_clients());
        match Vec::from_iter(groups.map(|it| it.describe(&state.activities))) {
            groups if groups.is_empty() => "no group meets here\n".into(),
            groups => groups.join("\n"),
        }
    }
}

impl State {
    fn deliver(&mut self, replies: Replies) {
        for (client, message) in replies {
            if let Some(writer) = self.writers.get_mut(&client)
                && writer.send(&message).is_err_and(|error| error.kind() == io::ErrorKind::TimedOut)
            {
                // Its own thread then sees the end, and reports the loss.
                let _ = writer.socket().shutdown(Shutdown::Both);
            }
        }
    }
}
