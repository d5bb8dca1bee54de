//! `burn-ccl run`: starts the ranks, and sees to it that they end together.

mod output;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(not(unix), path = "other.rs")]
mod system;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use burn_ccl::{MAX_RANKS, Orchestrator, Secret};

use self::output::Pump;
use self::system::{Signals, Stop};
use crate::Result;

/// After a rank has failed, the others get this long to say why they stop too.
const TIME_TO_NOTICE: Duration = Duration::from_millis(700);
/// And this long after being asked to stop, before they are killed.
const TIME_TO_STOP: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(after_help = "Exits with the status of the first rank to fail, after stopping the rest.")]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS as i64))]
    ranks: u32,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

struct Process {
    child: Child,
    status: Option<u8>,
}

/// Kills whatever is left when dropped, so that no error leaves ranks behind.
#[derive(Default)]
struct Job {
    ranks: Vec<Process>,
    pumps: Vec<Pump>,
}

pub fn main(options: Options) -> Result<ExitCode> {
    let mut signals = Signals::catch()?;
    let secret = Secret::generate()?;
    let orchestrator = Orchestrator::start("127.0.0.1:0", secret.clone())?;
    let mut job = Job::default();
    for rank in 0..options.ranks {
        let mut command = Command::new(&options.command[0]);
        command
            .args(&options.command[1..])
            .env("BURN_CCL_RANK", rank.to_string())
            .env("BURN_CCL_SIZE", options.ranks.to_string())
            .env("BURN_CCL_ADDR", orchestrator.address().to_string())
            .env("BURN_CCL_SECRET", secret.expose());
        if let Err(error) = job.start(command) {
            eprintln!("burn-ccl: cannot start {}: {error}", options.command[0].display());
            // What a shell would exit with.
            return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }));
        }
    }
    let failure = job.supervise(&mut signals, &orchestrator)?;
    Pump::drain(&job.pumps);
    if let Some((rank, status)) = failure {
        eprintln!("burn-ccl: rank {rank} failed with status {status}");
    }
    Ok(ExitCode::from(failure.map_or(0, |(_, status)| status)))
}

impl Job {
    fn start(&mut self, mut command: Command) -> io::Result<()> {
        let rank = self.ranks.len();
        // Ranks are not in the terminal's foreground, so reading from it would stop them.
        let has_input = rank == 0 && !io::stdin().is_terminal();
        command.stdin(if has_input { Stdio::inherit() } else { Stdio::null() });
        let mut child =
            system::isolate(&mut command).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (stdout, stderr) =
            (child.stdout.take().expect("piped"), child.stderr.take().expect("piped"));
        self.ranks.push(Process { child, status: None });
        self.pumps.push(Pump::start(stdout, io::stdout(), None)?);
        self.pumps.push(Pump::start(stderr, io::stderr(), Some(format!("[rank {rank}] ")))?);
        Ok(())
    }

    /// Waits until every rank has ended. Returns the rank that failed first, with its status.
    fn supervise(
        &mut self,
        signals: &mut Signals,
        orchestrator: &Orchestrator,
    ) -> io::Result<Option<(usize, u8)>> {
        let (mut failure, mut failed_at, mut is_stopping) = (None, None::<Instant>, false);
        while self.ranks.iter().any(|rank| rank.status.is_none()) {
            std::thread::sleep(Duration::from_millis(10));
            signals.forward(self.ranks.iter().map(|rank| &rank.child));
            for (rank, process) in
                self.ranks.iter_mut().enumerate().filter(|(_, it)| it.status.is_none())
            {
                process.status = process.child.try_wait()?.map(system::status_code);
                // The rank that brought the others down may be slower to exit than they are.
                let is_cause = || !is_stopping && orchestrator.first_to_stop() == Some(rank);
                if let Some(status @ 1..) = process.status
                    && (failure.is_none() || is_cause())
                {
                    failure = Some((rank, status));
                    failed_at.get_or_insert_with(Instant::now);
                }
            }
            match failed_at.map(|failed| failed.elapsed()) {
                Some(since) if since > TIME_TO_NOTICE + TIME_TO_STOP => self.stop(Stop::Kill),
                Some(since) if since > TIME_TO_NOTICE && !is_stopping => {
                    is_stopping = true;
                    self.stop(Stop::Ask);
                }
                _ => {}
            }
        }
        if failure.is_some() {
            // For the children that ranks have left behind.
            self.stop(Stop::Kill);
        }
        Ok(failure)
    }

    fn stop(&mut self, how: Stop) {
        self.ranks.iter_mut().for_each(|rank| system::stop(&mut rank.child, how));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for rank in self.ranks.iter_mut().filter(|rank| rank.status.is_none()) {
            system::stop(&mut rank.child, Stop::Kill);
            let _ = rank.child.wait();
        }
    }
}
