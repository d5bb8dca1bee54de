//! What the user must hear, whether or not the program has a logger.

use std::io::Write;

pub(crate) fn warn(text: &str) {
    tracing::warn!("{text}");
    // A closed or full standard error is no reason to fail a call.
    let _ = std::io::stderr().write_all(format!("burn-ccl: {text}\n").as_bytes());
}
