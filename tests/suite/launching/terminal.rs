//! `burn-ccl run`, typed into a shell on a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{null, null_mut};

use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};
use tempfile::TempDir;

use super::{is_stopped, wait_until};
use crate::commands::{BURN_CCL, Running};

const ENTER_SCREEN: &str = "\x1b[?1049h";
const LEAVE_SCREEN: &str = "\x1b[?1049l";
/// What every rank's script starts with. `dash` runs a foreground command by `vfork`, in which it
/// cannot be stopped.
const PRELUDE: &str = r#"
    echo $$ >new-$BURN_CCL_RANK; mv new-$BURN_CCL_RANK pid-$BURN_CCL_RANK
    await() { until [ -e $1 ]; do sleep 0.01 & wait; done; }
    rank0() { [ $BURN_CCL_RANK = 0 ]; }
"#;

/// An interactive `dash`, which does not put the terminal's modes in order by itself.
struct Session {
    terminal: File,
    /// What has been shown since the last text that was awaited.
    unread: String,
    folder: TempDir,
    _shell: Running,
}

impl Session {
    /// `script` is saved as `rank`, for `$RUN` to start twice.
    fn start(script: &str) -> Self {
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: the call fills in two new descriptors, which nothing else owns.
        let (terminal, device) = unsafe {
            assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), null()), 0);
            (File::from_raw_fd(ours), OwnedFd::from_raw_fd(theirs))
        };
        rustix::io::fcntl_setfd(&terminal, rustix::io::FdFlags::CLOEXEC).unwrap();
        rustix::io::ioctl_fionbio(&terminal, true).unwrap();
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("rank"), format!("{PRELUDE}{script}")).unwrap();
        std::os::unix::fs::symlink(BURN_CCL, folder.path().join("burn-ccl")).unwrap();

        let mut shell = Command::new("sh");
        shell.arg("-i").current_dir(&folder).env("RUN", "./burn-ccl run -n 2 sh rank");
        let stream = || device.try_clone().unwrap();
        shell.env("PS1", "prompt> ").stdin(stream()).stdout(stream()).stderr(stream());
        let own_terminal = || {
            rustix::process::setsid()?;
            // A test runner in the background ignores these, and its children would too.
            for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
                // SAFETY: the default action runs no code of ours.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: the closure only makes system calls.
        let shell = Running::start(unsafe { shell.pre_exec(own_terminal) });
        let mut session = Self { terminal, unread: String::new(), folder, _shell: shell };
        session.expect("prompt> ");
        session
    }

    fn press(&mut self, keys: &str) {
        self.terminal.write_all(keys.as_bytes()).unwrap();
    }

    /// Returns what was shown before `text`.
    #[track_caller]
    fn expect(&mut self, text: &str) -> String {
        wait_until(text, || {
            let mut buffer = [0; 1 << 16];
            let length = self.terminal.read(&mut buffer).unwrap_or(0);
            let shown = String::from_utf8_lossy(&buffer[..length]);
            print!("{}", shown.replace('\x1b', "ESC"));
            self.unread += &shown;
            self.unread.contains(text)
        });
        let (before, after) = self.unread.split_once(text).unwrap();
        let before = before.into();
        self.unread = after.into();
        before
    }

    #[track_caller]
    fn expect_status(&mut self, status: u8) -> String {
        let shown = self.expect("prompt> ");
        self.press("echo status=$?.\n");
        self.expect(&format!("status={status}."));
        self.expect("prompt> ");
        shown
    }

    fn modes(&self) -> String {
        format!("{:?}", tcgetattr(&self.terminal).unwrap())
    }

    fn pids(&self) -> [u32; 2] {
        [0, 1].map(|rank| {
            let file = self.folder.path().join(format!("pid-{rank}"));
            wait_until("a rank to start", || file.exists());
            std::fs::read_to_string(file).unwrap().trim().parse().unwrap()
        })
    }
}

#[test]
fn rank_0_alone_has_the_keys_the_screen_and_its_size() {
    let mut session = Session::start(
        r#"rank0 || { [ -t 0 ] || [ -t 1 ] || [ -t 2 ] || echo "other has none" >&2; exit; }
        [ -t 0 ] && [ -t 1 ] && [ -t 2 ] && printf 'name? '
        read -r name </dev/tty
        trap 'stty size; exit 0' WINCH
        echo "hello $name"; await never"#,
    );
    session.press("$RUN\n");
    let before = session.expect("name? ");
    session.press("you\n");
    let between = session.expect("hello you");
    let size = Winsize { ws_row: 33, ws_col: 111, ws_xpixel: 0, ws_ypixel: 0 };
    tcsetwinsize(&session.terminal, size).unwrap();
    let shown = [before, between, session.expect_status(0)].concat();
    assert!(shown.contains("33 111") && shown.contains("[rank 1] other has none"), "{shown}");
}

#[test]
fn lines_wait_for_a_dashboard_and_the_terminal_is_restored_however_it_ends() {
    for (ending, status) in [(r"stty $modes; printf '\033[?1049l'", 0), ("kill -9 $$", 137)] {
        let mut session = Session::start(&format!(
            r#"rank0 || {{ await raw; seq 40000; echo warning >&2; touch written; exit; }}
            modes=$(stty -g); printf '\033[?1049h'; stty raw -echo; touch raw
            await written; sleep 0.3; printf drawn
            [ "$(head -c 1)" = "$(printf '\3')" ] && {{ {ending}; }}"#
        ));
        let modes = session.modes();
        session.press("$RUN\n");
        session.expect(ENTER_SCREEN);
        assert_eq!(session.expect("drawn"), "");
        // In raw mode, Ctrl-C is a key like any other.
        session.press("\x03");
        assert_eq!(session.expect(LEAVE_SCREEN).replace(ENTER_SCREEN, ""), "");
        let shown = session.expect_status(status);
        assert!(shown.contains("[rank 1] warning\r\n"));
        assert!((1..=40_000).step_by(997).all(|line| shown.contains(&format!("{line}\r\n"))));
        assert!(shown.lines().count() > 40_000);
        assert_eq!(session.modes(), modes);
    }
}

#[test]
fn lines_go_on_waiting_for_a_dashboard_that_stops_itself() {
    let mut session = Session::start(
        r#"rank0 || { await raw; echo line; touch written; exit; }
        stty raw; touch raw; await written; sleep 0.3; kill -TSTP $$
        sleep 0.3; printf drawn; stty -raw"#,
    );
    let modes = session.modes();
    session.press("$RUN\n");
    let before = session.expect("prompt> ");
    assert_eq!(session.modes(), modes);
    // Longer than lines wait for a dashboard to leave its screen.
    std::thread::sleep(std::time::Duration::from_millis(300));
    session.press("fg\n");
    assert!(!(before + &session.expect("drawn")).contains("line"));
    assert!(session.expect_status(0).contains("line"));
}

#[test]
fn ctrl_c_reaches_each_rank_once_and_a_second_kills() {
    let mut session = Session::start(
        r#"trap 'echo "caught $BURN_CCL_RANK"' INT; touch ready-$BURN_CCL_RANK
        rank0 || { await ready-0; echo ready; }; await never"#,
    );
    session.press("$RUN\n");
    session.expect("ready");
    session.press("\x03");
    let shown = session.expect("caught 1");
    session.press("\x03");
    let after = session.expect_status(137);
    assert_eq!(shown.matches("caught 0").count(), 1, "{shown}");
    assert!(!after.contains("caught 1"), "{after}");
}

#[test]
fn ctrl_c_rules_out_a_restart_and_ends_the_script_around_the_launcher() {
    let mut session = Session::start("rank0 || { await pid-0; echo ready; }; exec sleep 100");
    session.press("sh -c './burn-ccl run -n 2 --max-restarts 3 sh rank; echo went$0' -on\n");
    session.expect("ready");
    session.press("\x03");
    let shown = session.expect("failed with status 130");
    assert!(!shown.contains("went-on"), "{shown}");
    assert!(!session.expect("\n").contains("restart"));
    session.press("echo end$?\n");
    assert!(!session.expect("end130").contains("went-on"));
}

#[test]
fn ctrl_z_stops_the_job_and_fg_gives_rank_0_its_terminal_back() {
    for command in ["$RUN\n", "sh -c '$RUN; exit'\n"] {
        let mut session = Session::start(
            r#"rank0 || { await ready; echo ready; await done; exit; }
            stty -echo; touch ready; read -r line; echo "got $line"; touch done"#,
        );
        let modes = session.modes();
        session.press(command);
        session.expect("ready");
        let (pids, own_modes) = (session.pids(), session.modes());
        session.press("\x1a");
        session.expect("prompt> ");
        wait_until("the ranks to stop", || pids.iter().all(is_stopped));
        assert_eq!(session.modes(), modes);

        session.press("fg\n");
        wait_until("the ranks to go on", || !pids.iter().any(is_stopped));
        assert_eq!(session.modes(), own_modes);
        session.press("text\n");
        assert!(session.expect_status(0).contains("got text"));
        assert_eq!(session.modes(), modes);
    }
}

#[test]
fn a_job_in_the_background_leaves_the_terminal_to_the_shell() {
    let mut session = Session::start(
        r#"rank0 || { await pid-0; echo ready; await done; exit; }
        await go; read -r line; echo "got [$line]"; touch done"#,
    );
    session.press("$RUN\n");
    session.expect("ready");
    let pids = session.pids();
    session.press("\x1a");
    session.expect("prompt> ");
    session.press("bg\n");
    wait_until("the ranks to go on", || !pids.iter().any(is_stopped));
    session.press("touch go\n");
    wait_until("rank 0's read to stop the job", || pids.iter().all(is_stopped));
    session.press("fg\n");
    wait_until("the ranks to go on", || !pids.iter().any(is_stopped));
    session.press("text\n");
    session.expect("got [text]");
    session.expect_status(0);

    for command in ["$RUN & wait\n", "$RUN | cat\n"] {
        session.press(command);
        assert!(session.expect_status(0).contains("got []"), "{command}");
    }
}

#[test]
fn a_restarted_rank_0_gets_the_terminal_and_a_missing_program_returns_it() {
    let mut session = Session::start(
        r#"rank0 || exit 0; [ -e once ] || { touch once; stty raw; exit 3; }
        echo again; read -r line; echo "got $line""#,
    );
    session.press("./burn-ccl run -n 2 --max-restarts 1 sh rank\n");
    session.expect("again\r\n");
    session.press("text\n");
    assert!(session.expect_status(0).contains("got text"));
    session.press("sh -c './burn-ccl run -n 2 ./missing; read -r line; echo \"$line$line\"'\n");
    session.expect("cannot start");
    session.press("twice\n");
    session.expect("twicetwice");
}
