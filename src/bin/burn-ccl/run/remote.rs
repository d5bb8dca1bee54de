//! Runs a rank on another host, through ssh and a POSIX shell.
//!
//! The command line says only `exec sh`. The secret and the arguments travel on standard input, as
//! a script. After it come the names of signals to pass on, and empty lines as a heartbeat.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::process::{ChildStdin, Command};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use super::launch::Launch;

const HEARTBEAT: Duration = Duration::from_secs(3);

/// `kill 0` reaches the whole session that sshd has made, and nothing else. So the rank and its
/// children end when the connection does, or when it has been silent for 20 s.
///
/// That session has no shell with job control, so the system drops a SIGTSTP that nobody catches.
/// SIGSTOP follows it, for every process but the watchdog.
const WATCHDOG: &str = r#"
exec 3<&0 </dev/null
(
    trap '' HUP INT QUIT TERM USR1 USR2 TSTP
    signal=
    watchdog=$(exec sh -c 'echo $PPID')
    while :; do
        { [ "$signal" = TSTP ] || { sleep 20 && kill -s KILL 0; }; } &
        read -r signal <&3 || kill -s KILL 0
        kill -s KILL $! && wait $!
        [ -z "$signal" ] || kill -s "$signal" 0
        [ "$signal" = TSTP ] || continue
        set -- $(ps -A -o pid= -o pgid=)
        while [ $# -gt 1 ]; do
            [ "$2" != $$ ] || [ "$1" = "$watchdog" ] || kill -s STOP "$1"
            shift 2
        done
    done
) >/dev/null 2>&1 &
trap : HUP INT QUIT TERM USR1 USR2 TSTP
"#;

pub fn command(ssh: &[String], host: &str) -> Command {
    let mut command = Command::new(&ssh[0]);
    // ssh keeps the first value of an option, so the user's come before ours.
    command.args(&ssh[1..]).arg("-T");
    for option in
        ["BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=5", "ServerAliveCountMax=3"]
    {
        command.args(["-o", option]);
    }
    command.args(["--", host, "exec sh"]);
    command
}

/// The script that starts `rank`. It is one `{ }` block, so that the shell reads all of it before
/// the watchdog starts to read the same input.
pub fn script(launch: &Launch, rank: usize) -> io::Result<Vec<u8>> {
    let quote = |word: &OsStr| {
        shlex::bytes::try_quote(word.as_encoded_bytes()).map(Vec::from).map_err(io::Error::other)
    };
    let mut script = Vec::from("{\ncd ");
    script.extend(quote(std::env::current_dir()?.as_os_str())?);
    script.extend(b" 2>/dev/null");

    let is_passed =
        |name: &str| name.starts_with("BURN_CCL_") || launch.exports.iter().any(|it| it == name);
    let inherited = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed));
    let own = launch.variables(rank).map(|(name, value)| (name.into(), OsString::from(value)));
    for (mut assignment, value) in inherited.chain(own) {
        assignment.extend(["=".as_ref(), value.as_os_str()]);
        script.extend(b"\nexport ");
        script.extend(quote(&assignment)?);
    }
    if launch.address.ip().is_unspecified() {
        // The orchestrator listens on every interface, so the rank uses the address that the ssh
        // connection came from. Over loopback, the address needs no change.
        let port = launch.address.port();
        write!(
            script,
            r#"
set -- $SSH_CONNECTION
case ${{1-127.}} in
    127.* | ::1) ;;
    *:*) BURN_CCL_ADDR="[$1]:{port}" ;;
    *) BURN_CCL_ADDR="$1:{port}" ;;
esac"#
        )?;
    }
    write!(script, "{WATCHDOG}(exec")?;
    for word in &launch.command {
        script.push(b' ');
        script.extend(quote(word)?);
    }
    script.extend(b") 3<&-\nexit\n}\n");
    Ok(script)
}

/// Writes `script` to ssh, then heartbeats and each signal name that the returned sender is given.
pub fn start_control_thread(
    mut input: ChildStdin,
    script: Vec<u8>,
) -> io::Result<Sender<&'static str>> {
    let (signals, queue) = mpsc::channel();
    std::thread::Builder::new().spawn(move || -> io::Result<()> {
        input.write_all(&script)?;
        loop {
            match queue.recv_timeout(HEARTBEAT) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                signal => input.write_all(format!("{}\n", signal.unwrap_or("")).as_bytes())?,
            }
        }
    })?;
    Ok(signals)
}
