//! The one error type.

use std::io;
use std::time::Duration;

use crate::rank::Rank;
use crate::signature::ROLL_CALL;

pub(crate) type Result<T, E = CollectiveError> = std::result::Result<T, E>;

/// Why a group could not be formed, or a call could not be completed.
///
/// A failed call fails the whole group: every rank gets the error, and so does every later call.
/// Ranks that find faults at the same moment each keep their own. The output of the failed call
/// holds unspecified values.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum CollectiveError {
    /// A setting or an environment variable cannot be used.
    #[error("invalid configuration: {0}")]
    Config(String),

    /// The operating system, a library or a device refused something.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What was tried.
        action: String,
        /// What the system answered.
        cause: String,
        /// The kind of that answer, or `Other` if it came from a library or a device.
        kind: io::ErrorKind,
    },

    /// The meeting point knows another secret.
    #[error(
        "the job at {address} has another secret: give every rank the same BURN_CCL_SECRET, or \
         choose another port if a different job holds this one"
    )]
    WrongSecret {
        /// The meeting point.
        address: String,
    },

    /// The ranks disagree about the group itself.
    #[error("cannot form the group: {0}")]
    Conflict(String),

    /// Some ranks did not come to the meeting point in time.
    #[error(
        "timed out after {seconds} s: {} never joined; start every rank with the same \
         BURN_CCL_ADDR, or raise BURN_CCL_TIMEOUT",
        list(missing)
    )]
    NeverJoined {
        /// The ranks that are missing.
        missing: Vec<usize>,
        /// How long the others waited.
        seconds: f64,
    },

    /// Two ranks made different calls where they must make the same one.
    #[error(
        "ranks disagree: rank {} called {}, but rank {} called {}{}",
        ranks[0], calls[0], ranks[1], calls[1], advice(calls)
    )]
    Mismatch {
        /// The two ranks.
        ranks: [usize; 2],
        /// What each of them called.
        calls: [String; 2],
    },

    /// Two ranks have built different models.
    #[error("the models differ: rank 0 has {}, but rank {rank} has {}", parameters[0], parameters[1])]
    ModelsDiffer {
        /// The first rank whose model is not rank 0's.
        rank: usize,
        /// The first parameter that differs, on each of the two.
        parameters: [String; 2],
    },

    /// Ranks that train one model have come to hold different weights.
    #[error(
        "the replicas differ: `{parameter}` on {} is not as on rank 0; pass a model that has been \
         changed or given new layers through `DataParallel::synchronize`, and give every rank the \
         same optimizer, state and rates, with groups by id from the model that `new` returns",
        list(ranks)
    )]
    ReplicasDiffer {
        /// The path of the first parameter that differs.
        parameter: String,
        /// The ranks on which it is not as on rank 0.
        ranks: Vec<usize>,
    },

    /// A rank passed arguments that no call accepts.
    #[error("rank {rank} made an invalid call: {reason}")]
    InvalidCall {
        /// The rank that made the call.
        rank: usize,
        /// What is wrong with it.
        reason: String,
    },

    /// A rank called [`abort`](crate::Communicator::abort).
    #[error("rank {rank} has aborted the group: {reason}")]
    Aborted {
        /// The rank that called it.
        rank: usize,
        /// What it passed.
        reason: String,
    },

    /// A rank left the group while another still needed it.
    #[error(
        "rank {rank} has finished, after {calls} collective calls, while others go on{}",
        job_rank.map(|job_rank| in_the_job(*rank, job_rank)).unwrap_or_default()
    )]
    #[non_exhaustive]
    Finished {
        /// The rank that left.
        rank: usize,
        /// Its number in the whole job, if this is a subgroup.
        job_rank: Option<usize>,
        /// How many collective calls it made.
        calls: u64,
    },

    /// A rank died, or can no longer be reached.
    #[error("rank {rank} is lost: {cause}")]
    Lost {
        /// The rank that is lost.
        rank: usize,
        /// How that showed.
        cause: String,
    },

    /// A wait has reached its limit. What was awaited may still be alive.
    #[error("timed out after {seconds} s {cause}{others}")]
    #[non_exhaustive]
    Timeout {
        /// The rank that the others are waiting for. It is 0 for a group that has yet to form, and
        /// the rank that waited if the wait was for NCCL.
        rank: usize,
        /// The call in which they wait.
        call: String,
        /// How long they waited.
        seconds: f64,
        /// What was awaited, and what to do about it.
        cause: String,
        /// Which ranks wait in which call, a line each.
        others: String,
    },

    /// Ranks wait for each other in a cycle, and no thread is left that could end it.
    #[error("ranks wait for each other in a cycle:{cycle}")]
    #[non_exhaustive]
    Deadlock {
        /// Their numbers in the whole job. Each waits for the next, and the last for the first.
        ranks: Vec<usize>,
        /// What each of them waits for, a line each.
        cycle: String,
    },

    /// A rank that this call needs will not come, since another of its groups has failed.
    #[error("another group of these ranks has failed: {cause}")]
    #[non_exhaustive]
    OtherGroupFailed {
        /// That group's error.
        cause: String,
        /// Whether that [is survivable](Self::is_survivable).
        is_survivable: bool,
    },

    /// The orchestrator went away before all had joined.
    #[error("the orchestrator is lost: {0}")]
    OrchestratorLost(String),

    /// The other ranks have formed a new group without this one.
    #[error("the others have gone on without this rank; a new process can join them")]
    Excluded,

    /// Too many ranks may be alive beyond a broken network for the rest to go on.
    #[error(
        "cannot go on: no answer from the processes of {}, and the rest are no majority",
        list(silent)
    )]
    NoQuorum {
        /// The first rank of each process that does not answer.
        silent: Vec<usize>,
    },

    /// A plan or a tuning table cannot be used.
    #[error("{0}")]
    Plan(String),

    /// A call of the peer interface named a peer that is not registered.
    #[error("peer {0} is not registered: call `register` first")]
    NotRegistered(u64),

    /// `register` was called twice for one peer.
    #[error("peer {0} is already registered: call `finish_collective` before registering again")]
    AlreadyRegistered(u64),
}

impl CollectiveError {
    /// Whether the cause is a process that has gone or stalled, and not a mistake, so that the rest
    /// can [`shrink`](crate::Communicator::shrink) and go on.
    pub fn is_survivable(&self) -> bool {
        matches!(
            self,
            Self::Lost { .. }
                | Self::Timeout { .. }
                | Self::NeverJoined { .. }
                | Self::Finished { .. }
                | Self::OrchestratorLost(_)
                | Self::OtherGroupFailed { is_survivable: true, .. }
        )
    }

    /// The rank that has gone or stalled, if this names one.
    pub(crate) fn blamed(&self) -> Option<Rank> {
        match self {
            Self::Lost { rank, .. } | Self::Timeout { rank, .. } => Some(Rank(*rank as u32)),
            Self::NeverJoined { missing, .. } => Some(Rank(*missing.first()? as u32)),
            _ => None,
        }
    }

    pub(crate) fn finished(rank: Rank, calls: u64) -> Self {
        Self::Finished { rank: rank.index(), job_rank: None, calls }
    }

    /// What this error is to another group that it holds up.
    pub(crate) fn in_other_group(&self) -> Self {
        match self {
            Self::OtherGroupFailed { .. } => self.clone(),
            _ => Self::OtherGroupFailed {
                cause: self.to_string(),
                is_survivable: self.is_survivable(),
            },
        }
    }

    pub(crate) fn system(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        Self::System { action: action.into(), cause: cause.to_string(), kind: cause.kind() }
    }

    /// For a failure that does not come from the operating system.
    pub(crate) fn library(action: impl Into<String>, cause: impl ToString) -> Self {
        Self::system(action, io::Error::other(cause.to_string()))
    }

    pub(crate) fn out_of_memory(action: impl Into<String>) -> Self {
        Self::system(action, io::ErrorKind::OutOfMemory)
    }

    /// For a wait outside any group, where `awaited` has no rank.
    pub(crate) fn join_timeout(limit: Duration, awaited: impl std::fmt::Display) -> Self {
        Self::Timeout {
            rank: 0,
            call: "joining a group".into(),
            seconds: limit.as_secs_f64(),
            cause: format!("waiting for {awaited}"),
            others: String::new(),
        }
    }
}

fn advice(calls: &[String; 2]) -> &'static str {
    match calls.iter().any(|call| call.starts_with(ROLL_CALL)) {
        true => "; a loss that calls a collective needs samples on every rank in every step",
        false => "",
    }
}

pub(crate) fn in_the_job(rank: usize, job_rank: usize) -> String {
    format!(" (rank {rank} of this subgroup is rank {job_rank} of the job)")
}

/// Writes `rank 1, rank 4`, cut short where the list would fill a screen.
pub(crate) fn list(ranks: &[usize]) -> String {
    const SHOWN: usize = 32;
    let names: Vec<_> = ranks.iter().take(SHOWN).map(|rank| format!("rank {rank}")).collect();
    match ranks.len().saturating_sub(SHOWN) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}
