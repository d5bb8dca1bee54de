//! Slurm's `srun`.

use super::claim::{Claim, LOOPBACK, Variables, text};
use super::process::{Ancestor, is_shell};
use crate::error::Result;

/// `sbatch` alone sets `SLURM_PROCID`, but no step's variables.
pub fn srun(ancestors: &[Ancestor]) -> Result<Option<Claim>> {
    let variables = Variables {
        rank: "SLURM_PROCID",
        size: Some("SLURM_STEP_NUM_TASKS"),
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    };
    let Some(mut claim) = Claim::read("srun", variables, ancestors)? else { return Ok(None) };
    claim.is_typed = claim.rank == 0 && is_in_pty_shell(&ancestors[..claim.age]);
    let host = match text("SLURM_STEP_NUM_NODES").as_deref() {
        Some("1") => Some(LOOPBACK.into()),
        _ => text("SLURM_STEP_NODELIST").map(|hosts| first_host(&hosts)),
    };
    Ok(Some(claim.with_host("SLURM_STEP_TASKS_PER_NODE", host)))
}

/// Whether `srun` has started this very process, so that no other launcher lies between.
pub fn is_task() -> bool {
    task_pid() == Some(std::process::id())
}

fn task_pid() -> Option<u32> {
    text("SLURM_TASK_PID")?.parse().ok()
}

/// `srun --pty -n 4 bash` starts four shells, of which three end at once. Its variable alone does
/// not show that: `srun --pty -n 4 PROGRAM` has it too, as has any `srun` typed in that shell.
fn is_in_pty_shell(within_step: &[Ancestor]) -> bool {
    if text("SLURM_PTY_PORT").is_none() || is_task() {
        return false;
    }
    if within_step.iter().any(Ancestor::is_interactive_shell) {
        return true;
    }
    // A container may hide the task. A job that `srun` made is named after its first step's program.
    let sees_task = within_step.iter().any(|it| Some(it.pid) == task_pid());
    let is_first_step = text("SLURM_STEP_ID").as_deref() == Some("0");
    !sees_task && is_first_step && text("SLURM_JOB_NAME").is_some_and(|name| is_shell(&name))
}

/// Of a list such as `rack[1-2]node[07,09-12],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (plain, after) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host += plain;
        let Some((ranges, after)) = after.strip_prefix('[').and_then(|it| it.split_once(']'))
        else {
            return host;
        };
        host.extend(ranges.split([',', '-']).next());
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_host_keeps_its_zeros_and_suffix() {
        let lists = ["a", "a,b", "gpu-[007-012,20],x", "rack[1-2]node[07,09]-ib,login", "x,y[1-2]"];
        assert_eq!(lists.map(super::first_host), ["a", "a", "gpu-007", "rack1node07-ib", "x"]);
    }
}
