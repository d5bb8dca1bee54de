//! Sends and receives between two ranks.
//!
//! Messages from one rank to another arrive in the order in which they were sent. They do not
//! wait for collectives, nor for messages in the other direction or of other pairs.

use parking_lot::MutexGuard;

use super::endpoint::Endpoint;
use super::state::Traffic;
use crate::collective::Collective;
use crate::error::Result;
use crate::executor::{Buffers, Call, CallSpec, Cut, Executor, Run, RunOptions};
use crate::rank::Rank;
use crate::signature::Signature;
use crate::strategies::{Algorithm, Choice};
use crate::trace::Track;

/// Holds the queue to one peer, the queue from another, or both, for a series of messages.
pub(crate) struct Exchange<'a> {
    endpoint: &'a Endpoint,
    outbound: Option<Direction<'a>>,
    inbound: Option<Direction<'a>>,
}

struct Direction<'a> {
    peer: Rank,
    algorithm: Algorithm,
    executor: MutexGuard<'a, Executor>,
}

impl<'a> Exchange<'a> {
    pub fn open(endpoint: &'a Endpoint, to: Option<usize>, from: Option<usize>) -> Result<Self> {
        let to = to.map(|to| endpoint.check_rank("destination", to)).transpose()?;
        let from = from.map(|from| endpoint.check_rank("source", from)).transpose()?;
        let open = |peer, traffic, algorithm| {
            endpoint.enter(traffic).map(|executor| Direction { peer, algorithm, executor })
        };
        let outbound = to.map(|to| open(to, Traffic::To(to), Algorithm::Send(to))).transpose()?;
        let inbound = from.map(|from| open(from, Traffic::From(from), Algorithm::Receive(from)));
        Ok(Self { endpoint, outbound, inbound: inbound.transpose()? })
    }

    pub(super) fn endpoint(&self) -> &'a Endpoint {
        self.endpoint
    }

    /// The rank that this receives from, if any.
    pub(super) fn source(&self) -> Option<Rank> {
        self.inbound.as_ref().map(|inbound| inbound.peer)
    }

    /// Sends and receives at the same time. A direction that is not open is skipped.
    pub fn run(
        &mut self,
        sent: Option<(Signature, &[u8])>,
        received: Option<(Signature, &mut [u8])>,
    ) -> Result<()> {
        let Self { endpoint, outbound, inbound } = self;
        let send = outbound.as_mut().zip(sent).map(|(outbound, (signature, bytes))| {
            let spec = message(signature, endpoint.rank(), bytes.len());
            (outbound, spec.on(Buffers::apart(bytes, &mut [])))
        });
        let receive = inbound.as_mut().zip(received).map(|(inbound, (signature, bytes))| {
            let spec = message(signature, inbound.peer, bytes.len());
            (inbound, spec.on(Buffers::apart(&[], bytes)))
        });

        let context = endpoint.wait_context(None);
        let departure = || context.health.departure(send.as_ref()?.0.peer);
        if let Some(error) = context.failure().or_else(departure) {
            return Err(endpoint.fail_later_calls(error));
        }
        let mut calls = [send, receive];
        let runs =
            calls.each_mut().map(|it| it.as_mut().map(|(direction, call)| direction.start(call)));
        let outcome = match runs {
            [Some(send), Some(receive)] => {
                endpoint.complete(&mut [send, receive], &context, Track::Messages)
            }
            [Some(run), None] | [None, Some(run)] => {
                endpoint.complete(&mut [run], &context, Track::Messages)
            }
            [None, None] => Ok(()),
        };
        outcome.map_err(|error| endpoint.fail_later_calls(error))
    }
}

impl Direction<'_> {
    fn start<'a>(&'a mut self, call: &'a Call) -> Run<'a> {
        let choice = Some(Choice { algorithm: self.algorithm, tile: None });
        self.executor.start(call, RunOptions { choice, ..RunOptions::default() })
    }
}

fn message<'a>(signature: Signature, sender: Rank, bytes: usize) -> CallSpec<'a> {
    CallSpec {
        signature,
        collective: Collective::Broadcast(sender.as_root()),
        cut: Cut::Whole(bytes),
    }
}
