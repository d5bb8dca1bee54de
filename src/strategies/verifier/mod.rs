//! Proves a plan right by running all its ranks on symbols.
//!
//! A symbol records whose terms a chunk holds and in which order they were combined. The run uses
//! links that hold [`WINDOW`] messages, so a plan that passes cannot deadlock on a real one.

mod symbol;
mod tests;

use std::collections::{HashMap, VecDeque};

use self::symbol::{Ranks, Symbol};
use super::plan::{Operand, Plan, Span, Step, WINDOW};
use super::recipe::Pattern;
use crate::rank::Rank;

struct Message {
    span: Span,
    symbols: Vec<Symbol>,
    /// The operand that sent it.
    sent_as: Operand,
    heard: Ranks,
}

struct Machine<'a> {
    plan: &'a Plan,
    next: usize,
    input: Vec<Option<Symbol>>,
    output: Vec<Option<Symbol>>,
    /// The ranks whose signatures this one has seen, directly or through others.
    heard: Ranks,
    /// Loans that have not come back, oldest first.
    loans: Vec<(Rank, Span)>,
}

struct Run<'a> {
    pattern: Pattern,
    in_place: bool,
    machines: Vec<Machine<'a>>,
    queues: HashMap<(Rank, Rank), VecDeque<Message>>,
}

/// Checks the plans of all ranks, in place and out of place. With `single_step`, no partial
/// result may be stored or sent.
pub fn verify(pattern: Pattern, plans: &[Plan], single_step: bool) -> Result<(), String> {
    [false, true].into_iter().try_for_each(|in_place| {
        let mut run = Run::new(pattern, plans, in_place);
        run.finish(single_step)?;
        run.check_results()
    })
}

impl<'a> Run<'a> {
    fn new(pattern: Pattern, plans: &'a [Plan], in_place: bool) -> Self {
        let machines = Rank::all(plans.len()).zip(plans).map(|(rank, plan)| {
            let has_input = |chunk| match pattern {
                Pattern::AllGather | Pattern::Gather(_) => chunk == rank.index(),
                Pattern::Broadcast(root) | Pattern::Scatter(root) => rank == root,
                _ => true,
            };
            let input: Vec<_> = (0..plan.chunks)
                .map(|chunk| has_input(chunk).then(|| Symbol::term(rank, chunk)))
                .collect();
            let output = if in_place { input.clone() } else { vec![None; plan.chunks] };
            Machine { plan, next: 0, input, output, heard: Ranks::of(rank), loans: Vec::new() }
        });
        Self { pattern, in_place, machines: machines.collect(), queues: HashMap::new() }
    }

    fn step_of(&self, rank: Rank) -> Option<&'a Step> {
        let machine = &self.machines[rank.index()];
        machine.plan.steps.get(machine.next)
    }

    fn finish(&mut self, single_step: bool) -> Result<(), String> {
        let size = self.machines.len();
        let mut awake: VecDeque<_> = Rank::all(size).collect();
        while let Some(rank) = awake.pop_front() {
            while let Some(step) = self.step_of(rank).filter(|step| self.is_ready(rank, step)) {
                let index = self.machines[rank.index()].next;
                self.execute(rank, step, single_step)
                    .map_err(|fault| format!("{rank}, step {index}: {fault}"))?;
                self.machines[rank.index()].next += 1;
                awake.extend(step.operands().filter_map(Operand::peer));
            }
        }
        if let Some(rank) = Rank::all(size).find(|&rank| self.step_of(rank).is_some()) {
            return Err(format!("{rank}, step {}: deadlock", self.machines[rank.index()].next));
        }
        match self.queues.iter().find(|(_, queue)| !queue.is_empty()) {
            Some(((from, to), _)) => Err(format!("{to} never receives a message from {from}")),
            None => Ok(()),
        }
    }

    fn is_ready(&self, rank: Rank, step: &Step) -> bool {
        let queue = |from, to| self.queues.get(&(from, to)).into_iter().flatten();
        // A loan takes up room until it is back, which may be long after it was received.
        let room_taken = |peer| {
            let loans = self.machines[rank.index()].loans.iter().filter(|loan| loan.0 == peer);
            loans.count() + queue(rank, peer).filter(|m| m.sent_as != Operand::Loan(peer)).count()
        };
        let peers =
            |operands: &'_ [Operand]| Vec::from_iter(operands.iter().filter_map(|o| o.peer()));
        peers(&step.sources).into_iter().all(|peer| queue(peer, rank).next().is_some())
            && peers(&step.destinations).into_iter().all(|peer| room_taken(peer) < WINDOW)
    }

    fn execute(&mut self, rank: Rank, step: &Step, single_step: bool) -> Result<(), String> {
        let (size, plan) = (self.machines.len(), self.machines[rank.index()].plan);
        if step.span.chunks().end > plan.chunks || step.span.count > plan.widest {
            return Err(format!("{:?} is out of bounds", step.span));
        }
        let terms = step.sources.iter().map(|&source| self.read(rank, step, source));
        let terms = terms.collect::<Result<Vec<_>, _>>()?;
        let result = step.span.chunks().enumerate().map(|(at, chunk)| {
            Symbol::reduce(
                terms.iter().map(|symbols| &symbols[at]),
                step.completes,
                size,
                single_step,
            )
            .map_err(|fault| format!("chunk {chunk} {fault}"))
        });
        let result = result.collect::<Result<Vec<_>, _>>()?;
        step.destinations.iter().try_for_each(|&to| self.write(rank, step, to, result.clone()))
    }

    fn read(&mut self, rank: Rank, step: &Step, source: Operand) -> Result<Vec<Symbol>, String> {
        let machine = &mut self.machines[rank.index()];
        let Some(peer) = source.peer() else {
            machine.check_not_lent(step.span)?;
            let is_input = source == Operand::Input && !self.in_place;
            let buffer = if is_input { &machine.input } else { &machine.output };
            let read =
                |chunk: usize| buffer[chunk].clone().ok_or(format!("chunk {chunk} is unwritten"));
            return step.span.chunks().map(read).collect();
        };
        let message = self.queues.get_mut(&(peer, rank)).and_then(VecDeque::pop_front);
        let message = message.ok_or(format!("reads {peer} twice"))?;
        machine.heard.absorb(&message.heard);
        let fits = match (message.sent_as, source) {
            (Operand::Peer(_), Operand::Peer(_)) => {
                !step.destinations.contains(&Operand::Reply(peer))
            }
            (Operand::Loan(_), Operand::Peer(_)) => {
                step.destinations.contains(&Operand::Reply(peer))
            }
            (Operand::Reply(_), Operand::Loan(_)) => {
                let oldest = machine.loans.iter().position(|loan| loan.0 == peer);
                oldest.is_some_and(|at| machine.loans.remove(at).1 == step.span)
                    && step.sources.len() == 1
                    && step.destinations == [Operand::Output]
            }
            _ => false,
        };
        // Chunks differ in length, so both ends must name the same ones. An all-to-all names a
        // block after the other rank.
        let same_length = match self.pattern {
            Pattern::AllToAll => {
                (message.span.start, step.span.start) == (rank.index(), peer.index())
            }
            _ => message.span == step.span,
        };
        if !fits || !same_length {
            return Err(format!("does not match the message from {peer}"));
        }
        Ok(message.symbols)
    }

    fn write(
        &mut self,
        rank: Rank,
        step: &Step,
        to: Operand,
        symbols: Vec<Symbol>,
    ) -> Result<(), String> {
        let machine = &mut self.machines[rank.index()];
        match to {
            Operand::Input => return Err("writes the input".into()),
            Operand::Output => {
                machine.check_not_lent(step.span)?;
                for (chunk, symbol) in step.span.chunks().zip(symbols) {
                    machine.output[chunk] = Some(symbol);
                }
            }
            Operand::Peer(peer) | Operand::Loan(peer) | Operand::Reply(peer) => {
                if to == Operand::Loan(peer) {
                    machine.loans.push((peer, step.span));
                }
                let heard = machine.heard.clone();
                let message = Message { span: step.span, symbols, sent_as: to, heard };
                self.queues.entry((rank, peer)).or_default().push_back(message);
            }
        }
        Ok(())
    }

    fn check_results(&self) -> Result<(), String> {
        let size = self.machines.len();
        for (rank, machine) in Rank::all(size).zip(&self.machines) {
            let sources = machine.plan.steps.iter().flat_map(|step| &step.sources);
            if machine.heard.len() < size && sources.filter_map(|source| source.peer()).count() > 0
            {
                return Err(format!("{rank} receives, but would miss a mismatch"));
            }
            for (chunk, found) in machine.output.iter().enumerate() {
                if !self.is_right(rank, chunk, found.as_ref()) {
                    return Err(format!("{rank} ends with a wrong chunk {chunk}"));
                }
            }
        }
        Ok(())
    }

    fn is_right(&self, rank: Rank, chunk: usize, found: Option<&Symbol>) -> bool {
        let is_total = found.is_some_and(|symbol| symbol.is_total_of(chunk));
        let is_term = |rank, chunk| found == Some(&Symbol::term(rank, chunk));
        let own = chunk == rank.index();
        match self.pattern {
            Pattern::AllReduce => is_total && found == self.machines[0].output[chunk].as_ref(),
            Pattern::Reduce(root) if rank == root => is_total,
            Pattern::ReduceScatter if own => is_total,
            Pattern::Broadcast(root) => is_term(root, chunk),
            Pattern::Scatter(root) if own => is_term(root, chunk),
            Pattern::Gather(root) if rank == root => is_term(Rank::new(chunk), chunk),
            Pattern::AllGather => is_term(Rank::new(chunk), chunk),
            Pattern::AllToAll => is_term(Rank::new(chunk), rank.index()),
            _ if self.in_place => found == self.machines[rank.index()].input[chunk].as_ref(),
            _ => found.is_none(),
        }
    }
}

impl Machine<'_> {
    fn check_not_lent(&self, span: Span) -> Result<(), String> {
        let is_lent = |chunk: &usize| self.loans.iter().any(|loan| loan.1.chunks().contains(chunk));
        span.chunks().find(is_lent).map_or(Ok(()), |chunk| Err(format!("chunk {chunk} is lent")))
    }
}
