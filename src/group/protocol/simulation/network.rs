//! Connections as a driver sees them: in order and with any delay, until one side ends or a cut lasts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::group::protocol::machine::{Closure, ConnectionId, Event, Time};
use crate::group::protocol::roster::NodeId;
use crate::group::protocol::wire::Message;

/// As in the real driver.
const SILENCE_LIMIT: Duration = Duration::from_millis(9500);
const CONNECT_LIMIT: Duration = Duration::from_secs(6);

/// A node or the orchestrator.
pub type Party = usize;
pub type Host = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    Drops,
    /// A firewall that answers with resets.
    Refuses,
}

/// One side of a connection. The two have the numbers `2n` and `2n + 1`.
struct Socket {
    owner: Party,
    is_open: bool,
    /// What is on its way here, with the earliest time of arrival.
    inbox: VecDeque<(Time, Packet)>,
}

enum Packet {
    Message(Message),
    End(Closure),
}

struct Dial {
    from: Party,
    to: (Party, NodeId),
    since: Time,
    ready: Time,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Life {
    Running,
    Stopped,
    Over,
}

#[derive(Default)]
pub struct Network {
    /// The host and the state of each party.
    pub parties: Vec<(Host, Life)>,
    sockets: Vec<Socket>,
    /// Those that have something on its way.
    busy: BTreeSet<usize>,
    dials: Vec<Dial>,
    /// Each with the time at which it began.
    cuts: BTreeMap<(Host, Host), (Cut, Time)>,
    ever_cut: BTreeSet<(Host, Host)>,
    pub refusal_proves_death: bool,
}

impl Network {
    fn hosts(&self, a: Party, b: Party) -> (Host, Host) {
        let (a, b) = (self.parties[a].0, self.parties[b].0);
        (a.min(b), a.max(b))
    }

    pub fn cut_between(&self, a: Party, b: Party) -> Option<(Cut, Time)> {
        self.cuts.get(&self.hosts(a, b)).copied()
    }

    pub fn is_beyond_reach(&self, own: Party, other: Party) -> bool {
        self.parties[other].1 == Life::Over || self.cut_between(own, other).is_some()
    }

    pub fn was_ever_cut(&self, a: Party, b: Party) -> bool {
        self.ever_cut.contains(&self.hosts(a, b))
    }

    pub fn cut(&mut self, a: Host, b: Host, cut: Cut, now: Time) {
        if a != b {
            self.cuts.entry((a.min(b), a.max(b))).or_insert((cut, now));
            self.ever_cut.insert((a.min(b), a.max(b)));
        }
    }

    pub fn heal(&mut self, a: Host, b: Host) {
        self.cuts.remove(&(a.min(b), a.max(b)));
    }

    /// Returns the number of the caller's side. The callee's is one more.
    pub fn connect(&mut self, caller: Party, callee: Party) -> ConnectionId {
        let socket = |owner| Socket { owner, is_open: true, inbox: VecDeque::new() };
        self.sockets.extend([socket(caller), socket(callee)]);
        self.sockets.len() as ConnectionId - 2
    }

    /// Who gets what is sent on `id`.
    pub fn receiver(&self, id: ConnectionId) -> Party {
        self.sockets[id as usize ^ 1].owner
    }

    pub fn dial(&mut self, from: Party, to: (Party, NodeId), now: Time, delay: Duration) {
        self.dials.push(Dial { from, to, since: now, ready: now + delay });
    }

    pub fn send(&mut self, id: ConnectionId, message: Message, arrival: Time) {
        self.transmit(id as usize, Packet::Message(message), arrival);
    }

    fn transmit(&mut self, from: usize, packet: Packet, arrival: Time) {
        if self.sockets[from].is_open && self.sockets[from ^ 1].is_open {
            self.sockets[from ^ 1].inbox.push_back((arrival, packet));
            self.busy.insert(from ^ 1);
        }
    }

    pub fn close(&mut self, id: ConnectionId, closure: Closure, arrival: Time) {
        let id = id as usize;
        self.transmit(id, Packet::End(closure), arrival);
        self.sockets[id].is_open = false;
        self.sockets[id].inbox.clear();
        self.busy.remove(&id);
    }

    /// `arrival` gives a time for each of its connections.
    pub fn end(&mut self, party: Party, mut arrival: impl FnMut() -> Time) {
        self.parties[party].1 = Life::Over;
        self.dials.retain(|dial| dial.from != party);
        for id in 0..self.sockets.len() {
            if self.sockets[id].owner == party {
                self.close(id as ConnectionId, Closure::Ended, arrival());
            }
        }
    }

    /// When something may next arrive, unless a cut or a stop holds it up.
    pub fn next_arrival(&self, now: Time) -> Option<Time> {
        let packets = self.busy.iter().map(|&id| self.sockets[id].inbox[0].0);
        packets.chain(self.dials.iter().map(|dial| dial.ready)).filter(|&at| at > now).min()
    }

    /// All that happens by `now`.
    pub fn events(&mut self, now: Time) -> Vec<(Party, Event)> {
        let mut events = Vec::new();
        if !self.cuts.is_empty() {
            self.break_connections(now, &mut events);
        }
        for id in Vec::from_iter(self.busy.iter().copied()) {
            let (owner, sender) = (self.sockets[id].owner, self.sockets[id ^ 1].owner);
            if self.parties[owner].1 != Life::Running || self.cut_between(owner, sender).is_some() {
                continue;
            }
            let socket = &mut self.sockets[id];
            while let Some((_, packet)) = socket.inbox.pop_front_if(|(at, _)| *at <= now) {
                socket.is_open = matches!(packet, Packet::Message(_));
                events.push(match packet {
                    Packet::Message(message) => (owner, Event::Received(id as u64, message)),
                    Packet::End(closure) => (owner, Event::Closed(id as u64, closure)),
                });
            }
            if socket.inbox.is_empty() {
                self.busy.remove(&id);
            }
        }
        for dial in std::mem::take(&mut self.dials) {
            if !self.settle(&dial, now, &mut events) {
                self.dials.push(dial);
            }
        }
        events
    }

    fn break_connections(&mut self, now: Time, events: &mut Vec<(Party, Event)>) {
        for id in 0..self.sockets.len() {
            let (Socket { owner, is_open, .. }, peer) =
                (&self.sockets[id], self.sockets[id ^ 1].owner);
            let (owner, is_awake) = (*owner, *is_open && self.parties[*owner].1 == Life::Running);
            let cause = match self.cut_between(owner, peer).filter(|_| is_awake) {
                Some((Cut::Refuses, _)) => "reset",
                Some((Cut::Drops, since)) if now - since > SILENCE_LIMIT => "silence",
                _ => continue,
            };
            self.close(id as u64, Closure::Broken("reset".into()), now);
            events.push((owner, Event::Closed(id as u64, Closure::Broken(cause.into()))));
        }
    }

    /// Returns whether the dial has ended.
    fn settle(&mut self, dial: &Dial, now: Time, events: &mut Vec<(Party, Event)>) -> bool {
        let Dial { from, to: (to, node), since, ready } = *dial;
        if now < ready || self.parties[from].1 != Life::Running {
            return false;
        }
        let (first, second) = self.hosts(from, to);
        let refusal = match first == second || self.refusal_proves_death {
            true => Closure::Ended,
            false => Closure::Broken("refused".into()),
        };
        let failure = match (self.cut_between(from, to), self.parties[to].1) {
            (Some((Cut::Refuses, _)), _) | (None, Life::Over) => refusal,
            (Some((_, cut)), _) if now - cut.max(since) > CONNECT_LIMIT => {
                Closure::Broken("silence".into())
            }
            (Some(_), _) | (None, Life::Stopped) => return false,
            (None, Life::Running) => {
                let id = self.connect(from, to);
                events.extend([(from, Event::Dialled(id, node)), (to, Event::Accepted(id + 1))]);
                return true;
            }
        };
        events.push((from, Event::DialFailed(node, failure)));
        true
    }
}
