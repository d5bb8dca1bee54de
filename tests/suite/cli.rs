//! The `burn-ccl` command.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::commands::{Running, burn_ccl, json_lines, shell, start_rank, succeed, text};

pub const COLLECTIVES: &str = "all_reduce all_gather broadcast reduce_scatter reduce alltoall alltoallv scatter gather sendrecv";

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

/// Runs `perf` with the flags `extra` on every collective, type and operator.
pub fn check_every_benchmark(extra: &str) {
    for (index, collective) in COLLECTIVES.split(' ').enumerate() {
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

#[test]
fn perf_checks_every_collective_type_and_operator() {
    check_every_benchmark("-R 1");
}

#[cfg(not(feature = "burn"))]
#[test]
fn perf_names_the_feature_that_tensors_need() {
    for words in ["perf all_reduce --tensor", "perf all_reduce --device cuda"] {
        let (code, errors) = Running::start(&mut burn_ccl(words)).finish();
        assert!(code == Some(1) && errors.contains("feature `burn`"), "{words}: {errors}");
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

#[test]
fn each_launchers_variables_form_a_group_with_nothing_else_set() {
    let launchers = [
        "RANK=# WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=1 TORCHELASTIC_RUN_ID=@ SLURM_PROCID=0",
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=@",
        "PMI_RANK=# PMI_SIZE=2 MPI_LOCALNRANKS=2",
        "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2] SLURM_JOB_ID=@",
        "PET_NODE_RANK=# PET_NNODES=2 PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT=@",
        &format!(
            "JOB_COMPLETION_INDEX=# BURN_CCL_SIZE=2 BURN_CCL_ADDR={}",
            crate::harness::free_address()
        ),
    ];
    let start = |variables: &str, rank: &str| {
        let variables = variables.replace('#', rank).replace('@', &std::process::id().to_string());
        let variables = variables.split(' ').filter_map(|it| it.split_once('='));
        Running::start(burn_ccl("perf all_reduce --sizes 8 -n 1 --json").envs(variables))
    };
    for [mut first, mut second] in launchers.map(|it| ["0", "1"].map(|rank| start(it, rank))) {
        assert!(first.line().contains(r#""ranks":2"#), "{:?}", first.finish());
        assert_eq!([first.finish().0, second.finish().0], [Some(0); 2]);
    }
    assert!(start("SLURM_PROCID=0 SLURM_NTASKS=4", "").line().contains(r#""ranks":1"#));
    let spread = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1";
    assert!(start(spread, "").finish().1.contains("set BURN_CCL_ADDR"));
}

#[test]
fn a_rank_is_restarted_as_often_as_asked() {
    let folder = tempfile::tempdir().unwrap();
    for (restarts, status) in [(1, 5), (2, 0)] {
        let script = format!(
            "echo >>{restarts}-$BURN_CCL_RANK; [ $(wc -l <{restarts}-$BURN_CCL_RANK) -gt $((2 * BURN_CCL_RANK)) ] || exit 5"
        );
        let mut job = burn_ccl(&format!("run -n 2 --max-restarts {restarts} -- sh -c"));
        let (code, errors) = Running::start(job.arg(script).current_dir(&folder)).finish();
        assert_eq!(
            (code, errors.matches("; restart ").count()),
            (Some(status), restarts),
            "{errors}"
        );
    }
}

#[test]
fn a_plan_is_exported_checked_drawn_and_timed() {
    let folder = tempfile::tempdir().unwrap();
    let command = |words: &str| {
        let mut command = burn_ccl(words);
        command.current_dir(&folder);
        command
    };
    let plan = succeed(&mut command("plan export reduce -n 3 -r 2 --strategy tree:1 --packets"));
    let named = plan.replace("tree:1", "<script>&");
    std::fs::write(folder.path().join("a"), format!("\u{feff}{}", named.replace('\n', "\r\n")))
        .unwrap();
    assert!(succeed(&mut command("plan check a")).contains("reduce with root 2 on 3 ranks"));
    let drawing = succeed(&mut command("plan show a"));
    assert!(drawing.contains("&lt;script&gt;&amp;") && drawing.contains("<circle"));
    let rows = json_lines(&mut command("perf reduce -t 3 --plan a --sizes 0,9999 -n 1 --json"));
    assert!(rows.len() == 2 && rows.iter().all(|row| row["wrong"] == 0 && row["root"] == 2));

    std::fs::write(folder.path().join("b"), plan.replacen("\"input\"", "\"output\"", 1)).unwrap();
    for (words, expected) in [
        ("plan check a b", "b: rank 0, step 0: chunk 0"),
        ("perf gather --plan a", "for reduce"),
        ("perf reduce --plan a", "3 ranks"),
    ] {
        let (code, errors) = Running::start(&mut command(words)).finish();
        assert!(code == Some(1) && errors.contains(expected), "{errors}");
    }
}

#[test]
fn tuning_keeps_other_groups_rules_and_traces_merge() {
    let folder = tempfile::tempdir().unwrap();
    for words in ["tune -t 2 --sizes 1K -o table", "run -n 3 -- burn-ccl tune --sizes 1K -o table"]
    {
        assert_eq!(succeed(burn_ccl(words).current_dir(&folder)).lines().count(), 6);
    }
    let table = std::fs::read_to_string(folder.path().join("table")).unwrap();
    assert!(table.contains("2 threads") && table.contains("3 processes"));

    let mut job = burn_ccl("run -n 3 -- burn-ccl perf all_reduce --sizes 1K -n 1");
    succeed(job.current_dir(&folder).env("BURN_CCL_TUNING", "table").env("BURN_CCL_TRACE", "."));
    succeed(burn_ccl("trace merge .").current_dir(&folder));
    let events: Vec<Value> =
        serde_json::from_slice(&std::fs::read(folder.path().join("merged.json")).unwrap()).unwrap();
    assert!(
        (1..=3).all(|pid| events.iter().any(|it| it["pid"] == pid && it["args"]["bytes"] == 1024))
    );
}
