//! Aggregation servers, and what crosses between hosts.

use std::thread;
use std::time::Duration;

use burn_ccl::ReduceOperation::{Mean, Sum};
use burn_ccl::{CollectiveConfig, Communicator, Orchestrator, serve_aggregation};
use half::bf16;
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::harness::{Links, Result, assert_mentions, config, form, in_parallel, on_each, secret};
use crate::observing::connections_used;
use crate::reference::{Value, inputs, reduced};

/// Four hosts with the settings of `worker`, and four servers, whose outcomes come second.
fn with_servers<T: Send>(
    worker: CollectiveConfig,
    body: impl Fn(Communicator) -> T + Sync,
) -> (Vec<T>, Vec<Result<()>>) {
    let orchestrator = Orchestrator::start("127.0.0.1:0", secret()).unwrap();
    let config = config().with_global_address(orchestrator.address());
    thread::scope(|scope| {
        let servers = scope.spawn(|| in_parallel(0..4, |_| serve_aggregation(&config)));
        let worker =
            worker.with_global_address(orchestrator.address()).with_num_nodes(4).with_servers(4);
        let connect = |node: usize| {
            Communicator::connect(&worker.clone().with_node_rank(node).with_host(node.to_string()))
                .unwrap()
        };
        (
            in_parallel(in_parallel(0..4, connect).into_iter().flatten(), body),
            servers.join().unwrap(),
        )
    })
}

#[test]
fn through_servers_a_worker_sends_its_tensor_once() {
    fn check<T: Value>(comm: &Communicator, length: usize) -> f64 {
        let mut all = inputs::<T>(&mut SmallRng::seed_from_u64(0), comm.size(), length);
        let (expected, before) = (reduced(&all, Mean), comm.totals().bytes_sent);
        comm.all_reduce(&mut all[comm.rank()], Mean).unwrap();
        assert!(all[comm.rank()] == expected);
        (comm.totals().bytes_sent - before) as f64 / (length * size_of::<T>()) as f64
    }
    for (threads, connections) in [(1, 1), (2, 1), (1, 2)] {
        let folder = tempfile::tempdir().unwrap();
        let worker = config().with_num_devices(threads).with_connections(connections);
        let (ranks, servers) = with_servers(worker.with_trace(folder.path()), |comm| {
            check::<f32>(&comm, 3);
            [
                check::<f32>(&comm, 700_001),
                check::<bf16>(&comm, 1_100_003),
                check::<i64>(&comm, 300_000),
            ]
        });
        assert!(threads > 1 || ranks == [[1.0; 3]; 4], "{ranks:?}");
        assert_eq!(servers, vec![Ok(()); 4]);
        assert_eq!(connections_used(folder.path(), 0), connections);
    }
}

#[test]
fn servers_take_the_tiles_of_workers_on_their_own_machine() {
    let orchestrator = Orchestrator::start("127.0.0.1:0", secret()).unwrap();
    let config =
        config().with_global_address(orchestrator.address()).with_link(burn_ccl::LinkChoice::Tcp);
    let worker = config.clone().with_num_nodes(3).with_servers(3);
    in_parallel(0..6, |node| {
        if node >= 3 {
            return serve_aggregation(&config).unwrap();
        }
        let comm = Communicator::with_config(&worker.clone().with_node_rank(node)).unwrap();
        let (mut values, before) = (vec![1_u32; 4 << 20], comm.totals().bytes_sent);
        comm.all_reduce(&mut values, Sum).unwrap();
        assert!(values.iter().all(|&sum| sum == 3));
        assert_eq!(comm.totals().bytes_sent - before, 16 << 20);
    });
}

#[test]
fn a_mismatch_or_a_departure_behind_servers_is_named() {
    let call = |comm: &Communicator, length| comm.all_reduce(&mut vec![0_f32; length], Sum);
    for odd in [0, 2] {
        let (outcomes, _) = with_servers(config().with_connections(1), |comm| {
            call(&comm, 2_000_000 + usize::from(comm.rank() == odd))
        });
        outcomes.iter().for_each(|it| {
            assert_mentions(it, &[&format!("rank {odd}"), "[2000000]", "[2000001]"])
        });
        let (outcomes, _) = with_servers(config().with_connections(1), |comm| {
            (comm.rank() != odd).then(|| call(&comm, 2_000_000))
        });
        outcomes
            .iter()
            .flatten()
            .for_each(|it| assert_mentions(it, &[&format!("rank {odd} has finished")]));
    }
}

#[test]
fn servers_that_never_come_and_interfaces_that_do_not_exist_are_named() {
    let address = crate::harness::free_address();
    let node = config()
        .with_global_address(address)
        .with_num_nodes(2)
        .with_timeout(Duration::from_secs(1));
    for outcome in in_parallel(0..2, |rank| {
        Communicator::with_config(&node.clone().with_node_rank(rank).with_servers(1))
    }) {
        assert_mentions(&outcome, &["BURN_CCL_SERVERS"]);
    }
    assert_mentions(
        &Communicator::with_config(&node.with_interface("nowhere0")),
        &["nowhere0", "127.0.0.1"],
    );
    in_parallel(form(Links::Tcp, 2, config().with_interface("127.0.0.1")), |comm| {
        comm.barrier().unwrap()
    });
}

#[test]
fn local_ranks_count_from_zero_on_each_host() {
    assert_eq!(on_each(Links::Mixed, 7, |comm| comm.local_rank()), [0, 1, 2, 3, 0, 1, 2]);
}
