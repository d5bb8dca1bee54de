//! One process's part in a job: it joins, keeps in touch, and serves all of the job's groups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::group_state::{Delivery, GroupState, Shared};
use super::joining::{JoinFailure, Joining};
use super::machine::{Action, ConnectionId, Event, Limits, Machine, Time};
use super::mesh::{Mesh, News, Reach};
use super::roster::{GroupId, NodeId, NodeInfo, ProcessId, Roster};
use super::wire::{Broadcast, Candidacy, Ending, Fact, JoinRequest, Message, Term, Welcome};
use crate::error::Result;
use crate::health::{Activity, Notice, WaitNews};
use crate::rank::Rank;

const BUSY_PERIOD: Duration = Duration::from_millis(50);
const IDLE_PERIOD: Duration = Duration::from_millis(500);
/// Nodes watch each other in cliques of this size. So a death is still proved
/// if the orchestrator dies at the same moment.
const CLIQUE: usize = 4;

pub struct Node {
    shared: Shared,
    joining: Joining,
    first_group: Option<Arc<Roster>>,
    groups: BTreeMap<GroupId, GroupState>,
    /// Nodes that another has lost touch with, and to which this one has no connection yet.
    suspects: BTreeSet<NodeId>,
    /// Since when the orchestrator has not been relaying.
    unrelayed: Option<Time>,
    last_upkeep: Time,
    /// The pings that follow this node's last words.
    farewells: BTreeMap<NodeId, u64>,
    /// Other members may be let in first, and call.
    early_events: Vec<Event>,
}

impl Node {
    /// `connection` leads to the orchestrator. `time_left` is how long to wait there.
    pub fn new(
        request: JoinRequest,
        connection: ConnectionId,
        time_left: Duration,
        limits: Limits,
    ) -> Self {
        let mut mesh = Mesh::new(request.info.id, Time::ZERO);
        mesh.actions.push(Action::Send(connection, Message::Join(request.into())));
        Self {
            shared: Shared { mesh, limits, applicants: Vec::new(), deliveries: Vec::new() },
            joining: Joining::new(connection, time_left, limits.join),
            first_group: None,
            groups: BTreeMap::new(),
            suspects: BTreeSet::new(),
            unrelayed: None,
            last_upkeep: Time::ZERO,
            farewells: BTreeMap::new(),
            early_events: Vec::new(),
        }
    }

    pub fn id(&self) -> NodeId {
        self.shared.mesh.own
    }

    pub fn info(&self, node: NodeId) -> Option<Arc<NodeInfo>> {
        self.shared.mesh.info(node).cloned()
    }

    /// The group that has taken this node in, once there is one.
    pub fn admission(&self) -> Option<Result<(Welcome, Arc<Roster>), JoinFailure>> {
        match (self.joining.outcome.as_ref()?, &self.first_group) {
            (Err(failure), _) => Some(Err(failure.clone())),
            (Ok(welcome), Some(roster)) => Some(Ok((welcome.clone(), roster.clone()))),
            (Ok(_), None) => {
                let is_connected = self.shared.mesh.is_connected(NodeId::ORCHESTRATOR);
                (!is_connected).then_some(Err(JoinFailure::TryAgain))
            }
        }
    }

    /// Says that this node is ready for the calls of a group that it has been taken into.
    pub fn report_mapped(&mut self, group: GroupId, has_mapped: bool) {
        self.shared.mesh.broadcast(Fact::Mapped(group, has_mapped));
    }

    /// Once all members are ready, which of them have mapped their host's memory.
    pub fn start_of(&self, group: GroupId) -> Option<Result<Vec<bool>>> {
        self.groups.get(&group)?.start.clone()
    }

    /// Adds a group that its members have agreed on by themselves.
    pub fn open_subgroup(&mut self, roster: Arc<Roster>) {
        let mut group = GroupState::new(roster.clone(), &self.shared);
        group.start = Some(Ok(Vec::new()));
        self.groups.insert(roster.id, group);
    }

    pub fn close(&mut self, group: GroupId) {
        self.groups.remove(&group);
    }

    pub fn publish(&mut self, id: GroupId, notice: Notice) {
        if let Some(group) = self.groups.get_mut(&id) {
            group.note(&notice, true, &mut self.shared);
            self.shared.mesh.broadcast(Fact::Notice(id, notice));
        }
    }

    pub fn publish_waits(&mut self, news: WaitNews) {
        self.shared.mesh.broadcast(Fact::Waits(news));
    }

    /// Looks for `rank` for the next few seconds, since a rank here waits for it to connect.
    pub fn watch(&mut self, group: GroupId, rank: Rank) {
        if let Some(group) = self.groups.get_mut(&group) {
            group.watch(rank, self.shared.mesh.now);
        }
    }

    /// Asks for a group in place of this one.
    pub fn stand(&mut self, group: GroupId, candidacy: Candidacy) {
        if let Some(group) = self.groups.get_mut(&group) {
            group.stand(candidacy, self.shared.mesh.now);
        }
    }

    pub fn successor_of(&self, group: GroupId) -> Option<Result<Arc<Roster>>> {
        self.groups.get(&group)?.election.outcome.clone()
    }

    pub fn has_newcomers(&self) -> bool {
        self.shared.applicants.iter().any(|applicant| !applicant.member.is_server())
    }

    pub fn answer_inquiry(&mut self, activities: Vec<(GroupId, Activity)>) {
        self.shared.mesh.send(NodeId::ORCHESTRATOR, Message::Activities(activities));
    }

    /// After this the node takes no part in any group.
    pub fn leave(&mut self) {
        let mesh = &mut self.shared.mesh;
        self.groups.clear();
        mesh.shut();
        mesh.record_end(mesh.own, Ending::Left);
        self.farewells =
            mesh.neighbours().into_iter().map(|node| (node, mesh.ping(node))).collect();
    }

    /// Whether all neighbours have passed on the node's last words, or never will.
    pub fn has_left(&self) -> bool {
        self.shared.mesh.neighbours().into_iter().all(|node| self.has_told(node))
    }

    pub fn has_told_orchestrator(&self) -> bool {
        !self.shared.mesh.is_connected(NodeId::ORCHESTRATOR) || self.has_told(NodeId::ORCHESTRATOR)
    }

    fn has_told(&self, node: NodeId) -> bool {
        self.farewells.get(&node).is_some_and(|&ping| self.shared.mesh.has_answered(node, ping))
    }

    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        std::mem::take(&mut self.shared.deliveries)
    }
}

impl Machine for Node {
    fn set_time(&mut self, now: Time) {
        self.shared.mesh.now = now;
    }

    fn handle(&mut self, event: Event) {
        if self.first_group.is_none() && !self.joining.is_about_orchestrator(&event) {
            return self.early_events.push(event);
        } else if self.joining.outcome.is_some() {
            self.shared.mesh.handle(event);
            self.read_news();
        } else {
            self.joining.handle(event);
            if let Some(Ok(welcome)) = &self.joining.outcome {
                self.shared.mesh.enter(welcome.job);
                self.shared.mesh.attach(self.joining.connection, NodeId::ORCHESTRATOR);
            }
        }
        if self.first_group.is_some() {
            std::mem::take(&mut self.early_events).into_iter().for_each(|it| self.handle(it));
        }
    }

    fn advance(&mut self) -> Duration {
        let now = self.shared.mesh.now;
        if self.first_group.is_none() {
            self.shared.mesh.actions.extend(self.joining.advance(now));
            return BUSY_PERIOD;
        }
        let is_upkeep_due = now - self.last_upkeep >= BUSY_PERIOD;
        if is_upkeep_due {
            self.last_upkeep = now;
            self.keep_in_touch();
            self.check_suspects();
        }
        loop {
            self.read_news();
            self.groups.values_mut().for_each(|group| group.advance(&mut self.shared));
            if self.shared.mesh.news.is_empty() {
                break;
            }
        }
        let is_busy = !self.suspects.is_empty() || self.groups.values().any(GroupState::is_busy);
        if is_busy || !is_upkeep_due { BUSY_PERIOD } else { IDLE_PERIOD }
    }

    fn take_actions(&mut self) -> Vec<Action> {
        self.read_news();
        std::mem::take(&mut self.shared.mesh.actions)
    }
}

/// News from the mesh.
impl Node {
    fn read_news(&mut self) {
        while let Some(news) = self.shared.mesh.news.pop_front() {
            match news {
                News::Fact(broadcast) => self.learn(&broadcast),
                News::Message(from, message) => self.receive(from, message),
                News::Broken(node, cause) => self.lose(node, &cause),
            }
        }
    }

    fn learn(&mut self, Broadcast { origin, fact, .. }: &Broadcast) {
        let is_own = *origin == self.id();
        let shared = &mut self.shared;
        match fact {
            Fact::Applied(applicant) => shared.applicants.push(applicant.clone()),
            Fact::Formed(term, roster) => self.learn_group(*term, roster),
            Fact::Ended(node, _) => {
                shared.applicants.retain(|applicant| applicant.member.node != *node);
                self.groups.values_mut().for_each(|group| group.note_ending(*node, shared));
            }
            Fact::Mapped(id, has_mapped) => {
                let Some(group) = self.groups.get_mut(id) else { return };
                let had_started = group.has_started();
                group.note_mapped(*origin, *has_mapped);
                if group.has_started() && !had_started && !group.roster.is_subgroup {
                    let host = self.joining.orchestrators_process();
                    connect_to_witnesses(&group.roster, host, &mut shared.mesh);
                }
            }
            _ if is_own => {}
            Fact::Suspect(node) => _ = self.suspects.insert(*node),
            Fact::Notice(id, notice) => {
                if let Some(group) = self.groups.get_mut(id) {
                    group.note(notice, false, shared);
                }
            }
            Fact::Waits(news) => shared.deliveries.push(Delivery::Waits(news.clone())),
            Fact::Inquiry => shared.deliveries.push(Delivery::Inquiry),
        }
    }

    fn learn_group(&mut self, term: Term, roster: &Arc<Roster>) {
        let (own, mesh) = (self.id(), &self.shared.mesh);
        if !roster.is_valid() || roster.members.iter().any(|it| mesh.info(it.node).is_none()) {
            return;
        }
        let members: BTreeSet<_> = roster.members.iter().map(|member| member.node).collect();
        self.shared.applicants.retain(|applicant| !members.contains(&applicant.member.node));

        if roster.predecessor.is_none() {
            // Every node gets the founders from the orchestrator, before it talks to any other.
            self.shared.mesh.forget_log();
        }
        let is_welcomed = matches!(&self.joining.outcome, Some(Ok(it)) if it.group == roster.id);
        if let Some(old) = roster.predecessor.and_then(|id| self.groups.get_mut(&id)) {
            if !old.election.learn(term, roster, own) {
                return;
            } else if members
                .iter()
                .any(|&node| old.roster.member(node).is_none_or(|it| it.is_server()))
            {
                self.shared.mesh.send(NodeId::ORCHESTRATOR, Message::Admit(roster.id));
            }
        } else if is_welcomed && self.first_group.is_none() && members.contains(&own) {
            self.first_group = Some(roster.clone());
        } else {
            return;
        }
        self.groups.insert(roster.id, GroupState::new(roster.clone(), &self.shared));
    }

    fn receive(&mut self, from: NodeId, message: Message) {
        let (id, wants_answer) = match message {
            Message::Query(id) | Message::Election(id, _) => (id, true),
            Message::Recap(id, _) | Message::Absent(id) => (id, false),
            _ => return,
        };
        match self.groups.get_mut(&id) {
            Some(group) => group.receive(from, message, &mut self.shared),
            None if wants_answer => self.shared.mesh.send(from, Message::Absent(id)),
            None => {}
        }
    }

    fn lose(&mut self, node: NodeId, cause: &str) {
        self.groups.values_mut().for_each(|group| group.lose(node, cause, &mut self.shared));
    }
}

/// Failure detection that does not rest on the orchestrator.
impl Node {
    /// While the orchestrator does not relay, the first node of each group that answers does.
    fn keep_in_touch(&mut self) {
        let mesh = &mut self.shared.mesh;
        let reach = mesh.probe(NodeId::ORCHESTRATOR);
        if !reach.is_silent_for(mesh.patience()) {
            return self.unrelayed = None;
        }
        if self.unrelayed.is_none() {
            self.unrelayed = Some(mesh.now);
        }
        // Most nodes will have dialled their leader by then.
        let calls_the_rest = self.unrelayed.is_some_and(|since| mesh.now - since > mesh.patience());
        // While a large group starts, the orchestrator is merely busy.
        let is_gone = !mesh.is_connected(NodeId::ORCHESTRATOR);
        for group in self.groups.values().filter(|group| group.has_started() || is_gone) {
            let relays = group.relays(mesh.now);
            if mesh.leader(relays.iter().copied()) == mesh.own && calls_the_rest {
                relays.into_iter().for_each(|node| mesh.connect(node));
            }
        }
        self.suspect_orchestrators_host(&reach);
    }

    /// An orchestrator cannot report the end of the process that it runs in.
    fn suspect_orchestrators_host(&mut self, reach: &Reach) {
        let (host, mesh) = (self.joining.orchestrators_process(), &mut self.shared.mesh);
        let hosts = mesh.infos().filter(|info| Some(info.process) == host && info.id != mesh.own);
        for node in Vec::from_iter(hosts.map(|info| info.id)) {
            match reach {
                Reach::Ended => mesh.record_end(node, Ending::Died),
                Reach::Unreachable(_) if mesh.ending(node).is_none() => {
                    self.suspects.insert(node);
                }
                _ => {}
            }
        }
    }

    fn check_suspects(&mut self) {
        for node in std::mem::take(&mut self.suspects) {
            let is_needed = self.groups.values().any(|it| it.at_work().any(|other| other == node));
            if !is_needed || node == self.id() || self.shared.mesh.is_connected(node) {
                continue;
            }
            match self.shared.mesh.probe(node) {
                Reach::Unreachable(cause) => self.lose(node, &cause),
                Reach::Ended => self.shared.mesh.record_end(node, Ending::Died),
                Reach::Answers | Reach::Silent(_) => _ = self.suspects.insert(node),
            }
        }
    }
}

/// Each clique is spread evenly over the group, so that it spans machines.
fn connect_to_witnesses(roster: &Roster, orchestrator: Option<ProcessId>, mesh: &mut Mesh) {
    let workers = roster.workers();
    let Some(place) = workers.iter().position(|member| member.node == mesh.own) else { return };
    let is_in_a_rank = mesh.infos().any(|info| Some(info.process) == orchestrator);
    let clique = workers[place..].iter().step_by(workers.len().div_ceil(CLIQUE)).skip(1);
    for (at, member) in clique.enumerate() {
        let [own, other] = [mesh.own, member.node].map(|node| mesh.info(node)?.host_id.as_ref());
        // On one machine, the system says whether a process has ended. But a rank may be stopped in a
        // debugger, and then only a witness tells a death from a departure.
        if own.is_none() || own != other || is_in_a_rank && at == 0 {
            mesh.connect(member.node);
        }
    }
}
