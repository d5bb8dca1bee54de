//! The host's direct plans, in the two forms that device routes run.
//!
//! No route says for itself who sends and reduces what. It takes the one-shot, two-shot or
//! centralized plan that the verifier proves, in which all terms meet in one step.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::collective::Collective;
use crate::executor::Cut;
use crate::rank::Rank;
use crate::strategies::{Algorithm, AllReduceStrategy, Catalog, Location, Operand, Plan, Topology};

/// Chunks of a whole start at multiples of this, as device allocations do.
pub const ALIGNMENT: usize = 256;

/// Who reduces, in an all-reduce or a reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reducers {
    /// One rank, which takes the fewest launches.
    One,
    /// Each rank a share, which uses all devices and their links.
    All,
}

fn plan(collective: Collective, reducers: Reducers, size: usize, rank: Rank) -> Plan {
    let strategy = match reducers {
        Reducers::One => AllReduceStrategy::Centralized,
        Reducers::All => AllReduceStrategy::TwoShot,
    };
    let one_host = vec![Location { machine: 0, host: 0, process: 0, crowded: false }; size];
    let algorithm = Algorithm::Flat(strategy);
    Catalog::default().plan(collective, algorithm, &Topology::new(one_host), rank)
}

/// A place in one rank's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Slot {
    /// A chunk of the caller's.
    Input(usize),
    Output(usize),
    /// A term of the rank's reduction, and the result of that.
    Term(usize),
    Result,
}

/// Transfers that run all at once. A copy within a rank is a send to itself.
#[derive(Default)]
pub struct Stage {
    pub sends: Vec<(Rank, Slot)>,
    pub receives: Vec<(Rank, Slot)>,
}

#[derive(Clone, Copy)]
pub struct Reduction {
    pub chunk: usize,
    pub terms: usize,
    /// Whether this rank's output gets the result.
    pub is_kept: bool,
}

/// One rank's plan, for a route that sends and receives.
#[derive(Default)]
pub struct Schedule {
    pub chunks: usize,
    pub before: Stage,
    pub reduction: Option<Reduction>,
    pub after: Stage,
}

impl Schedule {
    pub fn new(collective: Collective, reducers: Reducers, size: usize, own: Rank) -> Self {
        let Plan { chunks, steps, .. } = plan(collective, reducers, size, own);
        let mut schedule = Self { chunks, ..Self::default() };
        // Signals carry only the signature, which the ranks have compared already.
        for step in steps.iter().filter(|step| step.span.count > 0) {
            let chunk = step.span.start;
            match step.sources[..] {
                [Operand::Input] => {
                    schedule.stage().send(own, Slot::Input(chunk), chunk, &step.destinations)
                }
                [source] => {
                    assert_eq!(
                        step.destinations,
                        [Operand::Output],
                        "a direct plan forwards nothing"
                    );
                    schedule.stage().receive(own, source, chunk, Slot::Output(chunk));
                }
                ref terms => {
                    assert!(schedule.reduction.is_none(), "a direct plan reduces once");
                    for (index, &term) in terms.iter().enumerate() {
                        schedule.before.receive(own, term, chunk, Slot::Term(index));
                    }
                    let is_kept = step.destinations.contains(&Operand::Output);
                    schedule.reduction = Some(Reduction { chunk, terms: terms.len(), is_kept });
                    schedule.after.send(own, Slot::Result, chunk, &step.destinations);
                }
            }
        }
        schedule
    }

    /// The stage that the next step belongs to.
    fn stage(&mut self) -> &mut Stage {
        if self.reduction.is_some() { &mut self.after } else { &mut self.before }
    }
}

impl Stage {
    fn send(&mut self, own: Rank, slot: Slot, chunk: usize, destinations: &[Operand]) {
        for destination in destinations {
            self.sends.push((destination.peer().unwrap_or(own), slot));
            if *destination == Operand::Output {
                self.receives.push((own, Slot::Output(chunk)));
            }
        }
    }

    fn receive(&mut self, own: Rank, source: Operand, chunk: usize, slot: Slot) {
        self.receives.push((source.peer().unwrap_or(own), slot));
        if source == Operand::Input {
            self.sends.push((own, Slot::Input(chunk)));
        }
    }
}

/// Reduces chunks of some ranks' inputs into chunks of some ranks' outputs.
pub struct Move {
    /// The rank that does this in the plan.
    pub worker: Rank,
    pub sources: Vec<(Rank, usize)>,
    pub destinations: Vec<(Rank, usize)>,
}

/// All ranks' plans, for a route on which a rank reaches the others' memory. Moves are independent.
pub struct Moves {
    pub chunks: usize,
    pub all: Vec<Move>,
}

impl Moves {
    pub fn new(collective: Collective, reducers: Reducers, size: usize) -> Self {
        let schedules: Vec<_> =
            Rank::all(size).map(|rank| Schedule::new(collective, reducers, size, rank)).collect();
        let stages = || {
            let ranks = Rank::all(size).zip(&schedules);
            ranks.flat_map(|(rank, schedule)| [(rank, &schedule.before), (rank, &schedule.after)])
        };
        let mut in_flight = HashMap::<_, VecDeque<_>>::new();
        for (from, stage) in stages() {
            for &(to, slot) in &stage.sends {
                in_flight.entry((from, to)).or_default().push_back(slot);
            }
        }

        let mut terms = vec![Vec::new(); size];
        let mut readers = BTreeMap::<_, Vec<_>>::new();
        for (to, stage) in stages() {
            for &(from, slot) in &stage.receives {
                let sent = in_flight.get_mut(&(from, to)).and_then(VecDeque::pop_front);
                match (sent.expect("every receive has its send"), slot) {
                    (sent, Slot::Output(chunk)) => {
                        readers.entry((from, sent)).or_default().push((to, chunk))
                    }
                    (Slot::Input(chunk), Slot::Term(_)) => terms[to.index()].push((from, chunk)),
                    other => unreachable!("a direct plan has no transfer {other:?}"),
                }
            }
        }
        let all = readers.into_iter().map(|((worker, sent), destinations)| {
            let sources = match sent {
                Slot::Input(chunk) => vec![(worker, chunk)],
                _ => std::mem::take(&mut terms[worker.index()]),
            };
            Move { worker, sources, destinations }
        });
        Self { chunks: schedules[0].chunks, all: all.collect() }
    }
}

/// The bytes of each chunk in one rank's buffers.
#[derive(Serialize, Deserialize)]
pub struct ChunkRanges {
    pub input: Vec<Range<usize>>,
    pub output: Vec<Range<usize>>,
}

impl ChunkRanges {
    pub fn new(cut: Cut, chunks: usize) -> Self {
        match cut {
            Cut::Whole(total) => {
                let length = total.div_ceil(chunks).next_multiple_of(ALIGNMENT);
                let share =
                    |chunk: usize| total.min(chunk * length)..total.min((chunk + 1) * length);
                let shares: Vec<_> = (0..chunks).map(share).collect();
                Self { input: shares.clone(), output: shares }
            }
            Cut::Blocks { input, output, .. } | Cut::Ragged { input, output, .. } => Self {
                input: (0..chunks).map(|chunk| input.get(chunk)).collect(),
                output: (0..chunks).map(|chunk| output.get(chunk)).collect(),
            },
        }
    }
}

#[cfg(test)]
mod tests;
