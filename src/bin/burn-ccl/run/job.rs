//! Supervises the ranks: restarts a failed one while it has restarts left, or else stops them all.

use std::io;
use std::time::{Duration, Instant};

use burn_ccl::Orchestrator;

use super::launch::Launch;
use super::output::Forwarder;
use super::process::Process;
use super::system::{self, Signal, Signals};
use crate::error::Result;

/// After a rank has failed, the others get this long to report their own errors.
const REPORT_GRACE: Duration = Duration::from_millis(700);
/// The time between SIGTERM and SIGKILL.
const TERMINATE_GRACE: Duration = Duration::from_secs(3);

struct Slot {
    process: Process,
    restarts: u32,
    last_restart: Option<Restart>,
}

#[derive(Clone, Copy)]
struct Restart {
    /// The exit status that caused it.
    status: u8,
    /// How often the orchestrator had admitted the rank until then.
    admissions: u64,
}

#[derive(Clone, Copy)]
struct Failure {
    /// The rank that caused it.
    rank: usize,
    status: u8,
    /// When the first rank was seen to fail.
    since: Instant,
}

struct Job<'a> {
    launch: &'a Launch,
    orchestrator: &'a Orchestrator,
    slots: Vec<Slot>,
    forwarders: Vec<Forwarder>,
    max_restarts: u32,
    /// Whether some rank has exited with status 0.
    is_finishing: bool,
    /// Whether the ranks have been sent SIGTERM because of `failure`.
    is_stopping: bool,
    failure: Option<Failure>,
}

/// Returns the status to exit with.
pub fn run(launch: &Launch, orchestrator: &Orchestrator, max_restarts: u32) -> Result<u8> {
    let mut signals = Signals::catch()?;
    let (slots, forwarders) = Default::default();
    let mut job = Job {
        launch,
        orchestrator,
        slots,
        forwarders,
        max_restarts,
        is_finishing: false,
        is_stopping: false,
        failure: None,
    };
    for rank in 0..launch.hosts.len() {
        match Process::start(launch, rank, &mut job.forwarders) {
            Ok(process) => job.slots.push(Slot { process, restarts: 0, last_restart: None }),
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
        (0..job.slots.len()).try_for_each(|rank| job.supervise(rank))?;
        match job.failure.map(|failure| failure.since.elapsed()) {
            Some(since) if since > REPORT_GRACE + TERMINATE_GRACE => job.signal(system::KILL),
            Some(since) if since > REPORT_GRACE && !job.is_stopping => {
                job.is_stopping = true;
                job.signal(system::TERMINATE);
            }
            _ => {}
        }
    }
    if job.failure.is_some() {
        // Kills any children that the ranks have left behind.
        job.signal(system::KILL);
    }
    Forwarder::drain(&job.forwarders);
    let Some(Failure { rank, status, .. }) = job.failure else { return Ok(0) };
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

    fn supervise(&mut self, rank: usize) -> io::Result<()> {
        let (name, admissions) = (self.name(rank), self.orchestrator.admissions(rank));
        let slot = &mut self.slots[rank];
        // A restarted rank that has not rejoined by the time the job finishes would wait for ever.
        let is_over = self.is_finishing && admissions > 0;
        let too_late =
            slot.last_restart.filter(|restart| is_over && admissions == restart.admissions);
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
                slot.last_restart = Some(Restart { status, admissions });
                slot.process = Process::start(self.launch, rank, &mut self.forwarders)?;
            }
            Some(status) => {
                // The rank that brought the others down may be slower to exit than they are.
                let is_cause = !self.is_stopping && self.orchestrator.first_to_stop() == Some(rank);
                if self.failure.is_none() || is_cause {
                    let since = self.failure.map_or_else(Instant::now, |failure| failure.since);
                    let status = too_late.map_or(status, |restart| restart.status);
                    self.failure = Some(Failure { rank, status, since });
                }
            }
        }
        Ok(())
    }
}
