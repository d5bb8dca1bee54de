//! Going on without a rank, and taking one in.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use burn::optim::AdamConfig;
use burn_ccl::ReduceOperation::Sum;
use burn_ccl::train::Elastic;
use burn_ccl::{CollectiveConfig, CollectiveError, Communicator, Orchestrator};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::harness::{
    ALL_LINKS, assert_mentions, backend, config, device, form, in_parallel, on_each, secret,
};
use crate::models::{Mlp, Net, assert_agree, weights};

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

#[test]
fn elastic_training_ends_as_an_undisturbed_run_does() {
    const STEPS: u64 = 12;
    let start = Mlp::new(&device().autodiff());
    weights(&start);
    let (furthest, resumed_at) = (AtomicU64::new(0), AtomicU64::new(0));
    let train = |config: CollectiveConfig, model: Mlp, dies_at: Option<u64>| {
        let optimizer = AdamConfig::new().with_epsilon(1e-3).init();
        let mut run = Elastic::new(Communicator::join(&config).unwrap(), model, optimizer).unwrap();
        resumed_at.fetch_max(run.steps(), Ordering::Relaxed);
        while run.steps() < STEPS {
            let step = run.steps();
            if Some(step) == dies_at {
                return None;
            }
            furthest.fetch_max(step, Ordering::Relaxed);
            // Holds the job back until the newcomer has knocked.
            thread::sleep(Duration::from_millis(if step > 4 && run.communicator().size() == 2 {
                500
            } else {
                0
            }));
            let batch = Vec::from_iter(7 * step as usize..7 * step as usize + 7);
            run.step(0.05, &batch, |model, own| model.loss(own).0).unwrap();
        }
        Some(weights(&run.finish().unwrap().1))
    };

    let orchestrator = Orchestrator::start("127.0.0.1:0", secret()).unwrap();
    let node = |rank| {
        config().with_global_address(orchestrator.address()).with_num_nodes(3).with_node_rank(rank)
    };
    let ranks = in_parallel(0..3, |rank| {
        let first_life = train(node(rank), start.clone(), (rank == 0).then_some(3));
        first_life.unwrap_or_else(|| {
            while furthest.load(Ordering::Relaxed) < 5 {
                thread::sleep(Duration::from_millis(5));
            }
            train(node(rank), Mlp::new(&device().autodiff()), None).unwrap()
        })
    });
    assert!((5..STEPS).contains(&resumed_at.load(Ordering::Relaxed)));
    let expected = train(config().with_num_nodes(1), start.clone(), None).unwrap();
    assert_agree(&ranks, &expected, if backend() == "cpu" { 1e-4 } else { 1e-2 });
}
