//! A rank that stalls while it uses another's memory: a process that is stopped, left out and
//! continued, or a thread that outlasts the timeout.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Duration;

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::{AllReduceStrategy, Buffer, Communicator, Orchestrator};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::commands::{Running, succeed};
use crate::harness::{Links, Result, assert_mentions, config, form, in_parallel, secret};
use crate::processes::test_command;

/// One message holds a broadcast of this length, or one rank's share of an all-reduce.
pub const LENGTH: usize = 32 << 10;

fn join(address: &str, rank: usize) -> Communicator {
    let config = config()
        .with_global_address(address)
        .with_num_nodes(2)
        .with_node_rank(rank)
        .with_all_reduce_strategy(AllReduceStrategy::TwoShot)
        .with_timeout(Duration::from_secs(4));
    let comm = Communicator::with_config(&config).unwrap();
    comm.barrier().unwrap();
    comm
}

pub fn call<B: Buffer>(comm: &Communicator, role: &str, buffer: B) -> Result<B::Output> {
    if role.contains("broadcast") {
        comm.broadcast(buffer, 0)
    } else {
        comm.all_reduce(buffer, Sum)
    }
}

/// Runs `stall` in the midst of a kernel: on the thread that first touches a page in rank 1's share
/// of the buffer at `start`. It takes over SIGSEGV, so the test needs a process of its own.
fn stall_in_own_share(start: *const f32, stall: fn()) {
    static PAGE: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
    static STALL: OnceLock<fn()> = OnceLock::new();

    extern "C" fn on_fault(_: libc::c_int) {
        STALL.get().unwrap()();
        // SAFETY: the page gets back the access that it had.
        unsafe {
            libc::mprotect(PAGE.load(Ordering::SeqCst), 1, libc::PROT_READ | libc::PROT_WRITE)
        };
    }

    STALL.set(stall).unwrap();
    let element = start.wrapping_add(LENGTH * 3 / 4);
    // SAFETY: the handler undoes the protection, so every access succeeds in the end.
    unsafe {
        let page_size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let page = element.map_addr(|address| address / page_size * page_size).cast_mut().cast();
        PAGE.store(page, Ordering::SeqCst);
        libc::signal(libc::SIGSEGV, on_fault as extern "C" fn(_) as libc::sighandler_t);
        assert_eq!(libc::mprotect(page, 1, libc::PROT_NONE), 0);
    }
}

/// Makes this process stop in rank 1's share of the buffer at `start`.
pub fn stop_in_own_share(start: *const f32) {
    // SAFETY: it is a plain system call.
    stall_in_own_share(start, || _ = unsafe { libc::raise(libc::SIGSTOP) });
}

/// Joins as rank 1 if [`outlive`] has started this process. `call` gets the role, and must fail.
pub fn run_child(call: impl FnOnce(&Communicator, &str) -> Result<()>) {
    let (Ok(role), Ok(address)) = (std::env::var("ROLE"), std::env::var("ADDRESS")) else { return };
    println!("started");
    let outcome = call(&join(&address, 1), &role);
    assert!(outcome.is_err(), "the call succeeded on memory that had been taken back");
}

#[test]
#[ignore = "a rank of another test"]
fn child() {
    run_child(|comm, role| {
        let mut values = vec![1_f32; LENGTH];
        stop_in_own_share(values.as_ptr());
        call(comm, role, &mut values)
    });
}

/// Runs `fail` as rank 0 and the test `child` as rank 1, and continues that once it has been left
/// out. Returns the new group.
pub fn outlive<T>(
    child: &str,
    role: &str,
    fail: impl FnOnce(&Communicator) -> T,
) -> (Communicator, T) {
    let orchestrator = Orchestrator::start("127.0.0.1:0", secret()).unwrap();
    let address = orchestrator.address().to_string();
    let mut child = Running::start(test_command(child, role).env("ADDRESS", &address));
    child.await_line("started");
    let comm = join(&address, 0);
    let kept = fail(&comm);

    let pid = Pid::from_child(&child.0);
    let (_, status) = waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap();
    assert!(status.stopped(), "{role}: {status:?}");
    let survivor = comm.shrink().unwrap();
    kill_process(pid, Signal::CONT).unwrap();
    let (code, errors) = child.finish();
    assert_eq!(code, Some(0), "{role}: {errors}");
    (survivor, kept)
}

#[test]
fn it_changes_no_slice_of_a_survivor_and_gets_an_error() {
    in_parallel(["all_reduce", "broadcast"], |role| {
        let (survivor, mut values) = outlive("stopped::child", role, |comm| {
            let mut values = comm.shared_slice::<f32>(LENGTH).unwrap();
            values.fill(5.0);
            call(comm, role, &mut values).unwrap_err();
            values.fill(7.0);
            values
        });
        survivor.all_reduce(&mut values, Sum).unwrap();
        assert!(values[..] == [7.0; LENGTH], "{role}");
    });
}

/// Rank 0 times out while rank 1 is in a kernel that writes to rank 0's buffer.
#[test]
#[ignore = "the process of another test"]
fn two_threads() {
    if std::env::var("ROLE").is_err() {
        return;
    }
    let config = config()
        .with_all_reduce_strategy(AllReduceStrategy::TwoShot)
        .with_timeout(Duration::from_secs(2));
    let buffers = in_parallel(form(Links::Threads, 2, config), |comm| {
        let mut values = vec![1_f32; LENGTH];
        if comm.rank() == 1 {
            stall_in_own_share(values.as_ptr(), || std::thread::sleep(Duration::from_secs(4)));
        }
        let outcome = comm.all_reduce(&mut values, Sum);
        if comm.rank() == 0 {
            assert_mentions(&outcome, &["timed out"]);
            assert!(values[LENGTH / 2] == 2.0, "rank 1 has not written to rank 0's buffer");
            values.fill(7.0);
        }
        values
    });
    assert!(buffers[0] == [7.0; LENGTH], "rank 1 wrote to the buffer after the call had returned");
}

#[test]
fn a_failed_call_waits_for_a_thread_that_still_uses_its_buffer() {
    let report = succeed(&mut test_command("stopped::two_threads", "both ranks"));
    assert!(report.contains("1 passed"), "{report}");
}
