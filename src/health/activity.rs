//! What a rank is doing, for a person who asks.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::recorder::CallNumber;
use crate::rank::Rank;
use crate::signature::Signature;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Activity {
    /// Its number in the whole job, as is that of the rank that it awaits.
    pub rank: Rank,
    pub is_in_subgroup: bool,
    /// Its last calls, newest first.
    pub calls: Vec<(CallNumber, Signature)>,
    /// Whether the newest has yet to end.
    pub is_in_call: bool,
    /// Whom it has been waiting for, and in what: a collective, or a send or a receive.
    pub awaits: Option<(Rank, Signature)>,
    /// The call in which it has been waiting for NCCL.
    pub awaits_nccl: Option<Signature>,
    /// The route of its last call on device memory, with the reason.
    pub route: Option<String>,
}

impl Activity {
    /// A job may have many subgroups, and most have nothing to tell.
    pub fn is_worth_showing(&self) -> bool {
        let is_waiting = self.awaits.is_some() || self.awaits_nccl.is_some();
        !self.is_in_subgroup || is_waiting || self.route.is_some()
    }
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank;
        match (self.awaits_nccl, self.awaits) {
            (Some(signature), _) => write!(f, "{rank} waits for NCCL in {signature}")?,
            (None, Some((peer, signature))) => write!(f, "{rank} waits for {peer} in {signature}")?,
            (None, None) if self.is_in_call => write!(f, "{rank} is in a call")?,
            (None, None) => write!(f, "{rank} is in no call")?,
        }
        if let Some(route) = &self.route {
            write!(f, "\n    route: {route}")?;
        }
        self.calls
            .iter()
            .try_for_each(|(number, signature)| write!(f, "\n    call {number}: {signature}"))
    }
}
