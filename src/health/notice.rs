//! What the processes of a group tell each other, apart from the data.

use serde::{Deserialize, Serialize};

use super::recorder::CallNumber;
use super::wire_error::WireError;
use crate::error::CollectiveError;
use crate::rank::Rank;
use crate::signature::Signature;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// No call from `from` on can succeed. Slower ranks may still complete earlier ones.
    Fault {
        from: CallNumber,
        #[serde(with = "WireError")]
        error: CollectiveError,
    },
    /// A rank has left in good order. The `cause`, if any, is a loss or a timeout in another group.
    Left { rank: Rank, calls: CallNumber, cause: Option<String> },
    /// A rank has been waiting for a while. Ranks in different calls may never exchange a message,
    /// so this is how they find out.
    Waiting { rank: Rank, call: CallNumber, signature: Signature, awaited: Rank },
    /// A rank votes for a [ballot](super::ballot) before it makes this call.
    Vote { rank: Rank, call: CallNumber },
    /// Some rank has begun this call without voting, or has failed to start NCCL in it.
    Veto { call: CallNumber },
    /// A rank has made its last call for now, since its thread waits for a new `group`.
    Away {
        rank: Rank,
        calls: CallNumber,
        group: u64,
        #[serde(with = "WireError")]
        error: CollectiveError,
    },
}

impl Notice {
    pub fn left(rank: Rank, calls: CallNumber) -> Self {
        Self::Left { rank, calls, cause: None }
    }

    /// Whether it will come again for as long as it holds.
    pub fn is_repeated(&self) -> bool {
        matches!(self, Self::Waiting { .. })
    }

    /// Nobody knows which call a dead rank had reached, so none can go on.
    pub fn lost(rank: Rank, cause: String) -> Self {
        Self::Fault { from: 0, error: CollectiveError::Lost { rank: rank.index(), cause } }
    }
}
