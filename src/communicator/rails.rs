//! More connections for large calls between hosts, each with a thread of its own.
//!
//! One core cannot fill a fast link, least of all with encryption, and one connection's window
//! cannot fill a long one. So the rounds of a large call are dealt out over several rails.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use crate::error::Result;
use crate::executor::Executor;

type Work<'a> = dyn Fn(&mut Executor, usize) -> Result<()> + Sync + 'a;

pub struct Rail {
    jobs: SyncSender<&'static Work<'static>>,
    results: Receiver<Result<()>>,
}

impl Rail {
    pub fn start(index: usize, mut executor: Executor) -> io::Result<Self> {
        let ((jobs, queue), (outlet, results)) = (sync_channel::<&Work>(1), sync_channel(1));
        let serve =
            move || queue.into_iter().try_for_each(|work| outlet.send(work(&mut executor, index)));
        std::thread::Builder::new().name("burn-ccl rail".into()).spawn(serve)?;
        Ok(Self { jobs, results })
    }
}

/// Runs `work` on every rail, and on `own` as rail 0. Returns once all have ended.
pub fn run(own: &mut Executor, rails: &[Rail], work: &Work) -> Result<()> {
    /// Waits for the rails that have yet to answer, even in a panic.
    struct Busy<'a>(std::slice::Iter<'a, Rail>);

    impl Drop for Busy<'_> {
        fn drop(&mut self) {
            self.0.by_ref().for_each(|rail| _ = rail.results.recv());
        }
    }

    // SAFETY: every rail has answered, or its thread has ended, before this function does.
    let lent = unsafe { std::mem::transmute::<&Work, &'static Work<'static>>(work) };
    rails.iter().for_each(|rail| _ = rail.jobs.send(lent));
    let mut busy = Busy(rails.iter());
    work(own, 0)?;
    busy.0.try_for_each(|rail| rail.results.recv().expect("a rail has panicked"))
}
