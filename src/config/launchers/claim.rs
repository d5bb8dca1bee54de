//! What one launcher's variables say of this process.

use super::process::Ancestor;
use crate::config::variables::variable;
use crate::error::Result;

pub const LOOPBACK: &str = "127.0.0.1";

/// The names of one launcher's variables.
#[derive(Clone, Copy)]
pub struct Variables {
    pub rank: &'static str,
    pub size: Option<&'static str>,
    /// Those that name the job.
    pub job: &'static [&'static str],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// A launcher that we know.
    Launcher,
    /// `RANK` and `WORLD_SIZE` without torchrun: images, notebooks and scripts set them too.
    Convention,
    /// An interface such as PMI, which many launchers offer beside their own variables.
    Interface,
}

pub struct Claim {
    pub name: &'static str,
    pub source: Source,
    pub variables: Variables,
    pub rank: usize,
    /// `None` if the launcher does not say.
    pub size: Option<usize>,
    /// Where rank 0 is, if the launcher says.
    pub host: Option<String>,
    /// The same on all ranks, and different for any other job.
    pub job: String,
    /// Whether the launcher has started a shell, in which someone has typed this command.
    pub is_typed: bool,
    /// How many ancestors have the same values. An outer launcher's go back further.
    pub age: usize,
}

pub fn text(name: &str) -> Option<String> {
    variable(name).unwrap_or_default()
}

impl Claim {
    /// `None` unless the rank is set, and the size too if it has a variable.
    pub fn read(
        name: &'static str,
        variables: Variables,
        ancestors: &[Ancestor],
    ) -> Result<Option<Self>> {
        let place = || [variables.rank].into_iter().chain(variables.size);
        if place().any(|name| text(name).is_none()) {
            return Ok(None);
        }
        let all = || place().chain(variables.job.iter().copied());
        let job_parts = variables.job.iter().filter_map(|name| text(name));
        Ok(Some(Self {
            name,
            source: Source::Launcher,
            variables,
            rank: variable(variables.rank)?.unwrap_or(0),
            size: variables.size.map(variable).transpose()?.flatten(),
            host: None,
            job: job_parts.fold(String::from(name), |job, part| job + " " + &part),
            is_typed: false,
            age: ancestors.iter().take_while(|it| all().all(|name| it.shares(name))).count(),
        }))
    }

    /// `local_size` is the variable that says how many ranks share this host.
    pub fn with_host(self, local_size: &str, host: Option<String>) -> Self {
        let is_one_host = self.size.is_some_and(|size| text(local_size) == Some(size.to_string()));
        Self { host: if is_one_host { Some(LOOPBACK.into()) } else { host }, ..self }
    }

    pub fn is_alone(&self) -> bool {
        self.is_typed || self.size == Some(1) && self.rank == 0
    }

    /// Such as `RANK=0 WORLD_SIZE=1`.
    pub fn assignments(&self) -> String {
        let rank = format!("{}={}", self.variables.rank, self.rank);
        match self.variables.size.zip(self.size) {
            Some((name, size)) => format!("{rank} {name}={size}"),
            None => rank,
        }
    }
}
