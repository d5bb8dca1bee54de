//! Non-blocking calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::{Condvar, Mutex};

use super::Communicator;
use super::lane::Lane;
use crate::error::{CollectiveError, Result};

/// The result of a call that runs in the background: [`wait`](Self::wait) for it,
/// [`test`](Self::test) it, or `.await` it on any runtime.
///
/// Dropping a handle discards the result. The call goes on, since other ranks count on it.
#[must_use = "the call's result, and any error, is in its handle"]
pub struct Handle<T>(Arc<Slot<T>>);

struct Slot<T> {
    state: Mutex<(Option<Result<T>>, Option<Waker>)>,
    filled: Condvar,
}

impl<T> Slot<T> {
    fn fill(&self, result: Result<T>) {
        let (_, waker) = std::mem::replace(&mut *self.state.lock(), (Some(result), None));
        self.filled.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Handle<T> {
    /// Blocks until the call has ended.
    pub fn wait(self) -> Result<T> {
        let mut state = self.0.state.lock();
        self.0.filled.wait_while(&mut state, |(result, _)| result.is_none());
        state.0.take().expect("the wait has ended")
    }

    /// Whether the call has ended, so that [`wait`](Self::wait) returns at once.
    pub fn test(&self) -> bool {
        self.0.state.lock().0.is_some()
    }
}

impl<T> Future for Handle<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let (result, waker) = &mut *self.0.state.lock();
        *waker = Some(context.waker().clone());
        result.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Communicator {
    /// Runs `calls` on this rank's background thread, and returns at once. This is the
    /// non-blocking form of every collective, and lets one thread drive several ranks.
    ///
    /// Collectives take effect in the order in which they were started or called. `calls` owns
    /// its buffers, since a borrow could end while peers still use them.
    ///
    /// ```
    /// use burn_ccl::{Communicator, ReduceOperation::Sum};
    ///
    /// let ranks = Communicator::threads(2)?;
    /// let handles: Vec<_> = ranks.iter().map(|comm| {
    ///     let mut values = vec![1.0_f32; 4];
    ///     comm.start(move |comm| comm.all_reduce(&mut values, Sum).map(|()| values))
    /// }).collect();
    /// for handle in handles {
    ///     assert_eq!(handle.wait()?, [2.0; 4]);
    /// }
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    pub fn start<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        self.start_on(Ok(&self.0.collectives), calls)
    }

    pub(super) fn start_on<T: Send + 'static>(
        &self,
        lane: Result<&Lane>,
        calls: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Handle<T> {
        super::lifeline::note_use(&self.0);
        let slot = Arc::new(Slot { state: Mutex::new((None, None)), filled: Condvar::new() });
        // On the caller's GPU stream, the calls follow the work that makes their tensors.
        #[cfg(feature = "burn")]
        let calls = {
            let stream = cubecl_environment::stream::StreamId::current();
            move |comm: &Self| stream.executes(|| calls(comm))
        };
        let (comm, outlet) = (self.clone(), slot.clone());
        let job = Box::new(move || -> Box<dyn FnOnce()> {
            let result = catch_unwind(AssertUnwindSafe(|| calls(&comm)));
            let result = result.unwrap_or_else(|_| Err(comm.0.panicked()));
            Box::new(move || outlet.fill(result))
        });
        let no_thread = |error| self.0.abort(CollectiveError::system("start a thread", error));
        if let Err(error) = lane.and_then(|lane| lane.submit(job).map_err(no_thread)) {
            slot.fill(Err(error));
        }
        Handle(slot)
    }
}
