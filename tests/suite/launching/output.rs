//! What `burn-ccl run` does with output and signals when there is no terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use super::{is_stopped, wait_until};
use crate::commands::{Running, shell, succeed, text};

fn full_disk() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

#[test]
fn output_that_cannot_be_written_fails_the_job_but_hides_no_status() {
    for (script, on_full_disk, on_closed_pipe) in [
        ("echo result", 1, 141),
        ("printf unfinished", 1, 141),
        ("exec yes", 1, 141),
        ("echo result; exit 7", 7, 7),
        ("exit 0", 0, 0),
    ] {
        let (code, errors) = Running::start(shell(2, script).stdout(full_disk())).finish();
        assert_eq!(code, Some(on_full_disk), "{script}: {errors}");
        assert_eq!(errors.contains("output: No space left"), on_full_disk != 0, "{errors}");
        let to_errors = shell(2, &format!("exec >&2; {script}")).stderr(full_disk()).status();
        assert_eq!(to_errors.unwrap().code(), Some(on_full_disk), "{script}");

        let (_, closed) = std::io::pipe().unwrap();
        // A process that another test is starting holds the other end for a moment.
        wait_until("the pipe to close", || (&closed).write(b"x").is_err());
        let status = shell(2, script).stdout(closed.try_clone().unwrap()).stderr(closed).status();
        assert_eq!(status.unwrap().code(), Some(on_closed_pipe), "{script}");
    }
}

#[test]
fn a_leftover_child_does_not_hold_the_launcher_or_cost_the_ranks_output() {
    for child in ["while echo tick >&2; do sleep 0.05; done", "yes >&2", "cat <&3"] {
        let script = format!("exec 3<&0; ({child}) & seq 30000; printf end");
        let mut job = shell(1, &script);
        let mut job = Running::start(job.stdin(Stdio::piped()).stderr(Stdio::null()));
        let mut output = String::new();
        job.0.stdout.take().unwrap().read_to_string(&mut output).unwrap();
        assert!(output.lines().count() == 30_001 && output.ends_with("30000\nend"));
        assert!(job.0.wait().unwrap().success());
    }
}

#[test]
fn a_slow_reader_gets_all_output() {
    let mut job = Running::start(&mut shell(2, "seq 20000"));
    // Longer than the ranks' children are waited for.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let mut output = String::new();
    job.0.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    let sum: u64 = output.lines().map(|line| line.parse::<u64>().unwrap()).sum();
    assert_eq!((sum, job.finish().0), (20_000 * 20_001, Some(0)));
}

#[test]
fn a_progress_bar_shows_at_once_and_other_lines_stay_whole() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    // Each rank goes on only once the other's text has reached the file.
    let script = r"await() { until grep -q $1 log; do sleep 0.01; done; }
        if [ $BURN_CCL_RANK = 0 ]; then printf '\r1/2' >&2; await line; printf '\r2/2\n' >&2
        else await 1/2; echo line; fi";
    let file = File::create(&log).unwrap();
    let mut job = shell(2, script);
    job.current_dir(&folder).stdout(file.try_clone().unwrap()).stderr(file);
    let mut job = Running::start(&mut job);
    wait_until("the job", || job.0.try_wait().unwrap().is_some());
    assert_eq!(text(&std::fs::read(log).unwrap()), "\r[rank 0] 1/2\nline\n\r[rank 0] 2/2\n");
}

#[test]
fn one_ranks_bytes_pass_unchanged() {
    let script = r"[ $BURN_CCL_RANK = 1 ] || for i in 1 2; do printf 'a\r\n\r\0b\n\rc'; done";
    assert_eq!(succeed(&mut shell(2, script)), "a\r\n\r\0b\n\rc".repeat(2));
}

#[test]
fn the_whole_job_stops_and_goes_on() {
    let mut job = Running::start(&mut shell(2, "echo $$; exec sleep 100"));
    let pids = [job.line(), job.line(), job.0.id().to_string()];
    let launcher = Pid::from_child(&job.0);
    for _ in 0..3 {
        kill_process(launcher, Signal::TSTP).unwrap();
        wait_until("all to stop", || pids.iter().all(is_stopped));
        kill_process(launcher, Signal::CONT).unwrap();
        wait_until("all to go on", || !pids.iter().any(is_stopped));
    }
    // The launcher must not stop after the signal that was to continue it.
    kill_process(launcher, Signal::TSTP).unwrap();
    wait_until("a rank to stop", || is_stopped(&pids[0]));
    kill_process(launcher, Signal::CONT).unwrap();
    wait_until("all to go on", || !pids.iter().any(is_stopped));
    kill_process(launcher, Signal::TERM).unwrap();
    assert_eq!(job.finish().0, Some(143));
}
