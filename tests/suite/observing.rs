//! Traces, totals and tuning.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::plan::TuningTable;
use burn_ccl::{Communicator, Orchestrator};
use serde_json::Value;

use crate::harness::{Links, assert_mentions, config, form, in_parallel, on_each, secret};

pub fn events(folder: &Path, rank: usize) -> Vec<Value> {
    let files = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let own = files.filter(|path| {
        path.file_name().unwrap().to_str().unwrap().starts_with(&format!("rank-{rank}"))
    });
    own.flat_map(|path| {
        serde_json::from_slice::<Vec<Value>>(&std::fs::read(path).unwrap()).unwrap()
    })
    .collect()
}

/// The strategy of each call of `bytes` in a rank's traces.
pub fn strategies_at(folder: &Path, rank: usize, bytes: usize) -> Vec<Value> {
    let calls = events(folder, rank).into_iter().filter(|event| event["args"]["bytes"] == bytes);
    calls.map(|call| call["args"]["strategy"].clone()).collect()
}

/// The most connections over which a rank has sent data in one collective. Each connection has a
/// thread, and so a track in the trace, where a running total of bytes follows each call.
pub fn connections_used(folder: &Path, rank: usize) -> usize {
    let events = events(folder, rank);
    let mut totals = HashMap::new();
    let mut tracks_of_call = HashMap::<_, HashSet<_>>::new();
    for [call, counter] in events.array_windows() {
        if counter["name"] != "bytes sent" {
            continue;
        }
        let (group, number) = (&call["pid"], &call["args"]["call"]);
        let total = counter["args"]["total"].as_u64().unwrap();
        let has_sent = total > totals.insert(group, total).unwrap_or(0);
        // Sends and receives all have the number 0.
        if has_sent && *number != 0 {
            tracks_of_call.entry((group, number)).or_default().insert(&call["tid"]);
        }
    }
    tracks_of_call.values().map(HashSet::len).max().unwrap_or(0)
}

#[test]
fn a_trace_has_each_call_on_one_clock_and_outlives_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    let totals = in_parallel(form(Links::Tcp, 2, config().with_trace(folder.path())), |comm| {
        comm.barrier().unwrap();
        std::thread::sleep(Duration::from_millis(300 * comm.rank() as u64));
        comm.all_reduce(&mut [0_i16; 500], Sum).unwrap();
        let totals = comm.totals();
        assert!(comm.broadcast(&mut [0_u8], 2).is_err());
        totals
    });
    assert_eq!((totals[0].calls, totals[0].bytes_sent), (2, 1000));
    assert!(totals[0].waited > Duration::from_millis(100) && totals[0].time >= totals[0].waited);

    let [first, second] = [0, 1].map(|rank| {
        let events = events(folder.path(), rank);
        let named =
            |name: &str| events.iter().rfind(|event| event["name"] == name).unwrap().clone();
        assert_eq!([&named("bytes sent")["ph"], &named("all_reduce")["ph"]], ["C", "X"]);
        assert_eq!(named("bytes sent")["args"]["total"], 1000);
        assert!(named("failure")["args"]["error"].as_str().unwrap().contains("root is 2"));
        named("all_reduce")
    });
    assert_eq!([&first["args"]["dtype"], &first["args"]["strategy"]], ["i16", "one-shot"]);
    assert!(first["args"]["bytes"] == 1000 && first["args"]["waited_us"].as_f64() > Some(1e5));
    let time = |event: &Value, key: &str| event[key].as_f64().unwrap();
    assert!(
        (time(&first, "ts")..time(&first, "ts") + time(&first, "dur"))
            .contains(&time(&second, "ts"))
    );
}

#[test]
fn every_rank_gets_the_same_table() {
    let tables = on_each(Links::Mixed, 5, |comm| {
        let mut findings = Vec::new();
        let table = comm.tune(&[200_000], |finding| findings.push(finding)).unwrap();
        assert!(findings.len() == 5 && findings.iter().all(|it| it.fastest.1 <= it.untuned.1));
        table
    });
    assert!(
        tables.iter().all(|table| *table == TuningTable::from_json(&tables[0].to_json()).unwrap())
    );
}

#[test]
fn a_table_of_version_1_on_the_first_rank_steers_all() {
    let rule = |group| {
        format!(
            r#"{{"group": "{group}", "collective": "all_reduce", "up_to_bytes": 9000, "strategy": "ring", "tile": 1024}}"#
        )
    };
    let text = format!(
        r#"{{"version": 1, "rules": [{}, {}]}}"#,
        rule("3 processes"),
        rule("3 processes, more than cores")
    );
    let (folder, orchestrator) =
        (tempfile::tempdir().unwrap(), Orchestrator::start("127.0.0.1:0", secret()).unwrap());
    in_parallel(0..3, |rank| {
        let config = config()
            .with_global_address(orchestrator.address())
            .with_num_nodes(3)
            .with_node_rank(rank);
        let config = if rank == 0 {
            config.with_tuning(TuningTable::from_json(&text).unwrap())
        } else {
            config
        };
        let comm = Communicator::with_config(&config.with_trace(folder.path())).unwrap();
        for mut values in [vec![1_u8; 9000], vec![1; 9001]] {
            comm.all_reduce(&mut values, Sum).unwrap();
            assert!(values.iter().all(|&sum| sum == 3));
        }
    });
    // Elsewhere these nodes are three hosts.
    assert!(!cfg!(target_os = "linux") || strategies_at(folder.path(), 2, 9000) == ["ring"]);
    assert_ne!(strategies_at(folder.path(), 2, 9001), ["ring"]);
    assert_mentions(&TuningTable::from_json(&text.replace(": 1,", ": 2,")), &["version is 2"]);
}

#[test]
fn a_trace_keeps_its_end_and_its_nanoseconds_within_a_limit() {
    const CALLS: u64 = 400_000;
    let folder = tempfile::tempdir().unwrap();
    in_parallel(form(Links::Threads, 2, config().with_trace(folder.path())), |comm| {
        (0..CALLS).for_each(|_| comm.all_reduce(&mut [0_u8], Sum).unwrap());
        assert!(comm.broadcast(&mut [0_u8], 2).is_err());
    });
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 4);
    let [older, latest] = ["rank-0.older.json", "rank-0.json"]
        .map(|name| std::fs::read_to_string(folder.path().join(name)).unwrap());
    assert!(older.len() > 30 << 20 && older.len().max(latest.len()) <= 32 << 20);
    let event = |line: &str| serde_json::from_str::<Value>(line.trim_end_matches(',')).unwrap();
    assert!(event(older.lines().nth(2).unwrap())["args"]["call"].as_u64() > Some(1000));
    let last = event(latest.lines().nth_back(1).unwrap());
    assert_eq!(last["name"], "failure");
    let time = last["ts"].as_f64().unwrap();
    assert!(time.next_up() - time < 0.001, "{time} us");
}

#[test]
fn groups_formed_in_a_loop_leave_a_limited_number_of_traces() {
    let folder = tempfile::tempdir().unwrap();
    let config = config().with_trace(folder.path()).with_num_nodes(1);
    (0..200).for_each(|_| Communicator::with_config(&config).unwrap().barrier().unwrap());
    // The last few may not have been closed yet.
    assert!((65..100).contains(&std::fs::read_dir(&folder).unwrap().count()));
    assert!(folder.path().join("rank-0.json").exists());
}
