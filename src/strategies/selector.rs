//! Picks a strategy by latency + bytes / bandwidth, from data that all ranks share.

use super::choice::Preferences;
use super::choice::Strategy::{self, *};
use super::halving_doubling::core_size;
use super::plan::Plan;
use super::recipe::Algorithm;
use super::topology::Topology;
use crate::collective::Collective;

/// What the choice depends on. Equal on all ranks that make the same call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Request {
    pub collective: Collective,
    /// The size of the whole data, with all blocks together.
    pub bytes: usize,
    /// Whether all terms must meet in one step.
    pub single_step: bool,
    /// Whether all blocks are equal, if there are any.
    pub is_even: bool,
}

impl Request {
    fn allows(self, strategy: Strategy) -> bool {
        match strategy {
            Auto | Hierarchical => false,
            Centralized | OneShot | TwoShot => true,
            _ => !self.single_step,
        }
    }
}

/// The strategies of one level that `Auto` considers.
pub fn flat(request: Request) -> impl Iterator<Item = Strategy> {
    let all: &[Strategy] = match request.collective {
        Collective::AllReduce => &[OneShot, TwoShot, Centralized, Tree(4), HalvingDoubling, Ring],
        Collective::Reduce(_) => &[Centralized, TwoShot, Tree(4), Tree(1)],
        Collective::Broadcast(_) => &[Centralized, Tree(4), Tree(1)],
        Collective::AllGather | Collective::ReduceScatter => &[OneShot, Ring],
        _ => &[OneShot],
    };
    all.iter().copied().filter(move |&strategy| request.allows(strategy))
}

/// The built-in algorithm for a call, and its time in nanoseconds.
pub fn built_in(
    request: Request,
    topology: &Topology,
    preferences: &Preferences,
) -> (Algorithm, f64) {
    let (collective, levels, hosts) =
        (request.collective, preferences.of(request.collective), topology.hosts().len());
    let has_levels = (2..topology.size()).contains(&hosts)
        && !request.single_step
        && matches!(levels.whole, Auto | Hierarchical)
        && matches!(
            collective,
            Collective::AllReduce | Collective::Reduce(_) | Collective::Broadcast(_)
        );

    // Each level of a hierarchical reduce must be a tree.
    let allowed = |&it: &Strategy| {
        request.allows(it) && (it != TwoShot || !has_levels || collective == Collective::AllReduce)
    };
    let choose = |preferred: &[Strategy], cost: LinkCost, ranks: usize| {
        let timed = |it| (it, cost.time(cost.load(collective, it, ranks), request, topology));
        let fastest =
            || flat(request).filter(allowed).map(timed).min_by(|a, b| a.1.total_cmp(&b.1));
        preferred
            .iter()
            .copied()
            .find(allowed)
            .map(timed)
            .or_else(fastest)
            .expect("one is always allowed")
    };
    if has_levels {
        let fullest = topology.hosts().iter().map(Vec::len).max().unwrap_or(1);
        let (local, global) = (
            choose(&[levels.local], LinkCost::memory(topology), fullest),
            choose(&[levels.global], LinkCost::NETWORK, hosts),
        );
        return (Algorithm::Hierarchical { local: local.0, global: global.0 }, local.1 + global.1);
    }
    let level = if hosts == 1 { levels.local } else { levels.global };
    let (strategy, time) =
        choose(&[levels.whole, level], LinkCost::slowest(topology), topology.size());
    (Algorithm::Flat(strategy), time)
}

/// The algorithm that uses the aggregation servers, if it applies, and its time.
pub fn through_servers(request: Request, topology: &Topology) -> Option<(Algorithm, f64)> {
    /// A layer's chunks are at least this long, so that the few in flight cover a round trip.
    const CHUNK: usize = 128 << 10;
    let (hosts, servers) = (topology.hosts().len(), topology.servers());
    if request.collective != Collective::AllReduce || servers == 0 || hosts == 1 {
        return None;
    }
    let layers = 1 << (request.bytes / servers / CHUNK).clamp(1, 32).ilog2();
    // Too few servers are the bottleneck themselves. Nothing comes back during the first layer.
    let volume = (hosts as f64 / servers as f64).max(1.0) * (1.0 + 1.0 / layers as f64);
    let time = LinkCost::NETWORK.time(
        Load::even(2.0, (servers * layers) as f64, volume),
        request,
        topology,
    );
    let fullest =
        topology.hosts().iter().map(Vec::len).max().filter(|_| !request.single_step).unwrap_or(1);
    let memory = LinkCost::memory(topology);
    let local = if fullest > 1 {
        memory.time(memory.load(request.collective, Centralized, fullest), request, topology)
    } else {
        0.0
    };
    Some((Algorithm::Aggregated { layers, single_step: request.single_step }, time + local))
}

pub fn time_of(load: Load, request: Request, topology: &Topology) -> f64 {
    LinkCost::slowest(topology).time(load, request, topology)
}

/// The cost of a kind of link, in nanoseconds.
#[derive(Clone, Copy)]
struct LinkCost {
    /// The latency of one message.
    hop: f64,
    /// The CPU time that a rank takes to send a message and receive one.
    message: f64,
    /// The time to move one byte.
    byte: f64,
    /// The factor on `byte` for a loan and its reply, relative to two plain messages.
    loan: f64,
    /// The factor on `byte` when many ranks send to one at once.
    incast: f64,
    /// Whether data for many peers is written once.
    fans_out: bool,
}

/// The load that a strategy puts on its links. A volume is in multiples of the call's size.
#[derive(Clone, Copy)]
pub struct Load {
    hops: f64,
    /// Messages and volume on the critical path.
    path: (f64, f64),
    /// Messages and volume of the average rank, which count when ranks share cores.
    mean: (f64, f64),
}

impl Load {
    fn even(hops: f64, messages: f64, volume: f64) -> Self {
        Self { hops, path: (messages, volume), mean: (messages, volume) }
    }

    /// A step that only copies within a rank counts as half a message's volume.
    pub fn of(plans: &[Plan], hops: usize) -> Self {
        let each = plans.iter().map(|plan| {
            plan.steps.iter().fold((0.0, 0.0), |(messages, volume), step| {
                let peers =
                    step.operands().filter(|operand| operand.peer().is_some()).count() as f64;
                (
                    messages + peers / 2.0,
                    volume + peers.max(1.0) / 2.0 * step.span.count as f64 / plan.chunks as f64,
                )
            })
        });
        let (count, zero) = (plans.len() as f64, (0.0_f64, 0.0_f64));
        Self {
            hops: hops as f64,
            path: each.clone().fold(zero, |most, it| (most.0.max(it.0), most.1.max(it.1))),
            mean: each.fold(zero, |mean, it| (mean.0 + it.0 / count, mean.1 + it.1 / count)),
        }
    }
}

impl LinkCost {
    // Fitted to `burn-ccl perf` on a 2-core AMD EPYC (Zen 5).
    const THREADS: Self = Self { loan: 0.3, ..Self::PROCESSES };
    const PROCESSES: Self =
        Self { hop: 250.0, message: 30.0, byte: 0.06, loan: 0.7, incast: 1.0, fans_out: true };
    /// `message` is measured on loopback; the rest describes 25 Gbit/s Ethernet.
    const NETWORK: Self =
        Self { hop: 15e3, message: 4e3, byte: 0.32, loan: 1.0, incast: 1.1, fans_out: false };
    /// A hop's cost when the receiver must first be scheduled on a core.
    const CONTEXT_SWITCH: f64 = 1e3;

    fn memory(topology: &Topology) -> Self {
        if topology.is_one_process() { Self::THREADS } else { Self::PROCESSES }
    }

    fn slowest(topology: &Topology) -> Self {
        match topology.hosts().len() {
            1 => Self::memory(topology),
            // Hosts on one machine have no switch between them, and a full mesh of so few needs few
            // connections.
            ..=8 if topology.is_one_machine() => Self { incast: 1.0, ..Self::NETWORK },
            _ => Self::NETWORK,
        }
    }

    fn time(self, load: Load, request: Request, topology: &Topology) -> f64 {
        // Between machines, the busiest link counts however few the cores are.
        let shares_cores = topology.is_crowded() && (self.fans_out || topology.is_one_machine());
        let (hop, message, (messages, volume)) = match (shares_cores, self.fans_out) {
            (false, _) => (self.hop, self.message, load.path),
            (true, true) => (Self::CONTEXT_SWITCH, self.message, load.mean),
            // Each message wakes a rank. There are at least two cores, and the busiest rank can use
            // only one.
            (true, false) => {
                let busiest = 2.0 * load.path.1 / topology.size() as f64;
                (Self::CONTEXT_SWITCH, self.hop, (load.mean.0, load.mean.1.max(busiest)))
            }
        };
        load.hops * hop + messages * message + volume * request.bytes as f64 * self.byte
    }

    fn load(self, collective: Collective, strategy: Strategy, ranks: usize) -> Load {
        let (others, spread) = (ranks as f64 - 1.0, 1.0 - 1.0 / ranks as f64);
        let incast = if ranks > 2 { self.incast } else { 1.0 };
        let even = Load::even;
        let phases = if collective == Collective::AllReduce { 2.0 } else { 1.0 };
        match (strategy, collective) {
            // A tenth more, as every rank reduces everything.
            (OneShot, Collective::AllReduce) => even(1.0, others, 1.1 * others * incast),
            (OneShot, _) => even(1.0, others, spread * incast),
            (TwoShot, Collective::AllReduce) => {
                even(2.0, 2.0 * others, 2.0 * spread * incast * self.loan)
            }
            (TwoShot, _) => even(2.0, 2.0 * others, 2.0 * spread * incast),
            (Ring, _) => even(phases * others, phases * others, phases * spread),
            (HalvingDoubling, _) => {
                let core = core_size(ranks);
                let folds = if core < ranks { 2.0 } else { 0.0 };
                let hops = 2.0 * f64::from(core.ilog2()) + folds;
                // A tenth more, as a rank has a different peer at every step.
                even(hops, hops, 2.2 * (1.0 - 1.0 / core as f64) + folds)
            }
            (tree, _) => {
                let arity = if let Tree(arity) = tree { others.min(arity.into()) } else { others };
                let depth = depth(ranks, arity as usize);
                // Rounds of a one-way tree overlap, so only one level's volume counts.
                let volume = match collective {
                    Collective::AllReduce => 2.0 * depth * arity,
                    Collective::Broadcast(_) if self.fans_out => 1.0,
                    _ => arity,
                };
                // A tree of one level needs no signals to reduce.
                let trips = if depth == 1.0 && matches!(collective, Collective::Reduce(_)) {
                    1.0
                } else {
                    2.0
                };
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
