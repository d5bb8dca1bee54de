//! What the launcher needs of a Unix system.

mod sentinel;
mod signals;
mod streams;
mod terminal;

pub use self::sentinel::main as sentinel;
pub use self::signals::{
    CONTINUE, KILL, SUSPEND, Signal, Signals, TERMINATE, send, set_process_group, status_code,
};
pub use self::streams::{Pipe, is_stderr_stdout, stderr, stdout};
pub use self::terminal::Terminal;
