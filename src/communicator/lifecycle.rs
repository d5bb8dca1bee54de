//! Getting a communicator, asking it about its group, and going on to another group.

use super::{Communicator, communicator_of};
use crate::config::CollectiveConfig;
use crate::error::{CollectiveError, Result};
use crate::group::{self, Endpoint, JoinKind};
use crate::rank::{MAX_RANKS, Rank};
use crate::strategies::ExecutionPlan;
use crate::trace::Totals;

/// In bytes. A reason must fit a control message, or the others would never hear it.
const LONGEST_REASON: usize = 64 << 10;

impl Communicator {
    /// Joins the group that the launcher or the `BURN_CCL_*` variables describe, and waits until all
    /// have. It knows `burn-ccl run`, `srun`, `mpirun`, `mpiexec`, `torchrun` and Kubernetes.
    /// Without any, this process is a group of one.
    pub fn from_env() -> Result<Self> {
        Self::with_config(&CollectiveConfig::default())
    }

    /// Like [`from_env`](Self::from_env), with `config` taking precedence.
    pub fn with_config(config: &CollectiveConfig) -> Result<Self> {
        connect_one(config, JoinKind::Founder)
    }

    /// Like [`with_config`](Self::with_config), but if the job is running already, waits until it
    /// [admits](Self::admit) this process.
    pub fn join(config: &CollectiveConfig) -> Result<Self> {
        connect_one(config, JoinKind::Elastic)
    }

    /// A group of `size` ranks within this process, in rank order.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        Self::connect(&CollectiveConfig::default().with_num_nodes(1).with_num_devices(size))
    }

    /// Joins a group with [one rank for each device](CollectiveConfig::with_num_devices) of this
    /// process, and returns them in rank order.
    pub fn connect(config: &CollectiveConfig) -> Result<Vec<Self>> {
        connect(config, JoinKind::Founder)
    }

    /// Asks the job that `config` and the environment lead to which rank is in which call, and who
    /// is being waited for. The answer is a text for people. The caller need not be a rank.
    pub fn status(config: &CollectiveConfig) -> Result<String> {
        group::status(config)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.endpoint.rank().index()
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.endpoint.size()
    }

    /// This rank's number among this group's ranks on its machine, or in its container, from 0.
    /// Each new group counts anew, so pick a device by [`device_slot`](Self::device_slot).
    pub fn local_rank(&self) -> usize {
        let machine = |rank| self.endpoint.topology().location(rank).machine;
        Rank::all(self.rank())
            .filter(|&rank| machine(rank) == machine(self.endpoint.rank()))
            .count()
    }

    /// Which device this rank should use, modulo the number that it sees.
    ///
    /// The ranks that see the same GPUs have different slots, counted from 0, whatever containers
    /// they are in. A rank keeps its slot through [`split`](Self::split), [`shrink`](Self::shrink) and
    /// [`admit`](Self::admit). One that [joins](Self::join) gets the slot that it had before its
    /// restart, or else the lowest that is free.
    ///
    /// ```
    /// # let comm = burn_ccl::Communicator::from_env()?;
    /// # let gpu_count = 4;
    /// let gpu = comm.device_slot() % gpu_count;
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn device_slot(&self) -> usize {
        self.endpoint.group().device_slot(self.endpoint.rank())
    }

    /// How many times the job has re-formed before this group: 0 for its first.
    pub fn generation(&self) -> u64 {
        self.endpoint.group().generation()
    }

    /// The route that this rank's last call on GPU memory took, and why, as a text for people:
    /// for example `CUDA IPC (ranks share a GPU)`. `None` before the first such call.
    pub fn route(&self) -> Option<String> {
        self.endpoint.group().health.route(self.endpoint.rank())
    }

    /// What this rank's calls have come to so far.
    pub fn totals(&self) -> Totals {
        self.endpoint.meter().totals()
    }

    /// Makes [`totals`](Self::totals) count time from now on, as it does while a trace is written.
    /// That costs each call some 60 ns.
    pub fn start_timing(&self) {
        self.endpoint.meter().start_timing();
    }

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
        group::split(&self.endpoint, color, key).map(communicator_of)
    }

    /// The same ranks in a group of their own, whose calls of the plan's collective run `plan`: on
    /// slices and tensors, blocking or not. A size outside the plan's range is an error there.
    /// Every rank must call this with the same plan.
    ///
    /// For half types and integer means, a plan that passes partial sums on falls back to a
    /// [built-in strategy](crate::AllReduceStrategy) that does not.
    pub fn executor(&self, plan: &ExecutionPlan) -> Result<Self> {
        group::bind_plan(&self.endpoint, plan).map(communicator_of)
    }

    /// Fails the group with [`Aborted`](CollectiveError::Aborted), and returns at once. Any thread
    /// may call this, also while another waits in a collective, a send or a receive on this rank,
    /// which then ends too. It does not end a [`shrink`](Self::shrink).
    ///
    /// Collectives that this rank has completed still succeed on the others. If it has failed before,
    /// that error stands. The group's subgroups and parent go on. `reason` is cut off at 64 KiB.
    ///
    /// ```
    /// # use burn_ccl::{CollectiveError, Communicator};
    /// let ranks = Communicator::threads(2)?;
    /// ranks[1].abort("the data set is missing");
    /// std::assert_matches!(ranks[0].barrier(), Err(CollectiveError::Aborted { rank: 1, .. }));
    /// # Ok::<(), CollectiveError>(())
    /// ```
    pub fn abort(&self, reason: impl Into<String>) {
        let mut reason = reason.into();
        reason.truncate(reason.floor_char_boundary(LONGEST_REASON));
        self.endpoint.fail_now(CollectiveError::Aborted { rank: self.rank(), reason });
    }

    /// After a failure, forms a new group of all ranks that call this, numbered from 0 in the order
    /// of their processes. The old group is of no more use.
    ///
    /// Ranks that have died are left out. So are those that do not answer, if the rest are a
    /// majority: they might only be cut off, and two groups must never both go on. Such a rank gets
    /// [`Excluded`](CollectiveError::Excluded) or [`NoQuorum`](CollectiveError::NoQuorum).
    ///
    /// A call may have succeeded on some survivors and failed on others.
    ///
    /// ```
    /// # use burn_ccl::{Communicator, ReduceOperation::Sum};
    /// let mut comm = Communicator::from_env()?;
    /// while let Err(error) = comm.all_reduce(&mut [1.0], Sum) {
    ///     // A mistake, such as a mismatch, would only be made again.
    ///     if !error.is_survivable() {
    ///         return Err(error);
    ///     }
    ///     comm = comm.shrink()?;
    /// }
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn shrink(&self) -> Result<Self> {
        group::shrink(&self.endpoint).map(communicator_of)
    }

    /// Returns a new group in place of this one, if processes wait to [`join`](Self::join). They
    /// get the last ranks. Every rank calls this, at a point where a newcomer can start.
    pub fn admit(&self) -> Result<Option<Self>> {
        Ok(group::admit(&self.endpoint)?.map(communicator_of))
    }
}

fn connect(config: &CollectiveConfig, kind: JoinKind) -> Result<Vec<Communicator>> {
    let ids = (0..config.devices().min(MAX_RANKS) as u64).collect();
    let ranks = group::form_first(config, kind, ids, &|| None)?;
    ranks.into_iter().map(|rank| Endpoint::new(rank).map(communicator_of)).collect()
}

fn connect_one(config: &CollectiveConfig, kind: JoinKind) -> Result<Communicator> {
    if config.devices() > 1 {
        let reason = "several devices need a communicator each: call `Communicator::connect`";
        return Err(CollectiveError::Config(reason.into()));
    }
    Ok(connect(config, kind)?.remove(0))
}
