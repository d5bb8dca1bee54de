//! Sends and receives between two ranks.
//!
//! Messages from one rank to another arrive in the order in which they were sent. They do not
//! wait for collectives, nor for messages in the other direction or of other pairs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use smallvec::SmallVec;

use super::endpoint::Endpoint;
use super::state::Traffic;
use super::unclaimed::OwnedPart;
use crate::collective::Collective;
use crate::element::ReduceOperation;
use crate::error::{CollectiveError, Result};
use crate::executor::{
    Buffers, Call, CallSpec, Cut, Executor, Run, RunOptions, WaitContext, complete, complete_either,
};
use crate::health::{ThreadState, mismatch};
use crate::rank::Rank;
use crate::signature::{Purpose, Signature};
use crate::strategies::{Algorithm, Choice};
use crate::trace::{Event, Track};

/// A slice is one part. A tensor's description goes before its values.
pub(crate) type Part<'a> = (Signature, &'a [u8]);

/// The receiver of a message, which may learn from one part what the next is.
pub(crate) trait Recipient {
    /// Where the next part belongs, now that the last is there.
    fn next_part(&mut self) -> Result<Option<(Signature, &mut [u8])>>;
}

/// For a message of one part.
impl Recipient for Option<(Signature, &mut [u8])> {
    #[inline]
    fn next_part(&mut self) -> Result<Option<(Signature, &mut [u8])>> {
        Ok(self.take())
    }
}

/// The part that follows an offer of the values which have `signature`. It is one element, which its
/// recipient sets to [`WANTED`] if they must be sent after all, and which goes back to the sender.
#[cfg_attr(not(feature = "burn"), allow(dead_code))]
pub(crate) fn question(signature: Signature) -> Signature {
    signature.with_op(ReduceOperation::Max)
}

/// Above zero in every type.
#[cfg_attr(not(feature = "burn"), allow(dead_code))]
pub(crate) const WANTED: [u8; 8] = [0x3c; 8];

/// Sends a message whose `parts` offer its values, and then the [`question`]. If the receiver wants
/// them, `values` makes the last part, of `bytes`. Call this [in a message](Endpoint::in_message).
#[cfg(feature = "gpu")]
pub(crate) fn send_offer(
    endpoint: &Endpoint,
    (parts, to): (&[Part], Rank),
    (signature, bytes): (Signature, usize),
    values: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<()> {
    let mut executor = endpoint.enter(Traffic::To(to))?;
    let mut transfer = Transfer::start(endpoint, Some(to))?;
    let send = || {
        transfer.run((parts, Some((&mut executor, to))), (&mut None, None))?;
        let mut answer = vec![0; signature.data_type().map_or(1, |data_type| data_type.size())];
        let ask = spec(question(signature), endpoint.rank(), answer.len());
        let ask = ask.on(Buffers::in_place(&mut answer));
        transfer.finish(start(&mut executor, &ask, Algorithm::Ask(to)))?;
        if answer.iter().all(|&byte| byte == 0) {
            if let Some(event) = &mut transfer.event {
                (event.signature, event.bytes) = (signature, bytes);
            }
            return Ok(());
        }
        transfer.run((&[(signature, &values()?)], Some((&mut executor, to))), (&mut None, None))
    };
    let outcome = send();
    transfer.end(endpoint, outcome)
}

/// Sends and receives at the same time: neither direction ever waits for the other. A side without
/// its peer is ignored. Call this [in a message](Endpoint::in_message).
#[inline]
pub(crate) fn exchange(
    endpoint: &Endpoint,
    (parts, to): (&[Part], Option<usize>),
    (recipient, from): (&mut impl Recipient, Option<usize>),
) -> Result<()> {
    endpoint.check_process()?;
    let to = to.map(|to| endpoint.check_rank("destination", to)).transpose()?;
    let from = from.map(|from| endpoint.check_rank("source", from)).transpose()?;
    if let (Some(to), Some(from)) = (to, from) {
        let is_busy = |traffic| endpoint.queue(traffic).is_busy();
        if is_busy(Traffic::To(to)) || is_busy(Traffic::From(from)) {
            // An earlier call has one of the queues, and may end only after the other direction has
            // moved.
            let send = || exchange_on_this_thread(endpoint, (parts, Some(to)), (&mut None, None));
            return receive_beside(endpoint, send, (recipient, from));
        }
    }
    exchange_on_this_thread(endpoint, (parts, to), (recipient, from))
}

/// Receives while another thread runs `send`.
#[cold]
pub(crate) fn receive_beside(
    endpoint: &Endpoint,
    send: impl FnOnce() -> Result<()> + Send,
    (recipient, from): (&mut impl Recipient, Rank),
) -> Result<()> {
    let no_thread = |error| endpoint.fail(CollectiveError::system("start a thread", error));
    // As with a worker that has one job, the wait for it can then be part of a cycle.
    let jobs = Arc::new(AtomicUsize::new(1));
    let state = ThreadState::of_worker(jobs.clone());
    std::thread::scope(|scope| {
        let sender = std::thread::Builder::new().name("burn-ccl sender".into());
        let own_state = state.clone();
        let send = || {
            own_state.install();
            let sent = endpoint.in_message(send);
            jobs.store(0, Ordering::Release);
            sent
        };
        let sender = sender.spawn_scoped(scope, send).map_err(no_thread)?;
        let received = exchange_on_this_thread(endpoint, (&[], None), (recipient, Some(from)));
        let sent = state.block_on(|| sender.join());
        sent.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(received)
    })
}

fn exchange_on_this_thread(
    endpoint: &Endpoint,
    (parts, to): (&[Part], Option<Rank>),
    (recipient, from): (&mut impl Recipient, Option<Rank>),
) -> Result<()> {
    let mut outbound = to.map(|to| endpoint.enter(Traffic::To(to))).transpose()?;
    let mut inbound = from.map(|from| endpoint.enter(Traffic::From(from))).transpose()?;
    let mut transfer = Transfer::start(endpoint, to)?;
    if let Some(from) = from
        && let Some(message) = endpoint.unclaimed(from).take()
    {
        inbound = None;
        hand_over(endpoint, message, recipient, from)?;
    }

    let outcome = transfer.run(
        (parts, outbound.as_deref_mut().zip(to)),
        (recipient, inbound.as_deref_mut().zip(from)),
    );
    transfer.end(endpoint, outcome)
}

/// Runs `receive` once a message of `from` is there, and returns the message's ticket for [`put_back`]
/// too. `None` if it `is_cancelled` before that.
pub(crate) fn receive_unless_cancelled<T>(
    endpoint: &Endpoint,
    from: Rank,
    is_cancelled: &dyn Fn() -> bool,
    receive: impl FnOnce() -> Result<T>,
) -> Result<Option<(T, u64)>> {
    let (context, signature) = (endpoint.wait_context(None), Signature::new(Purpose::Message));
    let unclaimed = endpoint.unclaimed(from);
    endpoint
        .enter(Traffic::From(from))?
        .await_message(from, signature, &context, &|| is_cancelled() || unclaimed.has_any())
        .map_err(|error| endpoint.fail_later_calls(error))?;
    if is_cancelled() {
        return Ok(None);
    }
    unclaimed.forget_last_taken();
    Ok(Some((receive()?, unclaimed.last_ticket())))
}

/// Leaves a message that nobody has claimed to the next receive.
pub(crate) fn put_back(endpoint: &Endpoint, from: Rank, ticket: u64, message: Vec<OwnedPart>) {
    endpoint.unclaimed(from).put(ticket, message);
}

#[cold]
fn hand_over(
    endpoint: &Endpoint,
    message: Vec<OwnedPart>,
    recipient: &mut impl Recipient,
    from: Rank,
) -> Result<()> {
    let mut parts = message.into_iter();
    while let Some((expected, place)) = recipient.next_part()? {
        let (signature, bytes) =
            parts.next().unwrap_or((Signature::new(Purpose::Message), Vec::new()));
        if (signature, bytes.len()) != (expected, place.len()) {
            return Err(endpoint.fail(mismatch((endpoint.rank(), expected), (from, signature))));
        }
        place.copy_from_slice(&bytes);
    }
    Ok(())
}

/// The runs of one exchange, which count as one call.
struct Transfer<'a> {
    context: WaitContext<'a>,
    start: Option<Instant>,
    bytes_sent: u64,
    event: Option<Event>,
}

impl<'a> Transfer<'a> {
    #[inline]
    fn start(endpoint: &'a Endpoint, to: Option<Rank>) -> Result<Self> {
        let context = endpoint.wait_context(None);
        if let Some(error) = context.failure().or_else(|| context.health.departure(to?)) {
            return Err(endpoint.fail(error));
        }
        Ok(Self { context, start: context.is_timed.then(Instant::now), bytes_sent: 0, event: None })
    }

    #[inline]
    fn end(self, endpoint: &Endpoint, outcome: Result<()>) -> Result<()> {
        endpoint.meter().count(Track::Messages, self.bytes_sent);
        if let Some(event) = self.event {
            endpoint.meter().record(event);
        }
        outcome.map_err(|error| endpoint.fail(error))
    }

    fn run(
        &mut self,
        (parts, mut outbound): (&[Part], Option<(&mut Executor, Rank)>),
        (recipient, mut inbound): (&mut impl Recipient, Option<(&mut Executor, Rank)>),
    ) -> Result<()> {
        let own = self.context.rank;
        let mut calls = SmallVec::<_, 3>::new();
        for &(signature, bytes) in parts {
            calls.push(spec(signature, own, bytes.len()).on(Buffers::apart(bytes, &mut [])));
        }
        let mut calls = calls.iter();
        let mut send = start_send(&mut outbound, calls.next());

        while let Some((executor, from)) = &mut inbound
            && let Some((signature, bytes)) = recipient.next_part()?
        {
            let spec = spec(signature, *from, bytes.len());
            let is_question = signature.op().is_some();
            let (call, algorithm) = if is_question {
                (spec.on(Buffers::in_place(bytes)), Algorithm::Answer(*from))
            } else {
                (spec.on(Buffers::apart(&[], bytes)), Algorithm::Receive(*from))
            };
            let mut receive = start(executor, &call, algorithm);
            while let Some(run) = send.as_mut().filter(|_| !receive.is_finished()) {
                complete_either(run, &mut receive, &self.context)?;
                if run.is_finished() {
                    self.count(run);
                    drop(send);
                    send = start_send(&mut outbound, calls.next());
                }
            }
            self.finish(receive)?;
        }
        send.map(|run| self.finish(run)).transpose()?;
        while let Some(run) = start_send(&mut outbound, calls.next()) {
            self.finish(run)?;
        }
        Ok(())
    }

    #[inline]
    fn finish(&mut self, mut run: Run) -> Result<()> {
        let outcome = if run.is_finished() { Ok(()) } else { complete(&mut run, &self.context) };
        self.count(&run);
        outcome
    }

    #[inline]
    fn count(&mut self, run: &Run) {
        self.bytes_sent += run.bytes_sent;
        if let Some(start) = self.start {
            let mut event = run.event(Track::Messages, 0, start);
            event.waited += self.event.as_ref().map_or_default(|earlier| earlier.waited);
            self.event = Some(Event { bytes_sent: self.bytes_sent, ..event });
        }
    }
}

#[inline]
fn start_send<'a>(
    outbound: &'a mut Option<(&mut Executor, Rank)>,
    call: Option<&'a Call>,
) -> Option<Run<'a>> {
    let (executor, to) = outbound.as_mut()?;
    Some(start(executor, call?, Algorithm::Send(*to)))
}

#[inline]
fn start<'a>(executor: &'a mut Executor, call: &'a Call, algorithm: Algorithm) -> Run<'a> {
    let choice = Some(Choice { algorithm, tile: None });
    executor.start(call, RunOptions { choice, ..RunOptions::default() })
}

fn spec<'a>(signature: Signature, sender: Rank, bytes: usize) -> CallSpec<'a> {
    CallSpec {
        signature,
        collective: Collective::Broadcast(sender.as_root()),
        cut: Cut::Whole(bytes),
    }
}
