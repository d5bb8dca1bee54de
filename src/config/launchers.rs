//! What each launcher tells a process.

use super::variables::{invalid, variable};
use crate::error::Result;

pub struct Launcher {
    pub name: &'static str,
    pub rank: usize,
    pub size: usize,
    /// The same on all ranks, and different for any other job.
    pub job: String,
    /// Where rank 0 is, if the launcher says.
    pub host: Option<String>,
}

const LOOPBACK: &str = "127.0.0.1";

/// The innermost launcher comes first: `sbatch` and `srun` also set their variables for an
/// `mpirun` or a `torchrun` that runs within them.
pub fn detect() -> Result<Option<Launcher>> {
    let mut found =
        [torchrun, open_mpi, hydra, slurm, kubeflow].into_iter().map(|launcher| launcher());
    found.find_map(Result::transpose).transpose()
}

fn text(name: &str) -> Option<String> {
    variable(name).unwrap_or_default()
}

/// A launcher that has set both variables. `local_size` says how many ranks share this host.
fn launcher(
    name: &'static str,
    [rank, size, local_size]: [&str; 3],
    job: &[&str],
    host: Option<String>,
) -> Result<Option<Launcher>> {
    if text(rank).is_none() || text(size).is_none() {
        return Ok(None);
    }
    let (rank, size) = (variable(rank)?.unwrap_or(0), variable(size)?.unwrap_or(0));
    let host =
        if text(local_size) == Some(format!("{size}")) { Some(LOOPBACK.into()) } else { host };
    let job = job
        .iter()
        .filter_map(|name| text(name))
        .fold(String::from(name), |job, part| job + " " + &part);
    Ok(Some(Launcher { name, rank, size, job, host }))
}

/// Its agent holds `MASTER_PORT`, which therefore only names the job.
fn torchrun() -> Result<Option<Launcher>> {
    let job = ["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"];
    launcher("torchrun", ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"], &job, text("MASTER_ADDR"))
}

fn open_mpi() -> Result<Option<Launcher>> {
    let place = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"];
    launcher(
        "mpirun",
        place,
        &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"],
        None,
    )
}

fn hydra() -> Result<Option<Launcher>> {
    // Slurm's PMI sets the rank and the size too, but not this.
    if text("MPI_LOCALNRANKS").is_none() {
        return Ok(None);
    } else if text("PMI_RANK").is_none() && text("PMI_ID").is_some() {
        return invalid(
            "mpiexec in port mode does not say how many ranks there are: leave out `-pmi-port`, or set BURN_CCL_RANK and BURN_CCL_SIZE",
        );
    }
    let mut found = launcher("mpiexec", ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"], &[], None)?;
    if let Some(launcher) = found.as_mut().filter(|launcher| launcher.host.is_some()) {
        launcher.job += &format!(" {}", hydra_proxy());
    }
    Ok(found)
}

/// Hydra gives a job no name, but its ranks on one host have one proxy process.
fn hydra_proxy() -> u32 {
    #[cfg(target_os = "linux")]
    if let Ok(Some(socket @ 0..)) = variable("PMI_FD") {
        // SAFETY: the descriptor is only asked a question, which fails if it is no open socket.
        let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(socket) };
        // The parent would be a wrapper script, where there is one.
        if let Ok(proxy) = rustix::net::sockopt::socket_peercred(socket) {
            return proxy.pid.as_raw_pid() as u32;
        }
    }
    cfg_select! {
        unix => std::os::unix::process::parent_id(),
        _ => 0,
    }
}

/// `sbatch` alone sets `SLURM_PROCID`, but no step's variables.
fn slurm() -> Result<Option<Launcher>> {
    let host = match text("SLURM_STEP_NUM_NODES").as_deref() {
        Some("1") => Some(LOOPBACK.into()),
        _ => text("SLURM_STEP_NODELIST").map(|hosts| first_host(&hosts)),
    };
    let job = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
    launcher(
        "srun",
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"],
        &job,
        host,
    )
}

/// One process in each pod.
fn kubeflow() -> Result<Option<Launcher>> {
    launcher(
        "Kubeflow",
        ["PET_NODE_RANK", "PET_NNODES", ""],
        &["PET_MASTER_PORT"],
        text("PET_MASTER_ADDR"),
    )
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
