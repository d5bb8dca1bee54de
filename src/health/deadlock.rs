//! Proves that a cycle of waits is real, with no socket, thread or clock.
//!
//! Snapshots are taken at different moments, and data may be on its way. So the process that finds a
//! knot asks all in it twice. The first round shows that what they sent has arrived. The second shows
//! that each has looked again since, and is still in the same wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::wait_graph::{Knot, RankId, Snapshot, WaitGraph, WaitId};

const ROUNDS: u32 = 2;
/// A question that is not answered by then is asked again.
const PATIENCE: Duration = Duration::from_secs(2);
const MOST_LINES: usize = 16;

/// The process that asks, and its number for the question.
pub(super) type QuestionId = (u64, u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum WaitNews {
    Snapshot {
        process: u64,
        snapshot: Snapshot,
    },
    Question(Question),
    /// Follows the process's snapshot.
    Answer {
        id: QuestionId,
        process: u64,
        answer: Answer,
    },
    Verdict(Verdict),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Question {
    pub id: QuestionId,
    pub processes: BTreeSet<u64>,
    /// Those that the waits need.
    pub ranks: BTreeSet<RankId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// Some of its data is still on the network.
    Sending,
    /// A thread that has yet to use one of the ranks may hold it.
    Doubtful,
    Stuck,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub waits: BTreeSet<WaitId>,
    /// Those in which they wait.
    pub groups: BTreeSet<u64>,
    pub is_certain: bool,
    /// The job's number of each rank in the cycle.
    pub ranks: Vec<usize>,
    /// A line for each.
    pub text: String,
}

struct Inquiry {
    knot: Knot,
    question: QuestionId,
    asked: Duration,
    unanswered: BTreeSet<u64>,
    rounds_passed: u32,
    is_doubtful: bool,
}

pub(super) struct Detector {
    process: u64,
    snapshots: BTreeMap<u64, Snapshot>,
    /// The knots of this process's waits, or `None` if a snapshot has changed since.
    knots: Option<Vec<Knot>>,
    inquiry: Option<Inquiry>,
    questions: u64,
    /// The knots that have had their verdict, and when to look at each again.
    settled: Vec<(Knot, Duration)>,
}

impl Detector {
    pub fn new(process: u64) -> Self {
        let (snapshots, settled) = Default::default();
        Self { process, snapshots, knots: None, inquiry: None, questions: 0, settled }
    }

    /// Returns whether it is news.
    pub fn note_snapshot(&mut self, process: u64, snapshot: &Snapshot) -> bool {
        let is_news = self.snapshots.get(&process) != Some(snapshot);
        if is_news {
            self.snapshots.insert(process, snapshot.clone());
            self.knots = None;
        }
        is_news
    }

    pub fn note_answer(&mut self, id: QuestionId, process: u64, answer: Answer) {
        let Some(inquiry) = self.inquiry.as_mut().filter(|it| it.question == id) else { return };
        inquiry.unanswered.remove(&process);
        inquiry.is_doubtful |= answer == Answer::Doubtful;
        if answer == Answer::Sending {
            self.inquiry = None;
        }
    }

    /// Returns what to tell every process, this one included.
    pub fn advance(&mut self, now: Duration) -> Option<WaitNews> {
        let knots = self.knots.get_or_insert_with(|| find_knots(&self.snapshots, self.process));
        self.settled.retain(|(knot, until)| now < *until && knots.contains(knot));
        let knot = knots.iter().find(|&knot| self.settled.iter().all(|it| it.0 != *knot))?.clone();
        let is_current = |it: &&Inquiry| it.knot == knot && now - it.asked < PATIENCE;
        let (rounds_passed, is_doubtful) = match self.inquiry.as_ref().filter(is_current) {
            Some(it) if it.unanswered.is_empty() => (it.rounds_passed + 1, it.is_doubtful),
            Some(_) => return None,
            None => (0, false),
        };
        if rounds_passed == ROUNDS {
            // A doubt can end with no change to any snapshot.
            let until = if knot.is_certain { now + PATIENCE } else { Duration::MAX };
            self.settled.push((knot.clone(), until));
            self.inquiry = None;
            let is_certain = knot.is_certain && !is_doubtful;
            return Some(WaitNews::Verdict(self.verdict(Knot { is_certain, ..knot })));
        }
        let question = self.question(&knot);
        let (asked, unanswered) = (now, question.processes.clone());
        self.inquiry = Some(Inquiry {
            knot,
            question: question.id,
            asked,
            unanswered,
            rounds_passed,
            is_doubtful,
        });
        Some(WaitNews::Question(question))
    }

    fn question(&mut self, knot: &Knot) -> Question {
        self.questions += 1;
        let (graph, mut ranks) = (WaitGraph::new(&self.snapshots), BTreeSet::new());
        for wait in knot.waits.iter().map(|&id| graph.wait(id)) {
            ranks.extend(wait.needs.iter().map(|need| (wait.rank.0, need.0)));
        }
        let processes = knot.waits.iter().map(|wait| wait.0).collect();
        Question { id: (self.process, self.questions), processes, ranks }
    }

    fn verdict(&self, Knot { cycle, waits, is_certain }: Knot) -> Verdict {
        let graph = WaitGraph::new(&self.snapshots);
        let mut cycle: Vec<_> = cycle.into_iter().map(|id| graph.wait(id)).collect();
        let lowest = (0..cycle.len()).min_by_key(|&at| cycle[at].job_rank).unwrap_or(0);
        cycle.rotate_left(lowest);
        let mut text: String =
            cycle.iter().take(MOST_LINES).map(|it| format!("\n  {}", it.text)).collect();
        if cycle.len() > MOST_LINES {
            text += &format!("\n  and {} more", cycle.len() - MOST_LINES);
        }
        let groups = waits.iter().map(|&id| graph.wait(id).rank.0).collect();
        let ranks = cycle.iter().map(|wait| wait.job_rank).collect();
        Verdict { waits, groups, is_certain, ranks, text }
    }
}

/// The certain ones come first.
fn find_knots(snapshots: &BTreeMap<u64, Snapshot>, process: u64) -> Vec<Knot> {
    let graph = WaitGraph::new(snapshots);
    let own = snapshots.get(&process).into_iter().flat_map(|snapshot| snapshot.waits.keys());
    let mut knots: Vec<_> = own.filter_map(|&number| graph.knot_of((process, number))).collect();
    knots.sort_by_key(|knot| !knot.is_certain);
    knots
}
