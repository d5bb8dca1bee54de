//! Stands in for `libnccl.so.2` as far as starting a communicator goes. It moves no data.
//!
//! Ranks meet through files in the working folder, so a start ends only once every rank has begun
//! it. Each call is printed. The variable `STAND_IN` picks a fault:
//!
//! | Value | Fault |
//! |---|---|
//! | `old` | It is version 2.13 |
//! | `no-id` | `ncclGetUniqueId` fails |
//! | `fails-at-once` | `ncclCommInitRankConfig` fails |
//! | `fails-later` | The start fails after a few polls, and the other ranks wait for it |
//! | `fails-last` | The start fails here, and succeeds on the other ranks |
//! | `fails-first-time` | Like `fails-later`, for the process's first communicator only |
//! | `hangs` | The start never ends |

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{env, fs, process};

const SUCCESS: c_int = 0;
const SYSTEM_ERROR: c_int = 2;
const INVALID_ARGUMENT: c_int = 4;
const INVALID_USAGE: c_int = 5;
const IN_PROGRESS: c_int = 7;
const MAGIC: u32 = 0xcafe_beef;

#[repr(C)]
struct UniqueId([u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cta_settings: [c_int; 3],
    net_name: *const c_char,
}

#[repr(C)]
struct EncryptionConfig {
    size: usize,
    magic: u32,
    version: u32,
    mode: c_int,
    psk: *const c_char,
}

struct Communicator {
    id: u64,
    size: c_int,
    polls: u32,
    fails_later: bool,
}

fn has_fault(name: &str) -> bool {
    env::var("STAND_IN").is_ok_and(|fault| fault == name)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut c_int) -> c_int {
    *version = if has_fault("old") { 21304 } else { 23207 };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_: c_int) -> *const c_char {
    c"unhandled system error".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: *const Communicator) -> *const c_char {
    c"no room\nin /dev/shm".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSetEncryption(config: &EncryptionConfig) -> c_int {
    // SAFETY: the key is a C string.
    let key = unsafe { CStr::from_ptr(config.psk) }.to_string_lossy();
    println!("nccl: key {key}");
    let is_valid = (config.size, config.magic, config.mode) == (32, MAGIC, 1) && key.len() >= 32;
    if is_valid { SUCCESS } else { INVALID_ARGUMENT }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> c_int {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    println!("nccl: unique id");
    id.0[..4].copy_from_slice(&process::id().to_le_bytes());
    id.0[4..8].copy_from_slice(&COUNT.fetch_add(1, Relaxed).to_le_bytes());
    if has_fault("no-id") { SYSTEM_ERROR } else { SUCCESS }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    communicator: &mut Option<Box<Communicator>>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: &Config,
) -> c_int {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let has_net_name = config.version >= 21700 && config.size >= size_of::<Config>();
    // SAFETY: the name is a C string.
    let network = if has_net_name { unsafe { CStr::from_ptr(config.net_name) } } else { c"any" };
    let interface = env::var("NCCL_SOCKET_IFNAME").unwrap_or_default();
    println!("nccl: init {rank} of {size}, network {network:?}, interface {interface:?}");
    if (config.magic, config.blocking) != (MAGIC, 0) {
        return INVALID_ARGUMENT;
    } else if has_fault("fails-at-once") {
        return SYSTEM_ERROR;
    }
    let id = u64::from_le_bytes(*id.0.first_chunk().unwrap());
    let is_first = COUNT.fetch_add(1, Relaxed) == 0;
    let fails_later = has_fault("fails-later") || is_first && has_fault("fails-first-time");
    if !fails_later && !has_fault("hangs") {
        fs::write(format!("{id}-{rank}"), "").unwrap();
    }
    *communicator = Some(Box::new(Communicator { id, size, polls: 0, fails_later }));
    IN_PROGRESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(communicator: &mut Communicator, state: &mut c_int) -> c_int {
    let Communicator { id, size, polls, fails_later } = communicator;
    *polls += 1;
    let all_have_joined = (0..*size).all(|rank| fs::exists(format!("{id}-{rank}")).unwrap());
    let has_failed = *fails_later && *polls > 20 || all_have_joined && has_fault("fails-last");
    *state = match all_have_joined {
        _ if has_failed => SYSTEM_ERROR,
        true => SUCCESS,
        false => IN_PROGRESS,
    };
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(_: &mut Communicator) -> c_int {
    println!("nccl: finalize");
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(_: Box<Communicator>) -> c_int {
    println!("nccl: abort");
    SUCCESS
}

macro_rules! refused {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            INVALID_USAGE
        }
    )*};
}

refused!(ncclGroupStart ncclGroupEnd ncclSend ncclRecv);
refused!(ncclAllReduce ncclReduce ncclReduceScatter ncclBroadcast ncclAllGather);
