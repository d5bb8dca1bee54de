//! More connections for large calls between hosts, each with a thread of its own.
//!
//! One core cannot fill a fast link, least of all with encryption, and one connection's window
//! cannot fill a long one. So the rounds of a large call are dealt out over several channels.

use parking_lot::Mutex;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::Executor;
use crate::error::{CollectiveError, Result};

/// Channels 1 and up. Channel 0 runs on the caller's thread.
pub(crate) struct Channels {
    executors: Vec<Mutex<Executor>>,
    /// Kept from call to call: starting three threads took 300 us in a process that uses CUDA.
    threads: ThreadPool,
}

impl Channels {
    pub fn start(executors: impl Iterator<Item = Executor>) -> Result<Self> {
        let executors: Vec<_> = executors.map(Mutex::new).collect();
        let builder = ThreadPoolBuilder::new().thread_name(|_| "burn-ccl channel".into());
        let threads = builder.num_threads(executors.len()).build();
        let threads = threads.map_err(|error| CollectiveError::library("start a thread", error))?;
        Ok(Self { executors, threads })
    }

    /// Runs `work` on every channel at once, with `first` as channel 0. Returns when all have ended.
    pub fn run(
        &self,
        first: &mut Executor,
        work: &(impl Fn(&mut Executor, usize) -> Result<()> + Sync),
    ) -> Result<()> {
        if rayon_core::current_thread_index().is_some() {
            // At a scope's end, a thread of the user's pool would run that pool's tasks, which may
            // need this rank.
            let outcome = std::thread::scope(|scope| scope.spawn(|| self.run(first, work)).join());
            return outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
        let (sender, results) = crossbeam_channel::bounded(self.executors.len());
        self.threads.in_place_scope(|scope| {
            scope.spawn_broadcast(move |_, thread| {
                let executor = &mut self.executors[thread.index()].lock();
                let _ = sender.send(work(executor, thread.index() + 1));
            });
            let own = work(first, 0);
            results.iter().take(self.executors.len()).fold(own, Result::and)
        })
    }
}
