//! One rank's memory, in symbols.

use std::collections::HashMap;

use super::claim::Claim;
use super::symbol::{Ranks, Symbol};
use crate::collective::Collective;
use crate::rank::Rank;
use crate::strategies::{Operand, Span};

/// A loan whose reply has not been received.
pub struct Loan {
    pub peer: Rank,
    pub span: Span,
    /// How many messages have gone to the peer, from this one on.
    pub age: usize,
}

pub struct SymbolicRank {
    pub next: usize,
    pub time: usize,
    pub hops: usize,
    pub input: Vec<Option<Symbol>>,
    /// Each chunk, with the step that wrote it, if one did.
    pub output: Vec<Option<(Symbol, Option<usize>)>>,
    scratch: HashMap<u32, (Span, Vec<Symbol>)>,
    /// The ranks whose signatures this one has seen, directly or through others.
    pub heard: Ranks,
    /// Oldest first.
    pub loans: Vec<Loan>,
}

impl SymbolicRank {
    pub fn new(claim: &Claim, rank: Rank) -> Self {
        let is_server = rank.index() >= claim.size;
        let has_input = |chunk: usize| match claim.collective {
            Collective::AllGather | Collective::Gather(_) => {
                chunk / claim.per_block() == rank.index()
            }
            Collective::Broadcast(root) | Collective::Scatter(root) => rank == root.into(),
            _ => !is_server,
        };
        let own = Symbol::term(rank, 0);
        let input = Vec::from_iter(
            (0..claim.plans[0].chunks).map(|chunk| has_input(chunk).then(|| own.of_chunk(chunk))),
        );
        let output = input
            .iter()
            .map(|symbol| Some((symbol.clone().filter(|_| claim.in_place)?, None)))
            .collect();
        let heard = if is_server { Ranks::default() } else { Ranks::of(rank) };
        Self {
            next: 0,
            time: 0,
            hops: 0,
            input,
            output,
            scratch: HashMap::new(),
            heard,
            loans: Vec::new(),
        }
    }

    pub fn read(&self, claim: &Claim, source: Operand, span: Span) -> Result<Vec<Symbol>, String> {
        if let Operand::Scratch(slot) = source {
            return match self.scratch.get(&slot) {
                Some((held, symbols)) if claim.is_as_long(*held, span) => Ok(symbols.clone()),
                Some((held, _)) => {
                    Err(format!("{span} is read from scratch {slot}, which holds {held}"))
                }
                None => Err(format!("{span} is read from scratch {slot}, which is unwritten")),
            };
        }
        self.check_not_lent(span)?;
        let read = |chunk: usize| match source {
            Operand::Input if !claim.in_place => self.input[chunk].clone(),
            _ => self.output[chunk].as_ref().map(|(symbol, _)| symbol.clone()),
        };
        span.chunks()
            .map(|chunk| {
                read(chunk).ok_or_else(|| format!("chunk {chunk} is read while unwritten"))
            })
            .collect()
    }

    pub fn write(&mut self, to: Operand, span: Span, symbols: Vec<Symbol>) -> Result<(), String> {
        match to {
            Operand::Scratch(slot) => _ = self.scratch.insert(slot, (span, symbols)),
            Operand::Output => {
                self.check_not_lent(span)?;
                span.chunks().zip(symbols).for_each(|(chunk, symbol)| {
                    self.output[chunk] = Some((symbol, Some(self.next)))
                });
            }
            _ => return Err(format!("{span} is written to the input")),
        }
        Ok(())
    }

    pub fn note_sent(&mut self, to: Operand, span: Span) {
        if let Operand::Loan(peer) = to {
            self.loans.push(Loan { peer, span, age: 0 });
        }
        if let Operand::Loan(peer) | Operand::Peer(peer) = to {
            self.loans.iter_mut().filter(|loan| loan.peer == peer).for_each(|loan| loan.age += 1);
        }
    }

    fn check_not_lent(&self, span: Span) -> Result<(), String> {
        let overlap = |loan: &Loan| {
            Some(span.start.max(loan.span.start))
                .filter(|at| span.chunks().contains(at) && loan.span.chunks().contains(at))
        };
        self.loans
            .iter()
            .find_map(overlap)
            .map_or(Ok(()), |chunk| Err(format!("chunk {chunk} is used while it is lent")))
    }
}
