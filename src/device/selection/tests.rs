//! Starting a stand-in for NCCL, on ranks that only claim to have a GPU.

use std::time::{Duration, Instant};

use super::stand_in::{Build, Job, Output, SECRET};
use super::*;
use crate::collective::Collective;
use crate::communicator::Communicator;

const FAILURE: &str = "unhandled system error: no room in /dev/shm";

fn select_on_own_gpus(comm: &Communicator) -> Result<Selection> {
    let device = |rank| DeviceId { runtime: 1, index: 0, uuid: [rank as u8 + 1; 16] };
    let devices = Vec::from_iter((0..comm.size()).map(device));
    select(&comm.endpoint, Signature::of(Collective::AllReduce), &devices)
}

#[test]
#[ignore = "it is a rank of the other tests' jobs"]
fn rank() {
    let comm = Communicator::from_env().unwrap();
    let subgroup = std::env::var_os("TWO_GROUPS").map(|_| comm.split(0, comm.rank()).unwrap());
    let outcome = subgroup.iter().chain([&comm]).try_for_each(|comm| {
        let calls = comm.endpoint.calls();
        let Selection { route, vendor, .. } = select_on_own_gpus(comm)?;
        let has_neighbours = comm.endpoint.topology().host_of(comm.endpoint.rank()).len() > 1;
        let needs_vendor =
            route == Route::Nccl || route == Route::NcclWithinHosts && has_neighbours;
        assert_eq!(vendor.is_some(), needs_vendor);
        let is_off = std::env::var("BURN_CCL_VENDOR").is_ok_and(|vendor| vendor == "off");
        assert_eq!(comm.endpoint.calls() == calls, is_off);
        comm.barrier()
    });
    match outcome {
        Ok(()) => println!("outcome: {}", comm.route().unwrap()),
        Err(error) => println!("outcome: {error}"),
    }
    for (name, value) in std::env::vars().filter(|(name, _)| name != "NCCL_CONF_FILE") {
        println!("variable: {name}={value}");
    }
}

/// Also checks that all ranks have the same.
fn outcome(ranks: &[Output]) -> &str {
    assert!(ranks.iter().all(|rank| rank.outcome == ranks[0].outcome), "{ranks:#?}");
    &ranks[0].outcome
}

#[test]
fn one_host_uses_nccl_on_loopback() {
    let ranks = Job::new("aa", Build::BeforeEncryption).run();
    assert_eq!(outcome(&ranks), "NCCL (each rank has a GPU of its own)");
    let init = r#"init 0 of 2, network "any", interface "=lo""#;
    assert_eq!(ranks[0].nccl_calls, ["unique id", init, "finalize", "abort"]);
    assert!(ranks.iter().all(|rank| rank.warnings.is_empty()));
}

#[test]
fn nccl_that_cannot_encrypt_stays_within_hosts() {
    for (build, cause) in [(Build::BeforeEncryption, "2.32"), (Build::WithoutTls, "without TLS")] {
        let ranks = Job::new("abacb", build).run();
        let outcome = outcome(&ranks);
        assert!(outcome.starts_with("NCCL within hosts (") && outcome.contains(cause), "{outcome}");
        let place = |rank: &Output| rank.calls("init").first().map(|init| init[..6].to_owned());
        let expected = [Some("0 of 2"), Some("0 of 2"), Some("1 of 2"), None, Some("1 of 2")];
        assert_eq!(
            Vec::from_iter(ranks.iter().map(place)),
            expected.map(|it| it.map(String::from))
        );
        assert!(ranks.iter().all(|rank| rank.calls("key").is_empty()));
    }
}

#[test]
fn nccl_with_tls_crosses_hosts_on_its_sockets_with_one_key_for_all_groups() {
    let ranks = Job::new("aab", Build::WithTls).with("TWO_GROUPS", "1").run();
    assert!(outcome(&ranks).starts_with("NCCL (it encrypts with TLS"));
    for rank in &ranks {
        assert_eq!(rank.nccl_calls[0], ranks[0].nccl_calls[0]);
        assert!(rank.nccl_calls[0].starts_with("key") && !rank.nccl_calls[0].contains(SECRET));
        assert_eq!(rank.calls("key").len(), 1);
        let is_on_sockets = |init: &&str| init.contains(r#"of 3, network "Socket""#);
        assert_eq!(rank.calls("init").into_iter().filter(is_on_sockets).count(), 2);
    }
}

#[test]
fn the_settings_choose_how_far_nccl_goes() {
    for (name, value, route) in [
        ("BURN_CCL_ENCRYPT", "off", "NCCL ("),
        ("BURN_CCL_VENDOR", "nccl", "NCCL ("),
        ("BURN_CCL_VENDOR", "nccl-local", "NCCL within hosts ("),
        ("BURN_CCL_VENDOR", "off", "staging ("),
    ] {
        let ranks = Job::new("aab", Build::WithTls).with(name, value).run();
        assert_eq!(outcome(&ranks), format!("{route}{name} is `{value}`)"));
        assert!(ranks[0].calls("key").is_empty());
        assert!(ranks[0].calls("init").iter().all(|init| init.contains(r#"network "any""#)));
    }
}

#[test]
fn a_key_comes_with_the_variables_that_keep_nccl_to_its_sockets() {
    let ranks = Job::new("ab", Build::WithTls).with("NCCL_ENV_PLUGIN", "").run();
    let expected = [
        "SOCKET_IFNAME==lo",
        "NET=Socket",
        "MNNVL_ENABLE=0",
        "ENV_PLUGIN=none",
        "RUNTIME_CONNECT=0",
    ];
    assert_eq!(ranks[0].variables, expected);
}

#[test]
fn a_sites_interface_stands_only_without_encryption() {
    for (encrypt, interface) in [("on", "=lo"), ("off", "eth0")] {
        let job = Job::new("aa", Build::WithoutTls).with("NCCL_SOCKET_IFNAME", "eth0");
        let ranks = job.with("BURN_CCL_ENCRYPT", encrypt).run();
        assert!(ranks[0].calls("init")[0].ends_with(&format!("interface {interface:?}")));
    }
}

#[test]
fn nccls_file_counts_like_the_environment() {
    let job = Job::new("aab", Build::WithTls);
    std::fs::write(job.folder.path().join("nccl.conf"), "NCCL_SOCKET_IFNAME=eth0\nNCCL_NET=IB\n")
        .unwrap();
    let ranks = job.run();
    assert!(
        outcome(&ranks).starts_with("NCCL within hosts") && outcome(&ranks).contains("NCCL_NET")
    );
    assert!(ranks[0].calls("init")[0].ends_with(r#"interface "=lo""#));
}

#[test]
fn a_fixed_id_rules_out_nccl() {
    let ranks = Job::new("aa", Build::WithoutTls).with("NCCL_COMM_ID", "localhost:1").run();
    assert!(outcome(&ranks).starts_with("CUDA IPC (rank 0 cannot use NCCL: NCCL_COMM_ID"));
    assert!(ranks.iter().all(|rank| rank.nccl_calls.is_empty()));
}

#[test]
fn nccl_that_was_loaded_before_gets_no_key_and_stays_within_hosts() {
    let ranks = Job::new("aab", Build::WithTls).with("LD_PRELOAD", "libnccl.so.2").run();
    let outcome = outcome(&ranks);
    assert!(outcome.starts_with("NCCL within hosts") && outcome.contains("loaded"), "{outcome}");
    assert!(ranks.iter().all(|rank| rank.calls("key").is_empty()));
}

#[test]
fn a_process_that_starts_no_communicator_keeps_its_environment() {
    let ranks = Job::new("aab", Build::WithoutTls).run();
    assert!(!ranks[0].variables.is_empty() && ranks[2].variables.is_empty(), "{ranks:#?}");
}

#[test]
fn the_user_hears_once_that_nccl_is_missing_or_too_old() {
    let missing = (Job::new("aa", Build::Missing), "rank 0", "libnccl.so.2");
    let old = (Job::new("aa", Build::WithoutTls).with_fault(1, "old"), "rank 1", "before 2.14");
    for (job, rank, cause) in [missing, old] {
        let ranks = job.with("TWO_GROUPS", "1").run();
        let outcome = outcome(&ranks);
        assert!(outcome.starts_with(&format!("CUDA IPC ({rank} cannot use NCCL")), "{outcome}");
        assert!(outcome.contains(cause), "{outcome}");
        let warnings = String::from_iter(ranks.iter().map(|rank| &*rank.warnings));
        assert_eq!(warnings.matches(outcome).count(), 1, "{warnings}");
    }
}

#[test]
fn all_ranks_fall_back_when_one_fails_to_start() {
    for (rank, fault) in [(0, "no-id"), (1, "fails-at-once"), (2, "fails-later"), (1, "fails-last")]
    {
        let ranks = Job::new("aaa", Build::WithoutTls).with_fault(rank, fault).run();
        let expected = format!("CUDA IPC (NCCL failed to start on rank {rank}: {FAILURE})");
        assert_eq!(outcome(&ranks), expected);
        for (_, other) in ranks.iter().enumerate().filter(|(other, _)| *other != rank) {
            assert_eq!(other.calls("abort").len(), other.calls("init").len(), "{fault}");
            assert!(other.calls("finalize").is_empty(), "{fault}");
        }
    }
}

#[test]
fn a_failure_across_hosts_leaves_nccl_within_them_if_it_starts_there() {
    for (fault, route) in [("fails-first-time", "NCCL within hosts"), ("fails-later", "staging")] {
        let ranks = Job::new("aabb", Build::WithTls).with_fault(3, fault).run();
        assert_eq!(outcome(&ranks), format!("{route} (NCCL failed to start on rank 3: {FAILURE})"));
    }
}

#[test]
fn a_failure_is_an_error_on_every_rank_if_the_user_insists() {
    for (vendor, fault, cause) in [("nccl", "old", "2.14"), ("nccl-local", "fails-later", FAILURE)]
    {
        let job = Job::new("aab", Build::WithoutTls).with("BURN_CCL_VENDOR", vendor);
        let ranks = job.with_fault(1, fault).run();
        let error = outcome(&ranks);
        assert!(
            ["BURN_CCL_VENDOR", "rank 1", cause].iter().all(|it| error.contains(it)),
            "{error}"
        );
    }
}

#[test]
fn a_start_that_hangs_shows_in_the_status_and_ends_when_a_rank_dies() {
    let mut job = Job::new("aa", Build::WithoutTls).with_fault(1, "hangs");
    let (mut ranks, start) = (job.spawn(), Instant::now());
    let is_shown = |status: String| status.matches("waits for NCCL in all_reduce").count() == 2;
    while !Communicator::status(&job.config()).is_ok_and(is_shown) {
        assert!(start.elapsed() < Duration::from_secs(20));
        std::thread::sleep(Duration::from_millis(50));
    }
    let mut hung = ranks.remove(1);
    hung.kill().and_then(|()| hung.wait()).unwrap();
    let survivor = Output::of(ranks.remove(0));
    assert!(survivor.outcome.contains("rank 1"), "{survivor:?}");
    assert_eq!(survivor.calls("abort").len(), 1);
}
