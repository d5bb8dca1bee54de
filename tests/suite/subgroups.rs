//! Failures in a job of several groups.

use std::assert_matches;
use std::thread;
use std::time::Duration;

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::{CollectiveError, Communicator};

use crate::harness::{ALL_LINKS, Result, assert_mentions, config, form, in_parallel, on_each};

#[test]
fn a_loss_in_a_grid_reaches_every_rank_and_all_go_on() {
    let grids = [(2, 3, false), (3, 0, false), (3, 4, false), (3, 0, true), (3, 4, true)];
    let cases = ALL_LINKS.into_iter().flat_map(|links| grids.map(|grid| (links, grid)));
    in_parallel(cases, |(links, (side, victim, drops_subgroups))| {
        let survive = |comm: Communicator| {
            let own = comm.rank();
            let lines = [own / side, own % side].map(|color| comm.split(color, 0).unwrap());
            let step = |step| {
                assert!(step < 3 || own != victim, "on purpose");
                lines.iter().try_for_each(|line| line.all_reduce(&mut [1_u32], Sum))
            };
            let outcome = (0..).try_for_each(step);
            assert_mentions(&outcome, &["is lost", &format!("rank {victim} ")]);
            assert!(outcome.unwrap_err().is_survivable());
            let _kept = (!drops_subgroups).then_some(lines);
            comm.shrink().unwrap().all_gather_value(&own).unwrap()
        };
        let outcomes = in_parallel(form(links, side * side, config()), |comm| {
            thread::scope(|scope| scope.spawn(|| survive(comm)).join().ok())
        });
        let survivors = Vec::from_iter((0..side * side).filter(|&rank| rank != victim));
        assert_eq!(
            Vec::from_iter(outcomes.into_iter().flatten()),
            vec![survivors; side * side - 1]
        );
    });
}

#[test]
fn an_error_in_a_subgroup_gives_the_number_in_the_job() {
    type Mistake = fn(Communicator) -> Result<()>;
    let mistakes: [Mistake; 4] = [
        |_| Ok(()),
        |comm| comm.broadcast(&mut [0_u8], 9),
        |comm| comm.all_reduce(&mut [0_u8], Sum),
        |comm| {
            comm.abort("on purpose");
            Ok(())
        },
    ];
    for (links, mistake) in ALL_LINKS.into_iter().flat_map(|links| mistakes.map(|it| (links, it))) {
        on_each(links, 6, |comm| {
            // Ranks 5 and 3, after a second split and a shrink.
            let odd = comm.split(comm.rank() % 2, 6 - comm.rank()).unwrap();
            let pair = odd.split(odd.rank() / 2, 0).unwrap().shrink().unwrap();
            match comm.rank() {
                3 => _ = mistake(pair),
                5 => {
                    let words =
                        format!("rank {} of this subgroup is rank 3 of the job", 1 - pair.rank());
                    assert_mentions(&pair.barrier(), &[&words]);
                }
                _ => {}
            }
        });
    }
}

#[test]
fn a_subgroup_works_on_while_and_after_its_parent_shrinks() {
    in_parallel(ALL_LINKS, |links| {
        on_each(links, 3, |comm| {
            let (own, subgroup) = (comm.rank(), comm.split(0, 0).unwrap());
            let pause = move |rank, seconds| {
                thread::sleep(Duration::from_secs(if own == rank { seconds } else { 0 }))
            };
            let worker = thread::spawn(move || {
                pause(0, 2);
                subgroup.barrier().map(|()| subgroup)
            });
            pause(1, 3);
            assert_eq!(comm.shrink().unwrap().size(), 3);
            drop(comm);
            let subgroup = worker.join().unwrap().unwrap();
            pause(2, 2);
            subgroup.barrier().unwrap();
        })
    });
}

#[test]
fn an_endless_timeout_is_no_obstacle_to_a_shrink() {
    for links in ALL_LINKS {
        let mut ranks = form(links, 3, config().with_timeout(Duration::MAX));
        ranks.pop();
        in_parallel(ranks, |comm| {
            assert_matches!(comm.barrier(), Err(CollectiveError::Finished { rank: 2, .. }));
            assert_eq!(comm.shrink().unwrap().size(), 2);
        });
    }
}
