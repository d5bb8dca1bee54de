//! One job, from its start until it has settled after the last fault.

mod faults;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::checks::{Lineage, Violation, check_blame, check_waits, party};
use super::network::{Host, Life, Network, Party};
use super::program::{Phase, Program, Report, Strand};
use crate::group::protocol::coordinator::Coordinator;
use crate::group::protocol::machine::{Action, Closure, Event, Limits, Machine, Time};
use crate::group::protocol::node::Node;
use crate::group::protocol::roster::{Member, NodeId, NodeInfo, ProcessId, Roster};
use crate::group::protocol::wire::{Fact, JoinKind, JoinRequest, Message};
use crate::local::HostId;
use crate::rank::Rank;

const ORCHESTRATOR: Party = 0;
/// No fault begins after this.
const STORM: Duration = Duration::from_secs(60);
const END: Duration = Duration::from_secs(600);
/// How long all must work undisturbed for the job to count as settled.
const CALM: Duration = Duration::from_secs(3);

/// A fault put into the protocol, to show that the simulation would find it.
#[derive(Clone, Copy, PartialEq)]
pub enum Mutation {
    None,
    /// Those who go on keep no record for those whom they have left out.
    DecisionsAreForgotten,
    RefusalProvesDeath,
}

enum Later {
    Continue(Party),
    Heal(Host, Host),
    Start(Option<usize>, JoinKind),
}

/// What a driver keeps for its machine.
#[derive(Default)]
struct Schedule {
    next_turn: Time,
    /// For how long the process has been stopped, and since when it is now.
    stopped_for: Duration,
    stopped_since: Time,
    has_resumed: bool,
}

pub struct History {
    rng: Pcg64Mcg,
    now: Time,
    mutation: Mutation,
    is_verbose: bool,
    size: usize,
    hosts: usize,
    limits: Limits,
    /// Set if the orchestrator runs in a rank's process.
    orchestrators_host: Option<Party>,
    /// Whether the only faults are deaths and departures, which must cost no survivor its place.
    is_gentle: bool,
    faults_left: usize,
    network: Network,
    coordinator: Coordinator,
    programs: BTreeMap<Party, Program>,
    schedules: Vec<Schedule>,
    later: Vec<(Time, Later)>,
    lineage: Lineage,
    pub counts: BTreeMap<&'static str, u64>,
}

fn process_id(party: Party) -> ProcessId {
    ProcessId { pid: party as u32, nonce: 0 }
}

impl History {
    pub fn new(seed: u64, mutation: Mutation, is_verbose: bool) -> Self {
        let mut rng = Pcg64Mcg::seed_from_u64(seed);
        let size = rng.random_range(2..=7);
        let hosts = *[1, 2, 3, size, size].choose(&mut rng).unwrap();
        let timeout = *[Duration::from_secs(2), Duration::from_secs(12), Duration::MAX]
            .choose(&mut rng)
            .unwrap();
        let is_gentle = rng.random_bool(0.25);
        // Nobody would see a rank die that dies together with an orchestrator on another host.
        let is_hosted = rng.random_bool(0.5) && (!is_gentle || hosts == 1);
        let mut network = Network::default();
        network.refusal_proves_death = mutation == Mutation::RefusalProvesDeath;
        network.parties.push((if is_hosted { 0 } else { hosts }, Life::Running));
        let mut history = Self {
            faults_left: rng.random_range(1..=6),
            rng,
            now: Time::ZERO,
            mutation,
            is_verbose,
            size,
            hosts,
            limits: Limits { join: timeout, call: timeout },
            orchestrators_host: is_hosted.then_some(1),
            is_gentle,
            network,
            coordinator: Coordinator::new(process_id(is_hosted.into()), None),
            programs: BTreeMap::new(),
            schedules: vec![Schedule::default()],
            later: Vec::new(),
            lineage: Lineage::default(),
            counts: BTreeMap::new(),
        };
        history.tell(|| {
            format!("{size} ranks, {hosts} hosts, hosted {is_hosted}, timeout {timeout:?}")
        });
        (0..size).for_each(|rank| history.start(Some(rank), JoinKind::Elastic));
        history
    }

    pub fn run(&mut self) -> Result<(), Violation> {
        let mut last_unsettled = self.now;
        while self.now < END {
            self.step()?;
            let may_strike = self.faults_left > 0 && self.now < STORM && !self.programs.is_empty();
            if may_strike || !self.later.is_empty() || !self.is_settled() {
                last_unsettled = self.now;
            } else if self.now - last_unsettled > CALM {
                return Ok(());
            }
        }
        Err(Violation::NeverSettled)
    }

    fn tell(&self, story: impl FnOnce() -> String) {
        if self.is_verbose {
            println!("{:9.4} {}", self.now.as_secs_f64(), story());
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn is_settled(&self) -> bool {
        let is_working = |it: &Strand| it.phase == Phase::Working && it.wait.is_none();
        // Without a timeout, a process waits at the orchestrator for as long as it takes.
        let may_wait =
            |it: &Program| self.limits.join == Duration::MAX || it.launcher_rank.is_none();
        let is_settled = |it: &Program| match it.is_joining() {
            true => may_wait(it),
            false => !it.is_leaving && it.strands.iter().all(is_working),
        };
        self.programs.values().all(is_settled)
    }

    /// Mostly a network's latency, and sometimes a retransmission's.
    fn delay(&mut self) -> Duration {
        let longest = *[200, 200, 200, 2_000, 2_000, 30_000].choose(&mut self.rng).unwrap();
        let is_stuck = !self.is_gentle && self.now < STORM && self.rng.random_bool(0.003);
        Duration::from_micros(self.rng.random_range(10..if is_stuck { 4_000_000 } else { longest }))
    }

    fn seconds(&mut self, choices: &[u64]) -> Duration {
        let longest = *choices.choose(&mut self.rng).unwrap();
        Duration::from_millis(self.rng.random_range(0..=1000 * longest))
    }

    /// A process without a `launcher_rank` is a server.
    fn start(&mut self, launcher_rank: Option<usize>, kind: JoinKind) {
        let (own, host) = (self.schedules.len(), launcher_rank.unwrap_or(0) % self.hosts);
        self.network.parties.push((host, Life::Running));
        self.schedules.push(Schedule { stopped_for: self.now, ..Schedule::default() });
        let is_reachable = self.network.parties[ORCHESTRATOR].1 == Life::Running
            && self.network.cut_between(own, ORCHESTRATOR).is_none();
        if !is_reachable {
            return self.network.parties[own].1 = Life::Over;
        }
        let info = NodeInfo {
            process: process_id(own),
            launcher_rank,
            address: ([10, 0, 0, host as u8], 1).into(),
            ..NodeInfo::described(NodeId(own as u64), HostId::named(host.to_string()))
        };
        let (job, memory, settings, tuning) = Default::default();
        let (node, nodes, ids) = (launcher_rank, self.size, vec![0]);
        let request =
            JoinRequest { job, kind, node, nodes, servers: 0, ids, memory, settings, tuning, info };
        let connection = self.network.connect(own, ORCHESTRATOR);
        self.coordinator.handle(Event::Accepted(connection + 1));
        let node = Node::new(request, connection, self.limits.join, self.limits);
        let slowness = self.seconds(if self.is_gentle { &[0, 1] } else { &[0, 0, 0, 1, 1, 40] });
        let (limits, strands) = (self.limits, Vec::new());
        self.programs.insert(
            own,
            Program { node, launcher_rank, limits, strands, is_leaving: false, slowness },
        );
        self.tell(|| {
            format!("{own} starts as {launcher_rank:?} on host {host}, slowness {slowness:?}")
        });
    }
}

/// Running the machines.
impl History {
    fn step(&mut self) -> Result<(), Violation> {
        let running = |party: &Party| self.network.parties[*party].1 == Life::Running;
        let turns =
            (0..self.schedules.len()).filter(running).map(|it| self.schedules[it].next_turn);
        let times = turns
            .chain(self.later.iter().map(|later| later.0))
            .chain(self.network.next_arrival(self.now));
        self.now = times.min().unwrap_or(self.now + CALM).max(self.now);

        for (_, later) in Vec::from_iter(self.later.extract_if(.., |later| later.0 <= self.now)) {
            match later {
                Later::Continue(party) => self.set_stopped(party, false),
                Later::Heal(a, b) => {
                    self.tell(|| format!("hosts {a} and {b} heal"));
                    self.network.heal(a, b);
                }
                Later::Start(launcher_rank, kind) => self.start(launcher_rank, kind),
            }
        }
        let mut events = BTreeMap::<Party, Vec<Event>>::new();
        for (party, event) in self.network.events(self.now) {
            events.entry(party).or_default().push(event);
        }
        // Faults wait for the end of the step, so that a stopped party loses none of its events.
        let mut is_eventful = false;
        for party in 0..self.schedules.len() {
            let mut events = events.remove(&party).unwrap_or_default();
            if std::mem::take(&mut self.schedules[party].has_resumed) {
                events.insert(0, Event::Resumed);
            }
            let is_due = !events.is_empty() || self.schedules[party].next_turn <= self.now;
            if is_due && self.network.parties[party].1 == Life::Running {
                is_eventful |= self.turn(party, events)?;
            }
        }
        if self.may_strike(is_eventful) {
            self.strike();
        } else if self.now < STORM && self.rng.random_bool(0.005) {
            self.split();
        }
        Ok(())
    }

    /// Returns whether more than pings went on.
    fn turn(&mut self, own: Party, events: Vec<Event>) -> Result<bool, Violation> {
        let now = self.now - self.schedules[own].stopped_for;
        let is_routine =
            |it: &Event| matches!(it, Event::Received(_, Message::Ping(_) | Message::Pong(_)));
        let is_eventful = !events.iter().all(is_routine);
        events
            .iter()
            .filter(|it| !is_routine(it))
            .for_each(|it| self.tell(|| format!("{own} gets {it:?}")));
        let drive = |machine: &mut dyn Machine| {
            machine.set_time(now);
            events.into_iter().for_each(|event| machine.handle(event));
            machine.advance()
        };
        let Some(mut program) = self.programs.remove(&own) else {
            self.schedules[own].next_turn = self.now + drive(&mut self.coordinator);
            let actions = self.coordinator.take_actions();
            self.carry_out(own, actions, is_eventful);
            return Ok(is_eventful);
        };
        drive(&mut program.node);
        let reports = program.run(now, |roster| self.obstacle(own, roster));
        self.schedules[own].next_turn = self.now + program.node.advance();
        let (actions, has_left) =
            (program.node.take_actions(), program.is_leaving && program.node.has_left());
        check_waits(own, &mut program, &self.network, now)?;
        program.strands.iter().for_each(|strand| self.lineage.note(&strand.roster));
        let is_in_order = has_left || program.is_leaving && self.rng.random_bool(0.1);
        self.programs.insert(own, program);
        reports.into_iter().try_for_each(|report| self.judge(own, report))?;
        self.carry_out(own, actions, is_eventful);
        if is_in_order {
            self.end(own);
        }
        Ok(is_eventful)
    }

    /// A rank that keeps `own` from completing a call. One that will never come goes first.
    fn obstacle(&self, own: Party, roster: &Roster) -> Option<Rank> {
        let others = || {
            roster.workers().iter().map(|it| (party(it.node), it.ranks[0])).filter(|it| it.0 != own)
        };
        let is_at_work = |other: Party| {
            let is_here = |it: &Strand| it.roster.id == roster.id && it.phase == Phase::Working;
            self.network.parties[other].1 == Life::Running
                && self.programs[&other].strands.iter().any(is_here)
        };
        let beyond_reach = others().find(|it| self.network.is_beyond_reach(own, it.0));
        beyond_reach.or_else(|| others().find(|it| !is_at_work(it.0))).map(|it| it.1)
    }

    fn judge(&mut self, own: Party, report: Report) -> Result<(), Violation> {
        match report {
            Report::Started(roster) => {
                self.tell(|| format!("{own} works in {roster:?}"));
                if roster.predecessor.is_some() {
                    self.count(if own > self.size { "admitted" } else { "shrunk" });
                }
                let strands = self.programs.values().flat_map(|program| &program.strands);
                self.lineage.check(roster.id, strands.map(|strand| strand.roster.id))
            }
            // A mutation makes for other violations too, which would hide the one that is sought.
            Report::Blamed(..) if self.mutation != Mutation::None => Ok(()),
            Report::Blamed(roster, rank, cause) => {
                check_blame(&self.network, &self.programs, (&roster, rank, &cause))
            }
            Report::Failed(outcome) => {
                self.tell(|| format!("{own} has {outcome}"));
                self.count(outcome);
                let is_unjust = self.is_gentle && matches!(outcome, "excluded" | "no quorum");
                if is_unjust { Err(Violation::SurvivorLost(own, outcome)) } else { Ok(()) }
            }
        }
    }

    /// The process may die in the midst, with any part of what it has not flushed sent.
    fn carry_out(&mut self, own: Party, actions: Vec<Action>, is_eventful: bool) {
        let is_mortal = own != ORCHESTRATOR || self.orchestrators_host.is_some() || !self.is_gentle;
        let dies = is_mortal && actions.len() > 1 && self.may_strike(is_eventful);
        let batches: Vec<_> = actions.split(|action| matches!(action, Action::Flush)).collect();
        let last = if dies { self.rng.random_range(0..batches.len()) } else { batches.len() };
        let unwritten: u64 = self.rng.random();
        for (number, batch) in batches.into_iter().enumerate().take(last + 1) {
            let is_written = |id: &u64| number < last || unwritten >> (id / 2 % 64) & 1 == 0;
            for action in batch {
                let delay = self.delay();
                match action {
                    Action::Send(id, message)
                        if is_written(id) && !self.is_forgotten(*id, message) =>
                    {
                        self.network.send(*id, message.clone(), self.now + delay);
                    }
                    Action::Reset(id) => {
                        self.network.close(*id, Closure::Broken("reset".into()), self.now + delay)
                    }
                    Action::Dial(node) => {
                        self.network.dial(own, (party(node.id), node.id), self.now, delay)
                    }
                    Action::Send(..) | Action::Flush => {}
                }
            }
        }
        if dies {
            self.faults_left -= 1;
            self.count("killed in mid-write");
            self.end(own);
        }
    }

    fn is_forgotten(&self, connection: u64, message: &Message) -> bool {
        let Message::Broadcast(broadcast) = message else { return false };
        let Fact::Formed(_, roster) = &broadcast.fact else { return false };
        let receiver = self.network.receiver(connection);
        self.mutation == Mutation::DecisionsAreForgotten
            && receiver != ORCHESTRATOR
            && roster.member(NodeId(receiver as u64)).is_none()
    }

    /// If all of the latest group are at work, some of them form a subgroup.
    fn split(&mut self) {
        let Some(parent) =
            self.programs.values().find_map(|it| Some(it.strands.first()?.roster.clone()))
        else {
            return;
        };
        let is_free = |member: &Member| {
            let strands = self.programs.get(&party(member.node)).map_or(&[][..], |it| &it.strands);
            let is_awake = self.network.parties[party(member.node)].1 == Life::Running;
            is_awake
                && matches!(strands, [it] if it.roster.id == parent.id && it.phase == Phase::Working && it.wait.is_none())
        };
        if !parent.workers().iter().all(is_free) || parent.workers().len() < 2 {
            return;
        }
        let size = self.rng.random_range(2..=parent.workers().len());
        let members =
            Roster::count_off(parent.workers().sample(&mut self.rng, size).cloned().collect());
        let roster = Arc::new(Roster {
            id: self.rng.random(),
            predecessor: None,
            generation: 0,
            is_subgroup: true,
            members,
            departed: Vec::new(),
        });
        self.tell(|| format!("split into {roster:?}"));
        self.count("split");
        for own in roster.members.iter().map(|member| party(member.node)) {
            let now = self.now - self.schedules[own].stopped_for;
            self.programs.get_mut(&own).expect("it is at work").split(roster.clone(), now);
        }
    }
}
