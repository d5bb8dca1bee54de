//! Which route a group's calls on device memory take, and why. It follows from what all ranks know
//! alike, so all come to the same answer.

use std::collections::HashSet;
use std::fmt;
use std::mem::discriminant;

use serde::{Deserialize, Serialize};

use super::agreement::DeviceId;
use crate::config::VendorChoice;
use crate::rank::Rank;
use crate::strategies::Topology;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// One rank launches for all.
    OneDevice,
    /// One NCCL communicator has all ranks.
    Nccl,
    /// Each host has an NCCL communicator, and the hosts' first ranks use our link.
    NcclWithinHosts,
    /// Ranks reach each other's memory by CUDA IPC.
    Ipc,
    /// Through host memory and the executor.
    Staged,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OneDevice => "one device",
            Self::Nccl => "NCCL",
            Self::NcclWithinHosts => "NCCL within hosts",
            Self::Ipc => "CUDA IPC",
            Self::Staged => "staging",
        })
    }
}

/// What the layers above need to know of a group's route.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AgreedRoute {
    pub route: Route,
    /// Whether all ranks are known to share a device.
    pub is_on_one_device: bool,
}

impl AgreedRoute {
    pub fn new(route: Route, devices: &[DeviceId]) -> Self {
        let is_same_gpu = |it: &DeviceId| it.uuid != [0; 16] && it.uuid == devices[0].uuid;
        let is_on_one_device = route == Route::OneDevice || devices.iter().all(is_same_gpu);
        Self { route, is_on_one_device }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reason {
    pub text: String,
    /// Whether a faster route was lost, which the user should hear of.
    pub is_fallback: bool,
}

impl Reason {
    pub fn expected(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_fallback: false }
    }

    pub fn fallback(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_fallback: true }
    }
}

/// What a rank's NCCL can do for its job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub encryption: Encryption,
    /// Whether it listens on loopback only, though the job does not.
    pub is_confined: bool,
    /// Whether the machine has InfiniBand or the like.
    pub has_rdma: bool,
}

/// Of NCCL's sockets. A process has one key for all its communicators.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Encryption {
    On,
    /// With the cause.
    Off(String),
    /// With the key of an earlier job of the process.
    OtherKey,
}

/// For each rank: its offer, or why it cannot use NCCL.
pub type Offers = [Result<Offer, String>];

pub type Choice = (Route, Reason);

const HOW_TO_GET_INFINIBAND: &str =
    "for InfiniBand on a network that you trust, set BURN_CCL_VENDOR=nccl or BURN_CCL_ENCRYPT=off";

/// A group, and the device of each rank.
pub struct Situation<'a> {
    pub topology: &'a Topology,
    pub devices: &'a [DeviceId],
    pub vendor: VendorChoice,
    pub encrypts: bool,
    pub has_chosen_strategy: bool,
}

impl Situation<'_> {
    /// `None` if NCCL is a candidate, and the choice depends on the ranks' offers.
    pub fn choose_without_offers(&self) -> Option<Choice> {
        let devices = self.devices;
        if self.topology.is_one_process() && devices.iter().all(|it| *it == devices[0]) {
            return Some((Route::OneDevice, Reason::expected("all ranks are in one process")));
        }
        if devices.iter().any(|device| device.uuid == [0; 16]) {
            return Some((Route::Staged, Reason::expected("not every rank is on a CUDA device")));
        }
        let shares_gpu =
            devices.iter().map(|it| it.uuid).collect::<HashSet<_>>().len() < devices.len();
        let reason = match self.vendor {
            VendorChoice::Off => "BURN_CCL_VENDOR is `off`",
            VendorChoice::NcclLocal if self.shared_hosts().next().is_none() => {
                "BURN_CCL_VENDOR is `nccl-local`, and each host has one rank"
            }
            VendorChoice::Auto if self.has_chosen_strategy => "a strategy was chosen",
            // NCCL_MULTI_RANK_GPU_ENABLE would allow it, but NCCL warns that it may then lock up.
            VendorChoice::Auto if shares_gpu => "ranks share a GPU",
            _ => return None,
        };
        Some(self.without_nccl(Reason::expected(reason)))
    }

    /// Fails if the user insists on NCCL, and cannot have it.
    pub fn choose(&self, offers: &Offers) -> Result<Choice, String> {
        match self.vendor {
            VendorChoice::Nccl => {
                self.check_all(offers)?;
                Ok((Route::Nccl, Reason::expected("BURN_CCL_VENDOR is `nccl`")))
            }
            VendorChoice::NcclLocal => {
                self.within_hosts(offers, Reason::expected("BURN_CCL_VENDOR is `nccl-local`"))
            }
            _ if self.is_one_host() => {
                self.within_hosts(offers, Reason::expected("each rank has a GPU of its own"))
            }
            _ => match self.across_hosts(offers) {
                Ok(reason) => Ok((Route::Nccl, reason)),
                Err(reason) => self.within_hosts(offers, reason),
            },
        }
    }

    /// The next choice, once NCCL has failed to start for `route`.
    pub fn fall_back(
        &self,
        route: Route,
        cause: String,
        offers: &Offers,
    ) -> Result<Choice, String> {
        // The network may be all that is wrong.
        if self.vendor == VendorChoice::Auto && route == Route::Nccl && !self.is_one_host() {
            return self.within_hosts(offers, Reason::fallback(cause));
        }
        self.give_up(cause)
    }

    /// Why `auto` lets NCCL cross hosts, or why not.
    fn across_hosts(&self, offers: &Offers) -> Result<Reason, Reason> {
        if !self.encrypts {
            self.check_all(offers).map_err(Reason::fallback)?;
            return Ok(Reason::expected("BURN_CCL_ENCRYPT is `off`"));
        }
        let with_advice = |text: &str| Reason {
            text: format!("{text}; {HOW_TO_GET_INFINIBAND}"),
            is_fallback: offers.iter().flatten().any(|offer| offer.has_rdma),
        };
        for rank in Rank::all(offers.len()) {
            let cause = match &offer_of(offers, rank).map_err(Reason::fallback)?.encryption {
                Encryption::On => continue,
                Encryption::Off(cause) => cause,
                Encryption::OtherKey => "NCCL has the key of another job",
            };
            let text = format!("data between hosts must be encrypted, and on {rank} {cause}");
            return Err(with_advice(&text));
        }
        self.check_all(offers).map_err(Reason::fallback)?;
        Ok(with_advice("it encrypts with TLS, and so uses only TCP between hosts"))
    }

    /// `reason` says why NCCL does no more than that.
    fn within_hosts(&self, offers: &Offers, reason: Reason) -> Result<Choice, String> {
        if let Err(cause) = self.shared_hosts().try_for_each(|host| check_together(offers, host)) {
            return self.give_up(cause);
        }
        Ok(match self.shared_hosts().next() {
            None => self.without_nccl(reason),
            Some(_) if self.is_one_host() => (Route::Nccl, reason),
            Some(_) => (Route::NcclWithinHosts, reason),
        })
    }

    fn give_up(&self, cause: String) -> Result<Choice, String> {
        match self.vendor {
            VendorChoice::Auto => Ok(self.without_nccl(Reason::fallback(cause))),
            _ => Err(cause),
        }
    }

    fn without_nccl(&self, reason: Reason) -> Choice {
        (if self.is_one_host() { Route::Ipc } else { Route::Staged }, reason)
    }

    /// Whether all ranks can be in one communicator.
    fn check_all(&self, offers: &Offers) -> Result<(), String> {
        check_together(offers, &Vec::from_iter(Rank::all(offers.len())))?;
        let confined = offers.iter().position(|it| it.as_ref().is_ok_and(|it| it.is_confined));
        match confined.filter(|_| !self.topology.is_one_machine()) {
            Some(rank) => Err(format!(
                "an earlier job of rank {rank}'s process has kept NCCL to loopback; give this \
                 job processes of its own"
            )),
            None => Ok(()),
        }
    }

    fn is_one_host(&self) -> bool {
        self.topology.hosts().len() == 1
    }

    /// Those with several ranks.
    fn shared_hosts(&self) -> impl Iterator<Item = &Vec<Rank>> {
        self.topology.hosts().iter().filter(|ranks| ranks.len() > 1)
    }
}

fn offer_of(offers: &Offers, rank: Rank) -> Result<&Offer, String> {
    offers[rank.index()].as_ref().map_err(|cause| format!("{rank} cannot use NCCL: {cause}"))
}

/// Whether `ranks` have NCCL, with the same key or none. NCCL would wait for one with another.
fn check_together(offers: &Offers, ranks: &[Rank]) -> Result<(), String> {
    let key = |rank| offer_of(offers, rank).map(|offer| discriminant(&offer.encryption));
    let first = ranks[0];
    for &rank in ranks {
        if key(first)? != key(rank)? {
            return Err(format!("NCCL's encryption differs between {first} and {rank}"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
