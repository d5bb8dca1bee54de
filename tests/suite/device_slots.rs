//! A rank keeps its device through every change of its group.

use std::thread;
use std::time::Duration;

use burn_ccl::{Communicator, Orchestrator};

use crate::harness::{ALL_LINKS, Links, config, form, in_parallel, secret};

fn slots(ranks: &[Communicator]) -> Vec<usize> {
    ranks.iter().map(Communicator::device_slot).collect()
}

#[test]
fn slots_last_through_split_and_shrink() {
    for links in ALL_LINKS {
        let mut ranks = form(links, 7, config());
        let mut expected = Vec::from_iter(ranks.iter().map(Communicator::local_rank));
        assert_eq!(slots(&ranks), expected, "{links:?}");
        let mut reversed = in_parallel(&ranks, |comm| comm.split(0, 7 - comm.rank()).unwrap());
        let halves = in_parallel(&reversed, |comm| comm.split(comm.rank() % 2, 0).unwrap());
        assert_eq!(slots(&halves), expected, "{links:?}");

        expected.remove(0);
        for group in [&mut reversed, &mut ranks] {
            group.remove(0);
            let survivors = in_parallel(&*group, |comm| comm.shrink().unwrap());
            assert_eq!(slots(&survivors), expected, "{links:?}");
        }
    }
}

#[test]
fn local_ranks_count_anew_in_each_group() {
    let ranks = form(Links::SharedMemory, 4, config());
    let local_ranks =
        in_parallel(ranks, |comm| comm.split(comm.rank() / 2, 0).unwrap().local_rank());
    assert_eq!(local_ranks, [0, 1, 0, 1]);
}

#[test]
fn restarted_ranks_get_their_own_slots_back() {
    let orchestrator = Orchestrator::start("127.0.0.1:0", secret()).unwrap();
    let config = config().with_global_address(orchestrator.address()).with_num_nodes(5);
    let join = |node| Communicator::join(&config.clone().with_node_rank(node)).unwrap();
    let grow = |ranks: Vec<Communicator>, nodes: &[usize]| {
        let size = ranks.len() + nodes.len();
        let admit_all = |mut comm: Communicator| {
            while comm.size() < size {
                thread::sleep(Duration::from_millis(5));
                comm = comm.admit().unwrap().unwrap_or(comm);
            }
            comm
        };
        thread::scope(|scope| {
            let newcomers = scope.spawn(|| in_parallel(nodes, |&node| admit_all(join(node))));
            let mut ranks = in_parallel(ranks, admit_all);
            ranks.extend(newcomers.join().unwrap());
            ranks
        })
    };

    let mut ranks = in_parallel(0..5, join);
    ranks.drain(1..4);
    let ranks = grow(in_parallel(ranks, |comm| comm.shrink().unwrap()), &[3]);
    assert_eq!(slots(&ranks), [0, 4, 3]);
    assert_eq!(slots(&grow(ranks, &[2, 1])), [0, 4, 3, 2, 1]);
}
