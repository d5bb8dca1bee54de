//! Traces of jobs that are started more than once, or have subgroups.

use std::path::Path;

use serde_json::{Value, json};

use crate::commands::{BURN_CCL, burn_ccl, succeed};

fn events(file: &Path) -> Vec<Value> {
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

#[test]
fn the_traces_of_the_last_eight_runs_before_this_one_are_kept() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("rank-0.notes"), "").unwrap();
    // Run n reduces 4,000 n bytes, and all but the eleventh then fail.
    let script = r#"echo >>runs; n=$(wc -l <runs)
        "$0" perf all_reduce -t 2 --sizes $((4000 * n)) -n 1 -w 0 && [ $n = 11 ]"#;
    let mut job = burn_ccl("run -n 1 --max-restarts 10 -- sh -c");
    succeed(job.args([script, BURN_CCL]).current_dir(&folder).env("BURN_CCL_TRACE", "."));
    for (age, rank) in (0..=8).flat_map(|age| [(age, 0), (age, 1)]) {
        let run = if age == 0 { ".".into() } else { format!("earlier-{age}") };
        let events = events(&folder.path().join(run).join(format!("rank-{rank}.json")));
        assert!(events.iter().any(|event| event["args"]["bytes"] == 4000 * (11 - age)));
    }
    assert!(!folder.path().join("earlier-9").exists());
    assert!(folder.path().join("rank-0.notes").exists());
}

#[test]
fn ranks_that_started_on_different_days_line_up_when_merged() {
    let folder = tempfile::tempdir().unwrap();
    for (rank, origin, time) in [(0, 86_400, 86_400_000_000.125), (1, 2 * 86_400, 0.125)] {
        let (header, call) = (json!({ "args": { "origin_s": origin } }), json!({ "ts": time }));
        let file = folder.path().join(format!("rank-{rank}.json"));
        std::fs::write(file, format!("[\n{header},\n{call}\n]\n")).unwrap();
    }
    succeed(burn_ccl("trace merge .").current_dir(&folder));
    let merged = events(&folder.path().join("merged.json"));
    assert_eq!(merged[..2], merged[2..]);
    assert_eq!(merged[1]["ts"], 86_400_000_000.125);
}

#[test]
#[ignore = "a rank of another test"]
fn rank_that_splits() {
    let comm = burn_ccl::Communicator::from_env().unwrap();
    comm.split(comm.rank(), 0).unwrap().barrier().unwrap();
}

#[test]
fn a_subgroup_leaves_the_traces_of_its_job_in_place() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = burn_ccl("run -n 2 --");
    job.arg(std::env::current_exe().unwrap());
    job.args(["launching::traces::rank_that_splits", "--exact", "--ignored"]);
    succeed(job.env("BURN_CCL_TRACE", folder.path()));
    let files = folder.path().read_dir().unwrap();
    let mut names =
        Vec::from_iter(files.map(|file| file.unwrap().file_name().into_string().unwrap()));
    names.sort();
    assert_eq!(names[2..], ["rank-0.json", "rank-1.json"], "{names:?}");
    assert!(names[..2].iter().all(|name| name.starts_with("rank-0-group-")), "{names:?}");
}
