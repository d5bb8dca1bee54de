//! Forms groups of every layout within the test process, with a node where a process would be.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use burn_ccl::{CollectiveConfig, CollectiveError, Communicator, Orchestrator, Secret};

pub type Result<T> = std::result::Result<T, CollectiveError>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Links {
    Threads,
    SharedMemory,
    Tcp,
    /// Hosts of two nodes of two threads, as far as the ranks go.
    Mixed,
}

pub const ALL_LINKS: [Links; 4] = [Links::Threads, Links::SharedMemory, Links::Tcp, Links::Mixed];

/// Its timeout turns a hang into a failure.
pub fn config() -> CollectiveConfig {
    CollectiveConfig::default()
        .with_secret(secret())
        .with_tuning(Default::default())
        .with_timeout(Duration::from_secs(60))
}

pub fn secret() -> Secret {
    Secret::new("for tests only")
}

pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

/// Calls `body` on each item, each on a thread of its own.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| body(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn form(links: Links, size: usize, config: CollectiveConfig) -> Vec<Communicator> {
    let (threads, nodes_per_host) = match links {
        Links::Threads => (size, 1),
        Links::SharedMemory => (1, size),
        Links::Tcp => (1, 1),
        Links::Mixed => (2, 2),
    };
    let orchestrator = Orchestrator::start("127.0.0.1:0", secret()).unwrap();
    let nodes = size.div_ceil(threads);
    let config = config.with_global_address(orchestrator.address()).with_num_nodes(nodes);
    let connect = |node: usize| {
        let config =
            config.clone().with_node_rank(node).with_host((node / nodes_per_host).to_string());
        Communicator::connect(&config.with_num_devices(threads.min(size - node * threads))).unwrap()
    };
    in_parallel(0..nodes, connect).into_iter().flatten().collect()
}

/// Runs `body` on every rank of a new group, and returns the results in rank order.
pub fn on_each<T: Send>(
    links: Links,
    size: usize,
    body: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    in_parallel(form(links, size, config()), body)
}

#[track_caller]
pub fn assert_mentions<T>(outcome: &Result<T>, words: &[&str]) {
    let Err(error) = outcome else { panic!("expected an error that mentions {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "`{message}` lacks one of {words:?}");
}
