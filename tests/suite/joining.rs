//! Forming a group, with rank 0 as the orchestrator.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use burn_ccl::{AllReduceStrategy, CollectiveConfig, Communicator, Orchestrator, Secret};

use crate::harness::{Result, assert_mentions, config, free_address, in_parallel, secret};

fn node(address: &str, rank: usize, size: usize) -> CollectiveConfig {
    config().with_global_address(address).with_node_rank(rank).with_num_nodes(size)
}

fn join(config: CollectiveConfig) -> Result<Vec<usize>> {
    let comm = Communicator::with_config(&config)?;
    comm.all_gather_value(&comm.rank())
}

#[test]
fn ranks_meet_in_any_order_and_again_on_the_same_port() {
    let address = free_address();
    in_parallel(0..3, |rank| {
        thread::sleep(Duration::from_millis([400, 0, 700][rank]));
        let held = Communicator::with_config(&node(&address, rank, 3)).unwrap();
        assert_eq!(join(node(&address, rank, 3)).unwrap(), [0, 1, 2]);
        held.barrier().unwrap();
        drop(held);
        for _ in 0..10 {
            assert_eq!(join(node(&address, rank, 3)).unwrap(), [0, 1, 2]);
        }
    });
}

#[test]
fn ipv6_literals_and_localhost_work() {
    let port = |host: &str| {
        Some(format!(
            "{host}:{}",
            TcpListener::bind(format!("{host}:0")).ok()?.local_addr().ok()?.port()
        ))
    };
    // A machine may have IPv6 switched off.
    for address in port("[::1]").into_iter().chain([port("localhost").unwrap()]) {
        let ranks =
            in_parallel(0..2, |rank| join(node(&address, rank, 2).with_host(rank.to_string())));
        assert_eq!(ranks, [Ok(vec![0, 1]), Ok(vec![0, 1])]);
    }
}

#[test]
fn disagreement_about_the_group_is_an_error_for_all() {
    type Change = fn(CollectiveConfig) -> CollectiveConfig;
    let cases: [(Change, &[&str]); 3] = [
        (|it| it.with_num_nodes(4), &["size", "3", "4"]),
        (
            |it| it.with_all_reduce_strategy(AllReduceStrategy::Ring),
            &["all-reduce strategy", "Ring", "Auto"],
        ),
        (|it| it.with_node_rank(1), &["two processes claim", "rank 1"]),
    ];
    in_parallel(cases, |(change, words)| {
        let address = free_address();
        let configs = [node(&address, 0, 3), node(&address, 1, 3), change(node(&address, 2, 3))];
        in_parallel(configs, join).iter().for_each(|outcome| assert_mentions(outcome, words));
    });
}

#[test]
fn a_timeout_lists_the_ranks_that_never_came() {
    let address = free_address();
    let impatient = |rank| node(&address, rank, 4).with_timeout(Duration::from_secs(2));
    for outcome in in_parallel([0, 2].map(impatient), join) {
        assert_mentions(&outcome, &["rank 1, rank 3 never joined"]);
    }
    let alone = node(&free_address(), 1, 2).with_timeout(Duration::from_millis(200));
    assert_mentions(&join(alone), &["rank 0", "127.0.0.1"]);
}

#[test]
fn strangers_are_refused_and_the_job_goes_on() {
    let orchestrator = Orchestrator::start("127.0.0.1:0", secret()).unwrap();
    let address = orchestrator.address().to_string();
    let greetings: [&[u8]; 4] = [b"", b"burn", b"GET / HTTP/1.1\r\n\r\n", &[0xff; 4096]];
    let _strangers = greetings.map(|greeting| {
        let mut stranger = TcpStream::connect(&address).unwrap();
        stranger.write_all(greeting).unwrap();
        stranger
    });
    let outcomes = in_parallel(
        [
            node(&address, 0, 2),
            node(&address, 1, 2).with_secret(Secret::new("guess")),
            node(&address, 1, 2),
        ],
        join,
    );
    assert_eq!([&outcomes[0], &outcomes[2]], [&Ok(vec![0, 1]); 2]);
    assert_mentions(&outcomes[1], &["secret", "BURN_CCL_SECRET"]);
}

#[test]
fn a_port_that_is_taken_is_named() {
    let squatter = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = squatter.local_addr().unwrap().to_string();
    assert_mentions(&join(node(&address, 0, 2)), &[&address, "taken"]);
}

#[test]
fn impossible_settings_are_refused() {
    let cases = [
        (node("127.0.0.1:1", 2, 2), "no rank 2"),
        (node("127.0.0.1:1", 0, 1 << 40), "from 1 to"),
        (node("ws://host:1", 0, 2), "host:29500"),
        (node("host", 0, 2), "host:29500"),
        (config().with_num_devices(0), "devices"),
        (config().with_timeout(Duration::ZERO), "timeout"),
        (config().with_local_all_reduce_strategy(AllReduceStrategy::Tree(0)), "arity"),
    ];
    cases
        .into_iter()
        .for_each(|(config, word)| assert_mentions(&Communicator::connect(&config), &[word]));
}

#[test]
fn a_short_secret_is_refused_beyond_loopback_only() {
    let short = || Secret::new("hunter2");
    let address = free_address();
    let everywhere = address.replace("127.0.0.1", "0.0.0.0");
    let words = ["BURN_CCL_SECRET", "too short"];
    assert_mentions(&Orchestrator::start(&everywhere, short()), &words);
    for rank in 0..2 {
        assert_mentions(&join(node(&everywhere, rank, 2).with_secret(short())), &words);
    }
    let ranks = in_parallel(0..2, |rank| join(node(&address, rank, 2).with_secret(short())));
    assert_eq!(ranks, [Ok(vec![0, 1]), Ok(vec![0, 1])]);
}
