//! Launchers within launchers, and variables that they leave behind.

use std::process::Command;

use super::PERF;
use crate::commands::{BURN_CCL, text};
use crate::harness::{free_address, secret};

/// `#` is the rank, `%` the size, and `@` a name for the job.
const TORCHRUN: &str =
    "RANK=# WORLD_SIZE=% LOCAL_WORLD_SIZE=% TORCHELASTIC_RUN_ID=@ TORCHELASTIC_RESTART_COUNT=#";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=% OMPI_COMM_WORLD_LOCAL_SIZE=% PMIX_RANK=# PMIX_NAMESPACE=@";
const MPIEXEC: &str = "PMI_RANK=# PMI_SIZE=% MPI_LOCALNRANKS=%";
const FLUX: &str =
    "FLUX_TASK_RANK=# FLUX_JOB_SIZE=% FLUX_JOB_NNODES=1 FLUX_JOB_ID=@ PMI_RANK=# PMI_SIZE=%";
const SRUN: &str =
    "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=% SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=@ PMIX_RANK=#";
const KUBEFLOW: &str = "PET_NODE_RANK=# PET_NNODES=% PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT=@";
const BY_HAND: &str = "RANK=# WORLD_SIZE=% MASTER_ADDR=127.0.0.1 MASTER_PORT=@";
const PMI: &str = "PMI_RANK=# PMI_SIZE=%";
const OWN: &str = "BURN_CCL_RANK=# BURN_CCL_SIZE=%";

fn place(launcher: &str, rank: usize, size: usize, job: &str) -> String {
    let job = format!("{job}{}", std::process::id());
    launcher.replace('#', &rank.to_string()).replace('%', &size.to_string()).replace('@', &job)
}

/// Runs a shell with the `outer` variables, which starts a process with each of the `inner`.
/// Returns the size of each group that has formed, and the errors.
fn groups(outer: &str, inner: &[String]) -> (Vec<u64>, String) {
    let script: String = inner.iter().map(|it| format!("env {it} \"$0\" {PERF} & ")).collect();
    let mut shell = Command::new("sh");
    shell.args(["-c", &(script + "wait"), BURN_CCL]).env_clear();
    shell.envs(outer.split(' ').filter_map(|it| it.split_once('=')));
    shell.env("BURN_CCL_SECRET", secret().expose()).env("BURN_CCL_TIMEOUT", "20");
    let output = shell.env("BURN_CCL_TUNING", "off").output().unwrap();
    let size = |row| serde_json::from_str::<serde_json::Value>(row).unwrap()["ranks"].as_u64();
    (text(&output.stdout).lines().filter_map(size).collect(), text(&output.stderr).into())
}

fn pair(launcher: &str, job: &str) -> [String; 2] {
    [0, 1].map(|rank| place(launcher, rank, 2, job))
}

#[test]
fn the_inner_launcher_forms_its_group_within_any_other() {
    let pmi = format!("{PMI} BURN_CCL_ADDR={}", free_address());
    let launchers = [TORCHRUN, MPIRUN, MPIEXEC, FLUX, SRUN, KUBEFLOW, BY_HAND, &pmi];
    for outer in launchers.into_iter().chain(["RANK=# WORLD_SIZE=%", "PMIX_RANK=#"]) {
        for inner in launchers {
            for (rank, size) in [(0, 1), (0, 3), (1, 3)] {
                let outer = place(outer, rank, size, "outer");
                let (sizes, errors) = groups(&outer, &pair(inner, "nested"));
                assert_eq!(sizes, [2], "{inner} within {outer}: {errors}");
            }
        }
    }
}

#[test]
fn variables_of_one_process_never_silently_split_a_group() {
    for stale in [TORCHRUN, MPIRUN, MPIEXEC, FLUX, SRUN, KUBEFLOW, BY_HAND, PMI] {
        for inner in [TORCHRUN, MPIRUN, MPIEXEC, FLUX, SRUN, KUBEFLOW] {
            // As a launcher does that copies its environment to its tasks on another host.
            let copied = pair(inner, "copied").map(|it| place(stale, 0, 1, "old") + " " + &it);
            let (sizes, errors) = groups("", &copied);
            let is_refused = sizes.is_empty() && errors.matches("it is unclear").count() == 2;
            assert!(
                sizes == [2] || is_refused && stale != BY_HAND,
                "{copied:?}: {sizes:?} {errors}"
            );
        }
    }
}

#[test]
fn a_launcher_of_one_process_within_a_step_runs_alone() {
    let step = place(&format!("{SRUN} {PMI}"), 1, 4, "step");
    for inner in [TORCHRUN, MPIRUN, MPIEXEC, FLUX, OWN, "BURN_CCL_SIZE=1"] {
        assert_eq!(groups(&step, &[place(inner, 0, 1, "lone")]), (vec![1], "".into()), "{inner}");
    }
}

#[test]
fn our_own_variables_override_a_launcher_unless_it_has_inherited_them() {
    let alone = place(OWN, 0, 1, "");
    for launcher in [TORCHRUN, MPIRUN, MPIEXEC, FLUX, SRUN, PMI] {
        let (sizes, errors) = groups(&alone, &pair(launcher, "own"));
        assert!(sizes.is_empty() && errors.contains("has inherited BURN_CCL_RANK=0"), "{errors}");
        let (sizes, errors) = groups("", &pair(launcher, "own").map(|it| it + " " + &alone));
        assert!(sizes == [1, 1] && errors.contains("BURN_CCL_SIZE=1 overrides"), "{errors}");
        assert_eq!(groups("BURN_CCL_SIZE=1", &pair(launcher, "own")), (vec![1, 1], "".into()));
    }
}

#[test]
fn a_launcher_that_says_too_little_is_refused_until_it_is_told_the_rest() {
    for (launcher, missing) in [
        (PMI, "set BURN_CCL_ADDR"),
        ("FLUX_TASK_RANK=# FLUX_JOB_SIZE=% FLUX_JOB_NNODES=2", "set BURN_CCL_ADDR"),
        ("MV2_COMM_WORLD_RANK=# MV2_COMM_WORLD_SIZE=%", "set BURN_CCL_ADDR"),
        ("JSM_NAMESPACE_RANK=# JSM_NAMESPACE_SIZE=% PMIX_RANK=#", "set BURN_CCL_ADDR"),
        ("PMIX_RANK=#", "set BURN_CCL_SIZE to"),
        ("PALS_RANKID=# PMIX_RANK=#", "set BURN_CCL_SIZE to"),
        ("PMI_RANK=#", "set BURN_CCL_SIZE to"),
        ("PMI_ID=# MPI_LOCALNRANKS=2", "set BURN_CCL_SIZE to"),
        ("JOB_COMPLETION_INDEX=# BURN_CCL_ADDR=$ADDRESS", "set BURN_CCL_SIZE to"),
    ] {
        let (ranks, address) = (pair(launcher, "unknown"), free_address());
        let (sizes, errors) = groups(&format!("RANK=0 WORLD_SIZE=1 ADDRESS={address}"), &ranks);
        assert!(sizes.is_empty() && errors.matches(missing).count() == 2, "{launcher}: {errors}");
        let told = format!("BURN_CCL_SIZE=2 BURN_CCL_ADDR={address} ADDRESS={address}");
        assert_eq!(groups(&told, &ranks), (vec![2], "".into()), "{launcher}");
    }
}

#[test]
fn only_what_is_typed_in_a_pty_shell_runs_alone() {
    let pty = format!("{SRUN} SLURM_PTY_PORT=1");
    let shell = place(&pty, 0, 4, "shell");
    let mut typed = Command::new("sh");
    typed.envs(shell.split(' ').filter_map(|it| it.split_once('='))).env("BURN_CCL_TIMEOUT", "20");
    let input = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&input, format!("\"$PROGRAM\" {PERF}\nexit\n")).unwrap();
    typed.env("PROGRAM", BURN_CCL).env("BURN_CCL_TUNING", "off").stdin(input.reopen().unwrap());
    assert!(text(&typed.output().unwrap().stdout).contains(r#""ranks":1,"#));

    let hidden_shell = format!("{shell} SLURM_STEP_ID=0 SLURM_JOB_NAME=bash");
    assert_eq!(groups(&hidden_shell, &["".into()]).0, [1]);
    let step = pair(&format!("{SRUN} SLURM_STEP_ID=1"), "shell");
    assert_eq!(groups(&hidden_shell, &step).0, [2]);
    let program = pair(&format!("{pty} SLURM_STEP_ID=0 SLURM_JOB_NAME=train"), "program");
    assert_eq!(groups("", &program).0, [2]);
}
