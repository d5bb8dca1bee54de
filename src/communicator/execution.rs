//! The one way from a call to the executor.

use super::lane::{self, Route};
use super::rails::{self, Rail};
use super::{Communicator, Member};
use crate::error::{CollectiveError, Result};
use crate::executor::{Call, Executor, Order, Run, Watch, complete};
use crate::strategies::Choice;
use crate::trace::{Event, Track};

/// Below this, waking the rails takes longer than they save. Measured on loopback.
const SMALLEST_STRIPED: usize = 512 << 10;

impl Communicator {
    /// Runs a collective call. Every collective comes through here.
    #[inline]
    pub(crate) fn execute(&self, call: &Call) -> Result<()> {
        self.execute_as(call, None)
    }

    /// With `choice`, if there is one, in place of the selector's.
    pub(super) fn execute_as(&self, call: &Call, choice: Option<Choice>) -> Result<()> {
        let (member, group) = (&*self.0, &*self.0.group);
        let mut executor = self.enter(&member.collectives)?;
        let (number, history) = member.recorder().record(call.signature);
        let (order, watch) =
            (Order { number, history, choice, stripe: None }, self.watch(Some(number)));
        let outcome = match watch.doom() {
            Some(error) => Err(error),
            None if group.topology.rails() == 1 && group.settings.catalog.plans.is_empty() => {
                member.complete(&mut [executor.start(call, order)], &watch, Track::Rail(0))
            }
            None => self.execute_in_full(&mut executor, call, order, &watch),
        };
        member.recorder().end(number);
        outcome.map_err(|error| member.fail(number, error))
    }

    /// For groups with rails or loaded plans.
    #[inline(never)]
    fn execute_in_full(
        &self,
        executor: &mut Executor,
        call: &Call,
        order: Order,
        watch: &Watch,
    ) -> Result<()> {
        let (member, group) = (&*self.0, &*self.0.group);
        if let Some(reason) =
            group.settings.catalog.objection(call.request()).filter(|_| call.signature.is_on_data())
        {
            return Err(CollectiveError::InvalidCall { rank: self.rank(), reason });
        }
        let needs_copy = call.buffers.is_in_place() && !executor.works_in_place(call, order);
        let copy = needs_copy.then(|| call.buffers.copy_of_input());
        let call = &Call { buffers: call.buffers.share(copy.as_deref()), ..*call };

        let count = group.topology.rails();
        if count == 1 || call.request().bytes < SMALLEST_STRIPED {
            return member.complete(&mut [executor.start(call, order)], watch, Track::Rail(0));
        }
        let mut started = member.rails.lock();
        for index in started.len() + 1..count {
            let rail =
                Rail::start(index, lane::executor(group, member.rank, Route::Collectives(index)));
            started.push(rail.map_err(|error| CollectiveError::system("start a thread", error))?);
        }
        rails::run(executor, &started, &|executor, rail| {
            let (call, order) = (
                Call { buffers: call.buffers.share(None), ..*call },
                Order { stripe: Some((rail, count)), ..order },
            );
            // The other rails may be waiting for a peer that has made another call.
            member
                .complete(&mut [executor.start(&call, order)], watch, Track::Rail(rail))
                .map_err(|error| member.fail(order.number, error))
        })
    }
}

impl Member {
    /// Completes `runs`, and counts them.
    #[inline(always)]
    pub(super) fn complete(&self, runs: &mut [Run], watch: &Watch, track: Track) -> Result<()> {
        let start = watch.is_timed.then(std::time::Instant::now);
        let outcome = complete(runs, watch);
        let bytes_sent = runs.iter().map(|run| run.bytes_sent).sum();
        self.meter.count(track, bytes_sent);
        if let Some(start) = start {
            let (call, run) = (watch.call.unwrap_or(0), &runs[0]);
            self.meter.record(Event {
                track,
                call,
                signature: run.envelope().signature,
                strategy: run.strategy().clone(),
                bytes: run.bytes,
                bytes_sent,
                start,
                duration: start.elapsed(),
                waited: run.waited,
            });
        }
        outcome
    }
}
