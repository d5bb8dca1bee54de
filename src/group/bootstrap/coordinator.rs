//! All that an orchestrator knows: which client belongs to which meeting, and who waits for one.
//! No sockets: each event returns the messages to send.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::meeting::{ClientId, Meeting, Replies};
use super::protocol::{GroupId, JoinKind, JoinRequest, ToNode, ToOrchestrator};
use crate::error::CollectiveError;
use crate::health::Notice;

/// How long a meeting that failed keeps telling latecomers why.
pub const REFUSAL_PERIOD: Duration = Duration::from_secs(3);
const MOST_REMEMBERED: usize = 1 << 16;

struct MeetingRecord {
    job: String,
    /// Tells apart the meetings at which a job re-forms. 0 for its first.
    attempt: u64,
    meeting: Meeting,
    last_event: Instant,
}

#[derive(Default)]
pub struct CoordinatorState {
    /// Set inside a rank, which serves its own job only.
    pub only_job: Option<String>,
    /// Each under the number of its first client.
    meetings: HashMap<ClientId, MeetingRecord>,
    meeting_of: HashMap<ClientId, ClientId>,
    /// Aggregation servers, and newcomers to a running job, until a meeting takes them.
    unassigned: Vec<(ClientId, JoinRequest)>,
    /// Groups that have a successor, and so may not have another.
    superseded: VecDeque<GroupId>,
    pub first_to_stop: Option<usize>,
    /// How many processes with each `BURN_CCL_RANK` have got into a group.
    pub admissions: HashMap<usize, u64>,
    /// The ranks of which the group that formed last has no process, though an earlier one had.
    pub left_out: HashSet<usize>,
}

impl CoordinatorState {
    pub fn meetings(&self) -> impl Iterator<Item = &Meeting> {
        self.meetings.values().map(|record| &record.meeting)
    }

    pub fn join(&mut self, client: ClientId, request: JoinRequest) -> Replies {
        self.meetings.retain(|_, MeetingRecord { meeting, last_event, .. }| {
            !meeting.has_no_clients() || meeting.is_open() && last_event.elapsed() < REFUSAL_PERIOD
        });
        let refuse = |error| vec![(client, ToNode::Refused(error))];
        let (job, kind) = (request.job.clone(), request.kind);
        let is_running = self.is_running(&job);
        let attempt = match kind {
            JoinKind::Server => None,
            _ if self.only_job.as_ref().is_some_and(|only| *only != job) => {
                let reason = "another job meets at this address; choose another port";
                return refuse(CollectiveError::Conflict(reason.into()));
            }
            JoinKind::Elastic if is_running => None,
            JoinKind::Founder | JoinKind::Elastic => Some(0),
            JoinKind::Successor { parent, .. } if self.superseded.contains(&parent) => {
                return refuse(CollectiveError::Excluded);
            }
            JoinKind::Successor { attempt, .. } => Some(attempt),
        };
        let Some(attempt) = attempt else {
            self.unassigned.push((client, request));
            let keys = Vec::from_iter(self.meetings.keys().copied());
            return keys.into_iter().flat_map(|key| self.advance(key, Vec::new())).collect();
        };

        let alike = || {
            self.meetings
                .iter()
                .filter(|(_, record)| (&record.job, record.attempt) == (&job, attempt))
        };
        let open = alike().find(|(_, record)| record.meeting.is_open()).map(|(&key, _)| key);
        let objection = alike().find_map(|(_, record)| record.meeting.objection(&request));
        if let (None, Some(objection)) = (open, objection) {
            return refuse(objection);
        }
        let key = open.unwrap_or(client);
        let record =
            MeetingRecord { job, attempt, meeting: Meeting::default(), last_event: Instant::now() };
        let replies = self.meetings.entry(key).or_insert(record).meeting.join(client, request);
        self.meeting_of.insert(client, key);
        self.advance(key, replies)
    }

    fn is_running(&self, job: &str) -> bool {
        self.meetings.values().any(|record| record.job == job && record.meeting.has_ranks_at_work())
    }

    /// Assigns the ranks of a meeting that is complete, or tells a running one of newcomers.
    fn advance(&mut self, key: ClientId, mut replies: Replies) -> Replies {
        let MeetingRecord { job, meeting, last_event, .. } =
            self.meetings.get_mut(&key).expect("it has a client");
        *last_event = Instant::now();
        let servers = self.unassigned.iter().filter(|(_, it)| it.kind == JoinKind::Server).count();
        let is_newcomer = |it: &JoinRequest| it.kind == JoinKind::Elastic && it.job == *job;
        if meeting.is_complete(servers) {
            let admits = meeting.admits();
            let extras = self
                .unassigned
                .extract_if(.., |(_, it)| it.kind == JoinKind::Server || admits && is_newcomer(it));
            let extras = Vec::from_iter(extras);
            self.meeting_of.extend(extras.iter().map(|extra| (extra.0, key)));
            replies.extend(meeting.assign_ranks(extras));
        } else if self.unassigned.iter().any(|(_, it)| is_newcomer(it)) {
            replies.extend(meeting.announce_newcomer());
        }
        replies
    }

    pub fn receive(&mut self, client: ClientId, message: ToOrchestrator) -> Replies {
        let Some(&key) = self.meeting_of.get(&client) else {
            let ToOrchestrator::GiveUp(limit) = message else { return Vec::new() };
            self.unassigned.retain(|waiting| waiting.0 != client);
            let awaited = "a group to admit this process; the running job must call `admit`";
            let error = CollectiveError::join_timeout(limit, awaited);
            return vec![(client, ToNode::Refused(error))];
        };
        let Some(MeetingRecord { meeting, .. }) = self.meetings.get_mut(&key) else {
            return Vec::new();
        };
        if matches!(message, ToOrchestrator::Notice(Notice::Left { .. })) {
            self.first_to_stop = self.first_to_stop.or(meeting.launcher_rank_of(client));
        }
        let replies = meeting.receive(client, message);
        if let Some((_, ToNode::Start(_))) = replies.first() {
            self.superseded.truncate(MOST_REMEMBERED);
            meeting.parent().into_iter().for_each(|parent| self.superseded.push_front(parent));
            meeting
                .new_launcher_ranks()
                .for_each(|launcher_rank| *self.admissions.entry(launcher_rank).or_default() += 1);
            self.left_out = self.admissions.keys().copied().collect();
            meeting
                .launcher_ranks()
                .for_each(|launcher_rank| _ = self.left_out.remove(&launcher_rank));
        }
        self.advance(key, replies)
    }

    pub fn disconnect(&mut self, client: ClientId, cause: String) -> Replies {
        self.unassigned.retain(|waiting| waiting.0 != client);
        let Some(record) =
            self.meeting_of.remove(&client).and_then(|key| self.meetings.get_mut(&key))
        else {
            return Vec::new();
        };
        self.first_to_stop = self.first_to_stop.or(record.meeting.launcher_rank_of(client));
        record.last_event = Instant::now();
        let (mut replies, job) = (record.meeting.disconnect(client, cause), record.job.clone());
        if !self.is_running(&job) {
            // With nobody left to admit them, newcomers start the job afresh.
            let orphans = self
                .unassigned
                .extract_if(.., |(_, it)| it.kind == JoinKind::Elastic && it.job == job);
            for (client, request) in Vec::from_iter(orphans) {
                replies.extend(self.join(client, request));
            }
        }
        replies
    }
}
