//! Ranks that are real processes, and die as those do.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use burn_ccl::Communicator;
use burn_ccl::ReduceOperation::Sum;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

use crate::commands::{Running, burn_ccl, json_lines, start_rank, succeed};
use crate::harness::{free_address, secret};

/// Runs [`child`] in a process of its own.
fn child_command(role: &str) -> Command {
    test_command("processes::child", role)
}

/// Runs an ignored test in a process of its own.
pub fn test_command(test: &str, role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--ignored", "--nocapture", "--quiet"]).env("ROLE", role);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env("BURN_CCL_TIMEOUT", "60").env("BURN_CCL_SECRET", secret().expose());
    command
}

#[test]
#[ignore = "a rank of other tests"]
fn child() {
    let Ok(role) = std::env::var("ROLE") else { return };
    let comm = Communicator::from_env().unwrap();
    let mut values = vec![1_u32; 500_000];
    comm.barrier().unwrap();
    // SAFETY: the child only sleeps and exits.
    if role == "fork" && unsafe { libc::fork() } == 0 {
        // SAFETY: as above. It lets go of the test's pipes, and of nothing else.
        unsafe { libc::_exit(libc::close(1) + libc::close(2) + libc::sleep(20) as i32) };
    }
    println!("joined");
    match role.as_str() {
        "loop" | "fork" => loop {
            comm.all_reduce(&mut values, Sum).unwrap();
        },
        "stall" => {
            std::thread::sleep(Duration::from_secs(if comm.rank() == 1 { 60 } else { 0 }));
            comm.all_reduce(&mut values, Sum).unwrap();
        }
        "survive" => {
            let mut comm = comm;
            while comm.size() > 3 {
                while comm.all_reduce(&mut values, Sum).is_ok() {}
                comm = comm.shrink().unwrap();
            }
            println!(
                "{:?}",
                comm.all_gather_value(&std::env::var("BURN_CCL_RANK").unwrap()).unwrap()
            );
        }
        "no descriptors" => {
            // Rank 0 dials the connection for its messages. Its limit leaves room for the standard
            // streams alone, since sockets of the start-up may yet close and free their numbers.
            if comm.rank() == 0 {
                let limit = Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) };
                setrlimit(Resource::Nofile, limit).unwrap();
            }
            let outcome = match comm.rank() {
                0 => comm.send_slice(&[1_u8], 1),
                _ => comm.receive_slice(&mut [1_u8], 0),
            };
            eprintln!("{outcome:?}");
        }
        "soak" => soak(&comm),
        "exit" => {
            std::thread::sleep(Duration::from_millis(if comm.rank() == 1 { 700 } else { 0 }));
            comm.reduce(&mut values[..1], Sum, 2).unwrap();
            std::process::exit(0);
        }
        _ => {
            let rank = comm.rank();
            if rank != 1 {
                comm.barrier().unwrap();
            }
            drop(comm);
            std::thread::sleep(Duration::from_millis(200));
            std::process::exit(9);
        }
    }
}

#[test]
fn a_killed_process_is_named_by_all_others() {
    for (link, victim, role) in
        [("auto", 0, "loop"), ("auto", 2, "fork"), ("tcp", 0, "fork"), ("tcp", 2, "loop")]
    {
        let address = free_address();
        let mut ranks: Vec<_> =
            (0..4).map(|rank| start_rank(child_command(role), rank, 4, &address, link)).collect();
        ranks.iter_mut().for_each(|rank| rank.await_line("joined"));
        drop(ranks.remove(victim));
        let killed = Instant::now();
        for (code, errors) in ranks.iter_mut().map(Running::finish) {
            assert!(
                code != Some(0) && errors.contains(&format!("Lost {{ rank: {victim}")),
                "{link}: {errors}"
            );
        }
        assert!(killed.elapsed() < Duration::from_secs(15), "they waited for its child");
    }
}

#[test]
fn exiting_without_a_drop_does_not_fail_those_still_in_the_call() {
    for link in ["auto", "tcp"] {
        let address = free_address();
        let mut ranks: Vec<_> =
            (0..3).map(|rank| start_rank(child_command("exit"), rank, 3, &address, link)).collect();
        ranks
            .iter_mut()
            .map(Running::finish)
            .for_each(|(code, errors)| assert_eq!(code, Some(0), "{errors}"));
    }
}

#[test]
fn a_rank_that_runs_out_of_descriptors_does_not_blame_its_peer() {
    let address = free_address();
    let start = |rank| start_rank(child_command("no descriptors"), rank, 2, &address, "tcp");
    for (_, errors) in [0, 1].map(start).iter_mut().map(Running::finish) {
        assert!(errors.contains(r#"System { action: "connect rank 0 to rank 1""#), "{errors}");
    }
}

#[test]
fn the_launcher_reports_the_cause_though_its_victims_exit_first() {
    let child = child_command("slow to fail");
    let mut launcher = burn_ccl("run -n 3 --");
    launcher.arg(child.get_program()).args(child.get_args()).env("ROLE", "slow to fail");
    assert_eq!(Running::start(&mut launcher).finish().0, Some(9));
}

#[test]
fn survivors_go_on_when_the_first_rank_dies_and_another_meanwhile() {
    for (link, delay) in [("auto", 0), ("auto", 205), ("tcp", 100), ("tcp", 220), ("tcp", 600)] {
        let address = free_address();
        let mut ranks = Vec::from_iter(
            (0..5).map(|rank| start_rank(child_command("survive"), rank, 5, &address, link)),
        );
        ranks.iter_mut().for_each(|rank| rank.await_line("joined"));
        drop(ranks.remove(0));
        std::thread::sleep(Duration::from_millis(delay));
        drop(ranks.remove(0));
        for rank in &mut ranks {
            assert_eq!(rank.line(), r#"["2", "3", "4"]"#, "{}", rank.finish().1);
        }
    }
}

#[test]
fn status_says_who_waits_for_whom_and_who_is_stopped() {
    let address = free_address();
    let mut ranks = Vec::from_iter(
        (0..3).map(|rank| start_rank(child_command("stall"), rank, 3, &address, "auto")),
    );
    ranks.iter_mut().for_each(|rank| rank.await_line("joined"));
    let says = |words: &str, expected: [&str; 2]| {
        let answers = std::iter::repeat_with(|| {
            std::thread::sleep(Duration::from_millis(100));
            succeed(&mut burn_ccl(words))
        });
        assert!(
            answers.take(50).any(|answer| expected.iter().all(|it| answer.contains(it))),
            "{expected:?}"
        );
    };
    says(
        &format!("status {address}"),
        ["rank 0 waits for rank 1 in all_reduce(Sum)", "rank 1 is in no call\n    call 1: barrier"],
    );
    let stranger =
        Running::start(burn_ccl("status").arg(&address).env("BURN_CCL_SECRET", "guess")).finish();
    assert!(stranger.0 == Some(1) && stranger.1.contains("another secret"));
    if cfg!(target_os = "linux") {
        kill_process(Pid::from_child(&ranks[1].0), Signal::STOP).unwrap();
        says(
            &format!("status --pid {}", ranks[2].0.id()),
            ["rank 0 waits", "rank 1, on 127.0.0.1, does not answer"],
        );
    }
}

#[test]
fn a_hundred_and_twenty_eight_processes_reduce_right() {
    let rows = json_lines(&mut burn_ccl(
        "run -n 128 -- burn-ccl perf all_reduce --sizes 4,40000 -n 1 -w 0 --json",
    ));
    assert!(rows.len() == 2 && rows.iter().all(|row| row["wrong"] == 0 && row["ranks"] == 128));
}

/// A million calls of many kinds and sizes.
fn soak(comm: &Communicator) {
    let footprint = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        let resident: usize = pages.split(' ').nth(1).unwrap().parse().unwrap();
        (resident, std::fs::read_dir("/proc/self/fd").unwrap().count())
    };
    // The first measurement pages in its own code, which must not count as growth.
    let mut warm = footprint();
    let (other, mut values) = (1 - comm.rank(), [0_u32; 5000]);
    for call in 0..1_000_000 {
        let values = &mut values[..call * 7 % if call % 100 == 0 { 2500 } else { 61 } * 2];
        match call % 7 {
            0 | 1 => comm.all_reduce(values, Sum),
            2 => comm.broadcast(values, call % 2),
            3 => comm.all_to_all_slice(values),
            4 => comm.send_receive_slice(&[0_u8], other, &mut [0_u8], other),
            5 => comm.all_gather_value(&call).map(drop),
            _ if call % 1000 < 7 => comm.start(|comm| comm.barrier()).wait(),
            _ => comm.barrier(),
        }
        .unwrap();
        if call == 100_000 {
            warm = footprint();
        }
    }
    let end = footprint();
    comm.barrier().unwrap();
    assert!(
        end.0 <= warm.0 + 64 && end.1 == warm.1,
        "pages and descriptors went from {warm:?} to {end:?}"
    );
}

#[test]
#[ignore = "takes half a minute; CI runs it"]
fn a_million_calls_leak_nothing() {
    for link in ["auto", "tcp"] {
        let address = free_address();
        let mut ranks =
            [0, 1].map(|rank| start_rank(child_command("soak"), rank, 2, &address, link));
        ranks
            .iter_mut()
            .map(Running::finish)
            .for_each(|(code, errors)| assert_eq!(code, Some(0), "{errors}"));
    }
}
