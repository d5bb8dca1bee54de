//! Random valid plans. Each starts as a plain one, in which data takes a random way through scratch
//! slots. Random rewrites then make it tighter, and stay if the verifier accepts them.

use std::ops::Range;

use burn_ccl::plan::Place::{self, Input, Loan, Output, Peer, Reply, Scratch};
use burn_ccl::plan::{Collective, ExecutionPlan, PlanBuilder, Protocol};
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};

const REWRITES: usize = 150;

#[derive(Clone)]
struct Step {
    chunks: Range<usize>,
    from: Vec<Place>,
    to: Vec<Place>,
}

/// A term, a partial sum or a result, and where it is.
#[derive(Clone, Copy)]
struct Held {
    rank: usize,
    place: Place,
}

struct Writer<'a> {
    rng: &'a mut SmallRng,
    /// Of each rank.
    steps: Vec<Vec<Step>>,
    slots: usize,
    /// Those that are being worked on.
    chunks: Range<usize>,
}

/// For a root of 0.
pub fn random_plan(rng: &mut SmallRng, collective: Collective, ranks: usize) -> ExecutionPlan {
    let mut writer = Writer { rng, steps: vec![Vec::new(); ranks], slots: 0, chunks: 0..0 };
    let chunks = writer.write(collective);
    let mut steps = writer.steps;

    let protocol = if rng.random_bool(0.25) { Protocol::Packets } else { Protocol::Bulk };
    let build = |steps: &[Vec<Step>], in_place| {
        let mut plan = PlanBuilder::new("random", collective, ranks, chunks);
        for (rank, steps) in steps.iter().enumerate() {
            for Step { chunks, from, to } in steps.iter().cloned() {
                plan.step(rank, chunks, from, to);
            }
        }
        plan.in_place(in_place).protocol(protocol).build()
    };
    let in_place = rng.random_bool(0.5) && build(&steps, true).is_ok();
    let mut plan = build(&steps, in_place).expect("the plain plan is right");
    for _ in 0..REWRITES {
        let mut changed = steps.clone();
        if rewrite(&mut changed[rng.random_range(0..ranks)], rng).is_some()
            && let Ok(tighter) = build(&changed, in_place)
        {
            (steps, plan) = (changed, tighter);
        }
    }
    plan
}

/// Changes one rank's steps, in a way that may well make the plan wrong.
fn rewrite(steps: &mut Vec<Step>, rng: &mut SmallRng) -> Option<()> {
    let at = rng.random_range(0..steps.len());
    let slot = steps[at].to.iter().copied().find(|place| matches!(place, Scratch(_)));
    match rng.random_range(0..8) {
        // The step does the work of a later copy, and its slot goes if that was the last use.
        0..=2 => {
            let copy = at + steps[at..].iter().position(|it| it.from == slot.as_slice())?;
            let copy = (copy > at).then(|| steps.remove(copy))?;
            steps[at].to.extend(copy.to);
            if !steps.iter().any(|step| step.from.iter().any(|&place| Some(place) == slot)) {
                steps[at].to.retain(|&place| Some(place) != slot);
            }
        }
        // The output, or a slot that is used again and again, stands in for this one.
        3 | 4 => {
            let (slot, other) = (slot?, if rng.random_bool(0.8) { Output } else { Scratch(0) });
            let places = steps.iter_mut().flat_map(|step| step.from.iter_mut().chain(&mut step.to));
            places.filter(|place| **place == slot).for_each(|place| *place = other);
        }
        5 => steps[at].to.shuffle(rng),
        _ => {
            let step = steps.remove(at);
            let later = (at + rng.random_range(0..5)).saturating_sub(2);
            steps.insert(later.min(steps.len()), step);
        }
    }
    Some(())
}

impl Writer<'_> {
    /// Returns how many chunks there are.
    fn write(&mut self, collective: Collective) -> usize {
        use Collective::*;
        let ranks = self.steps.len();
        let everyone: Vec<_> = (0..ranks).collect();
        let input_of = |rank| vec![Held { rank, place: Input }];
        let has_blocks = !matches!(collective, AllReduce | Reduce(_) | Broadcast(_));
        let per_block = self.rng.random_range(1..=2);
        let chunks = if has_blocks { ranks * per_block } else { self.rng.random_range(1..=4) };
        if collective != AllReduce {
            self.signal_all();
        }
        while self.chunks.end < chunks {
            let width = if has_blocks { 1 } else { self.rng.random_range(1..=2) };
            let start = self.chunks.end;
            self.chunks = start..chunks.min(start + width);
            let (same, owner) = (self.chunks.clone(), start / per_block);
            match collective {
                AllReduce => self.reduce(&everyone),
                Reduce(_) => self.reduce(&[0]),
                ReduceScatter => self.reduce(&[owner]),
                Broadcast(_) => self.spread(input_of(0), &everyone, same),
                AllGather => self.spread(input_of(owner), &everyone, same),
                Gather(_) => self.spread(input_of(owner), &[0], same),
                Scatter(_) => self.spread(input_of(0), &[owner], same),
                AllToAll => (0..ranks).for_each(|rank| {
                    let home = rank * per_block + start % per_block;
                    self.spread(input_of(rank), &[owner], home..home + 1);
                }),
            }
        }
        chunks
    }

    fn step(&mut self, rank: usize, from: Vec<Place>, to: Vec<Place>) {
        self.steps[rank].push(Step { chunks: self.chunks.clone(), from, to });
    }

    /// A step that keeps its result in a fresh slot, besides writing it to `to`.
    fn keep(&mut self, rank: usize, from: Vec<Place>, mut to: Vec<Place>) -> Held {
        let place = Scratch(self.slots);
        self.slots += 1;
        to.push(place);
        self.step(rank, from, to);
        Held { rank, place }
    }

    fn signal_all(&mut self) {
        let ranks = self.steps.len();
        for rank in 0..ranks {
            let others: Vec<_> = (0..ranks).filter(|&other| other != rank).map(Peer).collect();
            self.step(rank, Vec::new(), others.clone());
            self.step(rank, others, Vec::new());
        }
    }

    fn some_ranks(&mut self, most: usize) -> Vec<usize> {
        let count = self.rng.random_range(1..=most.min(self.steps.len()));
        rand::seq::index::sample(self.rng, self.steps.len(), count).into_vec()
    }

    /// Sums all ranks' terms along a random tree, and gives the total to `takers`.
    fn reduce(&mut self, takers: &[usize]) {
        let mut terms: Vec<_> =
            (0..self.steps.len()).map(|rank| Held { rank, place: Input }).collect();
        while terms.len() > 2 && self.rng.random_bool(0.7) {
            terms.shuffle(self.rng);
            let some = terms.split_off(self.rng.random_range(1..terms.len()));
            let adder = some.choose(self.rng).unwrap().rank;
            terms.extend(self.add(&some, &[adder], &[]));
        }
        let adders = self.some_ranks(3);
        let lenders: Vec<_> = (terms.iter().map(|term| term.rank))
            .filter(|rank| takers.contains(rank) && !adders.contains(rank))
            .filter(|_| self.rng.random_bool(0.7))
            .collect();
        let totals = self.add(&terms, &adders, &lenders);
        let others: Vec<_> = takers.iter().copied().filter(|it| !lenders.contains(it)).collect();
        self.spread(totals, &others, self.chunks.clone());
    }

    /// Each of `adders` sums `terms`. The first replies to the `lenders` with the sum.
    fn add(&mut self, terms: &[Held], adders: &[usize], lenders: &[usize]) -> Vec<Held> {
        for term in terms {
            let lends_to = |adder| adder == adders[0] && lenders.contains(&term.rank);
            let others = adders.iter().filter(|&&adder| adder != term.rank);
            let to: Vec<_> =
                others.map(|&it| if lends_to(it) { Loan(it) } else { Peer(it) }).collect();
            if !to.is_empty() {
                self.step(term.rank, vec![term.place], to);
            }
        }
        let mut sums = Vec::new();
        for &adder in adders {
            let mut sources = Vec::new();
            for term in terms {
                let may_come_early = adder != adders[0] || !lenders.contains(&term.rank);
                sources.push(if term.rank == adder {
                    term.place
                } else if may_come_early && self.rng.random_bool(0.4) {
                    self.keep(adder, vec![Peer(term.rank)], Vec::new()).place
                } else {
                    Peer(term.rank)
                });
            }
            let replies = lenders.iter().filter(|_| adder == adders[0]).map(|&it| Reply(it));
            sums.push(self.keep(adder, sources, replies.collect()));
        }
        for &lender in lenders {
            self.step(lender, vec![Loan(adders[0])], vec![Output]);
        }
        sums
    }

    /// Passes `copies` on at random, until each of `takers` can put one into `home` of its output.
    fn spread(&mut self, mut copies: Vec<Held>, takers: &[usize], home: Range<usize>) {
        let copy_of = |copies: &[Held], rank| copies.iter().copied().find(|it| it.rank == rank);
        while takers.iter().any(|&taker| copy_of(&copies, taker).is_none()) {
            let sender = *copies.choose(self.rng).unwrap();
            let mut receivers = self.some_ranks(2);
            receivers.retain(|&rank| copy_of(&copies, rank).is_none());
            if !receivers.is_empty() {
                self.step(
                    sender.rank,
                    vec![sender.place],
                    receivers.iter().copied().map(Peer).collect(),
                );
            }
            for rank in receivers {
                copies.push(self.keep(rank, vec![Peer(sender.rank)], Vec::new()));
            }
        }
        for &taker in takers {
            let from = vec![copy_of(&copies, taker).unwrap().place];
            self.steps[taker].push(Step { chunks: home.clone(), from, to: vec![Output] });
        }
    }
}
