//! The numbers that a subgroup's ranks have in the whole job, which is where people know them from.

use std::sync::Arc;

use crate::error::{CollectiveError, in_the_job};
use crate::rank::Rank;

/// Empty for a group that is the whole job.
#[derive(Clone, Default)]
pub(crate) struct JobRanks(Arc<[usize]>);

impl JobRanks {
    /// Of a subgroup that has these ranks of this group, in this order.
    pub fn select(&self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        Self(ranks.into_iter().map(|rank| self.of(rank)).collect())
    }

    pub fn is_subgroup(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn of(&self, rank: Rank) -> usize {
        self.0.get(rank.index()).copied().unwrap_or(rank.index())
    }

    /// Adds the job's numbers of the ranks that `error` names.
    pub fn explain(&self, mut error: CollectiveError) -> CollectiveError {
        let note = |rank: &usize| {
            self.0.get(*rank).map(|&job_rank| in_the_job(*rank, job_rank)).unwrap_or_default()
        };
        match &mut error {
            CollectiveError::Lost { rank, cause: text }
            | CollectiveError::Timeout { rank, cause: text, .. }
            | CollectiveError::InvalidCall { rank, reason: text }
            | CollectiveError::Aborted { rank, reason: text } => *text += &note(rank),
            CollectiveError::ModelsDiffer { rank, parameters } => parameters[1] += &note(rank),
            CollectiveError::Mismatch { ranks, calls } => {
                calls.iter_mut().zip(ranks).for_each(|(call, rank)| *call += &note(rank));
            }
            CollectiveError::Finished { rank, job_rank, .. } => {
                *job_rank = self.0.get(*rank).copied()
            }
            _ => {}
        }
        error
    }
}
