//! All that an orchestrator knows: which caller belongs to which meeting, and who waits for one.
//! No sockets: each event returns the messages to send.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::meeting::{Caller, Meeting, Replies};
use super::protocol::{Application, GroupId, Role, ToNode, ToOrchestrator};
use crate::error::CollectiveError;
use crate::health::Notice;

/// How long a meeting that failed keeps telling latecomers why.
pub const MOURNING: Duration = Duration::from_secs(3);
const MOST_REMEMBERED: usize = 1 << 16;

struct Entry {
    job: String,
    /// Tells apart the meetings at which a job re-forms. 0 for its first.
    attempt: u64,
    meeting: Meeting,
    last_event: Instant,
}

#[derive(Default)]
pub struct Desk {
    /// Set inside a rank, which serves its own job only.
    pub only_job: Option<String>,
    /// Each under the number of its first caller.
    entries: HashMap<Caller, Entry>,
    homes: HashMap<Caller, Caller>,
    /// Aggregation servers, and newcomers to a running job, until a meeting takes them.
    lobby: Vec<(Caller, Application)>,
    /// Groups that have a successor, and so may not have another.
    superseded: VecDeque<GroupId>,
    pub first_to_stop: Option<usize>,
    /// How many processes with each `BURN_CCL_RANK` have got into a group.
    pub admissions: HashMap<usize, u64>,
    /// The ranks of which the group that formed last has no process, though an earlier one had.
    pub left_out: HashSet<usize>,
}

impl Desk {
    pub fn meetings(&self) -> impl Iterator<Item = &Meeting> {
        self.entries.values().map(|entry| &entry.meeting)
    }

    pub fn apply(&mut self, caller: Caller, application: Application) -> Replies {
        self.entries.retain(|_, Entry { meeting, last_event, .. }| {
            !meeting.is_deserted() || meeting.is_open() && last_event.elapsed() < MOURNING
        });
        let refuse = |error| vec![(caller, ToNode::Refused(error))];
        let (job, role) = (application.job.clone(), application.role);
        let is_running = self.is_running(&job);
        let attempt = match role {
            Role::Server => None,
            _ if self.only_job.as_ref().is_some_and(|only| *only != job) => {
                let reason = "another job meets at this address; choose another port";
                return refuse(CollectiveError::Conflict(reason.into()));
            }
            Role::Elastic if is_running => None,
            Role::Founder | Role::Elastic => Some(0),
            Role::Successor { parent, .. } if self.superseded.contains(&parent) => {
                return refuse(CollectiveError::Excluded);
            }
            Role::Successor { attempt, .. } => Some(attempt),
        };
        let Some(attempt) = attempt else {
            self.lobby.push((caller, application));
            let keys = Vec::from_iter(self.entries.keys().copied());
            return keys.into_iter().flat_map(|key| self.advance(key, Vec::new())).collect();
        };

        let alike = || {
            self.entries.iter().filter(|(_, entry)| (&entry.job, entry.attempt) == (&job, attempt))
        };
        let open = alike().find(|(_, entry)| entry.meeting.is_open()).map(|(&key, _)| key);
        let objection = alike().find_map(|(_, entry)| entry.meeting.objection(&application));
        if let (None, Some(objection)) = (open, objection) {
            return refuse(objection);
        }
        let key = open.unwrap_or(caller);
        let entry = Entry { job, attempt, meeting: Meeting::default(), last_event: Instant::now() };
        let replies = self.entries.entry(key).or_insert(entry).meeting.apply(caller, application);
        self.homes.insert(caller, key);
        self.advance(key, replies)
    }

    fn is_running(&self, job: &str) -> bool {
        self.entries.values().any(|entry| entry.job == job && entry.meeting.has_ranks_at_work())
    }

    /// Seats a meeting that has all it needs, and tells a running one that somebody waits.
    fn advance(&mut self, key: Caller, mut replies: Replies) -> Replies {
        let Entry { job, meeting, last_event, .. } =
            self.entries.get_mut(&key).expect("it has a caller");
        *last_event = Instant::now();
        let servers = self.lobby.iter().filter(|(_, it)| it.role == Role::Server).count();
        let is_newcomer = |it: &Application| it.role == Role::Elastic && it.job == *job;
        if meeting.is_complete(servers) {
            let admits = meeting.admits();
            let guests = self
                .lobby
                .extract_if(.., |(_, it)| it.role == Role::Server || admits && is_newcomer(it));
            let guests = Vec::from_iter(guests);
            self.homes.extend(guests.iter().map(|guest| (guest.0, key)));
            replies.extend(meeting.seat_everyone(guests));
        } else if self.lobby.iter().any(|(_, it)| is_newcomer(it)) {
            replies.extend(meeting.knock());
        }
        replies
    }

    pub fn hear(&mut self, caller: Caller, message: ToOrchestrator) -> Replies {
        let Some(&key) = self.homes.get(&caller) else {
            let ToOrchestrator::GiveUp(seconds) = message else { return Vec::new() };
            self.lobby.retain(|waiting| waiting.0 != caller);
            let reason = format!("timed out after {seconds} s: no group has admitted this process");
            return vec![(caller, ToNode::Refused(CollectiveError::Conflict(reason)))];
        };
        let Some(Entry { meeting, .. }) = self.entries.get_mut(&key) else { return Vec::new() };
        if matches!(message, ToOrchestrator::Notice(Notice::Left { .. })) {
            self.first_to_stop = self.first_to_stop.or(meeting.slot_of(caller));
        }
        let replies = meeting.hear(caller, message);
        if let Some((_, ToNode::Start(_))) = replies.first() {
            self.superseded.truncate(MOST_REMEMBERED);
            meeting.parent().into_iter().for_each(|parent| self.superseded.push_front(parent));
            meeting.new_slots().for_each(|slot| *self.admissions.entry(slot).or_default() += 1);
            self.left_out = self.admissions.keys().copied().collect();
            meeting.slots().for_each(|slot| _ = self.left_out.remove(&slot));
        }
        self.advance(key, replies)
    }

    pub fn hang_up(&mut self, caller: Caller, cause: String) -> Replies {
        self.lobby.retain(|waiting| waiting.0 != caller);
        let Some(entry) = self.homes.remove(&caller).and_then(|key| self.entries.get_mut(&key))
        else {
            return Vec::new();
        };
        self.first_to_stop = self.first_to_stop.or(entry.meeting.slot_of(caller));
        entry.last_event = Instant::now();
        let (mut replies, job) = (entry.meeting.hang_up(caller, cause), entry.job.clone());
        if !self.is_running(&job) {
            // With nobody left to admit them, newcomers start the job afresh.
            let orphans =
                self.lobby.extract_if(.., |(_, it)| it.role == Role::Elastic && it.job == job);
            for (caller, application) in Vec::from_iter(orphans) {
                replies.extend(self.apply(caller, application));
            }
        }
        replies
    }
}
