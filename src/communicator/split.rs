//! Subgroups. Each is a group of its own, with its own links and orchestrator, so it works at the
//! same time as its parent and outlives it.

use std::sync::Arc;

use super::group::Lineage;
use super::{Communicator, Seats};
use crate::config::{Launch, Settings};
use crate::error::{CollectiveError, Result};
use crate::global::{Patience, Role};
use crate::rank::Rank;
use crate::signature::{Collective, Signature};
use crate::strategies::ExecutionPlan;

impl Communicator {
    /// Divides the group into one subgroup for each `color`. Within one, ranks are ordered by
    /// `key`, then by their rank here. Every rank must call this.
    ///
    /// ```
    /// # let comm = burn_ccl::Communicator::from_env()?;
    /// let pair = comm.split(comm.rank() / 2, comm.rank())?;
    /// assert_eq!(pair.rank(), comm.rank() % 2);
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        self.split_with(color, key, self.0.group.settings.clone())
    }

    /// The same ranks in a group of their own, whose calls of the plan's collective run `plan`: on
    /// slices and tensors, blocking or not. A size outside the plan's range is an error there.
    /// Every rank must call this with the same plan.
    ///
    /// A plan that passes partial sums on gives way for half types and integer means, as
    /// [built-in strategies](crate::AllReduceStrategy) do.
    pub fn executor(&self, plan: &ExecutionPlan) -> Result<Self> {
        let all = self.share(Signature::new(Collective::Split), &format!("{plan:?}"))?;
        if let Some(rank) = all.iter().position(|other| *other != all[0]) {
            let reason =
                format!("the plan is {} on rank 0, but {} on rank {rank}", all[0], all[rank]);
            return Err(self.abort(CollectiveError::Conflict(reason)));
        } else if plan.ranks() != self.size() {
            let (name, ranks, size) = (plan.name(), plan.ranks(), self.size());
            return Err(CollectiveError::Plan(format!(
                "the plan {name:?} is for {ranks} ranks, but the group has {size}"
            )));
        }
        let settings = &self.0.group.settings;
        let catalog = Arc::new(settings.catalog.bound_to(plan.clone()));
        self.split_with(0, self.rank(), Settings { catalog, ..settings.clone() })
    }

    fn split_with(&self, color: usize, key: usize, settings: Settings) -> Result<Self> {
        let (group, signature) = (&self.0.group, Signature::new(Collective::Split));
        let wishes = self.share(signature, &(color, key))?;
        let mut ranks: Vec<_> =
            Rank::all(self.size()).filter(|rank| wishes[rank.index()].0 == color).collect();
        ranks.sort_by_key(|rank| wishes[rank.index()].1);

        let process = |rank: Rank| group.topology.place(rank).process;
        let mut processes: Vec<_> = ranks.iter().map(|&rank| process(rank)).collect();
        processes.sort_unstable();
        processes.dedup();
        let fellows = (0u64..)
            .zip(ranks.iter().copied())
            .filter(|&(_, rank)| process(rank) == process(self.0.rank));
        let (ids, fellows): (Vec<_>, Vec<_>) = fellows.unzip();

        let network = group.network.as_ref().filter(|_| processes.len() > 1);
        let hosted = network
            .filter(|_| ranks[0] == self.0.rank)
            .map(|network| network.switchboard.host_meeting());
        let hosted = hosted.transpose().map_err(|error| self.abort(error))?;
        let port = self.share(signature, &hosted.as_ref().map(|host| host.address().port()))?
            [ranks[0].index()];

        // One rank joins for all those of its process.
        if fellows[0] == self.0.rank {
            let launch = network.zip(port).map(|(network, port)| {
                let node = processes.binary_search(&process(self.0.rank)).ok();
                let rendezvous = network.switchboard.meeting_at(ranks[0], port);
                Launch {
                    node,
                    nodes: processes.len(),
                    slot: network.slot,
                    role: Role::Founder,
                    rendezvous,
                    venue: None,
                }
            });
            let next_call = self.0.recorder().calls() + 1;
            let interruption = || group.health.doom(next_call);
            let patience = Patience::new(settings.join_timeout, &interruption);
            let settings = Settings { servers: 0, ..settings };
            let formed =
                Self::form(settings, launch, Seats::Numbered(ids), &patience, Lineage::default());
            let formed = formed.map_err(|error| self.abort(error))?;
            fellows.into_iter().zip(formed).for_each(|(rank, comm)| self.hand_over(rank, comm));
        }
        self.synchronize(signature).map(|()| self.take_over(self.0.rank))
    }
}
