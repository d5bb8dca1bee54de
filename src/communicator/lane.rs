//! A queue of calls that run in order: a rank's collectives, or its messages to or from one peer.
//!
//! Blocking calls run on the caller's thread. Non-blocking ones run on the lane's worker, which
//! starts with the first of them.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, ThreadId};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::group::Group;
use crate::executor::{Executor, Links};
use crate::global::TcpLink;
use crate::link::Queue;
use crate::local::LocalLink;
use crate::rank::Rank;

#[derive(Clone, Copy)]
pub enum Route {
    /// With the number of the rail.
    Collectives(usize),
    To(Rank),
    From(Rank),
}

pub type Turn<'a> = MutexGuard<'a, Executor>;

/// Does the work, and returns how to announce the result.
pub type Job = Box<dyn FnOnce() -> Box<dyn FnOnce()> + Send>;

pub struct Lane {
    executor: Mutex<Executor>,
    backlog: Arc<Backlog>,
    worker: Mutex<Option<(mpsc::Sender<Job>, ThreadId)>>,
}

#[derive(Default)]
struct Backlog {
    jobs: AtomicUsize,
    lock: Mutex<()>,
    emptied: Condvar,
}

/// An executor with this rank's links for `route`.
pub fn executor(group: &Group, rank: Rank, route: Route) -> Executor {
    let (queue, partner) = match route {
        Route::Collectives(rail) => (Queue::Collectives(rail as u8), None),
        Route::To(peer) | Route::From(peer) => (Queue::Messages, Some(peer)),
    };
    // From the farthest link to the nearest, so that each peer ends up with its best.
    let mut links = Links::new(group.topology.endpoints());
    if let Some(network) = group.network.as_ref().filter(|_| group.topology.hosts().len() > 1) {
        let link = TcpLink::new(
            network.switchboard.clone(),
            rank,
            &group.topology,
            queue,
            matches!(route, Route::From(_)),
        );
        links.add(link, Rank::all(group.topology.endpoints()));
    }
    for segment in group.segments() {
        if partner.map_or(segment.ranks().len() > 1, |peer| segment.ranks().contains(&peer)) {
            links.add(
                LocalLink::new(segment.clone(), rank, queue, partner),
                segment.ranks().iter().copied(),
            );
        }
    }
    Executor::new(rank, group.topology.clone(), group.settings.catalog.clone(), links)
}

impl Lane {
    pub fn new(group: &Group, rank: Rank, route: Route) -> Self {
        Self {
            executor: Mutex::new(executor(group, rank, route)),
            backlog: Arc::default(),
            worker: Mutex::default(),
        }
    }

    /// The executor, once the calls that were started before have ended.
    #[inline]
    pub fn turn(&self) -> Turn<'_> {
        let is_busy = |_: &mut ()| self.backlog.jobs.load(Ordering::Acquire) > 0;
        if is_busy(&mut ()) && !self.is_worker() {
            self.backlog.emptied.wait_while(&mut self.backlog.lock.lock(), is_busy);
        }
        self.executor.lock()
    }

    fn is_worker(&self) -> bool {
        self.worker.lock().as_ref().is_some_and(|(_, worker)| *worker == thread::current().id())
    }

    pub fn submit(&self, job: Job) -> io::Result<()> {
        // Queued, a job started by a job would wait for the one that may be waiting for it.
        if self.is_worker() {
            job()();
            return Ok(());
        }
        let mut worker = self.worker.lock();
        let (jobs, _) = match &mut *worker {
            Some(worker) => worker,
            none => none.insert(self.hire()?),
        };
        self.backlog.jobs.fetch_add(1, Ordering::Relaxed);
        jobs.send(job).expect("the worker lives as long as its lane");
        Ok(())
    }

    fn hire(&self) -> io::Result<(mpsc::Sender<Job>, ThreadId)> {
        let ((jobs, queue), backlog) = (mpsc::channel::<Job>(), self.backlog.clone());
        let worker = thread::Builder::new().name("burn-ccl worker".into()).spawn(move || {
            for job in queue {
                let announce = job();
                if backlog.jobs.fetch_sub(1, Ordering::Release) == 1 {
                    let _lock = backlog.lock.lock();
                    backlog.emptied.notify_all();
                }
                announce();
            }
        })?;
        Ok((jobs, worker.thread().id()))
    }
}
