//! The name of a peer.

use std::fmt;

/// Names a peer within its process. Ids need not be dense.
///
/// Peers become ranks in the order of their nodes, and within a node in the order of their ids.
/// Errors name ranks. Nodes may use the same ids, but the root of a [`reduce`](crate::reduce) must
/// be unique.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u64);

macro_rules! peer_id_from {
    ($($type:ty),*) => {$(
        impl From<$type> for PeerId {
            fn from(id: $type) -> Self {
                Self(id as u64)
            }
        }
    )*};
}

peer_id_from!(usize, u32, i32);

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.0)
    }
}
