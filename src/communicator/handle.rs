//! Non-blocking calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use parking_lot::Mutex;

use super::Communicator;
use crate::device::on_callers_stream;
use crate::error::{CollectiveError, Result};
use crate::executor::Job;
use crate::group::{Endpoint, Traffic};

/// The result of a call that runs in the background: [`wait`](Self::wait) for it,
/// [`test`](Self::test) it, or `.await` it on any runtime.
///
/// Dropping a handle discards the result. The call goes on, since other ranks count on it.
#[must_use = "the call's result, and any error, is in its handle"]
pub struct Handle<T> {
    result: Receiver<Result<T>>,
    waker: Arc<Mutex<Option<Waker>>>,
    /// Whether a wait can spin without taking the core from a background thread.
    may_spin: bool,
    /// Alive for as long as the call is pending.
    endpoint: Weak<Endpoint>,
}

impl<T> Handle<T> {
    /// Blocks until the call has ended.
    pub fn wait(self) -> Result<T> {
        self.check_process()?;
        // `recv` spins for some microseconds before it sleeps.
        if !self.may_spin {
            *self.waker.lock() = Some(Arc::new(Unparker(thread::current())).into());
            loop {
                match self.result.try_recv() {
                    Ok(result) => return result,
                    Err(TryRecvError::Empty) => thread::park(),
                    Err(TryRecvError::Disconnected) => break,
                }
            }
        }
        self.result.recv().expect("the result has not been taken by `.await`")
    }

    /// Whether the call has ended, so that [`wait`](Self::wait) returns at once.
    pub fn test(&self) -> bool {
        !self.result.is_empty() || self.check_process().is_err()
    }

    /// A forked child lacks the thread that would end the call.
    fn check_process(&self) -> Result<()> {
        self.endpoint.upgrade().map_or(Ok(()), |endpoint| endpoint.check_process())
    }
}

impl<T> Future for Handle<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.check_process()?;
        // The waker comes first, so that a result that arrives meanwhile finds it.
        *self.waker.lock() = Some(context.waker().clone());
        self.result.try_recv().map_or(Poll::Pending, Poll::Ready)
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The other end of a [`Handle`].
struct Promise<T> {
    result: Sender<Result<T>>,
    waker: Arc<Mutex<Option<Waker>>>,
}

impl<T> Promise<T> {
    fn new(endpoint: &Arc<Endpoint>) -> (Self, Handle<T>) {
        let (may_spin, endpoint) = (endpoint.group().has_spare_cores, Arc::downgrade(endpoint));
        let ((sender, result), waker) = (crossbeam_channel::bounded(1), Arc::default());
        (
            Self { result: sender, waker: Arc::clone(&waker) },
            Handle { result, waker, may_spin, endpoint },
        )
    }

    fn fulfil(self, result: Result<T>) {
        let _ = self.result.send(result);
        // Before the wake-up, or a wait after `.await` could find the channel empty and still open.
        drop(self.result);
        let waker = self.waker.lock().take();
        waker.into_iter().for_each(Waker::wake);
    }
}

/// Runs `calls` on the worker of the queue for `traffic`.
pub fn start<T: Send + 'static>(
    comm: &Communicator,
    traffic: Result<Traffic>,
    calls: impl FnOnce(&Communicator) -> Result<T> + Send + 'static,
) -> Handle<T> {
    let (endpoint, clone) = (&comm.endpoint, comm.clone());
    endpoint.note_use();
    let work = on_callers_stream(move || {
        let result = catch_unwind(AssertUnwindSafe(|| calls(&clone)));
        result.unwrap_or_else(|_| Err(clone.endpoint.fail_by_panic()))
    });
    let (promise, handle) = Promise::new(endpoint);
    let job: Job = Box::new(move || {
        let result = work();
        Box::new(move || promise.fulfil(result))
    });
    let no_thread =
        |error| endpoint.fail_later_calls(CollectiveError::system("start a thread", error));
    let submit = |traffic| endpoint.queue(traffic).submit(job).map_err(no_thread);
    match endpoint.check_process().and(traffic).and_then(submit) {
        Ok(()) => handle,
        Err(error) => {
            let (promise, handle) = Promise::new(endpoint);
            promise.fulfil(Err(error));
            handle
        }
    }
}

pub fn start_send<T: Send + 'static>(
    comm: &Communicator,
    to: usize,
    send: impl FnOnce(&Communicator) -> Result<T> + Send + 'static,
) -> Handle<T> {
    start(comm, comm.endpoint.check_rank("destination", to).map(Traffic::To), send)
}

pub fn start_receive<T: Send + 'static>(
    comm: &Communicator,
    from: usize,
    receive: impl FnOnce(&Communicator) -> Result<T> + Send + 'static,
) -> Handle<T> {
    start(comm, comm.endpoint.check_rank("source", from).map(Traffic::From), receive)
}
