//! Runs one [`Machine`]: a thread feeds it with events and time, and carries out its actions.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use polling::{Events, PollMode, Poller};

use super::connection::Connection;
use crate::global::acceptor::spawn;
use crate::global::greeting::{Whereabouts, persist};
use crate::global::handshake::{HandshakeError, is_exhaustion};
use crate::global::secret::Secret;
use crate::group::protocol::{
    Action, Closure, ConnectionId, Event, Limits, Machine, NodeInfo, Time,
};
use crate::health::AwakeClock;
use crate::local::{has_exited, is_exiting};

/// No machine sleeps for longer.
const LONGEST_SLEEP: Duration = Duration::from_millis(600);
/// Between two attempts to send a backlog.
const RETRY_PERIOD: Duration = Duration::from_millis(10);
const CHECK_PERIOD: Duration = Duration::from_millis(500);

/// What a machine needs in order to call other nodes.
pub struct Dialler {
    pub secret: Secret,
    /// As this process reaches it.
    pub meeting_point: SocketAddr,
}

impl Dialler {
    pub fn address_of(&self, node: &NodeInfo) -> SocketAddr {
        let mut address = node.address;
        // Whoever reached the meeting point over loopback is on its host.
        if address.ip().is_loopback() && !self.meeting_point.ip().is_loopback() {
            address.set_ip(self.meeting_point.ip());
        }
        address
    }
}

pub struct Driver<M> {
    state: Mutex<State<M>>,
    changed: Condvar,
    poller: Poller,
    dialler: Option<Arc<Dialler>>,
    is_stopped: AtomicBool,
    this: Weak<Self>,
}

struct State<M> {
    machine: M,
    clock: AwakeClock,
    connections: HashMap<ConnectionId, Connection>,
    next_id: ConnectionId,
    /// Those that have something to send.
    unflushed: BTreeSet<ConnectionId>,
    /// Those that could not be written to at the last check.
    unwritable: BTreeSet<ConnectionId>,
    last_check: Time,
}

impl<M: Machine + Send + 'static> Driver<M> {
    pub fn new(machine: M, dialler: Option<Arc<Dialler>>) -> io::Result<Arc<Self>> {
        let (connections, unflushed, unwritable) = Default::default();
        let state = Mutex::new(State {
            machine,
            clock: AwakeClock::start(LONGEST_SLEEP),
            connections,
            next_id: 0,
            unflushed,
            unwritable,
            last_check: Time::ZERO,
        });
        let (poller, changed, is_stopped) =
            (Poller::new()?, Condvar::new(), AtomicBool::new(false));
        Ok(Arc::new_cyclic(|this| Self {
            state,
            changed,
            poller,
            dialler,
            is_stopped,
            this: this.clone(),
        }))
    }

    /// `after_turn` runs on the driver's thread with no lock held, and says how soon to run it again.
    pub fn start(
        self: &Arc<Self>,
        name: &str,
        mut after_turn: impl FnMut(&Self) -> Duration + Send + 'static,
    ) -> io::Result<()> {
        let this = self.clone();
        let run = move || {
            let mut events = Events::new();
            while !this.is_stopped.load(Ordering::Acquire) {
                let pause = this.turn(&events).min(after_turn(&this));
                events.clear();
                let _ = this.poller.wait(&mut events, Some(pause));
            }
        };
        spawn(name, run).map(drop)
    }

    /// Closes all connections in order, which tells the other sides that this party is no more.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        self.is_stopped.store(true, Ordering::Release);
        for id in Vec::from_iter(state.connections.keys().copied()) {
            self.remove(&mut state, id);
        }
        self.wake();
    }

    /// Hands a connection to the machine, with the event that `announce` makes, if any. Connections
    /// are numbered from 0.
    pub fn add(
        &self,
        connection: Connection,
        announce: impl FnOnce(ConnectionId) -> Option<Event>,
    ) -> io::Result<()> {
        let state = &mut *self.state.lock();
        if self.is_stopped.load(Ordering::Acquire) {
            return Ok(());
        }
        let (id, socket) = (state.next_id, connection.inbound_socket());
        let interest = polling::Event::readable(id as usize);
        // SAFETY: `remove` deletes the socket from the poller before it is closed.
        unsafe { self.poller.add_with_mode(socket, interest, PollMode::Level)? };
        state.next_id += 1;
        state.connections.insert(id, connection);
        self.act(state, |machine| announce(id).map(|event| machine.handle(event)));
        self.wake();
        Ok(())
    }

    /// Sends what follows from `act` before it returns, as far as the sockets take it.
    pub fn with<T>(&self, act: impl FnOnce(&mut M) -> T) -> T {
        self.act(&mut self.state.lock(), act)
    }

    /// Has the machine do what is due, soon.
    pub fn wake(&self) {
        let _ = self.poller.notify();
    }

    /// Waits for up to `limit` until `outcome` has one.
    pub fn wait_for<T>(&self, limit: Duration, outcome: impl Fn(&M) -> Option<T>) -> Option<T> {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| outcome(&state.machine).is_none(), limit);
        outcome(&state.machine)
    }

    fn act<T>(&self, state: &mut State<M>, act: impl FnOnce(&mut M) -> T) -> T {
        state.tell_time();
        let result = act(&mut state.machine);
        self.carry_out_actions(state);
        result
    }

    /// Returns how soon the next turn is due.
    fn turn(&self, ready: &Events) -> Duration {
        let state = &mut *self.state.lock();
        let now = state.tell_time();
        for event in ready.iter() {
            self.read(state, event.key as ConnectionId);
        }
        if now - state.last_check >= CHECK_PERIOD {
            state.last_check = now;
            self.check_connections(state);
        }
        let pause = state.machine.advance();
        self.carry_out_actions(state);
        self.changed.notify_all();
        if state.unflushed.is_empty() { pause } else { RETRY_PERIOD }
    }

    fn read(&self, state: &mut State<M>, id: ConnectionId) {
        let Some(connection) = state.connections.get_mut(&id) else { return };
        let mut messages = Vec::new();
        let outcome = connection.receive(&mut messages);
        messages.into_iter().for_each(|message| state.machine.handle(Event::Received(id, message)));
        match outcome {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                self.remove(state, id);
                state.machine.handle(Event::Closed(id, Closure::Ended));
            }
            Err(error) => self.break_off(state, id, error.to_string()),
        }
    }

    fn check_connections(&self, state: &mut State<M>) {
        let (were_unwritable, mut failures) = (std::mem::take(&mut state.unwritable), Vec::new());
        for (&id, connection) in &state.connections {
            match (connection.check(), connection.write_error()) {
                (Err(error), _) => failures.push((id, error.to_string())),
                // The other direction has had time to end in order, which would have proved more.
                (_, Some(error)) if were_unwritable.contains(&id) => {
                    failures.push((id, error.to_string()))
                }
                (_, Some(_)) => _ = state.unwritable.insert(id),
                (Ok(()), None) => {}
            }
        }
        failures.into_iter().for_each(|(id, cause)| self.break_off(state, id, cause));
    }

    fn break_off(&self, state: &mut State<M>, id: ConnectionId, cause: String) {
        let Some(connection) = self.remove(state, id) else { return };
        let closure = if connection.pid.is_some_and(is_exiting) {
            Closure::Ended
        } else {
            Closure::Broken(cause)
        };
        connection.reset();
        state.machine.handle(Event::Closed(id, closure));
    }

    fn remove(&self, state: &mut State<M>, id: ConnectionId) -> Option<Connection> {
        let connection = state.connections.remove(&id)?;
        let _ = self.poller.delete(connection.inbound_socket());
        Some(connection)
    }

    fn carry_out_actions(&self, state: &mut State<M>) {
        for action in state.machine.take_actions() {
            match action {
                Action::Send(id, message) => {
                    if let Some(connection) = state.connections.get_mut(&id) {
                        connection.queue(&message);
                        state.unflushed.insert(id);
                    }
                }
                Action::Flush => state.flush(),
                Action::Reset(id) => _ = self.remove(state, id).map(Connection::reset),
                Action::Dial(node) => self.start_dialling(state, node),
            }
        }
        state.flush();
    }

    fn start_dialling(&self, state: &mut State<M>, node: Arc<NodeInfo>) {
        let (Some(this), Some(dialler), id) = (self.this.upgrade(), self.dialler.clone(), node.id)
        else {
            return;
        };
        let dial = move || {
            if let Err(closure) = this.dial(&dialler, &node) {
                this.with(|machine| machine.handle(Event::DialFailed(id, closure)));
                this.wake();
            }
        };
        if let Err(error) = spawn("burn-ccl dialler", dial) {
            state.machine.handle(Event::DialFailed(id, Closure::Broken(error.to_string())));
        }
    }

    fn dial(&self, dialler: &Dialler, node: &NodeInfo) -> Result<(), Closure> {
        let pid = Whereabouts { host_id: node.host_id.clone(), pid: node.process.pid }.local_pid();
        let is_wanted = || !self.is_stopped.load(Ordering::Acquire);
        let attempt = || Connection::dial(dialler.address_of(node), &dialler.secret, &is_wanted);
        let connection = loop {
            match persist(attempt) {
                // That is no reason to blame the node, which meanwhile counts as silent.
                Err(HandshakeError::Io(error)) if is_exhaustion(&error) && is_wanted() => {
                    std::thread::sleep(CHECK_PERIOD);
                }
                outcome => break outcome,
            }
        };
        let announce = |id| Some(Event::Dialled(id, node.id));
        connection.and_then(|it| Ok(self.add(it, announce)?)).map_err(|error| {
            if pid.is_some_and(has_exited) {
                Closure::Ended
            } else {
                Closure::Broken(error.to_string())
            }
        })
    }
}

impl<M: Machine> State<M> {
    fn tell_time(&mut self) -> Time {
        let now = self.clock.elapsed();
        self.machine.set_time(now);
        if self.clock.take_longest_stop() >= Limits::SHORTEST_ANSWER {
            self.machine.handle(Event::Resumed);
        }
        now
    }

    fn flush(&mut self) {
        self.unflushed.retain(|id| self.connections.get_mut(id).is_some_and(|it| !it.flush()));
    }
}
