//! How a job is started: by other launchers or by `burn-ccl run`, and with which settings.

mod nesting;
mod output;
mod settings;
mod terminal;
mod traces;

use std::time::{Duration, Instant};

const PERF: &str = "perf all_reduce --sizes 8 -n 1 -w 0 --json";

/// The limit only turns a hang into a failure.
#[track_caller]
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn is_stopped(pid: impl std::fmt::Display) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("State:\tT")
}
