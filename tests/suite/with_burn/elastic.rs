//! Training that loses a rank and takes it in again.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use burn::optim::AdamConfig;
use burn_ccl::train::Elastic;
use burn_ccl::{CollectiveConfig, Communicator, Orchestrator};

use crate::harness::{config, in_parallel, secret};
use crate::with_burn::backend::{backend, device};
use crate::with_burn::models::{Mlp, Net, assert_agree, weights};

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
