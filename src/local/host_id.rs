//! What tells apart machines, and the containers on one.

use serde::{Deserialize, Serialize};

/// Processes with equal ids see each other. Only Linux has one, but a group may mix systems.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct HostId {
    /// The kernel's boot id. Host names will not do: containers may share one, and one machine may
    /// have several.
    pub machine: String,
    pub net_namespace: u64,
    pub pid_namespace: u64,
    /// As seen from outside the process's user namespace, within which anyone may be root.
    pub user: u32,
}

#[cfg(test)]
impl HostId {
    pub fn named(machine: String) -> Self {
        Self { machine, net_namespace: 0, pid_namespace: 0, user: 0 }
    }
}
