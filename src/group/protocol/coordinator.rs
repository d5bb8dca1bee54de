//! All that an orchestrator knows: which jobs gather, which run, and who waits to get into one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::machine::{Action, Closure, ConnectionId, Event, Machine, Time};
use super::meeting::{Meeting, other_settings};
use super::mesh::News;
use super::roster::{GroupId, NodeId, ProcessId, Roster};
use super::running_job::RunningJob;
use super::wire::{Ending, Fact, JoinKind, JoinRequest, Message};
use crate::error::CollectiveError;
use crate::health::Notice;
use crate::rank::MAX_RANKS;
use crate::signature::digest;

/// How long a meeting that failed keeps telling latecomers why.
pub const REFUSAL_PERIOD: Duration = Duration::from_secs(3);
/// How long ranks get to say what they are doing.
const INQUIRY: Duration = Duration::from_secs(2);

/// An aggregation server, or a newcomer to a running job.
struct Waiting {
    connection: ConnectionId,
    request: JoinRequest,
    /// The jobs that know of it.
    offered_to: Vec<GroupId>,
    /// The group that has chosen it, and that no member has entered yet.
    chosen_by: Option<GroupId>,
}

/// What a launcher wants to know, by the numbers that it gave its processes.
#[derive(Default)]
pub struct LaunchRecord {
    pub first_to_stop: Option<usize>,
    /// How many processes with each number have got into a group.
    pub admissions: BTreeMap<usize, u64>,
    /// Those that the latest group lacks, though an earlier one had them.
    pub left_out: BTreeSet<usize>,
}

pub struct Coordinator {
    process: ProcessId,
    /// Set inside a rank, which serves its own job only.
    only_job: Option<String>,
    now: Time,
    actions: Vec<Action>,
    /// Every open connection, and the job that has let it in.
    connections: BTreeMap<ConnectionId, Option<GroupId>>,
    meetings: Vec<Meeting>,
    jobs: BTreeMap<GroupId, RunningJob>,
    waiting: Vec<Waiting>,
    /// Who has asked for the status, and when.
    askers: Vec<(ConnectionId, Time)>,
    last_job: Option<GroupId>,
    pub record: LaunchRecord,
}

impl Coordinator {
    pub fn new(process: ProcessId, only_job: Option<String>) -> Self {
        let (actions, connections, meetings, jobs, waiting, askers, record) = Default::default();
        Self {
            process,
            only_job,
            now: Time::ZERO,
            actions,
            connections,
            meetings,
            jobs,
            waiting,
            askers,
            last_job: None,
            record,
        }
    }

    pub fn has_clients(&self) -> bool {
        !self.connections.is_empty()
    }

    /// Whether a meeting has failed before all of its nodes had come.
    pub fn expects_latecomers(&self) -> bool {
        self.meetings.iter().any(|meeting| meeting.has_failed() && meeting.is_open())
    }

    fn send(&mut self, connection: ConnectionId, message: Message) {
        self.actions.push(Action::Send(connection, message));
    }

    fn running(&self, name: &str) -> impl Iterator<Item = &RunningJob> {
        self.jobs.values().filter(move |job| job.first_request.job == name && job.has_workers())
    }
}

impl Machine for Coordinator {
    fn set_time(&mut self, now: Time) {
        self.now = now;
        self.jobs.values_mut().for_each(|job| job.mesh.now = now);
    }

    fn handle(&mut self, event: Event) {
        let job = match event {
            Event::Accepted(id) => self.connections.insert(id, None),
            Event::Received(id, _) => self.connections.get(&id).copied(),
            Event::Closed(id, _) => self.connections.remove(&id),
            Event::Dialled(..) | Event::DialFailed(..) | Event::Resumed => None,
        };
        match (job, event) {
            (Some(Some(job)), event) => self.with_job(job, |job| job.mesh.handle(event)),
            (Some(None), Event::Received(id, message)) => self.receive(id, message),
            (Some(None), Event::Closed(id, closure)) => self.disconnect(id, closure),
            _ => {}
        }
    }

    fn advance(&mut self) -> Duration {
        self.jobs.retain(|_, job| job.mesh.has_connections());
        self.forget_old_meetings();
        // With nobody left to admit them, newcomers start the job afresh.
        while let Some(at) = self.waiting.iter().position(|it| self.is_orphan(it)) {
            let Waiting { connection, request, .. } = self.withdraw(at);
            self.join(connection, request);
        }
        self.answer_askers();
        if self.askers.is_empty() { Duration::from_millis(500) } else { Duration::from_millis(50) }
    }

    fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }
}

/// Those that are in no job yet.
impl Coordinator {
    fn receive(&mut self, id: ConnectionId, message: Message) {
        let meeting = self.meetings.iter().position(|meeting| meeting.has(id));
        let waiting = self.waiting.iter().position(|waiting| waiting.connection == id);
        match (message, meeting, waiting) {
            (Message::Join(request), None, None) => {
                let is_reused = self.last_job.is_some() || request.kind == JoinKind::Server;
                self.send(id, Message::Queued { is_reused });
                self.join(id, *request);
            }
            (Message::GiveUp(limit), Some(at), _) => {
                self.meetings[at].last_event = self.now;
                self.actions.extend(self.meetings[at].give_up(limit));
            }
            (Message::GiveUp(limit), _, Some(at)) => {
                self.withdraw(at);
                let awaited = "a group to admit this process; the running job must call `admit`";
                self.send(id, Message::Refused(CollectiveError::join_timeout(limit, awaited)));
            }
            (Message::Status, None, None) => {
                self.askers.push((id, self.now));
                for job in Vec::from_iter(self.jobs.keys().copied()) {
                    self.with_job(job, RunningJob::inquire);
                }
            }
            _ => {}
        }
    }

    fn join(&mut self, id: ConnectionId, mut request: JoinRequest) {
        self.forget_old_meetings();
        let is_foreign = self.only_job.as_ref().is_some_and(|only| *only != request.job);
        let running = self.running(&request.job).next();
        let objection = match (request.kind, running) {
            (JoinKind::Server, _) => {
                request.ids.clear();
                return self.wait(id, request, self.jobs.keys().copied().collect());
            }
            _ if is_foreign => Some(CollectiveError::Conflict(
                "another job meets at this address; choose another port".into(),
            )),
            (JoinKind::Elastic, Some(job)) if (1..=MAX_RANKS).contains(&request.ids.len()) => {
                match other_settings(&job.first_request, &request) {
                    None => return self.wait(id, request, vec![job.id]),
                    conflict => conflict,
                }
            }
            _ if self.open_meeting(&request.job).is_some() => None,
            _ => self.running(&request.job).find_map(|job| job.objection(&request)),
        };
        if let Some(error) = objection {
            return self.send(id, Message::Refused(error));
        }
        let at = self.open_meeting(&request.job).unwrap_or_else(|| {
            self.meetings.push(Meeting::new(request.job.clone(), self.now));
            self.meetings.len() - 1
        });
        self.meetings[at].last_event = self.now;
        self.actions.extend(self.meetings[at].join(id, request));
        self.start_complete_meeting();
    }

    fn open_meeting(&self, job: &str) -> Option<usize> {
        self.meetings.iter().position(|meeting| meeting.job == job && meeting.is_open())
    }

    fn forget_old_meetings(&mut self) {
        let is_recent = |meeting: &Meeting| self.now - meeting.last_event < REFUSAL_PERIOD;
        self.meetings.retain(|it| !it.is_deserted() || it.is_open() && is_recent(it));
    }

    fn wait(&mut self, connection: ConnectionId, request: JoinRequest, jobs: Vec<GroupId>) {
        let applicant = request.applicant();
        self.waiting.push(Waiting {
            connection,
            request,
            offered_to: jobs.clone(),
            chosen_by: None,
        });
        for job in jobs {
            self.with_job(job, |job| job.mesh.broadcast(Fact::Applied(applicant.clone())));
        }
        self.start_complete_meeting();
    }

    /// Tells the jobs that know of it that it will not come.
    fn withdraw(&mut self, at: usize) -> Waiting {
        let waiting = self.waiting.remove(at);
        for &job in &waiting.offered_to {
            self.with_job(job, |job| job.mesh.record_end(waiting.request.info.id, Ending::Died));
        }
        waiting
    }

    fn is_orphan(&self, Waiting { request, offered_to, chosen_by, .. }: &Waiting) -> bool {
        let is_running = |id| self.jobs.get(id).is_some_and(RunningJob::has_workers);
        let is_bound = request.kind == JoinKind::Elastic || chosen_by.is_some();
        is_bound && !offered_to.iter().any(is_running)
    }

    fn disconnect(&mut self, id: ConnectionId, closure: Closure) {
        self.askers.retain(|asker| asker.0 != id);
        if let Some(at) = self.waiting.iter().position(|waiting| waiting.connection == id) {
            self.withdraw(at);
        } else if let Some(meeting) = self.meetings.iter_mut().find(|meeting| meeting.has(id)) {
            let cause = match &closure {
                Closure::Ended => "its connection closed",
                Closure::Broken(cause) => cause,
            };
            let (refusals, launcher_rank) = meeting.disconnect(id, cause);
            meeting.last_event = self.now;
            self.actions.extend(refusals);
            self.record.first_to_stop = self.record.first_to_stop.or(launcher_rank);
        }
    }

    fn start_complete_meeting(&mut self) {
        let is_free_server =
            |it: &Waiting| it.request.kind == JoinKind::Server && it.chosen_by.is_none();
        let servers = self.waiting.iter().filter(|it| is_free_server(it)).count();
        let Some(at) = self.meetings.iter().position(|it| it.is_complete(servers)) else { return };
        let mut founders = self.meetings.remove(at).into_founders();
        while let Some(at) = self.waiting.iter().position(is_free_server) {
            let Waiting { connection, request, .. } = self.withdraw(at);
            founders.push((connection, request));
        }
        let id = digest([self.process.nonce, self.last_job.unwrap_or(0), founders[0].1.info.id.0]);
        self.last_job = Some(id);
        self.jobs.insert(id, RunningJob::new(id, &founders, self.now));
        self.let_in(id, &founders);
    }

    fn answer_askers(&mut self) {
        let has_all_answers = self.jobs.values().all(RunningJob::has_all_answers);
        let is_due =
            |asker: &mut (ConnectionId, Time)| has_all_answers || self.now - asker.1 > INQUIRY;
        for (id, _) in Vec::from_iter(self.askers.extract_if(.., is_due)) {
            let forming =
                self.meetings.iter().filter(|it| !it.is_deserted()).map(Meeting::describe);
            let groups: Vec<_> =
                self.jobs.values().map(RunningJob::describe).chain(forming).collect();
            let text =
                if groups.is_empty() { "no group meets here\n".into() } else { groups.join("\n") };
            self.send(id, Message::Text(text));
        }
    }
}

/// Running jobs.
impl Coordinator {
    /// Runs `act` on a job, and deals with all that follows from it.
    fn with_job(&mut self, id: GroupId, act: impl FnOnce(&mut RunningJob)) {
        self.jobs.get_mut(&id).map(act);
        while let Some(job) = self.jobs.get_mut(&id) {
            self.actions.append(&mut job.mesh.actions);
            let stopped = match job.mesh.news.pop_front() {
                None => return,
                Some(News::Broken(node, _)) => Some(node),
                Some(News::Fact(broadcast)) => match &broadcast.fact {
                    Fact::Ended(node, _) => Some(*node),
                    Fact::Notice(group, Notice::Left { rank, .. }) if *group == job.roster.id => {
                        job.left.insert(*rank);
                        Some(broadcast.origin)
                    }
                    Fact::Formed(_, roster) if roster.predecessor == Some(job.roster.id) => {
                        self.replace_group(id, roster);
                        None
                    }
                    _ => None,
                },
                Some(News::Message(node, message)) => {
                    self.hear_member(id, node, message);
                    None
                }
            };
            let launcher_rank = stopped.and_then(|node| self.jobs[&id].launcher_rank(node));
            self.record.first_to_stop = self.record.first_to_stop.or(launcher_rank);
        }
    }

    fn hear_member(&mut self, id: GroupId, node: NodeId, message: Message) {
        let job = self.jobs.get_mut(&id).expect("it has news");
        match message {
            Message::Activities(activities) => _ = job.activities.insert(node, activities),
            // Others may already count on a node that has ended to have let nobody in.
            Message::Admit(group) if job.mesh.ending(node).is_none() => {
                let chosen = self.waiting.extract_if(.., |it| it.chosen_by == Some(group));
                let chosen: Vec<_> = chosen.map(|it| (it.connection, it.request)).collect();
                self.let_in(id, &chosen);
            }
            _ => {}
        }
    }

    fn replace_group(&mut self, id: GroupId, roster: &Arc<Roster>) {
        let job = self.jobs.get_mut(&id).expect("it has news");
        (job.roster, job.left) = (roster.clone(), BTreeSet::new());
        self.update_left_out(id);
        // Those whom the old group never let in start again, as new nodes.
        while let Some(at) = self.waiting.iter().position(|it| it.chosen_by == roster.predecessor) {
            let connection = self.withdraw(at).connection;
            self.connections.remove(&connection);
            self.actions.push(Action::Reset(connection));
        }
        let is_chosen = |it: &Waiting| {
            let is_on_offer = it.chosen_by.is_none() && it.offered_to.contains(&id);
            is_on_offer && roster.member(it.request.info.id).is_some()
        };
        while let Some(at) = self.waiting.iter().position(is_chosen) {
            self.waiting[at].offered_to.retain(|&job| job != id);
            let waiting = self.withdraw(at);
            self.waiting.push(Waiting {
                offered_to: vec![id],
                chosen_by: Some(roster.id),
                ..waiting
            });
        }
    }

    fn let_in(&mut self, id: GroupId, nodes: &[(ConnectionId, JoinRequest)]) {
        for (connection, request) in nodes {
            self.connections.insert(*connection, Some(id));
            if let Some(launcher_rank) = request.node {
                *self.record.admissions.entry(launcher_rank).or_default() += 1;
            }
            let host = self.process;
            self.with_job(id, |job| job.welcome(*connection, request, host));
        }
        self.update_left_out(id);
    }

    fn update_left_out(&mut self, id: GroupId) {
        let job = &self.jobs[&id];
        self.record.left_out = self.record.admissions.keys().copied().collect();
        for launcher_rank in job.roster.members.iter().filter_map(|it| job.launcher_rank(it.node)) {
            self.record.left_out.remove(&launcher_rank);
        }
    }
}
