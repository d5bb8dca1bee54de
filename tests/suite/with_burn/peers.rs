//! The peer interface. Each backend has a table of its own, so two backends can be two nodes.

use std::assert_matches;
use std::thread;
use std::time::Duration;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, Flex, read_sync};
use burn::tensor::TensorData;
use burn_ccl::ReduceOperation::{Mean, Sum};
use burn_ccl::*;
use serial_test::serial;

use crate::harness::{Result, assert_mentions, config, free_address, in_parallel};

fn tensor<B: Backend>(value: f32) -> FloatTensor<B> {
    B::float_from_data(TensorData::new(vec![value; 6], [2, 3]), &Default::default())
}

fn value<B: Backend>(tensor: FloatTensor<B>) -> f32 {
    let data = read_sync(B::float_into_data(tensor)).unwrap();
    assert_eq!(data.shape().dims(), [2, 3]);
    data.as_slice().unwrap()[5]
}

fn join<B: Backend>(id: usize, config: CollectiveConfig) -> Result<PeerId> {
    register::<B>(id.into(), Default::default(), config).map(|()| id.into())
}

/// All three collectives, several times over, with each of `all` as the root.
fn node<B: Backend>(own: &[usize], all: &[usize], config: CollectiveConfig) {
    let total = all.iter().sum::<usize>() as f32;
    in_parallel(own, |&number| {
        let id = join::<B>(number, config.clone().with_num_devices(own.len())).unwrap();
        let own = || tensor::<B>(number as f32);
        for &root in all.iter().cycle().take(12) {
            assert_eq!(
                value::<B>(all_reduce::<B>(id, own(), Mean).unwrap()),
                total / all.len() as f32
            );
            let sum = reduce::<B>(id, own(), Sum, root.into()).unwrap();
            assert_eq!(sum.map(value::<B>), (root == number).then_some(total));
            assert_eq!(
                value::<B>(broadcast::<B>(id, (root == number).then(own)).unwrap()),
                root as f32
            );
        }
        finish_collective::<B>(id).unwrap();
    });
}

#[test]
#[serial(peer_table)]
fn within_a_process_on_any_backend_and_again() {
    reset_collective::<Flex>();
    for ids in [&[5][..], &[40, 2, 9], &[40, 2]] {
        node::<Flex>(ids, ids, CollectiveConfig::default());
        node::<Autodiff<Flex>>(ids, ids, CollectiveConfig::default());
        node::<Dispatch>(
            ids,
            ids,
            CollectiveConfig::default().with_local_all_reduce_strategy(AllReduceStrategy::Ring),
        );
    }
}

#[test]
#[serial(peer_table)]
fn across_nodes_that_have_no_ranks_and_no_orchestrator() {
    reset_collective::<Flex>();
    for link in [LinkChoice::Auto, LinkChoice::Tcp] {
        let config = config().with_num_nodes(2).with_global_address(free_address()).with_link(link);
        let all = [3, 20, 7, 8, 1];
        thread::scope(|scope| {
            scope.spawn(|| node::<Flex>(&all[..2], &all, config.clone()));
            node::<Autodiff<Flex>>(&all[2..], &all, config.clone());
        });
    }
}

#[test]
#[serial(peer_table)]
fn mistakes_leave_nobody_waiting() {
    let pair = || config().with_num_devices(2);
    type Mistake = fn(usize, CollectiveConfig) -> Result<()>;
    let cases: [(Mistake, &[&str]); 7] = [
        (
            |id, config| broadcast::<Flex>(join::<Flex>(id, config)?, None).map(drop),
            &["one sender", "no peer"],
        ),
        (
            |id, config| {
                broadcast::<Flex>(join::<Flex>(id, config)?, Some(tensor::<Flex>(1.0))).map(drop)
            },
            &["one sender", "rank 0, rank 1"],
        ),
        (
            |id, config| {
                reduce::<Flex>(join::<Flex>(id, config)?, tensor::<Flex>(1.0), Sum, 9.into())
                    .map(drop)
            },
            &["peer 9"],
        ),
        (|_, config| join::<Flex>(4, config).map(drop), &["peer 4 is already registered"]),
        (
            |id, config| join::<Flex>(id, config.with_num_devices(2 + id)).map(drop),
            &["devices", "2", "3"],
        ),
        (
            |id, config| {
                if id == 0 {
                    join::<Flex>(id, config).map(drop)
                } else {
                    broadcast::<Flex>(id.into(), None).map(drop)
                }
            },
            &["peer 1 is not registered"],
        ),
        (
            |id, config| {
                join::<Flex>(id, config.clone()).and_then(|_| join::<Flex>(id, config)).map(drop)
            },
            &["already registered"],
        ),
    ];
    for (mistake, words) in cases {
        reset_collective::<Flex>();
        in_parallel(0..2, |id| mistake(id, pair()))
            .iter()
            .for_each(|outcome| assert_mentions(outcome, words));
    }
}

#[test]
#[serial(peer_table)]
fn a_peer_that_finishes_or_panics_is_an_error_for_the_other() {
    for panics in [false, true] {
        reset_collective::<Flex>();
        let other = thread::spawn(move || {
            let id = join::<Flex>(1, config().with_num_devices(2)).unwrap();
            assert!(!panics, "on purpose");
            finish_collective::<Flex>(id).unwrap();
            assert_mentions(&finish_collective::<Flex>(id), &["not registered"]);
        });
        let id = join::<Flex>(0, config().with_num_devices(2)).unwrap();
        let outcome = all_reduce::<Flex>(id, tensor::<Flex>(1.0), Sum);
        assert_mentions(&outcome, &["rank 1", if panics { "panicked" } else { "finished" }]);
        assert_eq!(other.join().is_err(), panics);
    }
}

#[test]
#[serial(peer_table)]
fn a_peer_that_never_registers_is_a_timeout_and_the_next_try_works() {
    reset_collective::<Flex>();
    let impatient = config().with_num_devices(3).with_timeout(Duration::from_millis(500));
    for outcome in in_parallel([4, 6], |id| join::<Flex>(id, impatient.clone())) {
        assert_mentions(&outcome, &["3 peers", "[4, 6]"]);
        assert_matches!(outcome, Err(CollectiveError::Timeout { .. }));
    }
    node::<Flex>(&[4, 5, 6], &[4, 5, 6], config());
}
