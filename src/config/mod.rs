//! What users can set, and how that combines with the environment.

mod files;
mod launchers;
mod placement;
mod settings;
mod typed;
mod variables;

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

pub(crate) use self::placement::{Address, MeetingPoint, Placement};
pub(crate) use self::settings::Settings;
use crate::global::Secret;
use crate::strategies::{
    AllReduceStrategy, BlockStrategy, BroadcastStrategy, ExecutionPlan, Preferences,
    ReduceStrategy, TuningTable,
};

/// How processes reach each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkChoice {
    /// Shared memory within a host where the system allows it, and TCP otherwise.
    #[default]
    Auto,
    /// TCP always, as if each process were a host of its own.
    Tcp,
}

impl FromStr for LinkChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "tcp" => Ok(Self::Tcp),
            _ => Err("it must be `auto` or `tcp`"),
        }
    }
}

/// Whether calls on CUDA tensors are handed to NCCL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum VendorChoice {
    /// When every rank has a device of its own, NCCL starts on all, and no strategy was chosen.
    /// Between hosts, only if encryption is off or NCCL can encrypt.
    #[default]
    Auto,
    /// Always, unless all ranks share one process and one device. It is an error if NCCL does not
    /// start. Its traffic is neither authenticated nor encrypted.
    Nccl,
    /// Never.
    Off,
    /// Like [`Nccl`](Self::Nccl) within each host, and never between hosts.
    NcclLocal,
}

impl FromStr for VendorChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "nccl" => Ok(Self::Nccl),
            "nccl-local" | "nccl_local" => Ok(Self::NcclLocal),
            text if typed::means_off(text) => Ok(Self::Off),
            _ => Err("it must be `auto`, `nccl`, `nccl-local` or `off`"),
        }
    }
}

/// How to form a group, and which strategies it uses.
///
/// A *node* is a process, and a *device* is one of its ranks, usually driven by a thread of its
/// own. Whatever is not set here comes from the `BURN_CCL_*` variables.
///
/// ```
/// use burn_ccl::{AllReduceStrategy, CollectiveConfig};
///
/// let config = CollectiveConfig::default()
///     .with_num_devices(2)
///     .with_num_nodes(4)
///     .with_global_address("10.0.0.1:29500")
///     .with_global_all_reduce_strategy(AllReduceStrategy::Ring);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CollectiveConfig {
    devices: Option<usize>,
    nodes: Option<usize>,
    node: Option<usize>,
    address: Option<String>,
    secret: Option<Secret>,
    link: Option<LinkChoice>,
    vendor: Option<VendorChoice>,
    host: Option<String>,
    timeout: Option<Duration>,
    encrypts: Option<bool>,
    interface: Option<String>,
    connections: Option<usize>,
    servers: Option<usize>,
    plans: Vec<ExecutionPlan>,
    tuning: Option<TuningTable>,
    trace: Option<PathBuf>,
    installs_hooks: Option<bool>,
    preferences: Preferences,
}

macro_rules! strategy_setters {
    ($($(#[$doc:meta])* $name:ident($type:ty) => $collective:ident.$level:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, strategy: $type) -> Self {
            self.preferences.$collective.$level = strategy.into();
            self
        }
    )*};
}

impl CollectiveConfig {
    /// How many ranks this process has: 1 by default. Nodes may differ in this.
    pub fn with_num_devices(self, devices: usize) -> Self {
        Self { devices: Some(devices), ..self }
    }

    /// How many processes the group has, in place of `BURN_CCL_SIZE`. With 1, the group stays
    /// within this process even under a launcher.
    pub fn with_num_nodes(self, nodes: usize) -> Self {
        Self { nodes: Some(nodes), ..self }
    }

    /// This process's number, in place of `BURN_CCL_RANK`. Nodes without one are ordered by their
    /// lowest peer id, then by address, then by arrival.
    pub fn with_node_rank(self, node: usize) -> Self {
        Self { node: Some(node), ..self }
    }

    /// The `host:port` where the nodes meet, in place of `BURN_CCL_ADDR`. Unless an orchestrator
    /// is there already, a node on that host runs one.
    pub fn with_global_address(self, address: impl ToString) -> Self {
        Self { address: Some(address.to_string()), ..self }
    }

    /// The job's secret, in place of [`Secret::from_env`].
    pub fn with_secret(self, secret: Secret) -> Self {
        Self { secret: Some(secret), ..self }
    }

    /// How processes reach each other, in place of `BURN_CCL_LINK`.
    pub fn with_link(self, link: LinkChoice) -> Self {
        Self { link: Some(link), ..self }
    }

    /// Whether calls on CUDA tensors are handed to NCCL, in place of `BURN_CCL_VENDOR`.
    pub fn with_vendor(self, vendor: VendorChoice) -> Self {
        Self { vendor: Some(vendor), ..self }
    }

    /// Labels this process's host, in place of `BURN_CCL_HOST`. Processes with different labels
    /// never share memory, so one machine can stand in for several.
    pub fn with_host(self, label: impl Into<String>) -> Self {
        Self { host: Some(label.into()), ..self }
    }

    /// How long to wait for a rank that is alive, in place of `BURN_CCL_TIMEOUT`. By default a
    /// rank gets 5 minutes to join, and 30 minutes to make a call. `Duration::MAX` is no limit.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Whether data between hosts is encrypted, in place of `BURN_CCL_ENCRYPT`. It is by default.
    /// Without, every connection still has to prove the secret when it opens.
    pub fn with_encryption(self, encrypts: bool) -> Self {
        Self { encrypts: Some(encrypts), ..self }
    }

    /// The name or address of the interface on which others reach this process, in place of
    /// `BURN_CCL_INTERFACE`. By default it is the one that leads to the meeting point.
    pub fn with_interface(self, interface: impl Into<String>) -> Self {
        Self { interface: Some(interface.into()), ..self }
    }

    /// How many connections, each with a thread, carry a pair's large calls between hosts, in place
    /// of `BURN_CCL_CONNECTIONS`. By default one for every two cores that a rank has, up to 4.
    pub fn with_connections(self, connections: usize) -> Self {
        Self { connections: Some(connections), ..self }
    }

    /// How many [aggregation servers](crate::serve_aggregation) to wait for, in place of
    /// `BURN_CCL_SERVERS`. Any that are there already are used anyway.
    pub fn with_servers(self, servers: usize) -> Self {
        Self { servers: Some(servers), ..self }
    }

    /// Adds `plan` to the algorithms that `Auto` chooses among, as `BURN_CCL_PLANS` does. Every rank
    /// must add the same ones.
    pub fn with_plan(mut self, plan: ExecutionPlan) -> Self {
        self.plans.push(plan);
        self
    }

    /// The measured choices that `Auto` follows, in place of `BURN_CCL_TUNING`. Rank 0's count.
    pub fn with_tuning(self, table: TuningTable) -> Self {
        Self { tuning: Some(table), ..self }
    }

    /// The folder in which each rank writes a trace for Perfetto, in place of `BURN_CCL_TRACE`.
    pub fn with_trace(self, folder: impl Into<PathBuf>) -> Self {
        Self { trace: Some(folder.into()), ..self }
    }

    /// Whether forming a group installs a panic hook, an exit handler and fork handlers, in place
    /// of `BURN_CCL_HOOKS`. It does by default, and they stay for the life of the process.
    ///
    /// Without them the others are told of less. A thread that panics while it only borrows its
    /// rank, and a killed process whose forked child lives on, look busy until the timeout. A
    /// process that exits without dropping its ranks counts as lost, and loses the end of its trace.
    /// And calls in a forked child are not refused, but taken for its parent's.
    pub fn with_process_hooks(self, installs_hooks: bool) -> Self {
        Self { installs_hooks: Some(installs_hooks), ..self }
    }

    strategy_setters! {
        /// One all-reduce strategy over all ranks, whatever their hosts.
        with_all_reduce_strategy(AllReduceStrategy) => all_reduce.whole;
        /// The all-reduce strategy within each host.
        with_local_all_reduce_strategy(AllReduceStrategy) => all_reduce.local;
        /// The all-reduce strategy between hosts.
        with_global_all_reduce_strategy(AllReduceStrategy) => all_reduce.global;
        /// One reduce strategy over all ranks, whatever their hosts.
        with_reduce_strategy(ReduceStrategy) => reduce.whole;
        /// The reduce strategy within each host.
        with_local_reduce_strategy(ReduceStrategy) => reduce.local;
        /// The reduce strategy between hosts.
        with_global_reduce_strategy(ReduceStrategy) => reduce.global;
        /// One broadcast strategy over all ranks, whatever their hosts.
        with_broadcast_strategy(BroadcastStrategy) => broadcast.whole;
        /// The broadcast strategy within each host.
        with_local_broadcast_strategy(BroadcastStrategy) => broadcast.local;
        /// The broadcast strategy between hosts.
        with_global_broadcast_strategy(BroadcastStrategy) => broadcast.global;
        /// The strategy of all-gather and reduce-scatter.
        with_block_strategy(BlockStrategy) => blocks.whole;
    }

    pub(crate) fn devices(&self) -> usize {
        self.devices.unwrap_or(1)
    }

    /// The first setting in which two unequal configurations differ, and its value in each.
    pub(crate) fn difference(&self, other: &Self) -> (String, String, String) {
        let named = |config: &Self| {
            let settings = [
                ("the number of devices", format!("{:?}", config.devices)),
                ("the number of nodes", format!("{:?}", config.nodes)),
                ("the node's rank", format!("{:?}", config.node)),
                ("the global address", format!("{:?}", config.address)),
                ("the link", format!("{:?}", config.link)),
                ("the vendor", format!("{:?}", config.vendor)),
                ("the host", format!("{:?}", config.host)),
                ("the encryption", format!("{:?}", config.encrypts)),
                ("the interface", format!("{:?}", config.interface)),
                ("the number of connections", format!("{:?}", config.connections)),
                ("the number of servers", format!("{:?}", config.servers)),
                ("the list of plans", format!("{:?}", config.plans)),
                ("the trace folder", format!("{:?}", config.trace)),
                ("the process hooks", format!("{:?}", config.installs_hooks)),
                ("the timeout", format!("{:?}", config.timeout)),
            ];
            let strategies = config.preferences.named().map(|(name, it)| (name, format!("{it:?}")));
            Vec::from_iter(
                settings.map(|(name, value)| (name.into(), value)).into_iter().chain(strategies),
            )
        };
        match named(self).into_iter().zip(named(other)).find(|(ours, theirs)| ours != theirs) {
            Some(((name, ours), (_, theirs))) => (name, ours, theirs),
            None => ("the secret or the tuning table".into(), "one".into(), "another".into()),
        }
    }
}
