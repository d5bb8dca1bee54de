//! A plan as it is written, in Rust or in JSON, before it has been proved.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::collective::Collective;
use crate::rank::Rank;
use crate::strategies::verifier::Claim;
use crate::strategies::{Operand, Plan, Span, Step};

pub const VERSION: u64 = 1;
pub const MOST_RANKS: usize = 1024;
/// Bounds the verifier's time and memory: the chunks of all ranks, and of all operands.
pub const MOST_CHUNKS: usize = 1 << 23;
const WIDEST_STEP: usize = 1024;
pub const MOST_SCRATCH: usize = 4096;
const LONGEST_NAME: usize = 200;

/// Where a step reads or writes its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    /// The caller's input, which cannot be written.
    Input,
    /// The caller's output.
    Output,
    /// A numbered slot of this rank's, which holds the chunks of the last step that wrote it.
    Scratch(usize),
    /// The next message from or to this rank.
    Peer(usize),
    /// As a destination, a message that this rank answers with a [`Reply`](Self::Reply). As the one
    /// source of a step whose one destination is the output, that answer.
    Loan(usize),
    /// The answer to the loan that the same step receives as a [`Peer`](Self::Peer). In shared
    /// memory it overwrites the loan, which saves a pass over the data.
    Reply(usize),
}

/// How a plan's data travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// In tiles sized to fit a cache.
    #[default]
    Bulk,
    /// In short messages, which a receiver can pass on sooner. In shared memory each lies beside the
    /// flag that announces it.
    Packets,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    /// The first chunk, and the one after the last.
    chunks: (usize, usize),
    from: Vec<Place>,
    to: Vec<Place>,
}

/// Writes an [`ExecutionPlan`](super::ExecutionPlan).
///
/// The data is cut into equal chunks. Where the collective has blocks, the chunks are those of the
/// whole, block after block. Each rank runs its steps in order, and a link holds two messages.
///
/// ```
/// use burn_ccl::plan::{Collective, Place::*, PlanBuilder};
///
/// let mut plan = PlanBuilder::new("swap", Collective::AllReduce, 2, 1);
/// for rank in 0..2 {
///     let terms = [0, 1].map(|term| if term == rank { Input } else { Peer(term) });
///     plan.step(rank, 0..1, [Input], [Peer(1 - rank)]);
///     plan.step(rank, 0..1, terms, [Output]);
/// }
/// assert_eq!(plan.build()?.ranks(), 2);
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlanBuilder {
    version: u64,
    pub(super) name: String,
    pub(super) collective: Collective,
    ranks: usize,
    chunks: usize,
    #[serde(default)]
    pub(super) min_bytes: u64,
    #[serde(default = "any_size")]
    pub(super) max_bytes: u64,
    pub(super) in_place: bool,
    #[serde(default)]
    pub(super) protocol: Protocol,
    /// Each rank's steps.
    steps: Vec<Vec<Line>>,
}

fn any_size() -> u64 {
    u64::MAX
}

impl PlanBuilder {
    /// A plan with no steps, for bulk transfers of any size, in place or not.
    pub fn new(
        name: impl Into<String>,
        collective: Collective,
        ranks: usize,
        chunks: usize,
    ) -> Self {
        let (name, protocol, steps) =
            (name.into(), Protocol::Bulk, vec![Vec::new(); ranks.min(MOST_RANKS)]);
        Self {
            version: VERSION,
            name,
            collective,
            ranks,
            chunks,
            min_bytes: 0,
            max_bytes: any_size(),
            in_place: true,
            protocol,
            steps,
        }
    }

    /// Adds a step to those of `rank`: it reduces the sources in their order, and writes the result
    /// to every destination. With no chunks it is a signal, which tells peers that this rank is in
    /// the same call.
    pub fn step(
        &mut self,
        rank: usize,
        chunks: Range<usize>,
        from: impl IntoIterator<Item = Place>,
        to: impl IntoIterator<Item = Place>,
    ) -> &mut Self {
        // A rank that is out of range is reported when the plan is built.
        let rank = rank.min(MOST_RANKS);
        self.steps.resize(self.steps.len().max(rank + 1), Vec::new());
        self.steps[rank].push(Line {
            chunks: (chunks.start, chunks.end),
            from: Vec::from_iter(from),
            to: Vec::from_iter(to),
        });
        self
    }

    /// Limits the plan to calls whose size in bytes, with all blocks together, is in this range.
    pub fn sizes(&mut self, bytes: RangeInclusive<u64>) -> &mut Self {
        (self.min_bytes, self.max_bytes) = bytes.into_inner();
        self
    }

    /// Says whether the plan is right when input and output are the same memory.
    pub fn in_place(&mut self, in_place: bool) -> &mut Self {
        self.in_place = in_place;
        self
    }

    /// Sets how the data travels.
    pub fn protocol(&mut self, protocol: Protocol) -> &mut Self {
        self.protocol = protocol;
        self
    }

    pub(super) fn of(name: &str, collective: Collective, plans: &[Plan]) -> Self {
        let mut builder = Self::new(name, collective, plans.len(), plans[0].chunks);
        let place = |operand: &Operand| match *operand {
            Operand::Input => Place::Input,
            Operand::Output => Place::Output,
            Operand::Scratch(slot) => Place::Scratch(slot as usize),
            Operand::Peer(rank) => Place::Peer(rank.index()),
            Operand::Loan(rank) => Place::Loan(rank.index()),
            Operand::Reply(rank) => Place::Reply(rank.index()),
        };
        for (rank, plan) in plans.iter().enumerate() {
            for step in &plan.steps {
                let from = step.sources.iter().map(place);
                let to = step.destinations.iter().map(place);
                builder.step(rank, step.span.chunks(), from, to);
            }
        }
        builder
    }

    pub(super) fn claim<'a>(&self, plans: &'a [Plan]) -> Claim<'a> {
        Claim {
            collective: self.collective,
            plans,
            size: self.ranks,
            in_place: self.in_place,
            is_loaded: true,
        }
    }

    /// Each rank's steps, if the plan is within every limit.
    pub(super) fn plans(&self) -> Result<Vec<Plan>, String> {
        let &Self { collective, ranks, chunks, .. } = self;
        let lines = || self.steps.iter().flatten();
        let width = |line: &Line| line.chunks.1.saturating_sub(line.chunks.0);
        let work =
            |line: &Line| width(line).clamp(1, WIDEST_STEP) * (line.from.len() + line.to.len());
        let faults = [
            (
                !(1..=MOST_RANKS).contains(&ranks),
                format!("it has {ranks} ranks, and may have 1 to {MOST_RANKS}"),
            ),
            (
                self.steps.len() != ranks,
                format!("it has {ranks} ranks, but steps for {}", self.steps.len()),
            ),
            (
                collective.root().is_some_and(|root| root.index() >= ranks),
                format!("its root is not one of its {ranks} ranks"),
            ),
            (
                chunks == 0 || collective.has_blocks() && !chunks.is_multiple_of(ranks),
                format!(
                    "its {chunks} chunks must be at least 1, and where there are blocks a multiple of the ranks"
                ),
            ),
            (
                ranks.saturating_mul(chunks).max(lines().map(work).sum()) > MOST_CHUNKS,
                format!("its ranks or its steps have more than {MOST_CHUNKS} chunks in all"),
            ),
            (self.min_bytes > self.max_bytes, "its least size is above its greatest".into()),
            (
                self.name.len() > LONGEST_NAME,
                format!("its name is longer than {LONGEST_NAME} bytes"),
            ),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|fault| fault.0) {
            return Err(fault);
        }

        let step = |line: &Line| {
            let (start, end) = line.chunks;
            if start > end || end > chunks || width(line) > WIDEST_STEP {
                return Err(format!(
                    "chunks {start}..{end} are out of bounds: there are {chunks}, and a step may span {WIDEST_STEP}"
                ));
            }
            let span = if start == end { Span::SIGNAL } else { Span { start, count: end - start } };
            let operands = |places: &[Place]| {
                places
                    .iter()
                    .map(|&place| {
                        operand(place, ranks)
                            .ok_or_else(|| format!("{place:?} of {span} is out of bounds"))
                    })
                    .collect::<Result<Vec<_>, _>>()
            };
            Ok(Step {
                span,
                sources: operands(&line.from)?,
                destinations: operands(&line.to)?,
                completes: false,
            })
        };
        let widest = lines().map(width).max().unwrap_or(1).max(1);
        let plan = |(rank, lines): (usize, &Vec<Line>)| {
            let steps = lines.iter().enumerate().map(|(index, line)| {
                step(line).map_err(|fault| format!("rank {rank}, step {index}: {fault}"))
            });
            Ok(Plan::new(chunks, widest, steps.collect::<Result<_, String>>()?))
        };
        let mut plans =
            self.steps.iter().enumerate().map(plan).collect::<Result<Vec<_>, String>>()?;
        // Every rank must cut the data alike, and the cut depends on the amount of scratch space.
        let scratch = plans.iter().map(|plan| plan.scratch).max().unwrap_or(0);
        plans.iter_mut().for_each(|plan| plan.scratch = scratch);
        Ok(plans)
    }

    pub(super) fn to_json(&self) -> String {
        let head = serde_json::to_string_pretty(&Self {
            steps: Vec::new(),
            name: self.name.clone(),
            ..*self
        })
        .expect("it is plain data");
        let line = |line: &Line| {
            format!("\n      {}", serde_json::to_string(line).expect("it is plain data"))
        };
        let rank = |lines: &'_ Vec<Line>| {
            format!("\n    [{}\n    ]", Vec::from_iter(lines.iter().map(line)).join(","))
        };
        let head = head.strip_suffix("]\n}").expect("the steps come last");
        format!("{head}{}\n  ]\n}}\n", Vec::from_iter(self.steps.iter().map(rank)).join(","))
    }
}

fn operand(place: Place, ranks: usize) -> Option<Operand> {
    let rank = |rank: usize| (rank < ranks).then(|| Rank::new(rank));
    match place {
        Place::Input => Some(Operand::Input),
        Place::Output => Some(Operand::Output),
        Place::Scratch(slot) => (slot < MOST_SCRATCH).then_some(Operand::Scratch(slot as u32)),
        Place::Peer(peer) => rank(peer).map(Operand::Peer),
        Place::Loan(peer) => rank(peer).map(Operand::Loan),
        Place::Reply(peer) => rank(peer).map(Operand::Reply),
    }
}
