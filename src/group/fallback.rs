//! Tells the user, once, why ranks of one machine fall back to TCP.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Once};

use super::protocol::{Member, NodeInfo};
use crate::health;

const EFFECT: &str = "ranks of this machine use TCP in place of shared memory and CUDA IPC";
const OPT_OUT: &str = "or set BURN_CCL_LINK=tcp to do without";

/// What keeps nodes of one machine from trying to share memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    NetNamespaces,
    Users,
    NoMemoryFile,
}

impl Obstacle {
    /// That of the machine of the node `own`, if `own` is its first and so the one to tell.
    pub fn find(members: &[Member], infos: &[Arc<NodeInfo>], own: usize) -> Option<Self> {
        let (own_info, own_id) = (&infos[own], infos[own].host_id.as_ref()?);
        let is_here = |&node: &usize| infos[node].machine() == own_info.machine();
        let here: Vec<_> = (0..members.len()).filter(is_here).collect();
        let (_, others) = here.split_first().filter(|(first, _)| **first == own)?;
        others.iter().find_map(|&other| match infos[other].host_id.as_ref()? {
            id if id.net_namespace != own_id.net_namespace => Some(Self::NetNamespaces),
            id if id.user != own_id.user => Some(Self::Users),
            _ => members[own]
                .memory
                .and(members[other].memory)
                .is_none()
                .then_some(Self::NoMemoryFile),
        })
    }

    pub fn warn(self) {
        let (cause, remedy) = match self {
            Self::NetNamespaces => (
                "they are in different network namespaces",
                "put them in one pod or use `--network host`",
            ),
            Self::Users => ("they belong to different users", "run them as one user"),
            Self::NoMemoryFile => {
                ("one could not make a file in memory", "allow `memfd_create` in its sandbox")
            }
        };
        let text = format!("{EFFECT}, since {cause}; {remedy}, {OPT_OUT}");
        static ONCE: Once = Once::new();
        ONCE.call_once(|| match self {
            // That is usual for pods, so it is left to the program's logger.
            Self::NetNamespaces => tracing::warn!("{text}"),
            _ => health::warn(&text),
        });
    }
}

/// For a node that has tried to map its host's memory.
pub fn warn_of_failure(error: &io::Error) {
    let remedy = match error.kind() {
        ErrorKind::FileTooLarge => "lift `ulimit -f`",
        ErrorKind::OutOfMemory => "lift `ulimit -v`",
        _ => "let them open each other's /proc/PID/fd or abstract Unix sockets",
    };
    let text =
        format!("{EFFECT}, since one could not map the memory ({error}); {remedy}, {OPT_OUT}");
    static ONCE: Once = Once::new();
    ONCE.call_once(|| health::warn(&text));
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::group::placement::NodeMap;
    use crate::group::protocol::{NodeId, Roster};
    use crate::local::{HostId, MemoryFile};

    #[test]
    fn two_nodes_share_memory_or_the_first_says_why_not() {
        let plain = || HostId::named("a".into());
        let file = MemoryFile::create().unwrap().handle().ok();
        let cases = [
            (plain(), file, true, None),
            (HostId { pid_namespace: 1, ..plain() }, file, true, None),
            (HostId::named("b".into()), file, false, None),
            (HostId { net_namespace: 1, ..plain() }, file, false, Some(Obstacle::NetNamespaces)),
            (HostId { user: 1, ..plain() }, file, false, Some(Obstacle::Users)),
            (plain(), None, false, Some(Obstacle::NoMemoryFile)),
        ];
        for (second, its_file, shares, obstacle) in cases {
            let members = [file, its_file].map(|file| Member::new(NodeId(1), vec![0], file));
            let members = Roster::count_off(members.into());
            let infos = [plain(), second].map(|id| Arc::new(NodeInfo::described(NodeId(1), id)));
            assert_eq!(NodeMap::new(&members, &infos).hosts == [0, 0], shares, "{infos:?}");
            assert_eq!([0, 1].map(|own| Obstacle::find(&members, &infos, own)), [obstacle, None]);
        }
    }
}
