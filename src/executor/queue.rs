//! Calls that run in order on one executor: a rank's collectives, or its messages to or from one
//! peer.
//!
//! Blocking calls run on the caller's thread. Non-blocking ones run on the queue's worker, which
//! starts with the first of them.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use crossbeam_channel::Sender;
use parking_lot::{Mutex, MutexGuard};

use super::Executor;
use crate::health::ThreadState;

/// Does the work, and returns a closure that delivers the result. That runs once the job no longer
/// counts as pending, so whoever gets the result finds the queue idle.
pub(crate) type Job = Box<dyn FnOnce() -> Box<dyn FnOnce()> + Send>;

pub(crate) struct WorkQueue {
    executor: Mutex<Executor>,
    /// The jobs that have been submitted and have yet to end.
    pending: Arc<AtomicUsize>,
    worker: OnceLock<Worker>,
}

struct Worker {
    jobs: Sender<Job>,
    thread: ThreadId,
    state: Arc<ThreadState>,
}

impl Worker {
    fn is_this_thread(&self) -> bool {
        self.thread == thread::current().id()
    }
}

impl WorkQueue {
    pub fn new(executor: Executor) -> Self {
        Self { executor: Mutex::new(executor), pending: Arc::default(), worker: OnceLock::new() }
    }

    /// The executor, once the calls that were started before have ended.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Executor> {
        self.flush();
        self.executor.lock()
    }

    /// Waits for the jobs that have been submitted so far, unless this is one of them.
    #[inline]
    pub fn flush(&self) {
        if self.pending.load(Ordering::Acquire) > 0 {
            self.wait_for_worker();
        }
    }

    #[inline(never)]
    fn wait_for_worker(&self) {
        let Some(worker) = self.worker.get().filter(|worker| !worker.is_this_thread()) else {
            return;
        };
        let (done, is_done) = crossbeam_channel::bounded(1);
        // The worker is running already, so this cannot fail.
        let _ = self.submit(Box::new(move || Box::new(move || _ = done.send(()))));
        let _ = worker.state.block_on(|| is_done.recv());
    }

    /// Whether [`lock`](Self::lock) would have to wait.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.pending.load(Ordering::Acquire) > 0 || self.executor.is_locked()
    }

    /// Returns the thread that runs the job.
    pub fn submit(&self, job: Job) -> io::Result<Arc<ThreadState>> {
        let worker = match self.worker.get() {
            Some(worker) => worker,
            // If two threads get here at once, one's worker ends again, having had no job.
            None => {
                let started = self.start_worker()?;
                self.worker.get_or_init(|| started)
            }
        };
        if worker.is_this_thread() {
            // A job that starts another may wait for it, so that one must not queue up behind it.
            job()();
        } else {
            self.pending.fetch_add(1, Ordering::Release);
            worker.jobs.send(job).expect("the worker lives as long as its queue");
        }
        Ok(worker.state.clone())
    }

    fn start_worker(&self) -> io::Result<Worker> {
        let (jobs, queue) = crossbeam_channel::unbounded::<Job>();
        let (pending, state) = (self.pending.clone(), ThreadState::of_worker(self.pending.clone()));
        let own_state = state.clone();
        let handle = thread::Builder::new().name("burn-ccl worker".into()).spawn(move || {
            own_state.install();
            for job in queue {
                let deliver = job();
                pending.fetch_sub(1, Ordering::Release);
                deliver();
            }
        })?;
        Ok(Worker { jobs, thread: handle.thread().id(), state })
    }
}
