//! Ranks agree on a route. Where that is NCCL's they start it, and fall back together if one cannot.

use super::agreement::DeviceId;
use super::report::report;
use super::route::{Reason, Route, Situation};
use super::vendor::nccl::Nccl;
use super::vendor::{Vendor, take_turn};
use crate::error::{CollectiveError, Result};
use crate::executor::{Poller, WaitContext};
use crate::group::{Endpoint, values};
use crate::health::Notice;
use crate::rank::Rank;
use crate::signature::Signature;

pub struct Selection {
    pub route: Route,
    pub reason: Reason,
    /// Under [`Route::Nccl`], the group's communicator. Under [`Route::NcclWithinHosts`], that of this
    /// rank's host if it has several ranks, numbered by their places there.
    pub vendor: Option<Box<dyn Vendor>>,
}

/// Chooses and reports the route for `devices`, which has each rank's. Every rank must call this, with
/// its CUDA context current if it has one. It makes collective calls only if NCCL is a candidate.
pub fn select(
    endpoint: &Endpoint,
    signature: Signature,
    devices: &[DeviceId],
) -> Result<Selection> {
    let settings = &endpoint.group().settings;
    let situation = Situation {
        topology: endpoint.topology(),
        devices,
        vendor: settings.vendor,
        encrypts: settings.encrypts,
        has_chosen_strategy: settings.catalog.preferences != Default::default(),
    };
    let selection = match situation.choose_without_offers() {
        Some((route, reason)) => Selection { route, reason, vendor: None },
        None => {
            let (signature, nccl) = (signature.announcing_locations(), Nccl::load(endpoint));
            let gpu = devices[endpoint.rank().index()].uuid;
            Startup { endpoint, signature, gpu, nccl }.negotiate(&situation)?
        }
    };
    report(endpoint, selection.route, &selection.reason);
    Ok(selection)
}

/// One rank's part in starting NCCL.
struct Startup<'a> {
    endpoint: &'a Endpoint,
    signature: Signature,
    gpu: [u8; 16],
    nccl: Result<&'static Nccl, String>,
}

/// A rank's communicator if it has one, or why NCCL has failed. The group itself is still sound.
type Attempt = Result<Option<Box<dyn Vendor>>, String>;

impl Startup<'_> {
    fn negotiate(&self, situation: &Situation) -> Result<Selection> {
        let endpoint = self.endpoint;
        let offer = self.nccl.clone().map(|nccl| nccl.offer(endpoint));
        let offers = values::all_gather(endpoint, self.signature, &offer)?;
        let mut choice = situation.choose(&offers);
        loop {
            let (route, reason) = choice.map_err(|cause| {
                endpoint.fail(CollectiveError::library("use NCCL as BURN_CCL_VENDOR asks", cause))
            })?;
            let attempt = match route {
                Route::Nccl => self.start(&Vec::from_iter(Rank::all(endpoint.size())))?,
                Route::NcclWithinHosts => {
                    self.start(endpoint.topology().host_of(endpoint.rank()))?
                }
                Route::OneDevice | Route::Ipc | Route::Staged => Ok(None),
            };
            match attempt {
                Ok(vendor) => return Ok(Selection { route, reason, vendor }),
                Err(cause) => choice = situation.fall_back(route, cause, &offers),
            }
        }
    }

    /// Starts a communicator of `members`, while the other ranks start theirs. If one rank fails, all
    /// get its failure.
    fn start(&self, members: &[Rank]) -> Result<Attempt> {
        let Self { endpoint, signature, gpu, .. } = *self;
        let place = members.iter().position(|&rank| rank == endpoint.rank());
        let place = place.filter(|_| members.len() > 1);
        let id = match place {
            Some(0) => self.nccl.clone().and_then(Nccl::unique_id),
            _ => Ok(Vec::new()),
        };
        let ids = match all_or_first_failure(values::all_gather(endpoint, signature, &id)?) {
            Ok(ids) => ids,
            Err(cause) => return Ok(Err(cause)),
        };

        // Starting and aborting wait for the device, and so for any other group's kernel on it.
        let _turn = take_turn(endpoint, signature, gpu)?;
        let mut attempt = endpoint.execute_elsewhere(signature, |context| {
            let id = &ids[members[0].index()];
            let join = |place| self.nccl.clone()?.join(id, place, members.len());
            self.finish(context, place.map(join).transpose())
        })?;
        let outcome = attempt.as_ref().map(drop).map_err(Clone::clone);
        let verdict = values::all_gather(endpoint, signature, &outcome).map(all_or_first_failure);
        if let (Ok(Some(vendor)), Err(_) | Ok(Err(_))) = (&mut attempt, &verdict) {
            vendor.abort();
        }
        Ok(verdict?.and(attempt))
    }

    /// Waits until the communicator is ready, or some rank has failed. NCCL does not tell the others of
    /// that, and they would wait for ever, so the rank vetoes the call.
    fn finish(&self, context: WaitContext, attempt: Attempt) -> Result<Attempt> {
        let (health, call) = (context.health, self.endpoint.calls());
        let veto = |_: &String| health.publish(Notice::Veto { call });
        let mut vendor = match attempt.inspect_err(veto) {
            Ok(Some(vendor)) => vendor,
            settled => return Ok(settled),
        };
        let mut poller = Poller::new(context, self.signature);
        while !health.is_vetoed(call) {
            match vendor.is_ready().inspect_err(veto) {
                Ok(true) => break,
                Ok(false) => poller.pause(None)?,
                Err(cause) => return Ok(Err(cause)),
            }
        }
        Ok(Ok(Some(vendor)))
    }
}

fn all_or_first_failure<T>(outcomes: Vec<Result<T, String>>) -> Result<Vec<T>, String> {
    let blame = |(rank, outcome): (usize, Result<T, String>)| {
        outcome.map_err(|cause| format!("NCCL failed to start on rank {rank}: {cause}"))
    };
    outcomes.into_iter().enumerate().map(blame).collect()
}

#[cfg(all(test, target_os = "linux"))]
mod stand_in;
#[cfg(all(test, target_os = "linux"))]
mod tests;
