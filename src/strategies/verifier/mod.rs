//! Proves a plan right by running all its ranks on symbols.
//!
//! A symbol records whose terms a chunk holds and in which order they were combined. The run uses
//! links that hold [`WINDOW`] messages, so a plan that passes cannot deadlock on a real one. The
//! executor's memory safety rests on what is checked here.

mod claim;
mod outcome;
mod symbol;
mod symbolic_rank;

use std::collections::{HashMap, VecDeque};

pub use self::claim::Claim;
use self::symbol::{Ranks, Symbol};
use self::symbolic_rank::SymbolicRank;
use super::plan::{Operand, Plan, Span, Step, WINDOW};
use crate::collective::Collective;
use crate::rank::Rank;

/// What a run shows besides that the plan is right.
#[derive(Default)]
pub struct Proof {
    /// Whether no partial result is stored or sent.
    pub is_single_step: bool,
    /// The rank and index of each step whose result has every term.
    pub completions: Vec<(Rank, usize)>,
    /// The longest chain of messages.
    pub hops: usize,
    /// Recorded only for a loaded plan.
    pub transfers: Vec<Transfer>,
}

/// One message of a plan. Each end is a rank, and a time in steps.
#[derive(Clone, Debug)]
pub struct Transfer {
    /// Where and when it is sent.
    pub from: (usize, usize),
    /// Where and when it is received.
    pub to: (usize, usize),
    /// The chunks that it carries.
    pub chunks: std::ops::Range<usize>,
    /// Whether the receiver combines it with something else.
    pub is_reduced: bool,
}

struct Message {
    span: Span,
    symbols: Vec<Symbol>,
    /// The operand that sent it.
    sent_as: Operand,
    heard: Ranks,
    time: usize,
    hops: usize,
}

struct Simulation<'a> {
    claim: Claim<'a>,
    states: Vec<SymbolicRank>,
    queues: HashMap<(Rank, Rank), VecDeque<Message>>,
    proof: Proof,
}

/// Runs the plan out of place, and also in place if that is claimed.
pub fn verify(claim: Claim) -> Result<Proof, String> {
    let run = |in_place| {
        let claim = Claim { in_place, ..claim };
        let states =
            Rank::all(claim.plans.len()).map(|rank| SymbolicRank::new(&claim, rank)).collect();
        let proof = Proof { is_single_step: true, ..Proof::default() };
        let mut run = Simulation { claim, states, queues: HashMap::new(), proof };
        run.finish()?;
        outcome::check(&claim, &run.states).map(|()| run.proof)
    };
    let proof = run(false)?;
    if claim.in_place {
        run(true).map_err(|fault| format!("in place, {fault}"))?;
    }
    Ok(proof)
}

impl<'a> Simulation<'a> {
    fn step_of(&self, rank: Rank) -> Option<&'a Step> {
        self.claim.plans[rank.index()].steps.get(self.states[rank.index()].next)
    }

    fn finish(&mut self) -> Result<(), String> {
        let all = Rank::all(self.states.len());
        for (rank, plan) in all.clone().zip(self.claim.plans) {
            for (index, step) in plan.steps.iter().enumerate() {
                self.check_form(rank, plan, step)
                    .map_err(|fault| format!("{rank}, step {index}: {fault}"))?;
            }
        }
        let mut awake: VecDeque<_> = all.clone().collect();
        while let Some(rank) = awake.pop_front() {
            while let Some(step) =
                self.step_of(rank).filter(|step| self.awaited(rank, step).is_none())
            {
                let index = self.states[rank.index()].next;
                self.execute(rank, step)
                    .map_err(|fault| format!("{rank}, step {index}: {fault}"))?;
                self.states[rank.index()].next += 1;
                awake.extend(step.operands().filter_map(Operand::peer));
            }
        }
        if let Some((rank, step)) = all.clone().find_map(|rank| Some((rank, self.step_of(rank)?))) {
            let (index, peer) =
                (self.states[rank.index()].next, self.awaited(rank, step).unwrap_or(rank));
            return Err(format!(
                "{rank}, step {index}: deadlock, waiting for {peer} over {}",
                step.span
            ));
        }
        let unread =
            self.queues.iter().filter_map(|(ends, queue)| Some((*ends, queue.front()?.span)));
        match unread.min_by_key(|(ends, _)| *ends) {
            Some(((from, to), span)) => {
                Err(format!("{to} has no step that receives {span} from {from}"))
            }
            None => Ok(()),
        }
    }

    /// The checks that need no simulation.
    fn check_form(&self, rank: Rank, plan: &Plan, step: &Step) -> Result<(), String> {
        let span = step.span;
        if span.start.saturating_add(span.count) > plan.chunks || span.count > plan.widest {
            return Err(format!("{span} is out of bounds: there are {} chunks", plan.chunks));
        } else if span.count > 1 && self.claim.collective.has_blocks() {
            return Err(format!(
                "{span} is too wide: where there are blocks, a step takes one chunk"
            ));
        } else if span.count == 0
            && (span != Span::SIGNAL || step.operands().any(|it| !matches!(it, Operand::Peer(_))))
        {
            return Err("a step with no chunks is a signal, which goes between peers only".into());
        } else if span.count > 0 && step.sources.is_empty() {
            return Err(format!("{span} has no source"));
        }
        for side in [&step.sources, &step.destinations] {
            let mut peers = Vec::from_iter(side.iter().filter_map(|operand| operand.peer()));
            peers.sort_unstable();
            let twice = peers.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
            if let Some(peer) = twice
                .or(peers.into_iter().find(|&it| it == rank || it.index() >= self.states.len()))
            {
                return Err(format!(
                    "{span} names {peer}, which is itself, is not in the group, or is named twice"
                ));
            }
        }
        Ok(())
    }

    /// A peer that the step must wait for.
    fn awaited(&self, rank: Rank, step: &Step) -> Option<Rank> {
        let queue = |from, to| self.queues.get(&(from, to)).into_iter().flatten();
        // A loan occupies the window until its reply is back, and so does every message sent after
        // it.
        let is_full = |&(peer, operand): &(Rank, Operand)| {
            let loans = || self.states[rank.index()].loans.iter().filter(|loan| loan.peer == peer);
            let queued = loans().count()
                + queue(rank, peer).filter(|it| it.sent_as != Operand::Loan(peer)).count();
            let behind_loan = loans()
                .next()
                .filter(|_| operand != Operand::Reply(peer))
                .map_or(0, |loan| loan.age);
            queued.max(behind_loan) >= WINDOW
        };
        let silent = step
            .sources
            .iter()
            .filter_map(|it| it.peer())
            .find(|&peer| queue(peer, rank).next().is_none());
        silent.or_else(|| {
            Some(step.destinations.iter().filter_map(|&it| Some((it.peer()?, it))).find(is_full)?.0)
        })
    }

    fn execute(&mut self, rank: Rank, step: &Step) -> Result<(), String> {
        let Claim { size, collective, is_loaded, .. } = self.claim;
        let state = &mut self.states[rank.index()];
        let arrivals =
            step.sources.iter().filter_map(|it| self.queues.get(&(it.peer()?, rank))?.front());
        state.time = arrivals.map(|message| message.time).fold(state.time, usize::max) + 1;

        let terms = step.sources.iter().map(|&source| self.read(rank, step, source));
        let terms = terms.collect::<Result<Vec<_>, _>>()?;
        let sum = |(at, chunk)| {
            Symbol::reduce(terms.iter().map(|symbols| &symbols[at]))
                .map_err(|fault| format!("chunk {chunk} {fault}"))
        };
        let mut result = step.span.chunks().enumerate().map(sum).collect::<Result<Vec<_>, _>>()?;
        let is_sum = terms.len() > 1 && !result.is_empty();
        let completes = step.completes
            || is_loaded
                && collective.reduces()
                && is_sum
                && result.iter().any(|it| it.missing(size).is_none());
        if completes {
            for (symbol, chunk) in result.iter_mut().zip(step.span.chunks()) {
                symbol.complete(size).map_err(|fault| format!("chunk {chunk} {fault}"))?;
            }
            self.proof.completions.push((rank, self.states[rank.index()].next));
        }
        self.proof.is_single_step &= completes || !is_sum;
        step.destinations.iter().try_for_each(|&to| self.write(rank, step, to, result.clone()))
    }

    fn read(&mut self, rank: Rank, step: &Step, source: Operand) -> Result<Vec<Symbol>, String> {
        let state = &mut self.states[rank.index()];
        let Some(peer) = source.peer() else { return state.read(&self.claim, source, step.span) };
        let message = self
            .queues
            .get_mut(&(peer, rank))
            .and_then(VecDeque::pop_front)
            .expect("it was awaited");
        state.heard.absorb(&message.heard);
        state.hops = state.hops.max(message.hops + 1);
        self.proof.hops = self.proof.hops.max(state.hops);
        if self.claim.is_loaded {
            let (from, to) = ((peer.index(), message.time), (rank.index(), state.time));
            self.proof.transfers.push(Transfer {
                from,
                to,
                chunks: step.span.chunks(),
                is_reduced: step.sources.len() > 1,
            });
        }
        let replies = step.destinations.contains(&Operand::Reply(peer));
        let fits = match (message.sent_as, source) {
            (Operand::Peer(_), Operand::Peer(_)) => !replies,
            (Operand::Loan(_), Operand::Peer(_)) => replies,
            (Operand::Reply(_), Operand::Loan(_)) => {
                let oldest = state.loans.iter().position(|loan| loan.peer == peer);
                oldest.is_some_and(|at| state.loans.remove(at).span == step.span)
                    && step.sources.len() == 1
                    && step.destinations == [Operand::Output]
            }
            _ => false,
        };
        // Chunks differ in length, so both ends must name the same ones. In the built-in
        // all-to-all, each end indexes a block by the other end's rank.
        let is_as_long = match self.claim.collective {
            Collective::AllToAll if !self.claim.is_loaded && step.span != Span::SIGNAL => {
                (message.span.start, step.span.start) == (rank.index(), peer.index())
            }
            _ => self.claim.is_as_long(message.span, step.span),
        };
        match fits && is_as_long {
            true => Ok(message.symbols),
            false => Err(format!(
                "receiving {} does not match the next message of {peer}, which has {}",
                step.span, message.span
            )),
        }
    }

    fn write(
        &mut self,
        rank: Rank,
        step: &Step,
        to: Operand,
        symbols: Vec<Symbol>,
    ) -> Result<(), String> {
        let state = &mut self.states[rank.index()];
        let Some(peer) = to.peer() else { return state.write(to, step.span, symbols) };
        if to == Operand::Reply(peer) && !step.sources.contains(&Operand::Peer(peer)) {
            return Err(format!(
                "{} is a reply to {peer}, which has lent nothing to this step",
                step.span
            ));
        }
        state.note_sent(to, step.span);
        let SymbolicRank { time, hops, .. } = *state;
        let message = Message {
            span: step.span,
            symbols,
            sent_as: to,
            heard: state.heard.clone(),
            time,
            hops,
        };
        self.queues.entry((rank, peer)).or_default().push_back(message);
        Ok(())
    }
}
