//! Decides which launcher has placed this process.
//!
//! Variables outlive the launcher that set them, so a process may have those of several. The
//! innermost counts. Where that is unclear, a process must not run alone: that would give wrong
//! results, whereas joining the wrong group gives an error.

mod claim;
mod known;
mod process;
mod slurm;

use std::io::{self, Write};

use self::claim::{Claim, Source, Variables};
use super::variables::invalid;
use crate::error::Result;

pub struct Launcher {
    /// Its name, and the variables that show it.
    pub description: String,
    pub rank: usize,
    pub size: usize,
    /// The same on all ranks, and different for any other job.
    pub job: String,
    /// Where rank 0 is, if the launcher says.
    pub host: Option<String>,
}

const TO_RUN_ALONE: &str = "to run each process alone, set BURN_CCL_SIZE=1 and no BURN_CCL_RANK";

/// If the user has given a `size`, only a launcher that fits it counts. A launcher of one process
/// counts only if others `may_join` it later.
pub fn detect(size: Option<usize>, may_join: bool) -> Result<Option<Launcher>> {
    if size == Some(1) && !may_join {
        return Ok(None);
    }
    let mut claims = claims(&process::ancestors())?;
    if let Some(size) = size {
        claims.retain(|claim| claim.size.map_or(size > 1, |theirs| theirs == size));
    }
    let Some(chosen) = choose(&claims)?.filter(|claim| may_join || !claim.is_alone()) else {
        return Ok(None);
    };
    let description = describe(chosen);
    let size = if chosen.is_alone() { Some(1) } else { chosen.size.or(size) };
    let Some(size) = size else {
        return invalid(format!(
            "{description} does not say how many ranks there are: set BURN_CCL_SIZE to their \
             number, and BURN_CCL_ADDR to rank 0's host and a free port; {TO_RUN_ALONE}"
        ));
    };
    let (rank, job, host) = (chosen.rank, chosen.job.clone(), chosen.host.clone());
    Ok(Some(Launcher { description, rank, size, job, host }))
}

fn choose(claims: &[Claim]) -> Result<Option<&Claim>> {
    let Some(at) = innermost_group(claims) else { return Ok(claims.first()) };
    let (within, group) = (&claims[..at], &claims[at]);
    let is_lone_launcher = |claim: &&Claim| claim.is_alone() && claim.source == Source::Launcher;
    match within.iter().filter(is_lone_launcher).min_by_key(|claim| claim.age) {
        Some(lone) if lone.age < group.age => Ok(Some(lone)),
        Some(lone) if lone.age == group.age => invalid(format!(
            "{} has started one process and {} several, and it is unclear which has started this \
             one: unset the other's variables; {TO_RUN_ALONE}",
            describe(lone),
            describe(group)
        )),
        _ => Ok(Some(group)),
    }
}

/// For a process that `BURN_CCL_RANK` and `BURN_CCL_SIZE` make a group of one. They take precedence
/// over a launcher, unless it has merely inherited them.
pub fn check_alone_is_meant() -> Result<()> {
    let ancestors = process::ancestors();
    let variables =
        Variables { rank: "BURN_CCL_RANK", size: Some("BURN_CCL_SIZE"), job: &["BURN_CCL_ADDR"] };
    let Some(own) = Claim::read("burn-ccl", variables, &ancestors)? else { return Ok(()) };
    // What is overridden need not make sense.
    let claims = claims(&ancestors).unwrap_or_default();
    let Some(at) = innermost_group(&claims).filter(|&at| claims[at].age <= own.age) else {
        return Ok(());
    };
    let (own_place, group) = (own.assignments(), describe(&claims[at]));
    let advice = format!("to form a group, unset both; {TO_RUN_ALONE}");
    if claims[at].age < own.age {
        return invalid(format!("{group} has inherited {own_place}: {advice}"));
    }
    let warning = format!("burn-ccl: {own_place} overrides {group}: {advice}\n");
    let _ = io::stderr().write_all(warning.as_bytes());
    Ok(())
}

fn describe(claim: &Claim) -> String {
    format!("{} ({})", claim.name, claim.assignments())
}

/// Without those in which an interface only repeats what its launcher says.
fn claims(ancestors: &[process::Ancestor]) -> Result<Vec<Claim>> {
    let mut distinct = Vec::<Claim>::new();
    for claim in known::claims(ancestors)? {
        let says_the_same = |other: &Claim| {
            other.source != Source::Convention
                && other.rank == claim.rank
                && (claim.size.is_none() || other.size == claim.size)
                && other.age <= claim.age
        };
        if claim.source != Source::Interface || !distinct.iter().any(says_the_same) {
            distinct.push(claim);
        }
    }
    Ok(distinct)
}

/// Among the claims of several processes. `srun` and `mpiexec` copy their own environment to their
/// tasks, where all variables then seem equally old, and the usual order of nesting decides.
fn innermost_group(claims: &[Claim]) -> Option<usize> {
    let groups = claims.iter().enumerate().filter(|(_, claim)| !claim.is_alone());
    let innermost = groups.min_by_key(|(_, claim)| {
        let is_parent = claim.name == "srun" && slurm::is_task();
        // A script may have set them, to join the tasks of several steps into one group.
        let is_by_hand = claim.source == Source::Convention;
        (claim.age, !is_by_hand, !is_parent)
    });
    innermost.map(|(at, _)| at)
}
