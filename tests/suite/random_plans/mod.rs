//! Whatever the verifier accepts, the executor must run rightly. `PLANS` sets how many are tried.

mod generator;

use burn_ccl::Communicator;
use burn_ccl::ReduceOperation::{Mean, Sum};
use burn_ccl::plan::Collective::{self, *};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use self::generator::random_plan;
use crate::harness::{Links, config, form, in_parallel};
use crate::observing::connections_used;
use crate::plans::{check, check_fused};

/// All-reduce has the most ways to go, and takes fused buffers.
const COLLECTIVES: [Collective; 13] = [
    AllReduce,
    Reduce(0),
    AllReduce,
    Broadcast(0),
    AllReduce,
    AllGather,
    AllReduce,
    ReduceScatter,
    AllReduce,
    AllToAll,
    AllReduce,
    Gather(0),
    Scatter(0),
];

/// For each rank: nothing, what fits a cell, a tile, what is lent where it lies, and many rounds.
const LENGTHS: [usize; 5] = [0, 3, 301, 6_007, 40_009];

fn run_random_plans(group: Vec<Communicator>, usual_count: usize) {
    let size = group.len();
    let count = std::env::var("PLANS").map_or(usual_count, |count| count.parse().unwrap());
    let plan =
        |(seed, &collective)| random_plan(&mut SmallRng::seed_from_u64(seed), collective, size);
    let plans: Vec<_> = (0..).zip(COLLECTIVES.iter().cycle()).take(count).map(plan).collect();
    in_parallel(group, |comm| {
        for (seed, plan) in plans.iter().enumerate() {
            if comm.rank() == 0 {
                println!("seed {seed}: {plan}");
            }
            let executor = comm.executor(plan).unwrap();
            for length in LENGTHS {
                check::<i32>(&executor, plan.collective(), Sum, length + seed % 2);
                if plan.collective() == AllReduce {
                    check_fused::<i32>(&executor, Sum, size * length + seed);
                }
            }
            check::<f64>(&executor, plan.collective(), Mean, 301);
        }
    });
}

#[test]
fn between_threads() {
    run_random_plans(form(Links::Threads, 3, config()), 39);
}

#[test]
fn in_shared_memory() {
    run_random_plans(form(Links::SharedMemory, 4, config()), 39);
}

#[test]
fn over_tcp() {
    run_random_plans(form(Links::Tcp, 2, config()), 26);
}

#[test]
fn on_all_links_in_one_group() {
    run_random_plans(form(Links::Mixed, 5, config()), 78);
}

#[test]
fn dealt_out_over_several_connections() {
    let folder = tempfile::tempdir().unwrap();
    let config = config().with_connections(2).with_trace(folder.path());
    run_random_plans(form(Links::Mixed, 6, config), 13);
    for rank in 0..6 {
        assert_eq!(connections_used(folder.path(), rank), 2);
    }
}
