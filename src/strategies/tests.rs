//! The verifier's proofs of every generator, and the selector's choices.

use std::assert_matches;

use super::recipe::Recipe;
use super::verifier::{Claim, Proof};
use crate::collective::Collective;
use crate::rank::Rank;
use crate::strategies::choice::Levels;
use crate::strategies::choice::Strategy::{self, *};
use crate::strategies::recipe::Algorithm;
use crate::strategies::*;

const ALL_REDUCE: [Strategy; 8] =
    [Centralized, Tree(1), Tree(2), Tree(3), Ring, HalvingDoubling, OneShot, TwoShot];
const TREES: [Strategy; 4] = [Centralized, Tree(1), Tree(2), Tree(5)];

fn topology(size: usize, host: impl Fn(usize) -> usize) -> Topology {
    let location =
        |rank| Location { machine: host(rank), host: host(rank), process: rank, crowded: false };
    Topology::new((0..size).map(location).collect())
}

/// One host, hosts of three, and ranks dealt out over hosts of unequal size.
fn topologies(size: usize) -> [Topology; 3] {
    [topology(size, |_| 0), topology(size, |rank| rank / 3), topology(size, |rank| rank % 7 % 5)]
}

fn plans(recipe: Recipe, topology: &Topology) -> Vec<Plan> {
    Rank::all(topology.size()).map(|rank| recipe.plan(topology, rank)).collect()
}

fn verify(collective: Collective, plans: &[Plan], size: usize) -> Result<Proof, String> {
    verifier::verify(Claim { collective, plans, size, in_place: true, is_loaded: false })
}

fn select(
    collective: Collective,
    bytes: usize,
    single_step: bool,
    topology: &Topology,
    preferences: Preferences,
) -> Recipe {
    let request = Request { collective, bytes, single_step, is_even: true };
    let catalog = Catalog::new(preferences, Vec::new(), TuningTable::default());
    Recipe { collective, algorithm: catalog.select(request, topology).algorithm }
}

fn prove(recipe: Recipe, topology: &Topology, single_step: bool) {
    let mut plans = plans(recipe, topology);
    if let Algorithm::Aggregated { single_step, .. } = recipe.algorithm {
        let (chunks, servers) = (plans[0].chunks, topology.servers());
        let share = |server| (server..chunks).step_by(servers);
        plans.extend(
            (0..servers).map(|it| aggregated::server(topology, share(it), chunks, single_step)),
        );
    }
    match verify(recipe.collective, &plans, topology.size()) {
        Ok(proof) => assert!(proof.is_single_step || !single_step, "{recipe:?} rounds twice"),
        Err(fault) => panic!("{recipe:?} on {:?}: {fault}", topology.hosts()),
    }
}

fn collectives(size: usize) -> [(Collective, Vec<Strategy>); 8] {
    let root = (size * 2 / 3) as u16;
    [
        (Collective::AllReduce, ALL_REDUCE.into()),
        (Collective::Reduce(root), [&TREES[..], &[TwoShot]].concat()),
        (Collective::Broadcast(root), TREES.into()),
        (Collective::AllGather, vec![OneShot, Ring]),
        (Collective::ReduceScatter, vec![OneShot, Ring]),
        (Collective::AllToAll, vec![OneShot]),
        (Collective::Gather(root), vec![OneShot]),
        (Collective::Scatter(root), vec![OneShot]),
    ]
}

#[test]
fn every_flat_generator_is_right_for_1_to_64_ranks() {
    for size in 1..=64 {
        let topology = &topologies(size)[2];
        for (collective, strategies) in collectives(size) {
            for strategy in strategies {
                prove(Recipe { collective, algorithm: Algorithm::Flat(strategy) }, topology, false);
            }
        }
    }
}

#[test]
fn every_hierarchy_is_right_for_1_to_64_ranks() {
    for (size, topology) in (1..=64).flat_map(|size| topologies(size).map(|t| (size, t))) {
        for (collective, globals) in collectives(size).into_iter().take(3) {
            for local in [Centralized, Tree(2), Ring, TwoShot] {
                for &global in &globals {
                    let algorithm = Algorithm::Hierarchical { local, global };
                    prove(Recipe { collective, algorithm }, &topology, false);
                }
            }
        }
    }
}

#[test]
fn whatever_is_asked_for_half_types_are_rounded_once() {
    for topology in [3, 4, 9, 20].into_iter().flat_map(topologies) {
        for (collective, strategies) in collectives(topology.size()) {
            for whole in strategies.into_iter().chain([Auto, Hierarchical]) {
                let levels = Levels { whole, ..Levels::default() };
                let preferences = Preferences {
                    all_reduce: levels,
                    reduce: levels,
                    broadcast: levels,
                    blocks: levels,
                };
                for bytes in [0, 1 << 16, 1 << 30] {
                    prove(select(collective, bytes, true, &topology, preferences), &topology, true);
                }
            }
        }
    }
}

#[test]
fn auto_follows_size_and_topology() {
    let choice = |bytes, topology| {
        select(Collective::AllReduce, bytes, false, &topology, Preferences::default()).algorithm
    };
    let with_servers = |servers| choice(1 << 24, topology(4, |rank| rank).with_network(1, servers));
    assert_matches!(with_servers(4), Algorithm::Aggregated { .. });
    assert_matches!(with_servers(2), Algorithm::Flat(_));
    assert_eq!(choice(8, topology(2, |_| 0)), Algorithm::Flat(OneShot));
    assert_eq!(choice(1 << 26, topology(2, |_| 0)), Algorithm::Flat(TwoShot));
    assert_eq!(choice(1 << 28, topology(8, |rank| rank)), Algorithm::Flat(Ring));
    assert_matches!(choice(1 << 20, topology(8, |rank| rank / 4)), Algorithm::Hierarchical { .. });
}

#[test]
fn each_kind_of_damage_is_found() {
    type Damage = fn(&mut Vec<Step>);
    let cases: [(Strategy, Damage, &str); 7] = [
        (Ring, |steps| drop(steps.remove(1)), "does not match"),
        (OneShot, |steps| steps[1].sources.push(Operand::Input), "twice"),
        (OneShot, |steps| steps[1].sources.reverse(), "another order"),
        (OneShot, |steps| steps[1].completes = false, "never completed"),
        (OneShot, |steps| drop(steps.remove(0)), "deadlock"),
        (OneShot, |steps| steps[0].span.start = 1, "out of bounds"),
        (TwoShot, |steps| steps[0].sources = vec![Operand::Output], "unwritten"),
    ];
    for (strategy, damage, expected) in cases {
        let recipe =
            Recipe { collective: Collective::AllReduce, algorithm: Algorithm::Flat(strategy) };
        let mut plans = plans(recipe, &topology(4, |_| 0));
        damage(&mut plans[1].steps);
        let fault = verify(recipe.collective, &plans, 4).err().unwrap();
        assert!(fault.contains(expected), "{strategy:?}: expected `{expected}`, got `{fault}`");
    }
}

#[test]
fn the_way_through_servers_is_right_for_1_to_64_ranks() {
    for topology in (1..=64).flat_map(topologies) {
        for (servers, layers, single_step) in [(1, 1, false), (3, 4, false), (2, 3, true)] {
            let recipe = Recipe {
                collective: Collective::AllReduce,
                algorithm: Algorithm::Aggregated { layers, single_step },
            };
            prove(recipe, &topology.clone().with_network(1, servers), single_step);
        }
    }
}

/// With `--nocapture`, this prints the predictions that the manual quotes.
#[test]
fn what_auto_chooses_for_up_to_1024_ranks_is_right() {
    for (size, per_host) in [(16, 8), (128, 8), (1024, 8), (1024, 1)] {
        let topology = topology(size, |rank| rank / per_host);
        for bytes in [4 << 10, 1 << 20, 256 << 20] {
            let request = Request {
                collective: Collective::AllReduce,
                bytes,
                single_step: false,
                is_even: true,
            };
            let (algorithm, nanoseconds) =
                selector::built_in(request, &topology, &Preferences::default());
            println!(
                "{size} ranks, {per_host} a host, {bytes} bytes: {algorithm:?}, {:.2} ms",
                nanoseconds / 1e6
            );
            prove(Recipe { collective: request.collective, algorithm }, &topology, false);
        }
    }
}

fn table(group: &str, collective: &str, strategy: &str) -> crate::error::Result<TuningTable> {
    let rule = serde_json::json!({
        "group": group, "collective": collective, "up_to_bytes": u64::MAX,
        "strategy": strategy, "tile": 4096
    });
    TuningTable::from_json(&format!(r#"{{"version": 1, "rules": [{rule}]}}"#))
}

#[test]
fn every_rule_that_the_tuner_can_write_loads_unchanged_and_is_followed() {
    let crowded = Location { machine: 0, host: 0, process: 0, crowded: true };
    let mut shapes = Vec::from_iter([2, 6, 64].into_iter().flat_map(topologies));
    shapes.push(Topology::new(vec![crowded; 3]));
    shapes.push(topology(8, |rank| rank / 2).with_network(4, 3));
    for topology in &shapes {
        for (collective, bytes) in
            Collective::ALL.into_iter().flat_map(|it| [(it, 64), (it, 1 << 16), (it, 1 << 28)])
        {
            let request = Request { collective, bytes, single_step: false, is_even: true };
            for algorithm in Catalog::default().candidates(request, topology) {
                let name = Catalog::default().name(algorithm);
                let table = table(&topology.shape(), collective.name(), &name).unwrap();
                let rule = table.rule(request, topology).unwrap();
                assert_eq!(rule.strategy, name);
                let catalog = Catalog::new(Preferences::default(), Vec::new(), table);
                assert_eq!(
                    catalog.select(request, topology),
                    Choice { algorithm, tile: Some(4096) }
                );
            }
        }
    }
    let odd_plan = "plan  Ring, within hosts, X between ";
    assert!(table("2 threads", "reduce", odd_plan).unwrap().to_json().contains(odd_plan));
}

#[test]
fn a_rule_is_followed_however_it_is_spelled_unless_the_call_forbids_it() {
    let topology = topology(6, |rank| rank / 3);
    let group = "6 Ranks on 2 hosts,1 connections,  0 servers";
    let levels = Algorithm::Hierarchical { local: Tree(2), global: Ring };
    for (collective, name, strategy, algorithm) in [
        (Collective::AllReduce, "all_reduce", "Ring", Algorithm::Flat(Ring)),
        (Collective::AllReduce, "AllReduce", "HalvingDoubling", Algorithm::Flat(HalvingDoubling)),
        (Collective::AllReduce, "all-reduce", "Tree within hosts, RING between", levels),
        (Collective::Reduce(1), "Reduce", "Tree(3)", Algorithm::Flat(Tree(3))),
        (Collective::Broadcast(0), "broadcast", " tree ", Algorithm::Flat(Tree(2))),
        (Collective::AllGather, "ALLGATHER", "Direct", Algorithm::Flat(OneShot)),
    ] {
        let table = table(group, name, strategy).unwrap();
        let catalog = Catalog::new(Preferences::default(), Vec::new(), table);
        let request = Request { collective, bytes: 99, single_step: false, is_even: true };
        assert_eq!(catalog.select(request, &topology), Choice { algorithm, tile: Some(4096) });
        let halves = Request { single_step: true, ..request };
        let untuned = Catalog::default().select(halves, &topology);
        assert_eq!(catalog.select(halves, &topology).algorithm, untuned.algorithm);
    }
}

#[test]
fn a_rule_that_names_nothing_known_is_refused() {
    for (group, collective, strategy, expected) in [
        ("2 threads", "all_reduce", "rign", "`rign` is not one of auto, centralized"),
        ("2 threads", "all_reduce", "", "`` is not one of"),
        ("2 threads", "all_reduce", "tree:0", "`tree:0`"),
        ("2 threads", "all_reduce", "ring within hosts, auto between", "cannot be a level"),
        ("2 threads", "broadcast", "ring", "none that broadcast has"),
        ("2 threads", "reduce", "servers", "`servers`"),
        ("2 threads", "allsum", "ring", "`allsum` is not one of all_reduce"),
        ("2 gpus", "all_reduce", "ring", "its group `2 gpus`"),
        ("# threads", "all_reduce", "ring", "its group `# threads`"),
    ] {
        let error = table(group, collective, strategy).unwrap_err().to_string();
        assert!(error.contains("tuning rule 1: ") && error.contains(expected), "{error}");
    }
}
