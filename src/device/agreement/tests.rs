//! Ranks that only claim to have device memory, as threads and as nodes.

use std::thread;
use std::time::Duration;

use super::*;
use crate::collective::Collective;
use crate::config::CollectiveConfig;
use crate::error::CollectiveError;
use crate::global::Secret;
use crate::group::{JoinKind, Orchestrator, form_first};
use crate::rank::Rank;

const DEVICE: DeviceId = DeviceId { runtime: 1, index: 0, uuid: [0; 16] };

struct TestRank {
    endpoint: std::sync::Arc<Endpoint>,
    agreement: Agreement,
}

impl TestRank {
    /// Broadcasts from rank 0, which in a pair waits for nobody. Returns whether the call could have
    /// taken a device route.
    fn broadcast(&self, is_on_device: bool) -> Result<bool> {
        let (endpoint, signature) = (&*self.endpoint, Signature::of(Collective::Broadcast(0)));
        let devices = match is_on_device {
            true => self.agreement.announce_device(endpoint, signature, DEVICE)?,
            false => self.agreement.announce_host(endpoint, signature).map(|()| None)?,
        };
        let mut value = [7 + endpoint.rank().0 as u8];
        control::broadcast(endpoint, signature, &mut value, Rank(0))?;
        assert_eq!(value, [7]);
        Ok(devices.is_some())
    }
}

/// Runs `body` on `size` threads of one node, then on as many nodes.
fn on_threads_and_nodes<T: Send>(
    size: usize,
    body: impl Fn(usize, TestRank) -> T + Sync,
) -> [Vec<T>; 2] {
    let secret = Secret::new("for tests only");
    let orchestrator = Orchestrator::start("127.0.0.1:0", secret.clone()).unwrap();
    let config = CollectiveConfig::default().with_secret(secret).with_tuning(Default::default());
    let config = config.with_timeout(Duration::from_secs(20));
    let form = |config: CollectiveConfig, ranks: usize| {
        form_first(&config, JoinKind::Founder, (0..ranks as u64).collect(), &|| None).unwrap()
    };
    let run = |local| {
        let endpoint = Endpoint::new(local).unwrap();
        body(endpoint.rank().index(), TestRank { endpoint, agreement: Agreement::default() })
    };
    let node = |node| {
        let config = config.clone().with_global_address(orchestrator.address());
        run(form(config.with_num_nodes(size).with_node_rank(node), 1).remove(0))
    };
    thread::scope(|scope| {
        let (run, node) = (&run, &node);
        let threads = form(config.clone().with_num_nodes(1), size).into_iter();
        let threads: Vec<_> = threads.map(|local| scope.spawn(move || run(local))).collect();
        let nodes: Vec<_> = (0..size).map(|rank| scope.spawn(move || node(rank))).collect();
        [threads, nodes].map(|all| all.into_iter().map(|thread| thread.join().unwrap()).collect())
    })
}

#[test]
fn a_group_without_devices_makes_no_extra_call() {
    on_threads_and_nodes(3, |_, rank| {
        (0..5).for_each(|_| assert_eq!(rank.broadcast(false), Ok(false)));
        assert_eq!(rank.endpoint.calls(), 5);
    });
}

#[test]
fn the_first_call_on_devices_takes_their_route_and_later_ones_may_mix() {
    on_threads_and_nodes(3, |own, rank| {
        assert_eq!(rank.broadcast(false), Ok(false));
        assert_eq!(rank.broadcast(true), Ok(true));
        assert_eq!(rank.broadcast(own != 1), Ok(false));
        assert_eq!(rank.broadcast(false), Ok(false));
        assert_eq!(rank.broadcast(true), Ok(true));
    });
}

#[test]
fn a_rank_on_the_host_vetoes_whether_it_is_early_late_or_gone() {
    for (host, late) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        on_threads_and_nodes(2, |own, rank| {
            if own == late {
                thread::sleep(Duration::from_millis(30));
            }
            assert_eq!(rank.broadcast(own != host), Ok(false));
        });
    }
}

#[test]
fn ranks_that_have_been_vetoed_unequally_often_come_to_agree() {
    let outcomes = on_threads_and_nodes(3, |own, rank| {
        // Rank 0 is never vetoed in these, rank 1 once, and rank 2 twice.
        (0..6).for_each(|call| {
            assert_eq!(rank.broadcast(own == 2 || own == 1 && call > 3), Ok(false))
        });
        (0..64).position(|_| rank.broadcast(true).unwrap())
    });
    assert!(outcomes.concat().iter().all(|first| first.is_some() && *first == outcomes[0][0]));
}

#[test]
fn a_voter_hears_of_a_rank_that_has_left_or_failed() {
    let left = on_threads_and_nodes(2, |own, rank| (own == 1).then(|| rank.broadcast(true)));
    let finished = CollectiveError::finished(Rank(0), 0);
    assert!(left.iter().all(|outcomes| outcomes[1] == Some(Err(finished.clone()))));

    let failed = on_threads_and_nodes(2, |own, rank| match own {
        0 => Err(rank.endpoint.invalid("on purpose")),
        _ => rank.broadcast(true),
    });
    assert!(failed.iter().all(|outcomes| outcomes[0] == outcomes[1]));
}

#[test]
fn a_voter_hears_of_a_rank_that_has_voted_and_left_while_another_is_missing() {
    let outcomes = on_threads_and_nodes(3, |own, rank| match own {
        0 => {
            rank.endpoint.group().health.publish(Notice::Vote { rank: Rank(0), call: 1 });
            (None, None)
        }
        1 => (Some(rank.broadcast(true)), None),
        // It stays in the group until all have returned.
        _ => (None, Some(rank)),
    });
    let finished = Some(Err(CollectiveError::finished(Rank(0), 0)));
    assert!(outcomes.iter().all(|outcomes| outcomes[1].0 == finished));
}

#[test]
fn a_failure_after_a_call_does_not_fail_those_who_vote_on_it() {
    on_threads_and_nodes(2, |own, rank| {
        thread::sleep(Duration::from_millis(50 * own as u64));
        assert_eq!(rank.broadcast(own == 1), Ok(false));
        rank.endpoint.invalid("on purpose");
        thread::sleep(Duration::from_millis(100));
    });
}
