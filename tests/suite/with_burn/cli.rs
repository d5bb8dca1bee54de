//! `burn-ccl perf` on tensors.

use crate::cli::{COLLECTIVES, check_every_benchmark};
use crate::commands::{BURN_CCL, json_lines, shell};
use crate::with_burn::backend::backend;
use crate::with_burn::routes::routes;

#[test]
fn perf_checks_every_collective_type_and_operator() {
    check_every_benchmark("--tensor");
}

#[test]
fn processes_get_right_results_on_every_route_of_the_device() {
    for (&(link, vendor), collective) in
        routes().iter().flat_map(|route| COLLECTIVES.split(' ').map(move |name| (route, name)))
    {
        let every = if collective == "all_reduce" { "-o all -d all" } else { "-o avg -r all" };
        // NCCL takes ranks on one device only if they seem to be on different hosts.
        let label =
            if vendor == "nccl-local" { "BURN_CCL_HOST=$((BURN_CCL_RANK / 2))" } else { "" };
        let script = format!(
            "{label} NCCL_HOSTID=$BURN_CCL_RANK exec \"$0\" perf {collective} {every} --device {} --sizes 0,24,40004,4200000 -n 1 -w 0 --json",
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
