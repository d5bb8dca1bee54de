//! Which threads could make a rank's next call, and what they are doing.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Acquire};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::census::{self, Tid};
use crate::error::CollectiveError;
use crate::rank::Rank;

thread_local!(static CURRENT: OnceCell<Arc<ThreadState>> = const { OnceCell::new() });

static KNOWN: Mutex<Vec<Weak<ThreadState>>> = Mutex::new(Vec::new());

/// Lives as long as its thread, or a little longer.
#[derive(Default)]
pub(crate) struct ThreadState {
    /// Set for a thread of the user's.
    pub(super) tid: Option<Tid>,
    /// Set for the worker of a queue: how many jobs it has.
    jobs: Option<Arc<AtomicUsize>>,
    /// The worker for whose result it is blocked.
    awaits: Mutex<Option<Arc<ThreadState>>>,
}

impl ThreadState {
    pub fn of_worker(jobs: Arc<AtomicUsize>) -> Arc<Self> {
        Arc::new(Self { jobs: Some(jobs), ..Self::default() })
    }

    /// A worker calls this first.
    pub fn install(self: Arc<Self>) {
        let _ = CURRENT.with(|current| current.set(self));
    }

    pub fn current() -> Arc<Self> {
        let of_user = || {
            let state = Arc::new(Self { tid: census::own_tid(), ..Self::default() });
            let mut known = KNOWN.lock();
            if known.len() == known.capacity() {
                known.retain(|thread| thread.strong_count() > 0);
            }
            known.push(Arc::downgrade(&state));
            state
        };
        CURRENT.try_with(|current| current.get_or_init(of_user).clone()).unwrap_or_default()
    }

    /// The user's threads that have used a rank of any job.
    pub(super) fn known_tids() -> BTreeSet<Tid> {
        KNOWN.lock().iter().filter_map(|thread| thread.upgrade()?.tid).collect()
    }

    /// Runs `block`, which returns only once this worker has got on.
    pub fn block_on<T>(self: &Arc<Self>, block: impl FnOnce() -> T) -> T {
        let waiter = Self::current();
        *waiter.awaits.lock() = Some(self.clone());
        let result = block();
        *waiter.awaits.lock() = None;
        result
    }

    fn is_idle(&self) -> bool {
        self.jobs.as_ref().is_some_and(|jobs| jobs.load(Acquire) == 0)
    }

    /// The thread on which this one's progress depends: itself, unless it awaits a worker.
    pub(super) fn delegate(self: Arc<Self>) -> Arc<Self> {
        const DEEPEST: usize = 16;
        let chain = std::iter::successors(Some(self), |thread| thread.awaits.lock().clone());
        chain.take(DEEPEST).last().expect("the chain begins with this thread")
    }
}

/// The threads that have used one rank.
pub(crate) struct Users {
    pub(super) group: u64,
    pub(super) rank: Rank,
    threads: Mutex<Vec<Weak<ThreadState>>>,
    /// Has a strong reference for each handle on the rank.
    handles: Weak<dyn Send + Sync>,
    /// The newest thread when the rank was made.
    pub(super) newest_tid: Option<Tid>,
    /// The thread that made it, if it made no other ranks of the group.
    pub(super) maker: Option<Tid>,
    pub(super) fail_group: Box<dyn Fn(CollectiveError) + Send + Sync>,
    /// How many of the handles belong to calls in the background.
    pub background_handles: AtomicUsize,
    /// Set once the rank has asked for a new group.
    pub has_moved_on: AtomicBool,
}

impl Users {
    pub fn new(
        (group, rank): (u64, Rank),
        is_only_rank: bool,
        handles: Weak<dyn Send + Sync>,
        fail_group: impl Fn(CollectiveError) + Send + Sync + 'static,
    ) -> Self {
        let (threads, background_handles, has_moved_on) = Default::default();
        let maker = census::own_tid().filter(|_| is_only_rank);
        let (newest_tid, fail_group) = (census::newest_tid(), Box::new(fail_group));
        Self {
            group,
            rank,
            threads,
            handles,
            newest_tid,
            maker,
            fail_group,
            background_handles,
            has_moved_on,
        }
    }

    pub fn add_current_thread(&self) {
        let mut threads = self.threads.lock();
        threads.retain(|thread| thread.strong_count() > 0);
        threads.push(Arc::downgrade(&ThreadState::current()));
    }

    /// Those that are alive and have something to do.
    pub(super) fn active(&self) -> Vec<Arc<ThreadState>> {
        let threads = self.threads.lock();
        threads.iter().filter_map(Weak::upgrade).filter(|thread| !thread.is_idle()).collect()
    }

    /// Whether the rank can make no call before this thread gets on.
    pub fn depends_on_current_thread(&self) -> bool {
        let current = ThreadState::current();
        self.active().into_iter().any(|thread| Arc::ptr_eq(&thread.delegate(), &current))
    }

    /// If so, a thread that has yet to use the rank may hold one.
    pub(super) fn has_clones(&self) -> bool {
        self.handles.strong_count() > 1 + self.background_handles.load(Acquire)
    }
}
