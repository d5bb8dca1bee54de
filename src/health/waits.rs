//! The long waits of this process, in all groups of one job. The waiting threads themselves drive the
//! [deadlock detector](super::deadlock), so a job of threads needs no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::census;
use super::deadlock::{Answer, Detector, Question, Verdict, WaitNews};
use super::threads::{ThreadState, Users};
use super::wait_graph::{BlockedRank, RankId, Snapshot, Wait};
use super::warning::warn;
use crate::error::CollectiveError;

const SURVEY_PERIOD: Duration = Duration::from_millis(100);
/// A program may have such a cycle in every step, so warnings come ever more rarely.
const FIRST_WARNING_PAUSE: Duration = Duration::from_secs(60);

/// The way to the job's other processes.
pub(crate) trait WaitUplink: Send + Sync {
    fn publish(&self, news: WaitNews);

    /// Whether all that this process has sent in `group` has arrived, as far as there is room for it.
    fn is_quiet(&self, group: u64) -> bool;
}

struct OwnWait {
    wait: Wait,
    thread: Arc<ThreadState>,
    /// The value of [`State::polls`] at its last two polls.
    polled: [u64; 2],
}

struct State {
    detector: Detector,
    waits: BTreeMap<u64, OwnWait>,
    next_number: u64,
    polls: u64,
    /// Those that are yet to be answered, each with the count of polls when it came.
    questions: Vec<(Question, u64)>,
    last_survey: Duration,
    /// For a waiting thread to print, since that may block.
    warning: Option<String>,
    /// The earliest time for it, and the pause after it.
    next_warning: (Duration, Duration),
}

pub(crate) struct Waits {
    process: u64,
    since: Instant,
    ranks: Mutex<Vec<Weak<Users>>>,
    state: Mutex<State>,
    uplink: OnceLock<Box<dyn WaitUplink>>,
}

/// Takes its wait off the record when dropped.
pub(crate) struct WaitEntry<'a> {
    waits: &'a Waits,
    number: u64,
}

impl Waits {
    /// `process` is unique within the job.
    pub fn new(process: u64) -> Self {
        let state = State {
            detector: Detector::new(process),
            waits: BTreeMap::new(),
            next_number: 0,
            polls: 0,
            questions: Vec::new(),
            last_survey: Duration::ZERO,
            warning: None,
            next_warning: (Duration::ZERO, FIRST_WARNING_PAUSE),
        };
        let (ranks, uplink) = Default::default();
        Self { process, since: Instant::now(), ranks, state: Mutex::new(state), uplink }
    }

    pub fn connect(&self, uplink: impl WaitUplink + 'static) {
        let _ = self.uplink.set(Box::new(uplink));
    }

    pub fn add_rank(&self, users: &Arc<Users>) {
        let mut ranks = self.ranks.lock();
        if ranks.len() == ranks.capacity() {
            ranks.retain(|rank| rank.strong_count() > 0);
        }
        ranks.push(Arc::downgrade(users));
    }

    fn ranks(&self) -> Vec<Arc<Users>> {
        self.ranks.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Whether the current thread keeps a rank of `group` from asking for a new one.
    pub(super) fn holds_up(&self, group: u64) -> bool {
        let is_awaited = |rank: &Users| rank.group == group && !rank.has_moved_on.load(Relaxed);
        self.ranks().iter().any(|rank| is_awaited(rank) && rank.depends_on_current_thread())
    }

    /// Records a wait of the current thread.
    pub fn enter(&self, wait: Wait) -> WaitEntry<'_> {
        let mut state = self.state.lock();
        state.next_number += 1;
        let (number, thread) = (state.next_number, ThreadState::current());
        state.waits.insert(number, OwnWait { wait, thread, polled: [0; 2] });
        WaitEntry { waits: self, number }
    }

    /// Takes in another process's news.
    pub fn note(&self, news: &WaitNews) {
        self.take_in(&mut self.state.lock(), news);
    }

    fn take_in(&self, state: &mut State, news: &WaitNews) {
        match news {
            WaitNews::Snapshot { process, snapshot } => {
                state.detector.note_snapshot(*process, snapshot);
            }
            WaitNews::Question(question) if question.processes.contains(&self.process) => {
                state.questions.retain(|(earlier, _)| earlier.id.0 != question.id.0);
                state.questions.push((question.clone(), state.polls));
            }
            WaitNews::Question(_) => {}
            WaitNews::Answer { id, process, answer } => {
                state.detector.note_answer(*id, *process, *answer)
            }
            WaitNews::Verdict(verdict) => self.carry_out(state, verdict),
        }
    }

    fn carry_out(&self, state: &mut State, verdict: &Verdict) {
        let Verdict { waits, groups, is_certain, ranks, text } = verdict;
        let is_involved = waits.iter().any(|wait| wait.0 == self.process);
        let (now, (next_warning, pause)) = (self.since.elapsed(), state.next_warning);
        if *is_certain {
            // All the groups fail at once, before any rank can leave one of them over it.
            let error = CollectiveError::Deadlock { ranks: ranks.clone(), cycle: text.clone() };
            let involved = self.ranks().into_iter().filter(|rank| groups.contains(&rank.group));
            involved.for_each(|rank| (rank.fail_group)(error.clone()));
        } else if is_involved && now >= next_warning {
            state.next_warning = (now + pause, 2 * pause);
            state.warning = Some(format!(
                "ranks wait for each other in a cycle, which only another thread can end:{text}"
            ));
        }
    }

    fn publish(&self, state: &mut State, news: WaitNews) {
        // The others must have a verdict before they hear of anything that follows from it here.
        if let Some(uplink) = self.uplink.get() {
            uplink.publish(news.clone());
        }
        self.take_in(state, &news);
    }

    fn survey(&self, state: &mut State, now: Duration) {
        let (process, snapshot) = (self.process, self.snapshot(state));
        if state.detector.note_snapshot(process, &snapshot) {
            self.publish(state, WaitNews::Snapshot { process, snapshot });
        }
        // Between its last two polls, a thread has looked at its links.
        let all_looked = state.waits.values().map(|wait| wait.polled[0]).min().unwrap_or(0);
        let due = state.questions.extract_if(.., |(_, asked)| all_looked > *asked);
        for (Question { id, ranks, .. }, _) in Vec::from_iter(due) {
            let answer = self.answer(state, &ranks);
            self.publish(state, WaitNews::Answer { id, process, answer });
        }
        if let Some(news) = state.detector.advance(now) {
            self.publish(state, news);
        }
    }

    fn snapshot(&self, state: &State) -> Snapshot {
        let (by_thread, mut blocked) = (state.waits_by_thread(), BTreeMap::new());
        for rank in self.ranks() {
            let threads = rank.active();
            let waits: Vec<_> = threads.iter().filter_map(|it| by_thread.wait_of(it)).collect();
            if !waits.is_empty() {
                let is_certain = waits.len() == threads.len();
                blocked.insert((rank.group, rank.rank), BlockedRank { waits, is_certain });
            }
        }
        let waits = state.waits.iter().map(|(&number, own)| (number, own.wait.clone())).collect();
        Snapshot { waits, blocked }
    }

    fn answer(&self, state: &State, needed: &BTreeSet<RankId>) -> Answer {
        let groups: BTreeSet<_> = needed.iter().map(|rank| rank.0).collect();
        if self.uplink.get().is_some_and(|uplink| groups.iter().any(|&it| !uplink.is_quiet(it))) {
            return Answer::Sending;
        }
        let (mut ranks, by_thread, tasks) =
            (self.ranks(), state.waits_by_thread(), census::tasks());
        let users: Vec<_> = ranks.iter().flat_map(|rank| rank.active()).collect();
        let tids: BTreeSet<_> = users.iter().filter_map(|thread| thread.tid).collect();
        let is_user = |task: &census::Task| task.is_librarys || tids.contains(&task.tid);
        let all_wait = users.iter().all(|thread| by_thread.wait_of(thread).is_some())
            && tasks.as_ref().is_some_and(|tasks| tasks.iter().all(is_user));

        // A thread that is busy with something else may have a rank that it has made, or been started with.
        let known = ThreadState::known_tids();
        let busy = tasks.iter().flatten().filter(|task| !task.is_librarys && !task.is_parked);
        let strangers: BTreeSet<_> =
            busy.map(|task| task.tid).filter(|tid| !known.contains(tid)).collect();
        let may_be_held = |rank: &Arc<Users>| {
            rank.has_clones()
                || strangers.last().copied() > rank.newest_tid
                || rank.maker.is_some_and(|maker| strangers.contains(&maker))
        };
        ranks.retain(|rank| needed.contains(&(rank.group, rank.rank)));
        if !all_wait && ranks.iter().any(may_be_held) { Answer::Doubtful } else { Answer::Stuck }
    }
}

struct WaitsByThread(BTreeMap<*const ThreadState, u64>);

impl State {
    fn waits_by_thread(&self) -> WaitsByThread {
        WaitsByThread(
            self.waits.iter().map(|(&number, it)| (Arc::as_ptr(&it.thread), number)).collect(),
        )
    }
}

impl WaitsByThread {
    /// The wait that holds `thread` up: its own, or that of a worker that it awaits.
    fn wait_of(&self, thread: &Arc<ThreadState>) -> Option<u64> {
        self.0.get(&Arc::as_ptr(&thread.clone().delegate())).copied()
    }
}

impl WaitEntry<'_> {
    /// To be called each time that the thread has looked at its links in vain. If the wait can never
    /// end, its group fails.
    pub fn poll(&self) {
        let mut state = self.waits.state.lock();
        state.polls += 1;
        let (polls, now) = (state.polls, self.waits.since.elapsed());
        let own = state.waits.get_mut(&self.number).expect("it is there until this is dropped");
        own.polled = [own.polled[1], polls];
        if now - state.last_survey >= SURVEY_PERIOD {
            state.last_survey = now;
            self.waits.survey(&mut state, now);
        }
        if let Some(warning) = state.warning.take() {
            drop(state);
            warn(&warning);
        }
    }
}

impl Drop for WaitEntry<'_> {
    fn drop(&mut self) {
        self.waits.state.lock().waits.remove(&self.number);
    }
}
