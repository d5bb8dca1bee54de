//! One party's control connections within a job, and the facts that spread over them.
//!
//! A fact is passed on over every connection, and a new connection begins with the facts so far. So
//! whoever hears from a node has already heard all lasting facts that the node knew.
//!
//! While the orchestrator answers, its connections are enough. Others open as they are needed, and
//! all groups of the job share them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::machine::{Action, Closure, ConnectionId, Event, Time};
use super::roster::{GroupId, NodeId, NodeInfo};
use super::wire::{Applicant, Broadcast, Ending, Fact, Message};

/// A node that is being watched is pinged after this much quiet.
const PING_PERIOD: Duration = Duration::from_secs(1);
const REDIAL_PERIOD: Duration = Duration::from_secs(1);
/// How long the news of a group is kept for connections that are yet to open. A node that misses it
/// asks the node that it waits for.
const RETENTION: Duration = Duration::from_secs(30);
/// The most messages that wait for a connection. Their senders repeat them.
const MOST_UNSENT: usize = 16;

/// What the mesh has for its owner. The owner's own broadcasts, and messages to itself, come too.
pub enum News {
    Fact(Arc<Broadcast>),
    Message(NodeId, Message),
    /// The last connection to this node has broken, for this cause.
    Broken(NodeId, String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    Answers,
    /// An answer has been due for this long.
    Silent(Duration),
    Unreachable(String),
    Ended,
}

impl Reach {
    pub fn is_silent_for(&self, limit: Duration) -> bool {
        match self {
            Self::Answers => false,
            Self::Silent(silence) => *silence >= limit,
            Self::Unreachable(_) | Self::Ended => true,
        }
    }
}

struct Connection {
    /// `None` until the caller has said who it is.
    peer: Option<NodeId>,
    /// Whether the peer has spoken. Until then another process may have its port.
    is_confirmed: bool,
}

#[derive(Default)]
struct Peer {
    info: Option<Arc<NodeInfo>>,
    ending: Option<Ending>,
    /// The number of its last broadcast that has come.
    last_broadcast: u64,
    /// There are two if both sides dialled at once.
    connections: Vec<ConnectionId>,
    is_dialling: bool,
    unsent: VecDeque<Message>,
    failure: Option<(Time, String)>,
    heard: Time,
    asked: Option<Time>,
    last_pong: u64,
}

pub struct Mesh {
    pub own: NodeId,
    pub now: Time,
    pub actions: Vec<Action>,
    pub news: VecDeque<News>,
    /// `None` until this node has been let in, and once it leaves.
    job: Option<GroupId>,
    connections: BTreeMap<ConnectionId, Connection>,
    peers: BTreeMap<NodeId, Peer>,
    /// In the order of arrival, each with the time at which it may be forgotten.
    log: Vec<(Time, Arc<Broadcast>)>,
    pruned: Time,
    pings: u64,
    /// Set after a stop, until the orchestrator has answered the ping of this number. Meanwhile a
    /// process may have left this one out, gone on and finished, with no way to say so.
    catching_up: Option<u64>,
}

impl Mesh {
    pub fn new(own: NodeId, now: Time) -> Self {
        let (actions, news, connections, peers, log) = Default::default();
        let (job, catching_up) = (None, None);
        Self {
            own,
            now,
            actions,
            news,
            job,
            connections,
            peers,
            log,
            pruned: now,
            pings: 0,
            catching_up,
        }
    }

    pub fn enter(&mut self, job: GroupId) {
        self.job = Some(job);
    }

    /// Refuses all further connections.
    pub fn shut(&mut self) {
        self.job = None;
    }

    /// For when all facts so far are known to every node that could connect.
    pub fn forget_log(&mut self) {
        self.log.clear();
    }

    /// After this long without an answer, the next node in line takes over, though this one may be
    /// alive. A large job has more to relay.
    pub fn patience(&self) -> Duration {
        Duration::from_secs(1) + Duration::from_millis(10) * self.peers.len() as u32
    }

    /// Those to which there is a connection.
    pub fn neighbours(&self) -> BTreeSet<NodeId> {
        self.connections.values().filter_map(|connection| connection.peer).collect()
    }

    pub fn info(&self, node: NodeId) -> Option<&Arc<NodeInfo>> {
        self.peers.get(&node)?.info.as_ref()
    }

    pub fn infos(&self) -> impl Iterator<Item = &Arc<NodeInfo>> {
        self.peers.values().filter_map(|peer| peer.info.as_ref())
    }

    pub fn ending(&self, node: NodeId) -> Option<Ending> {
        self.peers.get(&node)?.ending
    }

    /// Whether a connection would show if `node` died or were cut off.
    pub fn is_connected(&self, node: NodeId) -> bool {
        let connections = self.peers.get(&node).map_or(&[][..], |peer| &peer.connections);
        connections.iter().any(|id| self.connections[id].is_confirmed)
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    fn peer(&mut self, node: NodeId) -> &mut Peer {
        self.peers.entry(node).or_default()
    }
}

/// Sending.
impl Mesh {
    pub fn broadcast(&mut self, fact: Fact) {
        let (origin, number) = (self.own, self.peer(self.own).last_broadcast + 1);
        self.take_in(Arc::new(Broadcast { origin, number, fact }), None);
    }

    /// Dials if need be. The message is lost if that fails.
    pub fn send(&mut self, to: NodeId, message: Message) {
        if to == self.own {
            return self.news.push_back(News::Message(to, message));
        }
        self.connect(to);
        let peer = self.peer(to);
        if let Some(&connection) = peer.connections.first() {
            self.actions.push(Action::Send(connection, message));
        } else if peer.is_dialling {
            peer.unsent.drain(..peer.unsent.len().saturating_sub(MOST_UNSENT));
            peer.unsent.push_back(message);
        }
    }

    /// Returns the number for [`has_answered`](Self::has_answered).
    pub fn ping(&mut self, node: NodeId) -> u64 {
        let now = self.now;
        self.pings += 1;
        self.peer(node).asked.get_or_insert(now);
        self.send(node, Message::Ping(self.pings));
        self.pings
    }

    /// If so, `node` has passed on all that came before the ping, and all that it knew has come here.
    pub fn has_answered(&self, node: NodeId, ping: u64) -> bool {
        self.peers.get(&node).is_some_and(|peer| peer.last_pong >= ping)
    }
}

/// Finding out who is there.
impl Mesh {
    /// Dials `node`, unless there is a connection or the last attempt has only just failed.
    pub fn connect(&mut self, node: NodeId) {
        let (now, is_own) = (self.now, node == self.own);
        let peer = self.peer(node);
        let failed_for = peer.failure.as_ref().map(|(at, _)| now - *at);
        let is_due = failed_for.is_none_or(|time| time >= REDIAL_PERIOD);
        let is_needless = is_own || peer.ending.is_some() || !peer.connections.is_empty();
        let Some(info) = peer.info.clone().filter(|_| is_due && !is_needless && !peer.is_dialling)
        else {
            return;
        };
        if failed_for.is_some_and(|time| time > 3 * REDIAL_PERIOD) {
            // Nobody has asked for a while, so the old failure says nothing.
            (peer.failure, peer.asked) = (None, None);
        }
        peer.is_dialling = true;
        peer.asked.get_or_insert(now);
        self.actions.push(Action::Dial(info));
    }

    /// Keeps in touch with `node` for as long as this is called.
    pub fn probe(&mut self, node: NodeId) -> Reach {
        if node == self.own {
            return Reach::Answers;
        }
        self.connect(node);
        let now = self.now;
        let peer = self.peer(node);
        if peer.ending.is_some() {
            return Reach::Ended;
        } else if let Some((_, cause)) = &peer.failure {
            return Reach::Unreachable(cause.clone());
        } else if let Some(asked) = peer.asked {
            return Reach::Silent(now - asked);
        } else if now - peer.heard < PING_PERIOD && !peer.connections.is_empty() {
            return Reach::Answers;
        }
        self.ping(node);
        Reach::Silent(Duration::ZERO)
    }

    /// The first of `nodes` that answers, or may yet. It is this node if no earlier one is left.
    pub fn leader(&mut self, nodes: impl IntoIterator<Item = NodeId>) -> NodeId {
        let (own, patience) = (self.own, self.patience());
        nodes.into_iter().find(|&node| !self.probe(node).is_silent_for(patience)).unwrap_or(own)
    }
}

/// Events.
impl Mesh {
    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Accepted(id) => {
                self.connections.insert(id, Connection { peer: None, is_confirmed: false });
            }
            Event::Dialled(id, node) => {
                self.peer(node).is_dialling = false;
                let Some(job) = self.job else { return self.actions.push(Action::Reset(id)) };
                self.actions
                    .push(Action::Send(id, Message::Hello { job, from: self.own, to: node }));
                self.open(id, node, false);
            }
            Event::DialFailed(node, closure) => {
                self.peer(node).is_dialling = false;
                let is_behind =
                    self.catching_up.is_some_and(|it| !self.has_answered(NodeId::ORCHESTRATOR, it));
                match closure {
                    Closure::Ended if is_behind => {
                        _ = self.record_failure(node, "it has ended".into())
                    }
                    Closure::Ended => self.record_end(node, Ending::Vanished),
                    Closure::Broken(cause) => _ = self.record_failure(node, cause),
                }
            }
            Event::Received(id, message) => self.receive(id, message),
            Event::Closed(id, closure) => self.close(id, closure),
            Event::Resumed => self.catching_up = Some(self.ping(NodeId::ORCHESTRATOR)),
        }
    }

    /// Takes over a connection whose other side is known to be `node`.
    pub fn attach(&mut self, id: ConnectionId, node: NodeId) {
        self.open(id, node, true);
        self.note_heard(node);
    }

    fn open(&mut self, id: ConnectionId, node: NodeId, is_confirmed: bool) {
        self.connections.insert(id, Connection { peer: Some(node), is_confirmed });
        let peer = self.peer(node);
        peer.connections.push(id);
        let unsent = std::mem::take(&mut peer.unsent);
        let facts = self.log.iter().map(|(_, broadcast)| Message::Broadcast(broadcast.clone()));
        self.actions.extend(facts.chain(unsent).map(|message| Action::Send(id, message)));
    }

    fn receive(&mut self, id: ConnectionId, message: Message) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let Some(node) = connection.peer else { return self.greet(id, message) };
        connection.is_confirmed = true;
        self.note_heard(node);
        match message {
            Message::Ping(number) => {
                self.actions.extend([Action::Flush, Action::Send(id, Message::Pong(number))]);
            }
            Message::Pong(number) => {
                let peer = self.peer(node);
                peer.last_pong = peer.last_pong.max(number);
            }
            Message::Broadcast(broadcast) => self.take_in(broadcast, Some(id)),
            message => self.news.push_back(News::Message(node, message)),
        }
    }

    fn greet(&mut self, id: ConnectionId, message: Message) {
        match message {
            Message::Hello { job, from, to } if Some(job) == self.job && to == self.own => {
                self.attach(id, from);
                self.actions.push(Action::Send(id, Message::Pong(0)));
            }
            _ => {
                self.connections.remove(&id);
                self.actions.push(Action::Reset(id));
            }
        }
    }

    fn note_heard(&mut self, node: NodeId) {
        let now = self.now;
        let peer = self.peer(node);
        (peer.heard, peer.asked, peer.failure) = (now, None, None);
    }

    fn take_in(&mut self, broadcast: Arc<Broadcast>, source: Option<ConnectionId>) {
        let origin = self.peer(broadcast.origin);
        if broadcast.number <= origin.last_broadcast {
            return;
        }
        origin.last_broadcast = broadcast.number;
        match &broadcast.fact {
            Fact::Applied(Applicant { info, .. }) => self.peer(info.id).info = Some(info.clone()),
            Fact::Ended(node, ending) => {
                let peer = self.peer(*node);
                peer.ending = peer.ending.max(Some(*ending));
            }
            _ => {}
        }
        let others = self.connections.iter().filter(|(id, connection)| {
            Some(**id) != source && connection.peer.is_some_and(|peer| peer != broadcast.origin)
        });
        let copies = others.map(|(&id, _)| Action::Send(id, Message::Broadcast(broadcast.clone())));
        self.actions.extend(copies);
        self.remember(&broadcast);
        self.news.push_back(News::Fact(broadcast));
    }

    fn remember(&mut self, broadcast: &Arc<Broadcast>) {
        let until = match &broadcast.fact {
            Fact::Applied(_) | Fact::Formed(..) | Fact::Ended(..) => Time::MAX,
            Fact::Notice(_, notice) if notice.is_repeated() => return,
            Fact::Inquiry => return,
            _ => self.now + RETENTION,
        };
        self.log.push((until, broadcast.clone()));
        if self.now - self.pruned > RETENTION / 4 {
            self.pruned = self.now;
            self.log.retain(|(until, _)| *until > self.now);
        }
    }

    fn close(&mut self, id: ConnectionId, closure: Closure) {
        let Some(Connection { peer: Some(node), is_confirmed }) = self.connections.remove(&id)
        else {
            return;
        };
        self.peer(node).connections.retain(|&other| other != id);
        match closure {
            Closure::Ended if is_confirmed => self.record_end(node, Ending::Died),
            Closure::Ended => _ = self.record_failure(node, "it hung up".into()),
            Closure::Broken(cause) => {
                if self.record_failure(node, cause.clone()) && is_confirmed {
                    self.news.push_back(News::Broken(node, cause));
                    if node != NodeId::ORCHESTRATOR {
                        self.broadcast(Fact::Suspect(node));
                    }
                }
            }
        }
    }

    pub fn record_end(&mut self, node: NodeId, ending: Ending) {
        if node == NodeId::ORCHESTRATOR {
            // Each node goes by its own connection, since that has all that was sent before the end.
            self.peer(node).ending = Some(ending);
        } else if self.ending(node) < Some(ending) {
            self.broadcast(Fact::Ended(node, ending));
        }
    }

    /// Returns whether `node` may be alive, and is now out of reach.
    fn record_failure(&mut self, node: NodeId, cause: String) -> bool {
        let (now, is_connected) = (self.now, self.is_connected(node));
        let peer = self.peer(node);
        let is_out_of_reach = !is_connected && peer.ending.is_none();
        if is_out_of_reach {
            peer.unsent.clear();
            peer.failure = Some((now, cause));
        }
        is_out_of_reach
    }
}
