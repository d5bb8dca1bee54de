//! Which events come before which in every run, as vector clocks.
//!
//! The n-th wait on a counter follows its first n signals, unless a later signal can overtake one
//! of them. That shows only once the later one is given. So a pass assumes that no signal is
//! overtaken, and is repeated with the exceptions that it has found until it finds no new one.

use std::collections::{HashMap, HashSet};

use super::actions::{Action, Counter};
use super::budget::Budget;
use super::format::File;
use super::schedule::BlockEvent;

/// Bounds the memory that all clocks of a pass take.
const MOST_ENTRIES: usize = 1 << 26;

/// The n-th action of a thread, from 1.
#[derive(Clone, Copy)]
pub struct Timestamp {
    thread_id: usize,
    time: u32,
}

/// How many actions of each thread are known to be done.
#[derive(Clone)]
pub struct VectorClock(Vec<u32>);

impl VectorClock {
    pub fn follows(&self, timestamp: Timestamp) -> bool {
        self.0[timestamp.thread_id] >= timestamp.time
    }

    pub fn has_heard_from(&self, thread_id: usize) -> bool {
        self.0[thread_id] > 0
    }

    fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own = (*own).max(*other));
    }
}

#[derive(Default)]
struct History {
    /// Each signal, with a clock that follows it and all earlier signals.
    signals: Vec<(Timestamp, VectorClock)>,
    takes: Vec<Timestamp>,
}

pub struct HappensBefore<'a> {
    file: &'a File,
    clocks: Vec<VectorClock>,
    histories: HashMap<Counter<'a>, History>,
    /// `(counter, n)` says that a later signal can overtake one of the counter's first `n`.
    overtaken: HashSet<(Counter<'a>, usize)>,
    has_found_more: bool,
}

impl<'a> HappensBefore<'a> {
    pub fn new(file: &'a File, threads: usize, events: &[BlockEvent]) -> Result<Self, String> {
        let signals = events.iter().filter(|it| matches!(it.action, Action::Signal(_))).count();
        if (threads + signals).saturating_mul(threads) > MOST_ENTRIES {
            return Err("it has too many thread blocks that wait for each other".into());
        }
        let clocks = vec![VectorClock(vec![0; threads]); threads];
        let (histories, overtaken) = Default::default();
        Ok(Self { file, clocks, histories, overtaken, has_found_more: false })
    }

    pub fn clock(&self, thread_id: usize) -> &VectorClock {
        &self.clocks[thread_id]
    }

    /// Goes back to the start, if the pass that has ended assumed too much.
    pub fn restart(&mut self) -> bool {
        if self.has_found_more {
            self.clocks.iter_mut().for_each(|clock| clock.0.fill(0));
            self.histories.clear();
        }
        std::mem::take(&mut self.has_found_more)
    }

    pub fn advance(
        &mut self,
        event: &BlockEvent<'a>,
        budget: &mut Budget,
    ) -> Result<Timestamp, String> {
        let thread_id = event.thread_id;
        self.clocks[thread_id].0[thread_id] += 1;
        let now = Timestamp { thread_id, time: self.clocks[thread_id].0[thread_id] };
        let (Action::Signal(counter) | Action::Take(counter) | Action::Await(counter, _)) =
            *event.action
        else {
            return Ok(now);
        };
        let History { signals, takes } = self.histories.entry(counter).or_default();
        budget.spend(Budget::LOOKUP + 2 * self.clocks.len() + signals.len() + takes.len())?;
        let clock = &mut self.clocks[thread_id];

        let given = match *event.action {
            Action::Await(_, given) => given,
            Action::Take(_) => {
                takes.push(now);
                let taken = takes.iter().filter(|&&take| clock.follows(take)).count();
                usize::try_from(taken as i64 - counter.initial(self.file)).unwrap_or(0)
            }
            _ => {
                let followed = signals.iter().take_while(|signal| clock.follows(signal.0)).count();
                budget.spend((signals.len() - followed).saturating_mul(Budget::LOOKUP))?;
                for count in followed + 1..=signals.len() {
                    self.has_found_more |= self.overtaken.insert((counter, count));
                }
                let mut after_all = clock.clone();
                signals.last().into_iter().for_each(|last| after_all.join(&last.1));
                signals.push((now, after_all));
                return Ok(now);
            }
        };
        let certain = (1..=given).rev().find(|&count| !self.overtaken.contains(&(counter, count)));
        if let Some(count) = certain {
            clock.join(&signals[count - 1].1);
        }
        budget.spend((given - certain.unwrap_or(0)).saturating_mul(Budget::LOOKUP))?;
        Ok(now)
    }
}
