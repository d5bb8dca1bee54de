//! A new algorithm: two rings that turn in opposite directions, each with half of the data. It
//! suits networks in which a host has a link of its own to each of its two neighbours.
//!
//! This proves the plan, runs it on four threads, and prints it for `burn-ccl plan` and `perf`.

use burn_ccl::plan::Place::{Input, Output, Peer};
use burn_ccl::plan::{Collective, ExecutionPlan, PlanBuilder};
use burn_ccl::{CollectiveError, Communicator, ReduceOperation};

fn two_rings(ranks: usize) -> Result<ExecutionPlan, CollectiveError> {
    let mut plan = PlanBuilder::new("two rings", Collective::AllReduce, ranks, 2 * ranks);
    let last = 2 * (ranks - 1);
    // A chunk gains a term at each rank, and its sum then goes round once more.
    for hop in 0..=last {
        for chunk in 0..2 * ranks {
            let turn = if chunk < ranks { 1 } else { ranks - 1 };
            let rank = (chunk + hop * turn) % ranks;
            let previous = (hop > 0).then_some(Peer((rank + ranks - turn) % ranks));
            let next = (hop < last).then_some(Peer((rank + turn) % ranks));
            let sources = previous.into_iter().chain((hop < ranks).then_some(Input));
            let destinations = next.into_iter().chain((hop + 1 >= ranks).then_some(Output));
            plan.step(rank, chunk..chunk + 1, sources, destinations);
        }
    }
    plan.build()
}

fn main() -> Result<(), CollectiveError> {
    let plan = two_rings(4)?;
    let calls = Vec::from_iter(Communicator::threads(4)?.iter().map(|comm| {
        let (plan, mut values) = (plan.clone(), vec![comm.rank() as f32; 100_000]);
        comm.start(move |comm| {
            comm.executor(&plan)?.all_reduce(&mut values, ReduceOperation::Mean).map(|()| values)
        })
    }));
    for call in calls {
        assert!(call.wait()?.iter().all(|&mean| mean == 1.5));
    }
    print!("{}", plan.to_json());
    Ok(())
}
