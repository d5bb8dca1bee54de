//! Watches the ranks: restarts those that may be, and sees to it that the rest end together.

use std::io;
use std::time::{Duration, Instant};

use burn_ccl::Orchestrator;

use super::launch::Launch;
use super::output::Pump;
use super::process::Process;
use super::system::{self, Signal, Signals};
use crate::error::Result;

/// After a rank has failed, the others get this long to say why they stop too.
const TIME_TO_NOTICE: Duration = Duration::from_millis(700);
/// And this long after being asked to stop, before they are killed.
const TIME_TO_STOP: Duration = Duration::from_secs(3);

struct Slot {
    process: Process,
    restarts: u32,
    /// After a restart: the status that led to it, and the slot's admissions until then.
    comeback: Option<(u8, u64)>,
}

struct Job<'a> {
    launch: &'a Launch,
    orchestrator: &'a Orchestrator,
    slots: Vec<Slot>,
    pumps: Vec<Pump>,
    max_restarts: u32,
    /// Whether some rank has ended well.
    is_finishing: bool,
    is_stopping: bool,
    /// The rank that failed first, its status, and since when the job has been failing.
    failure: Option<(usize, u8, Instant)>,
}

/// Returns the status to exit with.
pub fn run(launch: &Launch, orchestrator: &Orchestrator, max_restarts: u32) -> Result<u8> {
    let mut signals = Signals::catch()?;
    let (slots, pumps) = Default::default();
    let mut job = Job {
        launch,
        orchestrator,
        slots,
        pumps,
        max_restarts,
        is_finishing: false,
        is_stopping: false,
        failure: None,
    };
    for rank in 0..launch.hosts.len() {
        match Process::start(launch, rank, &mut job.pumps) {
            Ok(process) => job.slots.push(Slot { process, restarts: 0, comeback: None }),
            Err(error) => {
                eprintln!("burn-ccl: {error}");
                // What a shell would exit with.
                return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
            }
        }
    }
    while job.slots.iter().any(|slot| slot.process.is_running()) {
        std::thread::sleep(Duration::from_millis(10));
        signals.forward(|signal| job.signal(signal));
        (0..job.slots.len()).try_for_each(|rank| job.look_after(rank))?;
        match job.failure.map(|(.., since)| since.elapsed()) {
            Some(since) if since > TIME_TO_NOTICE + TIME_TO_STOP => job.signal(system::KILL),
            Some(since) if since > TIME_TO_NOTICE && !job.is_stopping => {
                job.is_stopping = true;
                job.signal(system::TERMINATE);
            }
            _ => {}
        }
    }
    if job.failure.is_some() {
        // For the children that ranks have left behind.
        job.signal(system::KILL);
    }
    Pump::drain(&job.pumps);
    let Some((rank, status, _)) = job.failure else { return Ok(0) };
    eprintln!("burn-ccl: {} failed with status {status}", job.name(rank));
    Ok(status)
}

impl Job<'_> {
    fn name(&self, rank: usize) -> String {
        let host = self.launch.hosts[rank].as_ref().map(|host| format!(" on {host}"));
        format!("rank {rank}{}", host.unwrap_or_default())
    }

    fn signal(&mut self, signal: Signal) {
        if matches!(signal.name, "INT" | "TERM" | "HUP" | "QUIT" | "KILL") {
            self.max_restarts = 0;
        }
        self.slots.iter_mut().for_each(|slot| slot.process.signal(signal));
    }

    fn look_after(&mut self, rank: usize) -> io::Result<()> {
        let (name, admissions) = (self.name(rank), self.orchestrator.admissions(rank));
        let slot = &mut self.slots[rank];
        // A rank that comes back to a job that has finished would wait for it in vain.
        let is_over = self.is_finishing && admissions > 0;
        let too_late = slot.comeback.filter(|&(_, before)| is_over && admissions == before);
        if too_late.is_some() {
            slot.process.signal(system::KILL);
        }
        match slot.process.reap()? {
            None => {}
            Some(0) => self.is_finishing = true,
            Some(_) if is_over && self.orchestrator.is_left_out(rank) => {
                eprintln!("burn-ccl: the job has finished without {name}");
            }
            Some(status)
                if slot.restarts < self.max_restarts && self.failure.is_none() && !is_over =>
            {
                slot.restarts += 1;
                eprintln!(
                    "burn-ccl: {name} failed with status {status}; restart {} of {}",
                    slot.restarts, self.max_restarts
                );
                slot.process.signal(system::KILL);
                slot.comeback = Some((status, admissions));
                slot.process = Process::start(self.launch, rank, &mut self.pumps)?;
            }
            Some(status) => {
                // The rank that brought the others down may be slower to exit than they are.
                let is_cause = !self.is_stopping && self.orchestrator.first_to_stop() == Some(rank);
                if self.failure.is_none() || is_cause {
                    let since = self.failure.map_or_else(Instant::now, |(.., since)| since);
                    self.failure = Some((rank, too_late.map_or(status, |(first, _)| first), since));
                }
            }
        }
        Ok(())
    }
}
