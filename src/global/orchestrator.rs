//! The meeting point: introduces a group's processes to each other, then relays their notices.
//! No data passes through it.

use std::collections::HashMap;
use std::net::{Shutdown, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{fmt, io};

use parking_lot::{Condvar, Mutex};

use super::acceptor::Acceptor;
use super::handshake;
use super::meeting::{Caller, Meeting, Replies};
use super::protocol::{Application, ProcessId, ToNode, ToOrchestrator};
use super::secret::Secret;
use super::wire::{Wire, Writer};
use crate::error::{CollectiveError, Result};
use crate::health::{GRACE, Notice};

/// How long a meeting that failed keeps telling latecomers why.
const MOURNING: Duration = Duration::from_secs(3);

/// A running orchestrator. It serves any number of jobs that know its secret, and stops once it
/// has been dropped and their last process has gone.
///
/// By default rank 0 runs one, so most programs never need this type.
#[derive(Clone)]
pub struct Orchestrator(Arc<Shared>);

pub(super) struct Shared {
    acceptor: OnceLock<Acceptor>,
    /// Set inside a rank, which serves its own job only.
    only_job: Option<String>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    callers: Caller,
    writers: HashMap<Caller, Writer>,
    /// Each under the number of its first caller, with its job and its last event.
    meetings: HashMap<Caller, (String, Meeting, Instant)>,
    first_to_stop: Option<usize>,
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
    pub fn start(address: impl ToSocketAddrs + fmt::Display, secret: Secret) -> Result<Self> {
        TcpListener::bind(&address)
            .and_then(|listener| Self::on(listener, secret, None))
            .map_err(|error| CollectiveError::system(format!("listen on {address}"), error))
    }

    pub(super) fn on(
        listener: TcpListener,
        secret: Secret,
        only_job: Option<String>,
    ) -> io::Result<Self> {
        let (state, changed) = Default::default();
        let shared = Arc::new(Shared { acceptor: OnceLock::new(), only_job, state, changed });
        let weak = Arc::downgrade(&shared);
        let acceptor = Acceptor::start(listener, secret, move |wire, application| {
            // A caller that is dropped here calls again.
            let _ = Weak::upgrade(&weak).map(|shared| shared.serve(wire, application));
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
        self.0.state.lock().first_to_stop
    }

    /// Returns once all who came to a failed meeting have been told, so that this process may exit.
    pub(super) fn finish_refusing(&self, expect_latecomers: bool) {
        let is_expecting = |state: &mut State| {
            expect_latecomers
                && state
                    .meetings
                    .values()
                    .any(|(_, meeting, _)| meeting.has_failed() && meeting.is_open())
        };
        self.0.changed.wait_while_for(&mut self.0.state.lock(), is_expecting, MOURNING);
    }
}

impl Shared {
    fn serve(
        &self,
        Wire { mut reader, mut writer }: Wire,
        application: Application,
    ) -> io::Result<()> {
        handshake::limit_silence(writer.socket())?;
        writer.send(&ToNode::Queued(ProcessId::own().map_err(io::Error::other)?))?;
        let mut state = self.state.lock();
        let key = match self.find_meeting(&mut state, &application) {
            Ok(key) => key,
            Err(error) => return writer.send(&ToNode::Refused(error)),
        };
        let caller = state.callers;
        state.callers += 1;
        state.writers.insert(caller, writer);
        state.step(key, |meeting| meeting.apply(caller, application));
        drop(state);
        self.changed.notify_all();

        let cause = loop {
            match reader.receive() {
                Ok(message) => {
                    let mut state = self.state.lock();
                    if matches!(message, ToOrchestrator::Notice(Notice::Left { .. })) {
                        state.note_stop(key, caller);
                    }
                    state.step(key, |meeting| meeting.hear(caller, message));
                }
                Err(error) => break error,
            }
        };
        let mut state = self.state.lock();
        state.note_stop(key, caller);
        // Closing tells a node that leaves that its last notices have been passed on.
        let _ =
            state.writers.remove(&caller).map(|writer| writer.socket().shutdown(Shutdown::Both));
        let replies = state.meeting(key).hang_up(caller, cause.to_string());
        if matches!(replies[..], [(_, ToNode::Notice(_)), ..]) {
            parking_lot::MutexGuard::unlocked(&mut state, || std::thread::sleep(GRACE));
        }
        state.deliver(replies);
        Ok(())
    }

    fn find_meeting(&self, state: &mut State, application: &Application) -> Result<Caller> {
        if self.only_job.as_ref().is_some_and(|job| *job != application.job) {
            return Err(CollectiveError::Conflict(
                "another job meets at this address; choose another port".into(),
            ));
        }
        state.meetings.retain(|_, (_, meeting, last_event)| {
            !meeting.is_deserted() || meeting.is_open() && last_event.elapsed() < MOURNING
        });
        let of_job = || state.meetings.iter().filter(|(_, (job, ..))| *job == application.job);
        if let Some((&key, _)) = of_job().find(|(_, (_, meeting, _))| meeting.is_open()) {
            return Ok(key);
        }
        if let Some(objection) =
            of_job().find_map(|(_, (_, meeting, _))| meeting.objection(application))
        {
            return Err(objection);
        }
        state
            .meetings
            .insert(state.callers, (application.job.clone(), Meeting::default(), Instant::now()));
        Ok(state.callers)
    }
}

impl State {
    fn meeting(&mut self, key: Caller) -> &mut Meeting {
        let (_, meeting, last_event) =
            self.meetings.get_mut(&key).expect("kept while it has a caller");
        *last_event = Instant::now();
        meeting
    }

    fn note_stop(&mut self, key: Caller, caller: Caller) {
        self.first_to_stop = self.first_to_stop.or(self.meeting(key).node_of(caller));
    }

    fn step(&mut self, key: Caller, event: impl FnOnce(&mut Meeting) -> Replies) {
        let replies = event(self.meeting(key));
        self.deliver(replies);
    }

    fn deliver(&mut self, replies: Replies) {
        for (caller, message) in replies {
            if let Some(writer) = self.writers.get_mut(&caller)
                && writer.send(&message).is_err_and(|error| error.kind() == io::ErrorKind::TimedOut)
            {
                // Its own thread then sees the end, and reports the loss.
                let _ = writer.socket().shutdown(Shutdown::Both);
            }
        }
    }
}
