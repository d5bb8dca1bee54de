//! The `burn-ccl` command, and real processes.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use burn_ccl::Communicator;
use burn_ccl::ReduceOperation::Sum;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::harness::{backend, free_address, secret};

pub const BURN_CCL: &str = env!("CARGO_BIN_EXE_burn-ccl");

const COLLECTIVES: &str = "all_reduce all_gather broadcast reduce_scatter reduce alltoall alltoallv scatter gather sendrecv";

fn burn_ccl(words: &str) -> Command {
    let mut command = Command::new(BURN_CCL);
    command.args(words.split(' ').map(|word| if word == "burn-ccl" { BURN_CCL } else { word }));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env("BURN_CCL_TIMEOUT", "60").env("BURN_CCL_SECRET", secret().expose());
    command
}

fn shell(ranks: usize, script: &str) -> Command {
    let mut command = burn_ccl(&format!("run -n {ranks} -- sh -c"));
    command.arg(script);
    command
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", text(&stderr));
    text(&stdout).into()
}

fn json_lines(command: &mut Command) -> Vec<Value> {
    succeed(command).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Killed when dropped, so that a failed test leaves nothing running.
struct Running(Child);

impl Running {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    fn finish(&mut self) -> (Option<i32>, String) {
        let mut errors = String::new();
        self.0.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        (self.0.wait().unwrap().code(), errors)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn output_passes_by_whole_lines_and_only_errors_are_marked() {
    let script = "for fd in 1 2; do printf a$BURN_CCL_RANK >&$fd; sleep 0.2; echo b$BURN_CCL_SIZE >&$fd; done; printf end >&2";
    let output = shell(2, script).output().unwrap();
    let sorted = |bytes| Vec::from_iter(std::collections::BTreeSet::from_iter(text(bytes).lines()));
    assert_eq!(sorted(&output.stdout), ["a0b2", "a1b2"]);
    assert_eq!(
        sorted(&output.stderr),
        ["[rank 0] a0b2", "[rank 0] end", "[rank 1] a1b2", "[rank 1] end"]
    );
}

#[test]
fn a_failure_stops_the_rest_and_gives_its_status() {
    let start = Instant::now();
    for (failure, status) in [("exit 7", 7), ("kill -9 $$", 137)] {
        let script = format!(
            "[ $BURN_CCL_RANK = 1 ] && {failure}; [ $BURN_CCL_RANK = 2 ] && trap '' TERM; sleep 100"
        );
        let (code, errors) = Running::start(&mut shell(3, &script)).finish();
        assert_eq!(code, Some(status));
        assert!(errors.contains("rank 1 failed"), "{errors}");
    }
    assert!(start.elapsed() < Duration::from_secs(60));
    assert_eq!(burn_ccl("run -n 2 -- /no/such/program").output().unwrap().status.code(), Some(127));
}

#[test]
fn signals_reach_every_rank() {
    let mut job = Running::start(&mut shell(
        2,
        "trap 'echo caught; exit 0' TERM; echo ready; sleep 100 & wait",
    ));
    assert_eq!([job.line(), job.line()], ["ready"; 2]);
    kill_process(Pid::from_child(&job.0), Signal::TERM).unwrap();
    assert_eq!([job.line(), job.line()], ["caught"; 2]);
    assert_eq!(job.finish().0, Some(0));
}

#[test]
fn perf_checks_every_collective_type_and_operator() {
    for (index, collective) in COLLECTIVES.split(' ').enumerate() {
        for extra in ["-R 1", "--tensor"] {
            let words = format!(
                "run -n 2 -- burn-ccl perf {collective} -t 2 -b 0 -e 40K -i 20K -o all -d all -r all -n 1 -w 0 {extra}"
            );
            let table = succeed(burn_ccl(&words).env("BURN_CCL_LINK", ["auto", "tcp"][index % 2]));
            let rows = table.lines().filter(|line| !line.starts_with('#'));
            let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
            assert!(
                rows.len() >= 36 && rows.iter().all(|row| row.len() == 13 && row[8] == "0"),
                "{table}"
            );
            assert!(table.contains("Out of bounds values : 0 OK"));
        }
    }
}

#[test]
fn processes_get_right_results_on_every_route_of_the_device() {
    let routes: &[_] = match backend().as_str() {
        "cuda" => &[("auto", "off"), ("tcp", "off"), ("tcp", "nccl")],
        _ => &[("auto", "off")],
    };
    for (&(link, vendor), collective) in
        routes.iter().flat_map(|route| COLLECTIVES.split(' ').map(move |name| (route, name)))
    {
        let every = if collective == "all_reduce" { "-o all -d all" } else { "-o avg -r all" };
        // NCCL takes ranks on one device only if they seem to be on different hosts.
        let script = format!(
            "NCCL_HOSTID=$BURN_CCL_RANK exec \"$0\" perf {collective} {every} --device {} --sizes 0,24,40004,4200000 -n 1 -w 0 --json",
            backend()
        );
        let mut job = shell(3, &script);
        job.arg(BURN_CCL).env("BURN_CCL_LINK", link).env("BURN_CCL_VENDOR", vendor);
        let rows = json_lines(job.env("NCCL_SOCKET_IFNAME", "lo"));
        assert!(
            rows.len() >= 4 && rows.iter().all(|row| row["wrong"] == 0),
            "{link}, {vendor}: {rows:?}"
        );
    }
}

#[test]
fn perf_prints_json_and_draws() {
    let plot = tempfile::NamedTempFile::with_suffix(".svg").unwrap();
    let words = "perf all_reduce -t 2 -g 2 -b 8 -e 1K -f 4 -n 3 -m 2 -a 3 -p 1 -z 1 -c 2 --strategy tree:3 --json --plot";
    let rows = json_lines(burn_ccl(words).arg(plot.path()));
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["bytes"])), [8, 32, 128, 512]);
    assert!(
        rows.iter().all(|row| row["wrong"] == 0
            && row["ranks"] == 4
            && row["time_us"].as_f64() > Some(0.0))
    );
    assert!(std::fs::read_to_string(plot).unwrap().contains("<polyline"));
}

#[test]
fn bad_flags_and_variables_are_named() {
    let cases = [
        ("perf all_reduce -b 2K -e 1K", ("A", ""), "-b"),
        ("perf all_reduce -b 0 -i 0", ("A", ""), "sizes"),
        ("perf broadcast --strategy ring", ("A", ""), "centralized"),
        ("perf reduce -r 1", ("A", ""), "below 1"),
        ("perf all_reduce", ("BURN_CCL_RANK", "1"), "BURN_CCL_SIZE"),
        ("perf all_reduce", ("BURN_CCL_RANK", "one"), "`one`"),
        ("perf all_reduce", ("BURN_CCL_LINK", "pigeon"), "`auto` or `tcp`"),
        ("perf all_reduce", ("BURN_CCL_TIMEOUT", "nan"), "BURN_CCL_TIMEOUT"),
    ];
    for (words, (name, value), expected) in cases {
        let (code, errors) = Running::start(burn_ccl(words).env(name, value)).finish();
        assert!(code == Some(1) && errors.contains(expected), "{words}: {errors}");
    }
}

fn start_rank(
    mut command: Command,
    rank: usize,
    size: usize,
    address: &str,
    link: &str,
) -> Running {
    command.env("BURN_CCL_RANK", rank.to_string()).env("BURN_CCL_SIZE", size.to_string());
    Running::start(command.env("BURN_CCL_ADDR", address).env("BURN_CCL_LINK", link))
}

#[test]
fn one_orchestrator_serves_job_after_job() {
    let mut server = Running::start(&mut burn_ccl("serve 127.0.0.1:0"));
    let address = server.line().replace("listening on ", "");
    for size in [2, 3] {
        let start = |rank| {
            start_rank(burn_ccl("perf all_reduce -b 1K -e 1K -n 1"), rank, size, &address, "auto")
        };
        assert!(
            Vec::from_iter((0..size).map(start)).iter_mut().all(|rank| rank.finish().0 == Some(0))
        );
    }
}

/// Runs [`child`] in a process of its own.
fn child_command(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["cli::child", "--exact", "--ignored", "--nocapture", "--quiet"])
        .env("ROLE", role);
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
    println!("joined");
    match role.as_str() {
        "loop" => loop {
            comm.all_reduce(&mut values, Sum).unwrap();
        },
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
    for (link, victim) in [("auto", 0), ("auto", 2), ("tcp", 0), ("tcp", 2)] {
        let address = free_address();
        let mut ranks: Vec<_> =
            (0..4).map(|rank| start_rank(child_command("loop"), rank, 4, &address, link)).collect();
        ranks.iter_mut().for_each(|rank| while rank.line() != "joined" {});
        drop(ranks.remove(victim));
        for (code, errors) in ranks.iter_mut().map(Running::finish) {
            assert!(
                code != Some(0) && errors.contains(&format!("Lost {{ rank: {victim}")),
                "{link}: {errors}"
            );
        }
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
fn the_launcher_reports_the_cause_though_its_victims_exit_first() {
    let child = child_command("slow to fail");
    let mut launcher = burn_ccl("run -n 3 --");
    launcher.arg(child.get_program()).args(child.get_args()).env("ROLE", "slow to fail");
    assert_eq!(Running::start(&mut launcher).finish().0, Some(9));
}
