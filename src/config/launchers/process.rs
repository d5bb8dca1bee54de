//! The processes above this one. Only Linux shows them; elsewhere there seem to be none.

use std::ffi::OsStr;
use std::path::Path;

const SHELLS: [&str; 9] = ["sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh"];

pub struct Ancestor {
    pub pid: u32,
    /// Each `NAME=value` that it started with, ended by a zero.
    environment: Vec<u8>,
}

/// From the parent upward, as far as this user may look.
pub fn ancestors() -> Vec<Ancestor> {
    let first = Ancestor::parent_of("self");
    std::iter::successors(first, |child| Ancestor::parent_of(&child.pid.to_string())).collect()
}

pub fn is_shell(program: &str) -> bool {
    let name = Path::new(program).file_name().and_then(OsStr::to_str).unwrap_or_default();
    // A login shell has a dash before its name.
    SHELLS.contains(&name.trim_start_matches('-'))
}

impl Ancestor {
    fn parent_of(process: &str) -> Option<Self> {
        let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let pid =
            status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
        Some(Self { pid, environment: std::fs::read(format!("/proc/{pid}/environ")).ok()? })
    }

    /// Whether it started with the value that `name` has here, or lacked it as this process does.
    pub fn shares(&self, name: &str) -> bool {
        let mut entries = self.environment.split(|&byte| byte == 0);
        let theirs = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        theirs == std::env::var_os(name).as_deref().map(OsStr::as_encoded_bytes)
    }

    pub fn is_interactive_shell(&self) -> bool {
        let line = std::fs::read_to_string(format!("/proc/{}/cmdline", self.pid));
        line.is_ok_and(|line| is_interactive_shell(line.split_terminator('\0')))
    }
}

/// Whether these words start a shell with neither a script nor a command.
fn is_interactive_shell<'a>(mut words: impl Iterator<Item = &'a str>) -> bool {
    if !words.next().is_some_and(is_shell) {
        return false;
    }
    while let Some(word) = words.next() {
        if matches!(word, "--rcfile" | "--init-file" | "-o" | "-O") {
            words.next();
        } else if !word.starts_with('-') {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_shell_with_a_script_or_a_command_is_not_interactive() {
        for line in ["bash", "-zsh", "/bin/bash -il", "bash --rcfile mine -i", "sh -o vi"] {
            assert!(super::is_interactive_shell(line.split(' ')), "{line}");
        }
        for line in ["", "train", "bash job.sh", "sh -ec train", "bash -o errexit job.sh"] {
            assert!(!super::is_interactive_shell(line.split(' ')), "{line}");
        }
    }
}
