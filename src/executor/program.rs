//! A plan, with what each step may lend to its peers worked out once.

use std::sync::Arc;

use super::geometry::Geometry;
use crate::rank::Rank;
use crate::strategies::{Operand, Plan, Step};

pub struct Program {
    pub name: Arc<str>,
    pub geometry: Geometry,
    pub works_in_place: bool,
    pub scratch: usize,
    pub chunks: usize,
    pub widest: usize,
    pub steps: Vec<Instruction>,
}

pub struct Instruction {
    pub step: Step,
    /// The buffer in which the step's result lies undisturbed for the rest of the round, if any:
    /// out of place, then in place.
    pub zero_copy_from: [Option<Operand>; 2],
    /// Whether it only copies, and any memory that a link lends for that is a fresh tile which this
    /// rank will not read again.
    pub only_forwards: bool,
}

impl Program {
    pub fn new(plan: Plan, name: Arc<str>, geometry: Geometry, works_in_place: bool) -> Self {
        // What the steps after the current one do to each chunk, besides taking a reply.
        let mut written = vec![false; plan.chunks];
        let mut touched = vec![false; plan.chunks];
        let mut steps = Vec::new();
        for step in plan.steps.into_iter().rev() {
            let chunks = step.span.chunks();
            let writes = step.destinations.contains(&Operand::Output);
            let home = match step.sources[..] {
                [source @ (Operand::Input | Operand::Output)] => Some(source),
                _ => writes.then_some(Operand::Output),
            };
            let zero_copy_from =
                if step.destinations.iter().any(|to| matches!(to, Operand::Loan(_))) {
                    let is_sole =
                        step.destinations.len() == 1 && !touched[chunks.clone()].contains(&true);
                    [home.filter(|_| is_sole); 2]
                } else if written[chunks.clone()].contains(&true) {
                    [home.filter(|&home| home == Operand::Input), None]
                } else {
                    [home; 2]
                };
            for chunk in chunks {
                written[chunk] |= writes;
                touched[chunk] |= !matches!(step.sources[..], [Operand::Loan(_)]);
            }
            let is_plain = |to: &Operand| matches!(to, Operand::Peer(_) | Operand::Output);
            let only_forwards = step.sources.len() == 1 && step.destinations.iter().all(is_plain);
            steps.push(Instruction { step, zero_copy_from, only_forwards });
        }
        steps.reverse();
        Self {
            name,
            geometry,
            works_in_place,
            scratch: plan.scratch,
            chunks: plan.chunks,
            widest: plan.widest,
            steps,
        }
    }

    pub fn peers(&self) -> impl Iterator<Item = Rank> {
        self.steps.iter().flat_map(|each| each.step.operands()).filter_map(Operand::peer)
    }
}
