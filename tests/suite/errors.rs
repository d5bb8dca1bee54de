//! Programs can tell errors apart by their variants, and need not read their texts.

use std::assert_matches;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::{CollectiveConfig, CollectiveError, Communicator, ExecutionPlan, Orchestrator};

use crate::harness::{
    ALL_LINKS, Result, assert_mentions, config, form, free_address, in_parallel, secret,
};

#[track_caller]
fn kind_of<T>(outcome: Result<T>) -> ErrorKind {
    match outcome.err() {
        Some(CollectiveError::System { kind, .. }) => kind,
        other => panic!("expected a system error, but got {other:?}"),
    }
}

fn node(address: impl ToString, rank: usize, size: usize) -> CollectiveConfig {
    config().with_global_address(address).with_node_rank(rank).with_num_nodes(size)
}

#[test]
fn system_errors_keep_their_kind() {
    assert_eq!(kind_of(ExecutionPlan::load("no/such/plan.json")), ErrorKind::NotFound);
    assert_eq!(
        kind_of(Communicator::status(&node(free_address(), 1, 2))),
        ErrorKind::ConnectionRefused
    );
    let comm = Communicator::threads(1).unwrap().remove(0);
    assert_eq!(kind_of(comm.shared_slice::<u8>(1 << 60)), ErrorKind::OutOfMemory);

    let squatter = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = node(squatter.local_addr().unwrap(), 0, 2);
    assert_eq!(kind_of(Communicator::with_config(&taken)), ErrorKind::AddrInUse);
}

#[cfg(unix)]
#[test]
fn a_kind_reaches_other_processes() {
    let orchestrator = Orchestrator::start("127.0.0.1:0", secret()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let [first, second] = [0, 1].map(|rank| node(orchestrator.address(), rank, 2));
    let outcomes = in_parallel([first, second.with_trace(file.path().join("traces"))], |config| {
        Communicator::with_config(&config)?.barrier()
    });
    assert_eq!(outcomes[0], outcomes[1]);
    assert_eq!(kind_of(outcomes[0].clone()), ErrorKind::NotADirectory);
}

#[test]
fn every_wait_to_join_ends_in_a_timeout() {
    let orchestrators = [(); 3].map(|()| Orchestrator::start("127.0.0.1:0", secret()).unwrap());
    let [unnumbered, serverless, running] = orchestrators.each_ref().map(Orchestrator::address);
    let _job = in_parallel(0..2, |rank| Communicator::join(&node(running, rank, 2)).unwrap());
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let cases = [
        (node(free_address(), 1, 2), "rank 0 or an orchestrator"),
        (node(silent.local_addr().unwrap(), 1, 2), "rank 0 or an orchestrator"),
        (config().with_global_address(unnumbered).with_num_nodes(2), "only 1 of 2 nodes"),
        (node(serverless, 0, 1).with_servers(3), "3 aggregation servers"),
        (node(running, 1, 2), "admit"),
    ];
    in_parallel(cases, |(config, words)| {
        let outcome = Communicator::join(&config.with_timeout(Duration::from_secs(1)));
        assert_mentions(&outcome, &["timed out after 1 s", words]);
        let error = outcome.unwrap_err();
        assert_matches!(error, CollectiveError::Timeout { .. });
        assert!(error.is_survivable());
    });
}

#[test]
fn an_abort_ends_the_calls_of_all_ranks_and_of_its_own() {
    type Call = fn(&Communicator) -> Result<()>;
    let calls: [Call; 3] = [
        |comm| comm.all_reduce(&mut vec![1_u8; 1 << 20], Sum),
        |comm| comm.receive_slice(&mut [0_u8], 3),
        |comm| comm.start(Communicator::barrier).wait(),
    ];
    let aborted = CollectiveError::Aborted { rank: 1, reason: "enough".into() };
    assert!(!aborted.is_survivable());
    in_parallel(ALL_LINKS, |links| {
        for call in calls {
            // Rank 3 makes no call, so the others wait.
            let ranks = form(links, 4, config());
            let outcomes = thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(Duration::from_millis(100));
                    ranks[1].abort("enough");
                });
                in_parallel(&ranks[..3], call)
            });
            assert_eq!(outcomes, [(); 3].map(|()| Err(aborted.clone())));
            assert_eq!(ranks[3].barrier(), Err(aborted.clone()));
        }
    });
}

#[test]
fn an_abort_spares_completed_calls_and_subgroups_and_allows_a_shrink() {
    in_parallel(ALL_LINKS, |links| {
        in_parallel(form(links, 2, config()), |comm| {
            let (subgroup, mut value) = (comm.split(0, 0).unwrap(), [comm.rank() as u8 + 5]);
            if comm.rank() == 1 {
                thread::sleep(Duration::from_millis(300));
            }
            comm.broadcast(&mut value, 0).unwrap();
            assert_eq!(value, [5]);
            if comm.rank() == 0 {
                comm.abort("é".repeat(10 << 20));
            }
            assert_mentions(&comm.barrier(), &["rank 0 has aborted", "é"]);
            subgroup.barrier().unwrap();
            assert_eq!(comm.shrink().unwrap().size(), 2);
        });
    });
}
