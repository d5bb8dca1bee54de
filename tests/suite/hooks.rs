//! What the library installs in its host process, and that it can be told not to. Hooks last as long
//! as their process, so each case has processes of its own.

use std::time::Duration;

use burn_ccl::ReduceOperation::Sum;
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
            eprintln!("the child has sockets: {}", in_forked_child(count_sockets) > 0);
        }
        Ok("calls in a child") => calls_in_a_child_are_refused(),
        _ => {}
    }
}

fn calls_in_a_child_are_refused() {
    let comm = Communicator::from_env().unwrap();
    comm.start(Communicator::barrier).wait().unwrap();
    if comm.rank() == 1 {
        let refusals = in_forked_child(|| {
            let outcomes = [
                comm.all_reduce(&mut [100_u8], Sum),
                comm.send_slice(&[100_u8], 0),
                comm.start(Communicator::barrier).wait(),
                comm.shared_slice::<u8>(1).map(drop),
                comm.shrink().map(drop),
            ];
            let errors = outcomes.into_iter().filter_map(Result::err);
            errors.filter(|error| error.to_string().contains("forked child")).count()
        });
        assert_eq!(refusals, 5);
    }
    // What a child drops, or waits for, is still its parent's.
    let mut shared = comm.shared_slice::<u8>(1 << 20).unwrap();
    shared.fill(1);
    let pending = comm.start_receive_slice(vec![0_u8], 1 - comm.rank());
    let mut inherited = Some((comm, shared, pending));
    let is_refused = in_forked_child(|| inherited.take().unwrap().2.wait().is_err().into());
    assert_eq!(is_refused, 1);
    let (comm, mut shared, pending) = inherited.unwrap();
    comm.barrier().unwrap();
    comm.send_slice(&[7_u8], 1 - comm.rank()).unwrap();
    assert_eq!(pending.wait().unwrap(), [7]);
    comm.all_reduce(&mut shared, Sum).unwrap();
    assert!(shared.iter().all(|&value| value == 2));

    let mut inherited = Some((comm, shared));
    in_forked_child(|| {
        inherited = None;
        0
    });
    let (comm, mut shared) = inherited.unwrap();
    comm.all_reduce(&mut shared, Sum).unwrap();
    assert!(shared.iter().all(|&value| value == 4));

    let mut sum = [1_u8];
    comm.all_reduce(&mut sum, Sum).unwrap();
    assert_eq!(sum, [2]);
}

fn count_sockets() -> usize {
    // SAFETY: zeros are a valid `stat`, and the call only fills it in.
    let is_socket = |&fd: &i32| unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        libc::fstat(fd, &mut status) == 0 && status.st_mode & libc::S_IFMT == libc::S_IFSOCK
    };
    (3..200).filter(is_socket).count()
}

fn in_forked_child(count: impl FnOnce() -> usize) -> i32 {
    // SAFETY: the child exits with the count, or is ended by the alarm.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(10);
            libc::_exit(count() as i32);
        }
        let mut status = 0;
        libc::waitpid(child, &mut status, 0);
        assert!(libc::WIFEXITED(status));
        libc::WEXITSTATUS(status)
    }
}

#[test]
fn a_forked_child_cannot_speak_for_its_parent() {
    for link in ["auto", "tcp"] {
        let address = free_address();
        let command = || test_command("hooks::child", "calls in a child");
        let mut ranks = [0, 1].map(|rank| start_rank(command(), rank, 2, &address, link));
        for (code, errors) in ranks.iter_mut().map(Running::finish) {
            assert_eq!(code, Some(0), "{link}: {errors}");
        }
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
