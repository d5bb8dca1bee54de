//! What the library installs in its host process, and that it can be told not to. Hooks last as long
//! as their process, so each case has processes of its own.

use std::time::Duration;

use burn_ccl::{CollectiveConfig, Communicator};

use crate::commands::{Running, start_rank};
use crate::harness::free_address;
use crate::processes::test_command;

#[test]
#[ignore = "a rank of other tests"]
fn child() {
    match std::env::var("ROLE").as_deref() {
        Ok("panic") => {
            let config = CollectiveConfig::default().with_num_nodes(1).with_num_devices(2);
            let ranks =
                Communicator::connect(&config.with_timeout(Duration::from_secs(1))).unwrap();
            std::thread::scope(|scope| {
                let borrower = scope.spawn(|| {
                    ranks[1].send_slice(&[0_u8], 0).unwrap();
                    panic!("on purpose");
                });
                borrower.join().unwrap_err();
            });
            eprintln!("{:?}", ranks[0].barrier());
        }
        Ok("exit") => {
            let comm = Communicator::from_env().unwrap();
            if comm.rank() == 0 {
                eprintln!("{:?}", comm.barrier());
            }
            std::process::exit(0);
        }
        Ok("fork") => {
            let _comm = Communicator::from_env().unwrap();
            eprintln!("the child has sockets: {}", sockets_of_a_forked_child() > 0);
        }
        _ => {}
    }
}

fn sockets_of_a_forked_child() -> i32 {
    // SAFETY: the child makes only system calls, and exits with the count.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let mut status: libc::stat = std::mem::zeroed();
            let mut is_socket = |fd| {
                libc::fstat(fd, &mut status) == 0 && status.st_mode & libc::S_IFMT == libc::S_IFSOCK
            };
            libc::_exit((3..200).filter(|&fd| is_socket(fd)).count() as i32);
        }
        let mut status = 0;
        libc::waitpid(child, &mut status, 0);
        libc::WEXITSTATUS(status)
    }
}

#[test]
fn each_hook_does_its_job_unless_it_is_switched_off() {
    let cases = [
        ("panic", 1, ["it panicked", "Timeout"]),
        ("exit", 2, ["Finished", "Lost"]),
        ("fork", 2, ["sockets: false", "sockets: true"]),
    ];
    for (role, size, expected) in cases {
        for (switch, expected) in ["", "off"].into_iter().zip(expected) {
            let address = free_address();
            let start = |rank| {
                let mut command = test_command("hooks::child", role);
                command.env("BURN_CCL_HOOKS", switch);
                start_rank(command, rank, size, &address, "auto")
            };
            let mut ranks: Vec<Running> = (0..size).map(start).collect();
            let (_, errors) = ranks[0].finish();
            assert!(errors.contains(expected), "{role} with hooks `{switch}`: {errors}");
        }
    }
}
