//! Keeps the other ranks' output off the terminal while rank 0 draws on it.
//!
//! A dashboard draws on a screen that is thrown away when it ends, and would take their lines along.

use std::io::{self, Read, Seek, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tempfile::SpooledTempFile;

use super::sink::write_all;

/// A dashboard switches screens a moment before it switches to raw mode, and back a moment after.
/// So text waits this long after it has come, and after raw mode was last seen.
const SETTLE: Duration = Duration::from_millis(100);
const PERIOD: Duration = Duration::from_millis(20);
/// More than this goes to a file if it must wait, and else out at once.
const MEMORY_BYTES: usize = 1 << 16;

#[derive(Clone)]
pub struct Backlog(Arc<Mutex<State>>);

struct State {
    terminal: Box<dyn Write + Send>,
    is_drawing: Box<dyn Fn() -> bool + Send>,
    text: SpooledTempFile,
    /// When the oldest of `text` came, if there is any.
    since: Option<Instant>,
    last_drawing: Option<Instant>,
}

impl Backlog {
    pub fn start(
        terminal: impl Write + Send + 'static,
        is_drawing: impl Fn() -> bool + Send + 'static,
    ) -> io::Result<Self> {
        let state = Arc::new(Mutex::new(State {
            terminal: Box::new(terminal),
            is_drawing: Box::new(is_drawing),
            text: SpooledTempFile::new(MEMORY_BYTES),
            since: None,
            last_drawing: None,
        }));
        let weak = Arc::downgrade(&state);
        std::thread::Builder::new().spawn(move || {
            while let Some(state) = weak.upgrade() {
                // After an error the text stays, so the last release reports it.
                let _ = state.lock().release_if_due();
                std::thread::sleep(PERIOD);
            }
        })?;
        Ok(Self(state))
    }

    /// For when rank 0 has ended.
    pub fn release(&self) -> io::Result<()> {
        self.0.lock().release()
    }
}

impl State {
    fn release_if_due(&mut self) -> io::Result<()> {
        if (self.is_drawing)() {
            self.last_drawing = Some(Instant::now());
        }
        let has_settled = |time: Instant| time.elapsed() > SETTLE;
        let is_due = self.since.is_some_and(has_settled) || self.text.is_rolled();
        if is_due && self.last_drawing.is_none_or(has_settled) { self.release() } else { Ok(()) }
    }

    fn release(&mut self) -> io::Result<()> {
        self.text.rewind()?;
        let mut buffer = [0; 8192];
        while let length @ 1.. = self.text.read(&mut buffer)? {
            write_all(&mut self.terminal, &buffer[..length])?;
        }
        (self.text, self.since) = (SpooledTempFile::new(MEMORY_BYTES), None);
        Ok(())
    }
}

impl Write for Backlog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.0.lock();
        let Ok(length) = state.text.write(bytes) else {
            // With no room to keep it, a spoilt dashboard is the lesser harm.
            state.release()?;
            return state.terminal.write(bytes);
        };
        state.since.get_or_insert_with(Instant::now);
        state.release_if_due().map(|()| length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
