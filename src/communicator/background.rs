//! Starts non-blocking calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use super::handle::{Canceller, Handle, Promise};
use super::{Communicator, communicator_of};
use crate::device::on_callers_stream;
use crate::error::{CollectiveError, Result};
use crate::executor::Job;
use crate::group::{Endpoint, OwnedPart, Traffic, messages};
use crate::rank::Rank;

/// Runs `calls` on the worker of the queue for `traffic`.
pub fn start<T: Send + 'static>(
    comm: &Communicator,
    traffic: Result<Traffic>,
    calls: impl FnOnce(&Communicator) -> Result<T> + Send + 'static,
) -> Handle<T> {
    let (endpoint, clone) = (&comm.endpoint, BackgroundHandle::new(comm));
    endpoint.note_use();
    let work = on_callers_stream(move || {
        let BackgroundHandle(comm) = &clone;
        comm.endpoint.note_use();
        let result = catch_unwind(AssertUnwindSafe(|| calls(comm)));
        result.unwrap_or_else(|_| Err(comm.endpoint.fail_by_panic()))
    });
    let (promise, mut handle) = Promise::new(endpoint);
    let job: Job = Box::new(move || {
        let result = work();
        Box::new(move || promise.fulfil(result))
    });
    let no_thread =
        |error| endpoint.fail_later_calls(CollectiveError::system("start a thread", error));
    let submit = |traffic| endpoint.queue(traffic).submit(job).map_err(no_thread);
    match endpoint.check_process().and(traffic).and_then(submit) {
        Ok(worker) => {
            handle.worker = Some(worker);
            handle
        }
        Err(error) => {
            let (promise, handle) = Promise::new(endpoint);
            promise.fulfil(Err(error));
            handle
        }
    }
}

/// A clone that is known to be with a worker, and so with no thread of the user's.
struct BackgroundHandle(Communicator);

impl BackgroundHandle {
    fn new(comm: &Communicator) -> Self {
        let clone = comm.clone();
        comm.endpoint.users().background_handles.fetch_add(1, Release);
        Self(clone)
    }
}

impl Drop for BackgroundHandle {
    fn drop(&mut self) {
        self.0.endpoint.users().background_handles.fetch_sub(1, Release);
    }
}

pub fn start_send<T: Send + 'static>(
    comm: &Communicator,
    to: usize,
    send: impl FnOnce(&Communicator) -> Result<T> + Send + 'static,
) -> Handle<T> {
    let to = comm.endpoint.in_message(|| comm.endpoint.check_rank("destination", to));
    start(comm, to.map(Traffic::To), send)
}

/// `message_of` turns the result back into the message, in case the handle is dropped.
pub fn start_receive<T: Send + 'static>(
    comm: &Communicator,
    from: usize,
    receive: impl FnOnce(&Communicator) -> Result<T> + Send + 'static,
    message_of: impl Fn(T, &Communicator) -> Result<Vec<OwnedPart>> + Send + Sync + 'static,
) -> Handle<T> {
    let from = match comm.endpoint.in_message(|| comm.endpoint.check_rank("source", from)) {
        Ok(from) => from,
        Err(error) => return start(comm, Err(error), receive),
    };
    let (endpoint, (ticket, is_decided)) = (Arc::downgrade(&comm.endpoint), Default::default());
    let claim = Arc::new(Claim { endpoint, from, ticket, is_decided, message_of });
    let canceller = claim.clone();
    let mut handle = start(comm, Ok(Traffic::From(from)), move |comm| {
        let is_cancelled = || claim.is_decided.load(Acquire);
        // Nobody gets to see this.
        let cancelled =
            || CollectiveError::InvalidCall { rank: comm.rank(), reason: "cancelled".into() };
        let received =
            messages::receive_unless_cancelled(&comm.endpoint, from, &is_cancelled, || {
                receive(comm)
            });
        let (result, ticket) = received?.ok_or_else(cancelled)?;
        claim.ticket.store(ticket, Relaxed);
        if claim.is_decided.swap(true, AcqRel) {
            claim.take_back(result);
            return Err(cancelled());
        }
        Ok(result)
    });
    handle.canceller = Some(canceller);
    handle
}

/// Settles whether a message goes to its handle or to the next receive.
struct Claim<F> {
    endpoint: Weak<Endpoint>,
    from: Rank,
    ticket: AtomicU64,
    /// Set by whichever comes first: the end of the receive, or the drop of its handle.
    is_decided: AtomicBool,
    message_of: F,
}

impl<T: Send, F> Canceller<T> for Claim<F>
where
    F: Fn(T, &Communicator) -> Result<Vec<OwnedPart>> + Send + Sync,
{
    fn cancel(&self) -> bool {
        !self.is_decided.swap(true, AcqRel)
    }

    fn take_back(&self, result: T) {
        if std::thread::panicking() {
            // Dropping a communicator here would fail the rank, though the panic may be caught.
            return std::thread::scope(|scope| drop(scope.spawn(|| self.take_back(result)).join()));
        }
        let Some(comm) = self.endpoint.upgrade().map(communicator_of) else { return };
        // An error has failed the group, so the next receive gets that.
        if let Ok(message) = comm.endpoint.in_message(|| (self.message_of)(result, &comm)) {
            messages::put_back(&comm.endpoint, self.from, self.ticket.load(Relaxed), message);
        }
    }
}
