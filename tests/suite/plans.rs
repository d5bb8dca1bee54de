//! Plans from outside the crate.

use std::ops::DerefMut;

use burn_ccl::ReduceOperation::{self, Max, Mean, Sum};
use burn_ccl::plan::Place::{self, Input, Output, Peer, Scratch};
use burn_ccl::plan::{Collective, ExecutionPlan, PlanBuilder, Protocol};
use burn_ccl::{Communicator, Counts};
use half::bf16;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value as Json, json};

use crate::harness::{
    ALL_LINKS, Links, assert_mentions, config, form, free_address, in_parallel, on_each,
};
use crate::observing::strategies_at;
use crate::reference::{Value, inputs, reduced};

/// A copy of `values`: in shared memory on most ranks, but which depends on the length.
fn buffer<T: Value>(comm: &Communicator, values: &[T]) -> Box<dyn DerefMut<Target = [T]>> {
    if (comm.rank() + values.len() / comm.size()).is_multiple_of(3) {
        return Box::new(values.to_vec());
    }
    let mut shared = comm.shared_slice(values.len()).unwrap();
    shared.copy_from_slice(values);
    Box::new(shared)
}

/// Runs a plan with root 0 on blocks of `length`, in place and out of place.
pub fn check<T: Value>(
    comm: &Communicator,
    collective: Collective,
    op: ReduceOperation,
    length: usize,
) {
    let (rank, size) = (comm.rank(), comm.size());
    let all = inputs::<T>(&mut SmallRng::seed_from_u64(length as u64), size, size * length);
    let block = |rank: usize| rank * length..(rank + 1) * length;
    let gathered = || (0..size).flat_map(|from| all[from][block(from)].to_vec()).collect();
    let with_own_block_of = |whole: &[T]| {
        let mut values = all[rank].clone();
        values[block(rank)].copy_from_slice(&whole[block(rank)]);
        values
    };
    for in_place in [false, true] {
        let (input, mut output) = (&buffer(comm, &all[rank])[..], buffer(comm, &all[rank]));
        macro_rules! call {
            ($method:ident($($argument:expr),*), $from:expr, $to:expr) => {
                call!($method($($argument),*), $from, $to, ..)
            };
            ($method:ident($($argument:expr),*), $from:expr, $to:expr, $own:expr) => {
                match in_place {
                    true => comm.$method(&mut output[$own] $(, $argument)*).unwrap(),
                    false => comm.$method((&input[$from], &mut output[$to]) $(, $argument)*).unwrap(),
                }
            };
        }
        let mut expected = reduced(&all, op);
        match collective {
            Collective::AllReduce => call!(all_reduce(op), .., ..),
            Collective::Reduce(_) => {
                call!(reduce(op, 0), .., ..);
                expected = if rank == 0 { expected } else { input.into() };
            }
            Collective::Broadcast(_) => {
                call!(broadcast(0), .., ..);
                expected = all[0].clone();
            }
            Collective::AllGather => {
                call!(all_gather_slice(Counts::Even), block(rank), ..);
                expected = gathered();
            }
            Collective::ReduceScatter => {
                call!(reduce_scatter_slice(op, Counts::Even), .., block(rank));
                expected = with_own_block_of(&expected);
            }
            Collective::Gather(_) => {
                let own = if rank == 0 { 0..size * length } else { block(rank) };
                call!(gather_slice(0, Counts::Even), block(rank), own.clone(), own);
                expected = if rank == 0 { gathered() } else { input.into() };
            }
            Collective::Scatter(_) => {
                let own = if rank == 0 { 0..size * length } else { block(rank) };
                call!(scatter_slice(0, Counts::Even), own.clone(), block(rank), own);
                expected = with_own_block_of(&all[0]);
            }
            Collective::AllToAll => {
                call!(all_to_all_slice(), .., ..);
                expected = all.iter().flat_map(|from| from[block(rank)].to_vec()).collect();
            }
        }
        assert!(output[..] == expected, "{collective} of {length}, in place: {in_place}");
        assert!(input == all[rank], "{collective} of {length} has changed its input");
    }
}

/// All-reduces slices of `length` in all, which lie in one buffer with an element between them.
pub fn check_fused<T: Value>(comm: &Communicator, op: ReduceOperation, length: usize) {
    let rng = &mut SmallRng::seed_from_u64(length as u64);
    let mut gaps = rand::seq::index::sample(rng, length + 5, 5).into_vec();
    gaps.sort_unstable();
    let all = inputs::<T>(rng, comm.size(), length + gaps.len());
    let own = &all[comm.rank()];

    let mut values = buffer(comm, own);
    let (mut rest, mut slices) = (&mut values[..], Vec::new());
    for &gap in gaps.iter().rev() {
        let (before, from_gap) = rest.split_at_mut(gap);
        slices.push(&mut from_gap[1..]);
        rest = before;
    }
    slices.push(rest);
    comm.all_reduce_many_slices(&mut slices, op).unwrap();

    let mut expected = reduced(&all, op);
    gaps.iter().for_each(|&gap| expected[gap] = own[gap]);
    assert!(values[..] == expected, "{length} elements with gaps at {gaps:?}");
}

fn exports(ranks: usize) -> Vec<ExecutionPlan> {
    let all_reduce = ["ring", "two-shot", "one-shot", "halving-doubling", "tree", "hierarchical"];
    let others = [
        (Collective::Reduce(0), "tree:1"),
        (Collective::Broadcast(0), "tree"),
        (Collective::AllGather, "ring"),
        (Collective::ReduceScatter, "direct"),
        (Collective::AllToAll, "direct"),
    ];
    let all = all_reduce.map(|it| (Collective::AllReduce, it)).into_iter().chain(others);
    all.map(|(collective, strategy)| {
        ExecutionPlan::built_in(collective, strategy, ranks, 2).unwrap()
    })
    .collect()
}

#[test]
fn exported_plans_run_on_every_link_with_either_protocol() {
    for (links, protocol) in
        ALL_LINKS.into_iter().flat_map(|it| [(it, Protocol::Bulk), (it, Protocol::Packets)])
    {
        let reload = |plan: ExecutionPlan| {
            ExecutionPlan::from_json(&plan.with_protocol(protocol).unwrap().to_json()).unwrap()
        };
        let plans = Vec::from_iter(exports(5).into_iter().map(reload));
        on_each(links, 5, |comm| {
            for plan in &plans {
                let executor = comm.executor(plan).unwrap();
                for length in [0, 1, 1009] {
                    check::<f32>(&executor, plan.collective(), Mean, length);
                    check::<bf16>(&executor, plan.collective(), Sum, length);
                    check::<i8>(&executor, plan.collective(), Max, length);
                }
                check::<u64>(
                    &executor,
                    plan.collective(),
                    Sum,
                    if protocol == Protocol::Bulk { 35_001 } else { 3001 },
                );
            }
        });
    }
}

/// Version 1 of the format. It keeps its own term in scratch space, and is wrong in place.
pub const STORED: &str = r#"{
  "version": 1, "name": "stored", "collective": "all_reduce", "ranks": 2, "chunks": 1,
  "min_bytes": 8, "max_bytes": 4000000, "in_place": false, "protocol": "bulk",
  "steps": [
    [{"chunks":[0,1],"from":[{"peer":1}],"to":["output"]},
     {"chunks":[0,1],"from":["input"],"to":[{"scratch":0}]},
     {"chunks":[0,1],"from":[{"scratch":0},"output"],"to":["output",{"peer":1}]}],
    [{"chunks":[0,1],"from":["input"],"to":[{"peer":0}]},
     {"chunks":[0,1],"from":[{"peer":0}],"to":["output"]}]
  ]
}"#;

#[test]
fn a_stored_plan_runs_on_slices_within_its_range() {
    let (plan, folder) = (ExecutionPlan::from_json(STORED).unwrap(), tempfile::tempdir().unwrap());
    assert_eq!((plan.name(), plan.sizes(), plan.is_in_place()), ("stored", 8..=4_000_000, false));
    assert_mentions(
        &ExecutionPlan::from_json(&STORED.replace("false", "true")),
        &["in place", "rank 0, step 2", "twice"],
    );
    in_parallel(form(Links::SharedMemory, 2, config().with_trace(folder.path())), |comm| {
        let executor = comm.executor(&plan).unwrap();
        check::<f64>(&executor, Collective::AllReduce, Mean, 100_003);
        assert_mentions(&executor.all_reduce(&mut [0_u8], Sum), &["1 bytes", "8 to 4000000"]);
    });
    assert_eq!(strategies_at(folder.path(), 1, 2 * 100_003 * 8), ["plan stored"; 2]);
}

#[test]
fn a_fused_call_may_add_the_copy_of_its_input_to_its_output() {
    let mut plan = PlanBuilder::new("chain", Collective::AllReduce, 2, 1);
    plan.step(0, 0..1, [Input], [Peer(1)]).step(0, 0..1, [Peer(1)], [Output]);
    plan.step(1, 0..1, [Peer(0)], [Output]).step(1, 0..1, [Output, Input], [Peer(0)]);
    let plan = plan.step(1, 0..1, [Output, Input], [Output]).in_place(false).build().unwrap();
    for links in ALL_LINKS {
        on_each(links, 2, |comm| check_fused::<i32>(&comm.executor(&plan).unwrap(), Sum, 1009));
    }
}

#[test]
fn auto_chooses_among_loaded_plans_and_ranks_must_agree_on_them() {
    let plan = ExecutionPlan::built_in(Collective::AllReduce, "two-shot", 3, 1).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let rule = r#"{"version": 1, "rules": [{"group": "3 threads@", "collective": "all_reduce", "up_to_bytes": 99, "strategy": "plan two-shot", "tile": null}]}"#;
    let table = |cores| burn_ccl::plan::TuningTable::from_json(&rule.replace('@', cores)).unwrap();
    let mut tuning = table("");
    tuning.update(table(", more than cores"));
    let loaded = config().with_plan(plan.clone()).with_tuning(tuning).with_trace(folder.path());
    in_parallel(form(Links::Threads, 3, loaded), |comm| {
        check::<u8>(&comm, Collective::AllReduce, Sum, 33)
    });
    assert_eq!(strategies_at(folder.path(), 0, 99), ["plan two-shot"; 2]);

    let node = config().with_global_address(free_address()).with_num_nodes(2);
    let nodes = [node.clone().with_node_rank(0).with_plan(plan.clone()), node.with_node_rank(1)];
    for outcome in in_parallel(nodes, |config| Communicator::with_config(&config)) {
        assert_mentions(&outcome, &["plans", "two-shot", "rank 0", "rank 1"]);
    }
    let plans = [plan.clone(), plan.with_protocol(Protocol::Packets).unwrap(), plan];
    for outcome in on_each(Links::Tcp, 3, |comm| comm.executor(&plans[comm.rank()])) {
        assert_mentions(&outcome, &["the plan is", "rank 1"]);
    }
}

#[test]
fn each_fault_is_named_with_its_rank_step_and_chunk() {
    type Steps = &'static [(usize, &'static [Place], &'static [Place])];
    let cases: [(Steps, &str); 5] = [
        (
            &[(0, &[Peer(0)], &[Output]), (0, &[Input], &[Peer(0)])],
            "rank 0, step 0: deadlock, waiting for rank 1 over chunk 0",
        ),
        (
            &[(0, &[Input], &[Peer(0)]), (0, &[Peer(0)], &[])],
            "rank 1, after its last step: chunk 0 is lost",
        ),
        (
            &[(0, &[Input, Input], &[Peer(0)])],
            "rank 1, step 0: chunk 0 counts the term of rank 1 twice",
        ),
        (
            &[(0, &[Scratch(3)], &[Peer(0)])],
            "rank 1, step 0: chunk 0 is read from scratch 3, which is unwritten",
        ),
        (&[(1, &[Input], &[Peer(0)])], "rank 1, step 0: chunks 1..2 are out of bounds"),
    ];
    for (steps, expected) in cases {
        let mut plan = PlanBuilder::new("wrong", Collective::AllReduce, 2, 1);
        plan.step(0, 0..1, [Input, Peer(1)], [Output, Peer(1)]);
        for &(chunk, from, to) in steps {
            plan.step(1, chunk..chunk + 1, from.iter().copied(), to.iter().copied());
        }
        assert_mentions(&plan.build(), &[expected]);
    }
}

fn damage(plan: &mut Json, rng: &mut SmallRng) {
    let steps = plan["steps"][rng.random_range(0..3)].as_array_mut().unwrap();
    if steps.is_empty() {
        return;
    }
    let [at, other] = [(); 2].map(|()| rng.random_range(0..steps.len()));
    let kind = *["scratch", "peer", "peer", "loan", "reply"].choose(rng).unwrap();
    let place = [json!("input"), json!("output"), json!({ kind: rng.random_range(0..3) })]
        .choose(rng)
        .unwrap()
        .clone();
    let side = steps[at][*["from", "to"].choose(rng).unwrap()].as_array_mut().unwrap();
    match rng.random_range(0..8) {
        0 => side.push(place),
        1 => side.iter_mut().take(1).for_each(|first| *first = place.clone()),
        2 => drop(side.pop()),
        3 => side.reverse(),
        4 => steps[at]["chunks"][rng.random_range(0..2)] = rng.random_range(0..4).into(),
        5 => drop(steps.remove(at)),
        6 => steps.insert(at, steps[other].clone()),
        _ => steps.swap(at, other),
    }
}

#[test]
fn damaged_plans_are_refused_or_still_right() {
    let (rng, originals) = (&mut SmallRng::seed_from_u64(8), exports(3));
    let mut accepted = originals.clone();
    for original in originals.iter().cycle().take(9000) {
        let mut json: Json = serde_json::from_str(&original.to_json()).unwrap();
        json["in_place"] = rng.random_bool(0.7).into();
        (0..rng.random_range(1..4)).for_each(|_| damage(&mut json, rng));
        accepted.extend(
            ExecutionPlan::from_json(&json.to_string()).ok().filter(|it| !accepted.contains(it)),
        );
    }
    assert!((200..3000).contains(&accepted.len()), "{}", accepted.len());
    for (links, plans) in ALL_LINKS
        .into_iter()
        .enumerate()
        .map(|(at, links)| (links, accepted.iter().skip(at).step_by(4)))
    {
        on_each(links, 3, |comm| {
            for (index, plan) in plans.clone().enumerate() {
                let executor = comm.executor(plan).unwrap();
                check::<f64>(
                    &executor,
                    plan.collective(),
                    Mean,
                    [7, 3001, 3001, 70_001][index % 4],
                );
            }
        });
    }
}
