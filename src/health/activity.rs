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
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.awaits, self.is_in_call) {
            (Some((peer, signature)), _) => {
                write!(f, "{} waits for {peer} in {signature}", self.rank)?
            }
            (None, true) => write!(f, "{} is in a call", self.rank)?,
            (None, false) => write!(f, "{} is in no call", self.rank)?,
        }
        self.calls
            .iter()
            .try_for_each(|(number, signature)| write!(f, "\n    call {number}: {signature}"))
    }
}
