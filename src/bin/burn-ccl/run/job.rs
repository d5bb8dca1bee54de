//! Supervises the ranks: restarts a failed one while it has restarts left, or else stops them all.

use std::io;
use std::time::{Duration, Instant};

use burn_ccl::Orchestrator;

use super::launch::Launch;
use super::output::Output;
use super::process::Process;
use super::system::{self, Signal, Signals, Terminal};
use crate::error::Result;

/// After a rank has failed, the others get this long to report their own errors.
const REPORT_GRACE: Duration = Duration::from_millis(700);
/// The time between SIGTERM and SIGKILL.
const TERMINATE_GRACE: Duration = Duration::from_secs(3);
/// Before the launcher stops, rank 0 gets this long to put the terminal in order, and the signal to
/// reach other hosts, whose watchdogs would else kill the ranks when the heartbeats end.
const SUSPEND_GRACE: Duration = Duration::from_millis(50);
const PERIOD: Duration = Duration::from_millis(10);
/// The status of a program that SIGPIPE has killed.
const BROKEN_PIPE: u8 = 141;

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
    /// After `slots`, so that it is dropped, and restored, once rank 0 is gone.
    terminal: Option<Terminal>,
    output: Output,
    signals: Signals,
    max_restarts: u32,
    /// Whether some rank has exited with status 0.
    is_finishing: bool,
    /// Whether the ranks have been sent SIGTERM because of `failure`.
    is_stopping: bool,
    failure: Option<Failure>,
}

/// Returns the status to exit with.
pub fn run(launch: &Launch, orchestrator: &Orchestrator, max_restarts: u32) -> Result<u8> {
    let signals = Signals::catch()?;
    let terminal = if launch.hosts[0].is_none() { Terminal::find() } else { None };
    let mut job = Job {
        launch,
        orchestrator,
        slots: Vec::new(),
        output: Output::new(launch.hosts.len(), terminal.as_ref())?,
        terminal,
        signals,
        max_restarts,
        is_finishing: false,
        is_stopping: false,
        failure: None,
    };
    let outcome = job.start_all().and_then(|()| job.wait());
    if outcome.is_err() || job.failure.is_some() {
        // Kills any children that the ranks have left behind, too.
        job.signal(system::KILL);
    }
    job.slots.clear();
    job.terminal = None;
    if let Some(status) = job.drain() {
        return Ok(status);
    }
    let status = job.report(outcome);
    job.output.flush().map_err(|error| format!("cannot write the ranks' output: {error}"))?;
    Ok(status)
}

fn ends_job(signal: Signal) -> bool {
    matches!(signal.name, "INT" | "TERM" | "HUP" | "QUIT" | "KILL")
}

impl Job<'_> {
    fn name(&self, rank: usize) -> String {
        let host = self.launch.hosts[rank].as_ref().map(|host| format!(" on {host}"));
        format!("rank {rank}{}", host.unwrap_or_default())
    }

    fn start(&mut self, rank: usize) -> io::Result<Process> {
        let terminal = self.terminal.as_mut().filter(|_| rank == 0);
        Process::start(self.launch, rank, &mut self.output, terminal)
    }

    fn start_all(&mut self) -> io::Result<()> {
        for rank in 0..self.launch.hosts.len() {
            let process = self.start(rank)?;
            self.slots.push(Slot { process, restarts: 0, last_restart: None });
        }
        Ok(())
    }

    fn wait(&mut self) -> io::Result<()> {
        while self.slots.iter().any(|slot| slot.process.is_running()) {
            std::thread::sleep(PERIOD);
            if let Some(signal) = self.terminal.as_mut().and_then(Terminal::poll) {
                self.relay(signal);
            }
            for signal in self.signals.pending() {
                self.signal(signal);
                if signal == system::SUSPEND {
                    self.suspend(false);
                }
            }
            (0..self.slots.len()).try_for_each(|rank| self.supervise(rank))?;
            match self.failure.map(|failure| failure.since.elapsed()) {
                Some(since) if since > REPORT_GRACE + TERMINATE_GRACE => self.signal(system::KILL),
                Some(since) if since > REPORT_GRACE && !self.is_stopping => {
                    self.is_stopping = true;
                    self.signal(system::TERMINATE);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Waits for the last output. Returns a status if a signal ends that: its reader may be stuck.
    fn drain(&mut self) -> Option<u8> {
        while !self.output.is_drained() {
            std::thread::sleep(PERIOD);
            for signal in self.signals.pending() {
                if ends_job(signal) {
                    return Some(self.failure.map_or(1, |failure| failure.status));
                } else if signal == system::SUSPEND {
                    self.signals.stop_launcher();
                }
            }
        }
        None
    }

    /// Says what went wrong, and returns the status to exit with.
    fn report(&self, outcome: io::Result<()>) -> u8 {
        if let Err(error) = outcome {
            self.output.say(&error);
            // What a shell would exit with.
            return if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        }
        let output_status = self.output.error().map(|error| match error.kind() {
            // A reader such as `head` has seen enough, which is worth no message.
            io::ErrorKind::BrokenPipe => BROKEN_PIPE,
            _ => {
                self.output.say(format_args!("cannot write the ranks' output: {error}"));
                1
            }
        });
        match (self.failure, output_status) {
            // The rank has only found its pipe closed.
            (Some(Failure { status: BROKEN_PIPE, .. }), Some(status)) => status,
            (Some(Failure { rank, status, .. }), _) => {
                self.output.say(format_args!("{} failed with status {status}", self.name(rank)));
                status
            }
            (None, status) => status.unwrap_or(0),
        }
    }

    fn signal(&mut self, signal: Signal) {
        if let Some(terminal) = &mut self.terminal {
            terminal.expect_signal();
        }
        self.signal_from(0, signal);
    }

    fn signal_from(&mut self, first_rank: usize, signal: Signal) {
        if ends_job(signal) {
            self.max_restarts = 0;
        }
        self.slots.iter_mut().skip(first_rank).for_each(|slot| slot.process.signal(signal));
    }

    /// Passes on a signal that the terminal has sent to rank 0.
    fn relay(&mut self, signal: Signal) {
        if signal == system::SUSPEND {
            self.signal_from(1, signal);
            return self.suspend(true);
        }
        match self.signals.relay(signal) {
            system::KILL => self.signal(system::KILL),
            signal => self.signal_from(1, signal),
        }
    }

    /// Stops the launcher after its ranks, and continues them when it is continued.
    fn suspend(&mut self, is_from_terminal: bool) {
        std::thread::sleep(SUSPEND_GRACE);
        let start = Instant::now();
        self.terminal.iter_mut().for_each(Terminal::suspend);
        if is_from_terminal {
            self.signals.relay(system::SUSPEND);
        }
        self.signals.stop_launcher();
        self.terminal.iter_mut().for_each(Terminal::lend);
        self.signal(system::CONTINUE);
        if let Some(failure) = &mut self.failure {
            failure.since += start.elapsed();
        }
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
        let status = slot.process.reap()?;
        // Before any restart, which Ctrl-C rules out.
        if let Some(terminal) = self.terminal.as_mut().filter(|_| rank == 0 && status.is_some())
            && let Some(signal) = terminal.take_back()
        {
            self.relay(signal);
        }
        let may_restart = self.failure.is_none() && self.output.error().is_none() && !is_over;
        let slot = &mut self.slots[rank];
        match status {
            None => {}
            Some(0) => self.is_finishing = true,
            Some(_) if is_over && self.orchestrator.is_left_out(rank) => {
                self.output.say(format_args!("the job has finished without {name}"));
            }
            Some(status) if slot.restarts < self.max_restarts && may_restart => {
                slot.restarts += 1;
                self.output.say(format_args!(
                    "{name} failed with status {status}; restart {} of {}",
                    slot.restarts, self.max_restarts
                ));
                slot.process.signal(system::KILL);
                slot.last_restart = Some(Restart { status, admissions });
                self.slots[rank].process = self.start(rank)?;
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
