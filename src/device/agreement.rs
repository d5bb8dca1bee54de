//! How ranks find out where each other's memory lies, at no cost to a group that uses no GPU.
//!
//! A group starts *silent*: a rank with host memory just makes its call. A rank with device memory
//! first holds a ballot, which passes only if every rank has device memory in that very call.
//!
//! - If it passes, the group *announces* from then on: every call on data begins with an all-gather
//!   of where each rank's memory lies.
//! - If not, the rank stages its data, and so makes the same call as one with host memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use crate::error::Result;
use crate::executor::Poller;
use crate::group::{Endpoint, control};
use crate::health::{BallotResult, CallNumber, Notice};
use crate::signature::Signature;

/// Where a rank's memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct DeviceId {
    /// The runtime's number plus one. The host has 0.
    pub runtime: u32,
    /// The device's number within the process.
    pub index: u32,
    /// Names a CUDA device in every process. Other devices have zeros.
    pub uuid: [u8; 16],
}

const HOST: DeviceId = DeviceId { runtime: 0, index: 0, uuid: [0; 16] };

#[derive(Default)]
pub struct Agreement {
    /// Changes at the same call on every rank. The work queue orders all access.
    announces: AtomicBool,
    backoff: Mutex<Backoff>,
}

/// A veto may come only with the next report of a waiting rank, after 100 ms or more. So a group
/// with ranks on the CPU votes ever more rarely. Ballots are at multiples of a power of 4, where
/// ranks with different numbers of vetoes meet too.
#[derive(Default)]
struct Backoff {
    vetoes: u32,
    next_ballot: CallNumber,
}

impl Agreement {
    /// To be called before each call on host memory.
    #[inline]
    pub fn announce_host(&self, endpoint: &Endpoint, signature: Signature) -> Result<()> {
        if self.announces(endpoint)? {
            control::all_gather(endpoint, signature.announcing_locations(), HOST)?;
        }
        Ok(())
    }

    /// To be called before each call on device memory. Returns every rank's device, or `None` if the
    /// call must be made as on host memory.
    pub fn announce_device(
        &self,
        endpoint: &Endpoint,
        signature: Signature,
        own: DeviceId,
    ) -> Result<Option<Vec<DeviceId>>> {
        if !self.announces(endpoint)? && !self.hold_ballot(endpoint, signature)? {
            return Ok(None);
        }
        let all = control::all_gather(endpoint, signature.announcing_locations(), own)?;
        Ok(Some(all).filter(|all| !all.contains(&HOST)))
    }

    #[inline]
    fn announces(&self, endpoint: &Endpoint) -> Result<bool> {
        // A call in the background comes first, and may be the one that ends the silence.
        endpoint.flush()?;
        Ok(self.announces.load(Relaxed))
    }

    /// Returns whether the group announces from this call on.
    fn hold_ballot(&self, endpoint: &Endpoint, signature: Signature) -> Result<bool> {
        endpoint.note_use();
        endpoint.check_usable()?;
        let (health, call) = (&endpoint.group().health, endpoint.calls() + 1);
        let mut backoff = self.backoff.lock();
        if call < backoff.next_ballot {
            return Ok(false);
        }
        health.publish(Notice::Vote { rank: endpoint.rank(), call });
        let mut poller = Poller::new(endpoint.wait_context(Some(call)), signature);
        loop {
            match health.ballot(call, endpoint.size()) {
                BallotResult::Unanimous => {
                    self.announces.store(true, Relaxed);
                    return Ok(true);
                }
                BallotResult::Vetoed => {
                    backoff.vetoes += 1;
                    let period = 4_u64.saturating_pow(backoff.vetoes);
                    backoff.next_ballot = (call + 1).next_multiple_of(period);
                    return Ok(false);
                }
                BallotResult::Awaiting(rank) => {
                    poller.pause(Some(rank)).map_err(|error| endpoint.fail(error))?
                }
            }
        }
    }
}

#[cfg(test)]
mod tests;
