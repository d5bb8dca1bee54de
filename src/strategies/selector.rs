//! Picks a strategy by latency + bytes / bandwidth, from data that all ranks share.

use super::choice::Strategy::{self, *};
use super::choice::{Levels, Preferences};
use super::halving_doubling::core_size;
use super::recipe::{Algorithm, Pattern, Recipe};
use super::topology::Topology;

/// What the choice depends on. Equal on all ranks that make the same call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Request {
    pub pattern: Pattern,
    /// The size of the whole data, with all blocks together.
    pub bytes: usize,
    /// Whether all terms must meet in one step.
    pub single_step: bool,
}

pub(crate) fn select(request: Request, topology: &Topology, preferences: &Preferences) -> Recipe {
    let pattern = request.pattern;
    let (levels, candidates): (Levels, &[Strategy]) = match pattern {
        Pattern::AllReduce => (
            preferences.all_reduce,
            &[OneShot, TwoShot, Centralized, Tree(4), HalvingDoubling, Ring],
        ),
        Pattern::Reduce(_) => (preferences.reduce, &[Centralized, TwoShot, Tree(4), Tree(1)]),
        Pattern::Broadcast(_) => (preferences.broadcast, &[Centralized, Tree(4), Tree(1)]),
        Pattern::AllGather | Pattern::ReduceScatter => (preferences.blocks, &[OneShot, Ring]),
        _ => return Recipe { pattern, algorithm: Algorithm::Flat(OneShot) },
    };
    let hosts = topology.hosts().len();
    let is_flat = hosts == 1 || hosts == topology.size();
    let has_levels = !is_flat
        && !request.single_step
        && matches!(levels.whole, Auto | Hierarchical)
        && !matches!(pattern, Pattern::AllGather | Pattern::ReduceScatter);

    let allowed = |strategy: &Strategy| match strategy {
        Auto | Hierarchical => false,
        Centralized | OneShot => true,
        // As a level, a reduce is a tree.
        TwoShot => !has_levels || pattern == Pattern::AllReduce,
        _ => !request.single_step,
    };
    let choose = |wishes: &[Strategy], medium: Medium, ranks: usize| {
        let time = |strategy| medium.time(request, strategy, ranks, topology.is_crowded());
        let fastest = || {
            let candidates = candidates.iter().copied().filter(allowed);
            candidates.min_by(|&a, &b| time(a).total_cmp(&time(b))).expect("one is always allowed")
        };
        wishes.iter().copied().find(allowed).unwrap_or_else(fastest)
    };
    let memory = if topology.is_one_process() { Medium::THREADS } else { Medium::PROCESSES };

    let algorithm = if has_levels {
        let fullest = topology.hosts().iter().map(Vec::len).max().unwrap_or(1);
        Algorithm::Hierarchical {
            local: choose(&[levels.local], memory, fullest),
            global: choose(&[levels.global], Medium::NETWORK, hosts),
        }
    } else if hosts == 1 {
        Algorithm::Flat(choose(&[levels.whole, levels.local], memory, topology.size()))
    } else {
        Algorithm::Flat(choose(&[levels.whole, levels.global], Medium::NETWORK, topology.size()))
    };
    Recipe { pattern, algorithm }
}

/// The cost of a kind of link, in nanoseconds.
#[derive(Clone, Copy)]
struct Medium {
    /// Until a message arrives.
    hop: f64,
    /// Of a rank's own time, to send a message and receive one.
    message: f64,
    /// To move a byte.
    byte: f64,
    /// The part of `byte` that a loan and its reply cost, against two messages.
    loan: f64,
    /// The factor on `byte` when many ranks send to one at once.
    incast: f64,
    /// Whether data for many peers is written once.
    fans_out: bool,
}

/// What a strategy asks of its links. Volumes count whole buffers.
struct Load {
    hops: f64,
    /// Messages and volume on the critical path.
    path: (f64, f64),
    /// Messages and volume of the average rank, which count when ranks take turns on a core.
    mean: (f64, f64),
}

impl Medium {
    // Fitted to `burn-ccl perf` on a 2-core AMD EPYC (Zen 5).
    const THREADS: Self = Self { loan: 0.3, ..Self::PROCESSES };
    const PROCESSES: Self =
        Self { hop: 250.0, message: 30.0, byte: 0.06, loan: 0.7, incast: 1.0, fans_out: true };
    /// `message` is measured on loopback; the rest describes 25 Gbit/s Ethernet.
    const NETWORK: Self =
        Self { hop: 15e3, message: 4e3, byte: 0.32, loan: 1.0, incast: 1.1, fans_out: false };
    /// A hop's cost when the receiver must first be given a core.
    const CONTEXT_SWITCH: f64 = 1e3;

    fn time(self, request: Request, strategy: Strategy, ranks: usize, crowded: bool) -> f64 {
        let load = self.load(request.pattern, strategy, ranks);
        let (hop, (messages, volume)) =
            if crowded { (Self::CONTEXT_SWITCH, load.mean) } else { (self.hop, load.path) };
        load.hops * hop + messages * self.message + volume * request.bytes as f64 * self.byte
    }

    fn load(self, pattern: Pattern, strategy: Strategy, ranks: usize) -> Load {
        let (others, spread) = (ranks as f64 - 1.0, 1.0 - 1.0 / ranks as f64);
        let incast = if ranks > 2 { self.incast } else { 1.0 };
        let even = |hops, messages, volume| Load {
            hops,
            path: (messages, volume),
            mean: (messages, volume),
        };
        let phases = if pattern == Pattern::AllReduce { 2.0 } else { 1.0 };
        match (strategy, pattern) {
            // A tenth more, as every rank reduces everything.
            (OneShot, Pattern::AllReduce) => even(1.0, others, 1.1 * others * incast),
            (OneShot, _) => even(1.0, others, spread * incast),
            (TwoShot, Pattern::AllReduce) => {
                even(2.0, 2.0 * others, 2.0 * spread * incast * self.loan)
            }
            (TwoShot, _) => even(2.0, 2.0 * others, 2.0 * spread * incast),
            (Ring, _) => even(phases * others, phases * others, phases * spread),
            (HalvingDoubling, _) => {
                let core = core_size(ranks);
                let folds = if core < ranks { 2.0 } else { 0.0 };
                let hops = 2.0 * f64::from(core.ilog2()) + folds;
                even(hops, hops, 2.0 * (1.0 - 1.0 / core as f64) * incast + folds)
            }
            (tree, _) => {
                let arity = if let Tree(arity) = tree { others.min(arity.into()) } else { others };
                let depth = depth(ranks, arity as usize);
                // Rounds of a one-way tree overlap, so only one level's volume counts.
                let volume = match pattern {
                    Pattern::AllReduce => 2.0 * depth * arity,
                    Pattern::Broadcast(_) if self.fans_out => 1.0,
                    _ => arity,
                };
                // A tree of one level needs no signals to reduce.
                let trips =
                    if depth == 1.0 && matches!(pattern, Pattern::Reduce(_)) { 1.0 } else { 2.0 };
                Load {
                    hops: trips * depth,
                    path: (trips * depth * arity, volume),
                    mean: (trips * spread, phases * spread),
                }
            }
        }
    }
}

/// The levels below the root of a tree: the steps from its last rank up to the first.
fn depth(ranks: usize, arity: usize) -> f64 {
    let parent = |&index: &usize| Some(index.checked_sub(1)? / arity);
    std::iter::successors(Some(ranks - 1), parent).count() as f64 - 1.0
}
