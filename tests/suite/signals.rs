//! Jobs without a launcher whose processes are stopped, killed or done at the worst moment.

use std::thread::sleep;
use std::time::Duration;

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::{CollectiveError, Communicator};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::commands::{Running, start_rank};
use crate::harness::{Result, free_address};
use crate::processes::test_command;

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn count(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

fn sockets() -> usize {
    let files = std::fs::read_dir("/proc/self/fd").unwrap();
    let targets = files.filter_map(|file| std::fs::read_link(file.unwrap().path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

fn die() -> Result<()> {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!()
}

fn play(role: &str, comm: Communicator) -> Result<()> {
    match (role, comm.rank()) {
        ("late death" | "late end" | "late abort", 0) => Ok(()),
        ("late death" | "late end" | "late abort" | "abort", 1) => {
            sleep(seconds(1.5));
            if role.ends_with("abort") {
                comm.abort("on purpose");
            }
            if role == "late death" { die() } else { Ok(()) }
        }
        ("abort", 0) => {
            sleep(seconds(60.0));
            Ok(())
        }
        ("late death" | "late end" | "late abort" | "abort", _) => {
            comm.receive_slice(&mut [0_u8], 1)
        }
        ("first message", 0) => {
            sleep(seconds(1.0));
            comm.send_slice(&[1_u8], 1)
        }
        ("first message", _) => comm.receive_slice(&mut [0_u8], 0),
        ("steps", own) => (0..8).try_for_each(|_| {
            sleep(seconds(if own == 0 { 0.3 } else { 0.0 }));
            comm.barrier()
        }),
        ("splits", _) => {
            (0..).try_for_each(|_: u64| comm.split(0, 0)?.all_reduce(&mut [1_u8], Sum))
        }
        ("many subgroups", _) => {
            sleep(seconds(0.5));
            let before = (sockets(), count("/proc/self/task"));
            let subgroups: Vec<_> =
                (0..40).map(|at| comm.split(comm.rank() % (1 + at % 3), 0)).collect();
            subgroups.iter().try_for_each(|subgroup| subgroup.clone()?.barrier())?;
            assert_eq!((sockets(), count("/proc/self/task")), before);
            comm.barrier()
        }
        ("cycle with a clone", _) => comm.clone().receive_slice(&mut [0_u8], 1 - comm.rank()),
        ("barriers", _) => (0..).try_for_each(|_: u64| comm.barrier()),
        ("shrink once", _) => {
            while comm.barrier().is_ok() {}
            comm.shrink()?.barrier()
        }
        ("grid", own) => {
            let work = || {
                let lines = [comm.split(own / 3, 0)?, comm.split(own % 3, 0)?];
                (0..).try_for_each(|_: u64| lines.iter().try_for_each(Communicator::barrier))
            };
            let outcome = work();
            comm.shrink()?.barrier().and(outcome)
        }
        ("survive", _) => {
            let mut comm = comm;
            while comm.size() > 1 {
                while comm.barrier().is_ok() {}
                comm = comm.shrink()?;
            }
            Ok(())
        }
        _ => panic!("no such role"),
    }
}

#[test]
#[ignore = "a rank of other tests"]
fn child() {
    let Ok(role) = std::env::var("ROLE") else { return };
    let comm = Communicator::from_env().unwrap();
    comm.barrier().unwrap();
    println!("joined");
    let outcome = play(&role, comm);
    let is_survivable = outcome.as_ref().is_err_and(CollectiveError::is_survivable);
    eprintln!("{:?}, survivable: {is_survivable}", outcome.map_err(|error| error.to_string()));
}

fn start(role: &str, size: usize, link: &str, timeout: &str) -> Vec<Running> {
    let address = free_address();
    let start = |rank| {
        let mut command = test_command("signals::child", role);
        command.env("BURN_CCL_TIMEOUT", timeout);
        start_rank(command, rank, size, &address, link)
    };
    let mut ranks: Vec<_> = (0..size).map(start).collect();
    ranks.iter_mut().for_each(|rank| rank.await_line("joined"));
    ranks
}

fn signal(rank: &Running, signal: Signal) {
    kill_process(Pid::from_child(&rank.0), signal).unwrap();
}

#[track_caller]
fn assert_ends_with(rank: &mut Running, words: &[&str]) {
    let (code, errors) = rank.finish();
    assert!(code == Some(0) && words.iter().all(|word| errors.contains(word)), "{errors}");
}

#[test]
fn failures_are_noticed_after_rank_0_has_finished() {
    let cases = [
        ("late death", "rank 1 is lost"),
        ("late end", "rank 1 has finished"),
        ("late abort", "on purpose"),
    ];
    for (mut ranks, words) in cases.map(|(role, words)| (start(role, 4, "tcp", "inf"), words)) {
        ranks[2..].iter_mut().for_each(|rank| assert_ends_with(rank, &[words]));
    }
}

#[test]
fn news_travels_while_rank_0_is_stopped() {
    let mut ranks = start("abort", 4, "tcp", "60");
    signal(&ranks[0], Signal::STOP);
    ranks[2..].iter_mut().for_each(|rank| assert_ends_with(rank, &["rank 1 has aborted"]));
}

#[test]
fn a_rank_that_is_stopped_when_it_is_first_dialled_is_waited_for() {
    let mut ranks = start("first message", 2, "tcp", "60");
    signal(&ranks[1], Signal::STOP);
    sleep(seconds(13.0));
    signal(&ranks[1], Signal::CONT);
    ranks.iter_mut().for_each(|rank| assert_ends_with(rank, &["Ok"]));
}

#[test]
fn the_time_for_which_a_job_is_stopped_does_not_count_against_the_timeout() {
    let mut jobs = ["auto", "tcp"].map(|link| start("steps", 3, link, "4"));
    jobs.iter().flatten().for_each(|rank| signal(rank, Signal::STOP));
    sleep(seconds(6.0));
    jobs.iter().flatten().rev().for_each(|rank| signal(rank, Signal::CONT));
    jobs.iter_mut().flatten().for_each(|rank| assert_ends_with(rank, &["Ok"]));
}

#[test]
fn a_death_amid_splits_is_blamed_on_the_dead() {
    for (victim, link) in (0..4).flat_map(|victim| [(victim, "auto"), (victim, "tcp")]) {
        let mut ranks = start("splits", 4, link, "60");
        sleep(Duration::from_millis(50 + 7 * victim as u64));
        drop(ranks.remove(victim));
        let words = [&format!("rank {victim} is lost"), "survivable: true"];
        ranks.iter_mut().for_each(|rank| assert_ends_with(rank, &words));
    }
}

#[test]
fn subgroups_on_one_host_cost_no_socket_and_no_thread() {
    start("many subgroups", 6, "auto", "60")
        .iter_mut()
        .for_each(|rank| assert_ends_with(rank, &["Ok"]));
}

#[test]
fn a_cycle_that_another_thread_might_end_gets_a_warning() {
    // The test harness's main thread might hold the clone.
    for rank in &mut start("cycle with a clone", 2, "auto", "8") {
        assert_ends_with(
            rank,
            &["only another thread can end:\n  rank 0 waits to receive from rank 1", "timed out"],
        );
    }
}

#[test]
fn one_survivor_goes_on_when_all_others_die_at_once() {
    for link in ["auto", "tcp"] {
        let mut ranks = start("survive", 6, link, "60");
        ranks[..5].iter().for_each(|rank| signal(rank, Signal::KILL));
        assert_ends_with(&mut ranks[5], &["Ok"]);
    }
}

#[test]
fn a_death_is_noticed_while_rank_0_is_stopped() {
    for link in ["auto", "tcp"] {
        let mut ranks = start("barriers", 4, link, "60");
        sleep(seconds(0.5));
        signal(&ranks[0], Signal::STOP);
        signal(&ranks[3], Signal::KILL);
        ranks[1..3].iter_mut().for_each(|rank| assert_ends_with(rank, &["rank 3 is lost"]));
    }
}

#[test]
fn a_rank_that_was_left_out_does_not_go_on_once_the_rest_have_finished() {
    for stopped in [2, 4] {
        let mut ranks = start("shrink once", 5, "auto", "2");
        signal(&ranks[stopped], Signal::STOP);
        signal(&ranks[0], Signal::KILL);
        let mut late = ranks.remove(stopped);
        ranks[1..].iter_mut().for_each(|rank| assert_ends_with(rank, &["Ok"]));
        signal(&late, Signal::CONT);
        assert_ends_with(&mut late, &["Err", "survivable: false"]);
    }
}

#[test]
fn all_of_a_grid_name_rank_0_when_it_dies() {
    for link in ["auto", "tcp"] {
        let mut ranks = start("grid", 9, link, "60");
        sleep(seconds(0.5));
        signal(&ranks[0], Signal::KILL);
        for rank in &mut ranks[1..] {
            let (code, errors) = rank.finish();
            let is_right = errors.contains("rank 0 is lost")
                && !errors.contains("subgroup is rank")
                || errors.contains("is rank 0 of the job");
            assert!(code == Some(0) && is_right, "{errors}");
        }
    }
}
