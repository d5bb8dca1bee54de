//! Plans, and the builder that generators write them with.

use std::ops::Range;

use crate::rank::Rank;

/// How many steps' messages a link holds for one peer before the sender must wait. A ring needs
/// two; the verifier proves that no plan needs more.
pub(crate) const WINDOW: usize = 2;

/// A run of consecutive chunks. An empty span makes its step a signal, which carries only the
/// call's signature.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Span {
    pub start: usize,
    pub count: usize,
}

impl Span {
    pub const SIGNAL: Self = Self { start: 0, count: 0 };

    pub fn chunk(index: usize) -> Self {
        Self { start: index, count: 1 }
    }

    pub fn chunks(self) -> Range<usize> {
        self.start..self.start + self.count
    }
}

impl std::fmt::Display for Span {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.count {
            0 => f.write_str("a signal"),
            1 => write!(f, "chunk {}", self.start),
            _ => write!(f, "chunks {:?}", self.chunks()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    /// The caller's input. Never written, but the same memory as the output in a call in place.
    Input,
    Output,
    /// A slot that holds the chunks of the last step that wrote it.
    Scratch(u32),
    /// The next message from or to a peer.
    Peer(Rank),
    /// As a destination, a message that the peer answers with [`Reply`](Self::Reply). As a source,
    /// that answer, which the step must copy to the same span of the output.
    Loan(Rank),
    /// The answer to the loan that this same step receives. Where ranks share memory it is
    /// written over the loan, which saves a pass over the data.
    Reply(Rank),
}

impl Operand {
    pub fn peer(self) -> Option<Rank> {
        match self {
            Self::Input | Self::Output | Self::Scratch(_) => None,
            Self::Peer(rank) | Self::Loan(rank) | Self::Reply(rank) => Some(rank),
        }
    }
}

/// Reduces the sources, in their order, and writes the result to every destination.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Step {
    pub span: Span,
    pub sources: Vec<Operand>,
    pub destinations: Vec<Operand>,
    /// Whether the result has every rank's term, so that a mean divides here.
    pub completes: bool,
}

impl Step {
    pub fn operands(&self) -> impl Iterator<Item = Operand> {
        self.sources.iter().chain(&self.destinations).copied()
    }
}

/// One rank's steps. Data larger than a link holds runs through them in several rounds.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// How many chunks each round is cut into.
    pub chunks: usize,
    /// No step of any rank spans more chunks than this.
    pub widest: usize,
    /// How many scratch slots there are.
    pub scratch: usize,
    pub steps: Vec<Step>,
}

impl Plan {
    pub fn new(chunks: usize, widest: usize, steps: Vec<Step>) -> Self {
        let slots =
            |operand| if let Operand::Scratch(slot) = operand { slot as usize + 1 } else { 0 };
        let scratch = steps.iter().flat_map(Step::operands).map(slots).max().unwrap_or(0);
        Self { chunks, widest, scratch, steps }
    }
}

/// The ranks that run a generator together, as one of them sees it.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    pub ranks: &'a [Rank],
    pub me: usize,
}

impl<'a> Team<'a> {
    pub fn of(ranks: &'a [Rank], rank: Rank) -> Option<Self> {
        Some(Self { ranks, me: ranks.iter().position(|&other| other == rank)? })
    }

    pub fn size(self) -> usize {
        self.ranks.len()
    }

    pub fn peer(self, position: usize) -> Operand {
        Operand::Peer(self.ranks[position % self.size()])
    }

    /// The others' positions, starting after this rank's so that the ranks do not all send to the
    /// same peer at once.
    pub fn others(self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (1..self.size()).map(move |offset| (self.me + offset) % self.size())
    }
}

/// What a reduction works on, which lets one generator serve as a phase of another.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// Where this rank's term is.
    pub source: Operand,
    /// Whether the team's terms are all that there are, so that its result is final.
    pub completes: bool,
}

impl Terms {
    pub const WHOLE: Self = Self { source: Operand::Input, completes: true };
}

#[derive(Default)]
pub(super) struct Builder {
    pub steps: Vec<Step>,
}

impl Builder {
    pub fn reduce(
        &mut self,
        span: Span,
        sources: impl IntoIterator<Item = Operand>,
        destinations: impl IntoIterator<Item = Operand>,
        completes: bool,
    ) {
        let (sources, destinations) = (Vec::from_iter(sources), Vec::from_iter(destinations));
        self.steps.push(Step { span, sources, destinations, completes });
    }

    /// Adds a copy. If it only sends what the previous step has just written, it is fused into that
    /// step.
    pub fn copy(&mut self, span: Span, source: Operand, to: impl IntoIterator<Item = Operand>) {
        let to: Vec<_> = to.into_iter().filter(|&to| to != source || to.peer().is_some()).collect();
        match self.steps.last_mut() {
            _ if to.is_empty() => {}
            Some(last)
                if source == Operand::Output
                    && last.span == span
                    && last.destinations == [Operand::Output]
                    && !matches!(last.sources[..], [Operand::Loan(_)])
                    && to.iter().all(|to| matches!(to, Operand::Peer(_))) =>
            {
                last.destinations.extend(to);
            }
            _ => self.reduce(span, [source], to, false),
        }
    }

    pub fn signal(
        &mut self,
        from: impl IntoIterator<Item = Operand>,
        to: impl IntoIterator<Item = Operand>,
    ) {
        self.reduce(Span::SIGNAL, from, to, false);
    }
}
