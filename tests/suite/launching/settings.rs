//! The `BURN_CCL_*` variables, as people type them.

use super::PERF;
use crate::commands::{Running, burn_ccl, start_rank, succeed};
use crate::harness::free_address;

#[test]
fn usual_spellings_are_taken_and_make_no_files() {
    let off = ["off", "OFF", " Off\r", "0", "false", "No", "none", "disabled", "", "auto"];
    let switch = [&off[..], &["on", "ON", "1", "True", "yes"]].concat();
    let folder = tempfile::tempdir().unwrap();
    for (name, values) in [
        ("TRACE", &off[..]),
        ("PLANS", &off),
        ("VENDOR", &off),
        ("SERVERS", &off),
        ("TUNING", &switch),
        ("ENCRYPT", &switch),
        ("HOOKS", &switch),
        ("TIMEOUT", &["30", "30s", "5m", "1h 30min", "inf", "INF", "never", "default"]),
        ("LINK", &["TCP", "Auto", "tcp\r"]),
        ("CONNECTIONS", &["auto", " 2 "]),
        ("INTERFACE", &["AUTO", "127.0.0.1 "]),
        ("SIZE", &["1\r", "auto"]),
    ] {
        for value in values {
            let mut perf = burn_ccl(PERF);
            perf.current_dir(&folder).env("HOME", folder.path());
            succeed(perf.env(format!("BURN_CCL_{name}"), value));
            assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0, "{name}={value}");
        }
    }
    let address = format!("tcp://{}\r", free_address());
    let ranks = [0, 1].map(|rank| start_rank(burn_ccl(PERF), rank, 2, &address, "auto"));
    assert_eq!(ranks.map(|mut rank| rank.finish().0), [Some(0); 2]);
}

#[test]
fn paths_are_found_as_a_shell_would() {
    let folder = tempfile::tempdir().unwrap();
    let plan = succeed(&mut burn_ccl("plan export all_reduce -n 2 --strategy Ring"));
    std::fs::write(folder.path().join("plan"), plan).unwrap();
    for (value, expected) in [("ON", "burn-ccl-traces"), ("./off", "off"), ("~/mine\r", "mine")] {
        let mut perf = burn_ccl(PERF);
        perf.current_dir(&folder).env("HOME", folder.path()).env("BURN_CCL_TRACE", value);
        succeed(perf.env("BURN_CCL_PLANS", ":~/plan:"));
        assert!(folder.path().join(expected).join("rank-0.json").exists(), "{value}");
    }
}

#[test]
fn what_cannot_be_read_is_named_with_what_would_do() {
    for (name, value, expected) in [
        ("BURN_CCL_TIMEOUT", "5:00", "`30s`"),
        ("BURN_CCL_TIMEOUT", "0s", "`inf`"),
        ("BURN_CCL_ENCRYPT", "maybe", "`on` or `off`"),
        ("BURN_CCL_CONNECTIONS", "off", "from 1 to 16"),
        ("BURN_CCL_SERVERS", "2.5", "whole number"),
        ("BURN_CCL_PLANS", "on", "plan files"),
    ] {
        let (code, errors) = Running::start(burn_ccl(PERF).env(name, value)).finish();
        assert!(code == Some(1) && errors.contains(name) && errors.contains(expected), "{errors}");
    }
}
