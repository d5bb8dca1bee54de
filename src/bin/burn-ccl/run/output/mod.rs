//! Forwards the ranks' output, so that lines of different ranks do not cut into each other.

mod backlog;
mod lines;
mod sink;

use std::fmt::Display;
use std::io;
use std::process::Child;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use self::backlog::Backlog;
use self::lines::{Lines, Piece};
use self::sink::{Sink, Source};
use super::system::{self, Pipe, Terminal};

/// After the last rank has ended, its children get this long for their output, as a `tee` needs.
const CHILDREN_GRACE: Duration = Duration::from_millis(500);
/// How often a quiet pipe's thread checks whether the job has ended.
const PERIOD: Duration = Duration::from_millis(100);
/// The most that a pipe holds: Linux's default `pipe-max-size`.
const PIPE_BYTES: usize = 1 << 20;

pub struct Output {
    stdout: Arc<Sink>,
    /// The same as `stdout` if both lead to one file or terminal.
    stderr: Arc<Sink>,
    backlog: Option<Backlog>,
    has_several_ranks: bool,
    threads: Vec<JoinHandle<()>>,
    /// When the last rank ended.
    end: Arc<OnceLock<Instant>>,
}

impl Output {
    pub fn new(ranks: usize, terminal: Option<&Terminal>) -> io::Result<Self> {
        let start_backlog = |it: &Terminal| Backlog::start(system::stdout()?, it.raw_mode_probe());
        let backlog = terminal.map(start_backlog).transpose()?;
        let stdout = Arc::new(match &backlog {
            Some(backlog) => Sink::new(backlog.clone()),
            None => Sink::new(system::stdout()?),
        });
        let stderr = match system::is_stderr_stdout() {
            true => stdout.clone(),
            false => Arc::new(Sink::new(system::stderr()?)),
        };
        let (threads, end) = Default::default();
        Ok(Self { stdout, stderr, backlog, has_several_ranks: ranks > 1, threads, end })
    }

    /// Takes whichever of the child's outputs are piped.
    pub fn forward(&mut self, rank: usize, child: &mut Child) -> io::Result<()> {
        self.threads.retain(|thread| !thread.is_finished());
        if let Some(pipe) = child.stdout.take() {
            self.start_thread(Pipe::new(pipe)?, Source::Output(rank))?;
        }
        if let Some(pipe) = child.stderr.take() {
            self.start_thread(Pipe::new(pipe)?, Source::Errors(rank))?;
        }
        Ok(())
    }

    fn start_thread(&mut self, pipe: Pipe, source: Source) -> io::Result<()> {
        let (sink, mark) = match source {
            Source::Errors(rank) => (self.stderr.clone(), Some(format!("[rank {rank}] "))),
            _ => (self.stdout.clone(), None),
        };
        let (lines, end) = (Lines::new(mark, self.has_several_ranks), self.end.clone());
        let forward = move || copy(pipe, lines, &end, |piece| sink.write(source, &piece));
        self.threads.push(thread::Builder::new().spawn(forward)?);
        Ok(())
    }

    /// A line of the launcher's own.
    pub fn say(&self, message: impl Display) {
        let bytes = format!("burn-ccl: {message}\n").into();
        self.stderr.write(Source::Launcher, &Piece { bytes, is_open: false });
    }

    /// Once all ranks have ended: whether all that they wrote has been passed on.
    pub fn is_drained(&self) -> bool {
        self.end.get_or_init(Instant::now);
        self.threads.iter().all(JoinHandle::is_finished)
    }

    /// Why some output is missing, if any is.
    pub fn error(&self) -> Option<&io::Error> {
        self.stdout.error().or(self.stderr.error())
    }

    /// Writes what has waited for the terminal.
    pub fn flush(&self) -> io::Result<()> {
        self.backlog.as_ref().map_or(Ok(()), Backlog::release)
    }
}

/// Returning closes the pipe, so that a rank learns when its output cannot be written.
fn copy(mut pipe: Pipe, mut lines: Lines, end: &OnceLock<Instant>, write: impl Fn(Piece) -> bool) {
    let mut late_bytes = 0;
    // A child that a rank has left behind may keep the pipe open, and write, for ever.
    while late_bytes < PIPE_BYTES {
        let is_late = end.get().is_some_and(|end| end.elapsed() > CHILDREN_GRACE);
        match pipe.read(if is_late { Duration::ZERO } else { PERIOD }) {
            None => break,
            Some([]) if is_late => break,
            Some(bytes) if !write(lines.push(bytes)) => return,
            Some(bytes) if is_late => late_bytes += bytes.len(),
            Some(_) => {}
        }
    }
    write(lines.finish());
}
