//! [`Communicator`]: one rank's handle on its group. Each family of calls has a file.

mod blocks;
mod buffer;
#[cfg(feature = "gpu")]
mod carriers;
mod execution;
mod formation;
mod group;
mod handle;
mod lane;
mod lifeline;
mod messages;
mod rails;
mod regroup;
mod server;
mod shared;
mod split;
mod tuner;
mod values;
mod whole;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock};

pub use self::blocks::Counts;
pub use self::buffer::{Buffer, Slices};
pub(crate) use self::buffer::{Carrier, View};
pub(crate) use self::formation::Seats;
use self::group::Group;
pub use self::handle::Handle;
use self::lane::{Lane, Route};
pub use self::server::serve_aggregation;
pub use self::shared::SharedSlice;
pub use self::tuner::Finding;
use crate::config::CollectiveConfig;
use crate::error::{CollectiveError, Result};
use crate::executor::Watch;
use crate::global::Role;
use crate::health::{CallNumber, Notice, Recorder};
use crate::rank::Rank;
use crate::strategies::Topology;
use crate::trace::{Meter, Totals};

/// One rank of a group.
///
/// Every rank must make the same collective calls in the same order. If they do not, or if one
/// dies, the others get an error that names it.
///
/// A clone is the same rank. The rank leaves its group once all clones have been dropped and its
/// non-blocking calls have ended, or when the process exits.
///
/// ```
/// use burn_ccl::{Communicator, ReduceOperation};
///
/// let ranks = Communicator::threads(3)?;
/// std::thread::scope(|scope| {
///     for comm in ranks {
///         scope.spawn(move || {
///             let mut value = [comm.rank() as i32];
///             comm.all_reduce(&mut value, ReduceOperation::Sum).unwrap();
///             assert_eq!(value, [0 + 1 + 2]);
///         });
///     }
/// });
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
#[derive(Clone)]
pub struct Communicator(Arc<Member>);

struct Member {
    rank: Rank,
    /// The rank's position among those of its process.
    thread: usize,
    /// Unique within the process.
    serial: u64,
    collectives: Lane,
    /// Started by the first call that needs them, and used only during a turn on `collectives`.
    rails: parking_lot::Mutex<Vec<rails::Rail>>,
    /// To each rank, then from each rank.
    messages: Vec<OnceLock<Box<Lane>>>,
    /// Set by the first call that fails. The links are then in no state for another.
    failure: OnceLock<CollectiveError>,
    meter: Meter,
    /// What the CUDA routes keep from call to call.
    #[cfg(feature = "cuda")]
    attachment: parking_lot::Mutex<Option<Box<dyn Any + Send>>>,
    group: Arc<Group>,
}

impl Communicator {
    /// Joins the group that the launcher or the `BURN_CCL_*` variables describe, and waits until all
    /// have. It knows `burn-ccl run`, `srun`, `mpirun`, `mpiexec`, `torchrun` and Kubernetes.
    /// Without any, this process is a group of one.
    pub fn from_env() -> Result<Self> {
        Self::with_config(&CollectiveConfig::default())
    }

    /// Like [`from_env`](Self::from_env), with `config` taking precedence.
    pub fn with_config(config: &CollectiveConfig) -> Result<Self> {
        Self::connect_one(config, Role::Founder)
    }

    fn connect_one(config: &CollectiveConfig, role: Role) -> Result<Self> {
        if config.devices() > 1 {
            let reason = "several devices need a communicator each: call `Communicator::connect`";
            return Err(CollectiveError::Config(reason.into()));
        }
        Ok(Self::found(config, role, Seats::Counted(vec![0]), &|| None)?.remove(0))
    }

    /// A group of `size` ranks within this process, in rank order.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        Self::connect(&CollectiveConfig::default().with_num_nodes(1).with_num_devices(size))
    }

    /// Joins a group with [one rank for each device](CollectiveConfig::with_num_devices) of this
    /// process, and returns them in rank order.
    pub fn connect(config: &CollectiveConfig) -> Result<Vec<Self>> {
        let devices = config.devices().min(crate::MAX_RANKS) as u64;
        Self::found(config, Role::Founder, Seats::Counted((0..devices).collect()), &|| None)
    }

    /// Asks the job that `config` and the environment lead to which rank is in which call, and who
    /// is being waited for. The answer is a text for people. The caller need not be a rank.
    pub fn status(config: &CollectiveConfig) -> Result<String> {
        config.meeting_point()?.status()
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank.index()
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.0.group.topology.size()
    }

    /// This rank's number among those on its machine, from 0: the usual way to pick a device.
    pub fn local_rank(&self) -> usize {
        let machine = |rank| self.0.group.topology.place(rank).machine;
        Rank::all(self.rank()).filter(|&rank| machine(rank) == machine(self.0.rank)).count()
    }

    /// What this rank's calls have come to so far.
    pub fn totals(&self) -> Totals {
        self.0.meter.totals()
    }

    /// Makes [`totals`](Self::totals) count time from now on, as it does while a trace is written.
    /// That costs each call some 60 ns.
    pub fn start_timing(&self) {
        self.0.meter.start_timing();
    }

    /// Leaves `value` for a thread of this process, under the name of `rank`.
    pub(crate) fn hand_over(&self, rank: Rank, value: impl Any + Send) {
        self.0.group.handover.lock().insert(rank, Box::new(value));
    }

    /// Takes what was handed over before the ranks last synchronized.
    pub(crate) fn take_over<T: Any>(&self, rank: Rank) -> T {
        let value = self.0.group.handover.lock().remove(&rank);
        *value.and_then(|value| value.downcast().ok()).expect("it has been handed over")
    }

    pub(crate) fn topology(&self) -> &Topology {
        &self.0.group.topology
    }

    /// How many collective calls this rank has made.
    pub(crate) fn calls(&self) -> CallNumber {
        self.0.recorder().calls()
    }

    /// Changes with each collective call of this rank, and when this thread turns to another group.
    #[cfg(feature = "train")]
    pub(crate) fn activity(&self) -> (CallNumber, u64) {
        (self.calls(), lifeline::switches())
    }

    /// The peer id of every rank.
    pub(crate) fn ids(&self) -> &[u64] {
        &self.0.group.ids
    }

    #[inline(always)]
    fn enter<'a>(&self, lane: &'a Lane) -> Result<lane::Turn<'a>> {
        lifeline::note_use(&self.0);
        let turn = lane.turn();
        self.0.failure.get().cloned().map_or(Ok(turn), Err)
    }

    #[inline(always)]
    fn watch(&self, call: Option<CallNumber>) -> Watch<'_> {
        let group = &self.0.group;
        let timeout = group.settings.call_timeout;
        Watch {
            rank: self.0.rank,
            health: &group.health,
            call,
            timeout,
            spins: group.spins,
            is_timed: self.0.meter.is_timing(),
        }
    }

    /// Fails the group over this rank's arguments. Were only this rank told, the others would take
    /// its next call for this one.
    pub(crate) fn invalid(&self, reason: impl Into<String>) -> CollectiveError {
        self.abort(CollectiveError::InvalidCall { rank: self.rank(), reason: reason.into() })
    }

    /// Fails the group from this rank's next call on.
    pub(crate) fn abort(&self, error: CollectiveError) -> CollectiveError {
        drop(self.0.collectives.turn());
        self.0.abort(error)
    }

    /// Checks a rank that the caller names as its `role`.
    pub(crate) fn named(&self, role: &str, rank: usize) -> Result<Rank> {
        match rank < self.size() {
            true => Ok(Rank::new(rank)),
            false => Err(self
                .invalid(format!("its {role} is {rank}, but the group has {} ranks", self.size()))),
        }
    }
}

impl Member {
    fn new(group: Arc<Group>, thread: usize, rank: Rank, meter: Meter) -> Self {
        Self {
            rank,
            thread,
            serial: lifeline::next_serial(),
            collectives: Lane::new(&group, rank, Route::Collectives(0)),
            rails: Default::default(),
            meter,
            messages: (0..2 * group.topology.size()).map(|_| OnceLock::new()).collect(),
            failure: OnceLock::new(),
            #[cfg(feature = "cuda")]
            attachment: Default::default(),
            group,
        }
    }

    fn recorder(&self) -> &Recorder {
        self.group.health.recorder(self.thread)
    }

    #[cold]
    fn fail(&self, from: CallNumber, error: CollectiveError) -> CollectiveError {
        let first = || {
            self.meter.fail(&error);
            error
        };
        let error = self.failure.get_or_init(first).clone();
        self.group.health.publish(Notice::Fault { from, error: error.clone() });
        error
    }

    fn abort(&self, error: CollectiveError) -> CollectiveError {
        self.fail(self.recorder().calls() + 1, error)
    }

    fn panicked(&self) -> CollectiveError {
        self.abort(CollectiveError::Lost { rank: self.rank.index(), cause: "it panicked".into() })
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.panicked();
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.group.health.publish(Notice::Left { rank: self.rank, calls: self.recorder().calls() });
        self.group.segments().for_each(|segment| segment.close(self.rank));
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}
