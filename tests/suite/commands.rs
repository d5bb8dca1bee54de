//! Starts the `burn-ccl` command and other processes.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

use crate::harness::secret;

pub const BURN_CCL: &str = env!("CARGO_BIN_EXE_burn-ccl");

pub fn burn_ccl(words: &str) -> Command {
    let mut command = Command::new(BURN_CCL);
    command.args(words.split(' ').map(|word| if word == "burn-ccl" { BURN_CCL } else { word }));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
        .env("BURN_CCL_TUNING", "off")
        .env("BURN_CCL_TIMEOUT", "60")
        .env("BURN_CCL_SECRET", secret().expose());
    command
}

pub fn shell(ranks: usize, script: &str) -> Command {
    let mut command = burn_ccl(&format!("run -n {ranks} -- sh -c"));
    command.arg(script);
    command
}

pub fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {}", text(&stderr));
    text(&stdout).into()
}

pub fn json_lines(command: &mut Command) -> Vec<Value> {
    succeed(command).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Killed when dropped, so that a failed test leaves nothing running.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn await_line(&mut self, expected: &str) {
        while self.line() != expected {
            assert!(self.0.try_wait().unwrap().is_none(), "{:?}", self.finish());
        }
    }

    pub fn finish(&mut self) -> (Option<i32>, String) {
        let mut errors = String::new();
        self.0.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        (self.0.wait().unwrap().code(), errors)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn start_rank(
    mut command: Command,
    rank: usize,
    size: usize,
    address: &str,
    link: &str,
) -> Running {
    command.env("BURN_CCL_RANK", rank.to_string()).env("BURN_CCL_SIZE", size.to_string());
    Running::start(command.env("BURN_CCL_ADDR", address).env("BURN_CCL_LINK", link))
}
