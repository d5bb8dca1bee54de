//! Sends and receives between two ranks.
//!
//! Messages from one rank to another arrive in the order in which they were sent. They do not
//! wait for collectives, nor for messages in the other direction or of other pairs.

use std::ops::{Deref, DerefMut};

use super::buffer::with_bytes;
use super::lane::{Lane, Route, Turn};
use super::{Communicator, Handle};
use crate::element::{DataType, Element};
use crate::error::Result;
use crate::executor::{Buffers, Call, Cut, Order};
use crate::rank::Rank;
use crate::signature::{Collective, Signature};
use crate::strategies::Pattern;
use crate::trace::Track;

/// The sole use of the way to one peer, the way from another, or both.
pub(crate) struct Exchange<'a> {
    pub(super) comm: &'a Communicator,
    outbound: Option<(Rank, Turn<'a>)>,
    inbound: Option<(Rank, Turn<'a>)>,
}

impl Exchange<'_> {
    /// The rank that this receives from, if any.
    pub(super) fn source(&self) -> Option<usize> {
        self.inbound.as_ref().map(|(from, _)| from.index())
    }

    /// Sends and receives at the same time. A direction that is not open is skipped.
    pub fn run(
        &mut self,
        sent: Option<(Signature, &[u8])>,
        received: Option<(Signature, &mut [u8])>,
    ) -> Result<()> {
        let call = |signature, pattern, bytes, buffers| Call {
            signature,
            pattern,
            cut: Cut::Whole(bytes),
            buffers,
        };
        let to = self.outbound.as_ref().map(|lane| lane.0).filter(|_| sent.is_some());
        let send = to.zip(sent).map(|(to, (signature, bytes))| {
            call(signature, Pattern::Send(to), bytes.len(), Buffers::apart(bytes, &mut []))
        });
        let receive =
            self.inbound.as_ref().zip(received).map(|(&(from, _), (signature, bytes))| {
                call(signature, Pattern::Receive(from), bytes.len(), Buffers::apart(&[], bytes))
            });
        let watch = self.comm.watch(None);
        let departure = || watch.health.departure(to?);
        let outcome = watch.doom().or_else(departure).map_or(Ok(()), Err).and_then(|()| {
            let (lanes, member) =
                ([(&mut self.outbound, &send), (&mut self.inbound, &receive)], &self.comm.0);
            match lanes
                .map(|(lane, call)| Some(lane.as_mut()?.1.start(call.as_ref()?, Order::default())))
            {
                [Some(send), Some(receive)] => {
                    member.complete(&mut [send, receive], &watch, Track::Messages)
                }
                [Some(run), None] | [None, Some(run)] => {
                    member.complete(&mut [run], &watch, Track::Messages)
                }
                [None, None] => Ok(()),
            }
        });
        outcome.map_err(|error| self.comm.0.abort(error))
    }
}

impl Communicator {
    /// Sends `values` to rank `to`. A large message may wait until that rank receives it, so two
    /// ranks that swap data use [`send_receive_slice`](Self::send_receive_slice).
    pub fn send_slice<T: Element>(&self, values: &[T], to: usize) -> Result<()> {
        self.swap_slices::<T, T>(values, Some(to), &mut [], None)
    }

    /// Receives the next message of rank `from`, which must have this type and length.
    pub fn receive_slice<T: Element>(&self, values: &mut [T], from: usize) -> Result<()> {
        self.swap_slices::<T, T>(&[], None, values, Some(from))
    }

    /// Sends and receives at the same time, so that no order of ranks can deadlock.
    pub fn send_receive_slice<S: Element, R: Element>(
        &self,
        sent: &[S],
        to: usize,
        received: &mut [R],
        from: usize,
    ) -> Result<()> {
        self.swap_slices(sent, Some(to), received, Some(from))
    }

    /// Starts [`send_slice`](Self::send_slice) in the background. The handle gives `values` back.
    pub fn start_send_slice<T: Element, B>(&self, values: B, to: usize) -> Handle<B>
    where
        B: Deref<Target = [T]> + Send + 'static,
    {
        self.start_to(to, move |comm| comm.send_slice(&values, to).map(|()| values))
    }

    /// Starts [`receive_slice`](Self::receive_slice) in the background. The handle gives `values`
    /// back, filled.
    pub fn start_receive_slice<T: Element, B>(&self, mut values: B, from: usize) -> Handle<B>
    where
        B: DerefMut<Target = [T]> + Send + 'static,
    {
        self.start_from(from, move |comm| comm.receive_slice(&mut values, from).map(|()| values))
    }

    pub(crate) fn start_to<T: Send + 'static>(
        &self,
        to: usize,
        send: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        self.start_on(self.named("destination", to).map(|to| self.lane(Route::To(to))), send)
    }

    pub(crate) fn start_from<T: Send + 'static>(
        &self,
        from: usize,
        receive: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        self.start_on(self.named("source", from).map(|from| self.lane(Route::From(from))), receive)
    }

    fn swap_slices<S: Element, R: Element>(
        &self,
        sent: &[S],
        to: Option<usize>,
        received: &mut [R],
        from: Option<usize>,
    ) -> Result<()> {
        let signature =
            |data_type, length| Signature::new(Collective::Message).on(data_type, &[length]);
        let sent = (signature(DataType::of::<S>(), sent.len()), bytemuck::cast_slice(sent));
        let expected = signature(DataType::of::<R>(), received.len());
        with_bytes(received, |bytes| {
            self.exchange(to, from)?.run(Some(sent), Some((expected, bytes)))
        })
    }

    pub(crate) fn exchange(&self, to: Option<usize>, from: Option<usize>) -> Result<Exchange<'_>> {
        let open = |peer: Option<usize>, role, route: fn(Rank) -> Route| {
            let peer = peer.map(|peer| self.named(role, peer)).transpose()?;
            peer.map(|peer| Ok((peer, self.enter(self.lane(route(peer)))?))).transpose()
        };
        Ok(Exchange {
            comm: self,
            outbound: open(to, "destination", Route::To)?,
            inbound: open(from, "source", Route::From)?,
        })
    }

    fn lane(&self, route: Route) -> &Lane {
        let index = match route {
            Route::Collectives(_) => return &self.0.collectives,
            Route::To(peer) => peer.index(),
            Route::From(peer) => self.size() + peer.index(),
        };
        self.0.messages[index]
            .get_or_init(|| Box::new(Lane::new(&self.0.group, self.0.rank, route)))
    }
}
