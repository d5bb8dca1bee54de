//! The result of a non-blocking call.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use crossbeam_channel::{Receiver, Sender, TryRecvError};
use parking_lot::Mutex;

use crate::error::Result;
use crate::group::Endpoint;
use crate::health::ThreadState;

/// The result of a call that runs in the background: [`wait`](Self::wait) for it,
/// [`test`](Self::test) it, or `.await` it on any runtime.
///
/// Dropping a handle discards the result. The call goes on, since other ranks count on it. A receive
/// is cancelled instead, and its message goes to the next receive.
#[must_use = "the call's result, and any error, is in its handle"]
pub struct Handle<T> {
    result: Receiver<Result<T>>,
    waker: Arc<Mutex<Option<Waker>>>,
    /// Whether a wait can spin without taking the core from a background thread.
    may_spin: bool,
    /// Alive for as long as the call is pending.
    endpoint: Weak<Endpoint>,
    /// The thread that runs the call.
    pub(super) worker: Option<Arc<ThreadState>>,
    pub(super) canceller: Option<Arc<dyn Canceller<T>>>,
}

/// Deals with a call whose handle is dropped.
pub(super) trait Canceller<T>: Send + Sync {
    /// Returns whether that is in time. Otherwise the result has been made, and is on its way.
    fn cancel(&self) -> bool;

    fn take_back(&self, result: T);
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if let Some(canceller) = &self.canceller
            && self.check_process().is_ok()
            && !canceller.cancel()
            && let Ok(Ok(result)) = self.result.recv()
        {
            canceller.take_back(result);
        }
    }
}

impl<T> Handle<T> {
    /// Blocks until the call has ended.
    pub fn wait(self) -> Result<T> {
        self.check_process()?;
        match &self.worker {
            Some(worker) => worker.block_on(|| self.receive()),
            None => self.receive(),
        }
    }

    fn receive(&self) -> Result<T> {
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
pub(super) struct Promise<T> {
    result: Sender<Result<T>>,
    waker: Arc<Mutex<Option<Waker>>>,
}

impl<T> Promise<T> {
    pub fn new(endpoint: &Arc<Endpoint>) -> (Self, Handle<T>) {
        let (may_spin, endpoint) = (endpoint.group().has_spare_cores, Arc::downgrade(endpoint));
        let ((sender, result), waker) = (crossbeam_channel::bounded(1), Arc::default());
        (
            Self { result: sender, waker: Arc::clone(&waker) },
            Handle { result, waker, may_spin, endpoint, worker: None, canceller: None },
        )
    }

    pub fn fulfil(self, result: Result<T>) {
        let _ = self.result.send(result);
        // Before the wake-up, or a wait after `.await` could find the channel empty and still open.
        drop(self.result);
        let waker = self.waker.lock().take();
        waker.into_iter().for_each(Waker::wake);
    }
}
