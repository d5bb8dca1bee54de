//! What each launcher tells a process.

use super::claim::{Claim, LOOPBACK, Source, Variables, text};
use super::process::Ancestor;
use super::slurm::srun;
use crate::error::Result;

/// The name, rank and size of interfaces that say neither where rank 0 is nor which job this is.
const INTERFACES: [(&str, &str, Option<&str>); 7] = [
    ("the PMI launcher", "PMI_RANK", Some("PMI_SIZE")),
    ("mpirun_rsh", "MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE")),
    ("jsrun", "JSM_NAMESPACE_RANK", Some("JSM_NAMESPACE_SIZE")),
    ("the PALS launcher", "PALS_RANKID", None),
    ("the PMIx launcher", "PMIX_RANK", None),
    ("the PMI launcher", "PMI_RANK", None),
    ("mpiexec in port mode", "PMI_ID", None),
];

/// In the order in which launchers usually nest, from the inside: `torchrun` runs within `srun`.
pub fn claims(ancestors: &[Ancestor]) -> Result<Vec<Claim>> {
    let mut claims = Vec::new();
    for launcher in [torchrun, open_mpi, hydra, flux, srun, kubeflow] {
        claims.extend(launcher(ancestors)?);
    }
    for (name, rank, size) in INTERFACES {
        let claim = Claim::read(name, Variables { rank, size, job: &[] }, ancestors)?;
        claims.extend(claim.map(|claim| Claim { source: Source::Interface, ..claim }));
    }
    Ok(claims)
}

/// Its agent holds `MASTER_PORT`, which therefore only names the job. `TORCHELASTIC_RESTART_COUNT`
/// must not: an agent counts only the restarts that its own workers have caused.
fn torchrun(ancestors: &[Ancestor]) -> Result<Option<Claim>> {
    let job = &["MASTER_PORT", "TORCHELASTIC_RUN_ID"];
    let variables = Variables { rank: "RANK", size: Some("WORLD_SIZE"), job };
    let (name, source) = match text("TORCHELASTIC_RUN_ID") {
        Some(_) => ("torchrun", Source::Launcher),
        None => ("the launcher", Source::Convention),
    };
    let claim = Claim::read(name, variables, ancestors)?.map(|claim| Claim { source, ..claim });
    Ok(claim.map(|claim| claim.with_host("LOCAL_WORLD_SIZE", text("MASTER_ADDR"))))
}

fn open_mpi(ancestors: &[Ancestor]) -> Result<Option<Claim>> {
    let variables = Variables {
        rank: "OMPI_COMM_WORLD_RANK",
        size: Some("OMPI_COMM_WORLD_SIZE"),
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"],
    };
    let claim = Claim::read("mpirun", variables, ancestors)?;
    Ok(claim.map(|claim| claim.with_host("OMPI_COMM_WORLD_LOCAL_SIZE", None)))
}

fn hydra(ancestors: &[Ancestor]) -> Result<Option<Claim>> {
    // Other launchers' PMI sets the rank and the size too, but not this.
    const LOCAL_SIZE: &str = "MPI_LOCALNRANKS";
    if text(LOCAL_SIZE).is_none() {
        return Ok(None);
    }
    let variables = Variables { rank: "PMI_RANK", size: Some("PMI_SIZE"), job: &[] };
    let Some(claim) = Claim::read("mpiexec", variables, ancestors)? else { return Ok(None) };
    let mut claim = claim.with_host(LOCAL_SIZE, None);
    if claim.host.is_some() {
        claim.job += &format!(" {}", hydra_proxy());
    }
    // An outer launcher's PMI may have given this process's ancestors the same rank and size.
    claim.age = ancestors[..claim.age].iter().take_while(|it| it.shares(LOCAL_SIZE)).count();
    // A Flux that `mpiexec` has started sets its own PMI variables, and leaves that one behind.
    let place = |claim: &Claim| (claim.rank, claim.size, claim.age);
    let is_from_flux = flux(ancestors)?.is_some_and(|flux| place(&flux) == place(&claim));
    Ok((!is_from_flux).then_some(claim))
}

/// Hydra gives a job no name, but its ranks on one host have one proxy process.
fn hydra_proxy() -> u32 {
    #[cfg(target_os = "linux")]
    if let Some(Ok(socket @ 0..)) = text("PMI_FD").map(|it| it.parse()) {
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

fn flux(ancestors: &[Ancestor]) -> Result<Option<Claim>> {
    let variables =
        Variables { rank: "FLUX_TASK_RANK", size: Some("FLUX_JOB_SIZE"), job: &["FLUX_JOB_ID"] };
    let host = (text("FLUX_JOB_NNODES").as_deref() == Some("1")).then(|| LOOPBACK.into());
    Ok(Claim::read("Flux", variables, ancestors)?.map(|claim| Claim { host, ..claim }))
}

/// One process in each pod.
fn kubeflow(ancestors: &[Ancestor]) -> Result<Option<Claim>> {
    // torchrun also takes a range, such as `1:4`, and then numbers the nodes itself.
    if text("PET_NNODES").is_some_and(|nodes| nodes.contains(':')) && text("RANK").is_some() {
        return Ok(None);
    }
    let variables =
        Variables { rank: "PET_NODE_RANK", size: Some("PET_NNODES"), job: &["PET_MASTER_PORT"] };
    let host = text("PET_MASTER_ADDR");
    Ok(Claim::read("Kubeflow", variables, ancestors)?.map(|claim| Claim { host, ..claim }))
}
