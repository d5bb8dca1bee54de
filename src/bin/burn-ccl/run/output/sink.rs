//! One destination of the launcher's output, which all ranks share.

use std::io::{self, ErrorKind, Write};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;

use super::lines::Piece;

/// Which pipe a piece comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Output(usize),
    Errors(usize),
    Launcher,
}

pub struct Sink {
    state: Mutex<State>,
    /// Apart from `state`, which is locked for as long as a slow reader blocks a write.
    error: OnceLock<io::Error>,
}

struct State {
    to: Box<dyn Write + Send>,
    /// Whose unfinished line, such as a progress bar, was written last.
    open_line: Option<Source>,
    /// Those whose unfinished line another has ended for them.
    interrupted: Vec<Source>,
}

impl Sink {
    pub fn new(to: impl Write + Send + 'static) -> Self {
        let state = State { to: Box::new(to), open_line: None, interrupted: Vec::new() };
        Self { state: Mutex::new(state), error: OnceLock::new() }
    }

    /// Returns whether it could be written.
    pub fn write(&self, source: Source, piece: &Piece) -> bool {
        if piece.bytes.is_empty() {
            return true;
        }
        let outcome = self.state.lock().write(source, piece);
        outcome.map_err(|error| self.error.set(error)).is_ok()
    }

    /// That of the first write to fail.
    pub fn error(&self) -> Option<&io::Error> {
        self.error.get()
    }
}

impl State {
    fn write(&mut self, source: Source, piece: &Piece) -> io::Result<()> {
        let mut bytes = &piece.bytes[..];
        if let Some(at) = self.interrupted.iter().position(|&it| it == source) {
            self.interrupted.swap_remove(at);
            bytes = bytes.trim_prefix(b"\n");
            if bytes.is_empty() {
                return Ok(());
            }
        }
        // Several ranks' progress bars take turns on one line, but a line gets one of its own.
        if let Some(other) = self.open_line.filter(|&it| it != source && bytes[0] != b'\r') {
            self.interrupted.push(other);
            write_all(&mut self.to, b"\n")?;
        }
        self.open_line = piece.is_open.then_some(source);
        write_all(&mut self.to, bytes)
    }
}

/// Waits even if another process that shares the destination has made it non-blocking.
pub fn write_all(to: &mut impl Write, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match to.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                std::thread::sleep(Duration::from_millis(1));
            }
            Err(error) => return Err(error),
        }
    }
    to.flush()
}
