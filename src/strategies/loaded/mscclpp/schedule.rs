//! One order in which the thread blocks can run.

use std::collections::HashMap;
use std::fmt;

use super::actions::{Action, BlockStep, Counter, Thread};
use super::budget::Budget;
use super::format::File;

/// One action, as it is run.
#[derive(Clone, Copy)]
pub struct BlockEvent<'a> {
    pub thread: &'a Thread<'a>,
    /// The thread block's index among those of all ranks.
    pub thread_id: usize,
    step: usize,
    pub action: &'a Action<'a>,
}

impl<'a> BlockEvent<'a> {
    fn step(&self) -> &'a BlockStep<'a> {
        &self.thread.steps[self.step]
    }
}

impl fmt::Display for BlockEvent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.thread.describe(self.step, self.step().name))
    }
}

fn events_of<'a>(thread_id: usize, thread: &'a Thread<'a>) -> impl Iterator<Item = BlockEvent<'a>> {
    thread.steps.iter().enumerate().flat_map(move |(step, BlockStep { actions, .. })| {
        actions.iter().map(move |action| BlockEvent { thread, thread_id, step, action })
    })
}

/// Runs the thread blocks round-robin, one operation at a time.
pub fn run<'a>(
    file: &File,
    threads: &'a [Thread<'a>],
    budget: &mut Budget,
) -> Result<Vec<BlockEvent<'a>>, String> {
    let mut counts: HashMap<Counter, i64> = HashMap::new();
    let mut attempt = |event: &BlockEvent<'a>| {
        let (counter, needed, change) = match *event.action {
            Action::Move { .. } => return true,
            Action::Signal(counter) => (counter, i64::MIN, 1),
            Action::Take(counter) => (counter, 1, -1),
            Action::Await(counter, signals) => (counter, signals.try_into().unwrap_or(i64::MAX), 0),
        };
        let count = counts.entry(counter).or_insert_with(|| counter.initial(file));
        let is_ready = *count >= needed;
        if is_ready {
            *count += change;
        }
        is_ready
    };

    let mut pending: Vec<_> =
        threads.iter().enumerate().map(|(id, thread)| events_of(id, thread).peekable()).collect();
    let mut events = Vec::new();
    loop {
        pending.retain_mut(|rest| rest.peek().is_some());
        let Some(&first) = pending.first_mut().and_then(|rest| rest.peek()) else {
            return Ok(events);
        };
        budget.spend(pending.len().saturating_mul(Budget::LOOKUP))?;
        let before = events.len();
        for rest in &mut pending {
            let step = rest.peek().map(|event| event.step);
            while let Some(event) = rest.next_if(|it| Some(it.step) == step && attempt(it)) {
                events.push(event);
            }
        }
        if events.len() == before {
            return Err(format!("{first}: deadlock"));
        }
    }
}

/// A signal that is left over would let a wait through too soon: in the next call, or in the next
/// pass of its pipeline. If more thread blocks reach a barrier than it waits for, timing decides
/// which of them pass together.
pub fn check_balance(events: &[BlockEvent]) -> Result<(), String> {
    // Pipelines make equally many passes if they take equally much of a chunk in each.
    let pace = |event: &BlockEvent| {
        event.step().pipeline.map(|it| it.unit_size.get() / u64::from(it.num_chunks.get()))
    };
    let mut surplus: HashMap<_, i64> = HashMap::new();
    for event in events {
        match *event.action {
            Action::Signal(counter) => *surplus.entry((counter, pace(event))).or_default() += 1,
            Action::Take(counter) => *surplus.entry((counter, pace(event))).or_default() -= 1,
            _ => {}
        }
    }
    for event in events {
        let surplus = |counter| surplus[&(counter, pace(event))];
        let fault = match *event.action {
            Action::Await(counter @ Counter::Barrier { .. }, blocks) => {
                let arrivals = surplus(counter);
                (arrivals != blocks as i64)
                    .then(|| format!("{arrivals} thread blocks reach this barrier for {blocks}"))
            }
            Action::Signal(Counter::Barrier { .. } | Counter::Packet(_)) => None,
            Action::Signal(counter) | Action::Take(counter) => {
                let must_balance =
                    pace(event).is_some() || matches!(counter, Counter::Channel { .. });
                (must_balance && surplus(counter) != 0)
                    .then(|| "its signals and waits do not pair up".into())
            }
            _ => None,
        };
        if let Some(fault) = fault {
            return Err(format!("{event}: {fault}"));
        }
    }
    Ok(())
}
