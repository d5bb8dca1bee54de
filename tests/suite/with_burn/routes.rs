//! Sends processes down each route that the device has.

use std::process::{Command, Stdio};

use crate::commands::start_rank;
use crate::harness::{free_address, in_parallel, secret};
use crate::with_burn::backend::backend;

/// Values of `BURN_CCL_LINK` and `BURN_CCL_VENDOR` that lead processes down each route of the device.
/// `ROUTE=2` picks the third.
pub fn routes() -> &'static [(&'static str, &'static str)] {
    let all: &[_] = match backend().as_str() {
        "cuda" => &[("auto", "off"), ("tcp", "off"), ("tcp", "nccl"), ("auto", "nccl-local")],
        _ => &[("auto", "off")],
    };
    std::env::var("ROUTE")
        .map_or(all, |at| std::slice::from_ref(&all[at.parse::<usize>().unwrap()]))
}

/// Runs the ignored test `name` as `size` ranks, once for each of the [`routes`].
pub fn pass_on_each_route(name: &str, size: usize) {
    for &(link, vendor) in routes() {
        let address = free_address();
        let start = |rank: usize| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args([name, "--exact", "--ignored"]).stdout(Stdio::piped());
            command.env("BURN_CCL_SECRET", secret().expose()).env("BURN_CCL_TIMEOUT", "300");
            command.env("BURN_CCL_VENDOR", vendor).env("NCCL_HOSTID", rank.to_string());
            command.env("NCCL_SOCKET_IFNAME", "lo");
            command.envs(host_label(vendor, rank));
            start_rank(command, rank, size, &address, link)
        };
        let reports = in_parallel((0..size).map(start), |mut rank| {
            std::io::read_to_string(rank.0.stdout.take().unwrap()).unwrap()
        });
        let has_passed = |report: &String| report.contains("ok. 1 passed");
        assert!(reports.iter().all(has_passed), "{link}, {vendor}: {}", reports.concat());
    }
}

/// NCCL within hosts needs several of those, so each gets two ranks.
pub fn host_label(vendor: &str, rank: usize) -> Option<(&'static str, String)> {
    (vendor == "nccl-local").then(|| ("BURN_CCL_HOST", (rank / 2).to_string()))
}
