//! Going on without a rank, and taking one in.

use std::thread;
use std::time::Duration;

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::{CollectiveError, Communicator};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{ALL_LINKS, assert_mentions, config, form, in_parallel, on_each};

#[test]
fn ranks_that_panic_at_random_moments_are_left_behind() {
    for (links, seed) in
        ALL_LINKS.into_iter().flat_map(|links| (0..4).map(move |seed| (links, seed)))
    {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let victims = rand::seq::index::sample(rng, 6, 3).into_vec();
        let fuses = victims.iter().map(|&rank| (rank, rng.random_range(0..12)));
        let fuses = std::collections::HashMap::<_, usize>::from_iter(fuses);
        let survive = |mut comm: Communicator| {
            let (own, mut calls) = (comm.rank(), 0..);
            while comm.size() > 3 {
                assert_ne!(calls.next().as_ref(), fuses.get(&own), "on purpose");
                let mut values = vec![comm.rank() + 1; 40_000]
                    .into_iter()
                    .map(|it| it as u32)
                    .collect::<Vec<_>>();
                match comm.all_reduce(&mut values, Sum) {
                    Ok(()) => assert!(
                        values
                            .iter()
                            .all(|&sum| 2 * sum as usize == comm.size() * (comm.size() + 1))
                    ),
                    Err(error) => {
                        assert!(error.is_survivable(), "{error}");
                        comm = comm.shrink().unwrap();
                    }
                }
            }
            comm.all_gather_value(&own).unwrap()
        };
        let outcomes = in_parallel(form(links, 6, config()), |comm| {
            thread::scope(|scope| scope.spawn(|| survive(comm)).join().ok())
        });
        let survivors = Vec::from_iter((0..6).filter(|rank| !victims.contains(rank)));
        assert_eq!(
            Vec::from_iter(outcomes.into_iter().flatten()),
            vec![survivors; 3],
            "{links:?}, seed {seed}"
        );
    }
}

#[test]
fn a_rank_that_stalls_is_excluded_and_cannot_go_on_alone() {
    in_parallel(ALL_LINKS, |links| {
        let mut ranks = form(links, 5, config().with_timeout(Duration::from_secs(2)));
        let late = ranks.pop().unwrap();
        let survivors = in_parallel(ranks, |comm| {
            assert_mentions(&comm.barrier(), &["timed out", "rank 4"]);
            comm.shrink().unwrap()
        });
        assert_eq!(late.shrink().unwrap_err(), CollectiveError::Excluded, "{links:?}");
        in_parallel(survivors, |comm| {
            assert_eq!(comm.all_gather_value(&comm.generation()).unwrap(), [1; 4])
        });
    });
}

#[test]
fn admitting_nobody_changes_nothing() {
    for links in ALL_LINKS {
        on_each(links, 3, |comm| {
            assert!(comm.admit().unwrap().is_none() && comm.barrier().is_ok())
        });
    }
}
