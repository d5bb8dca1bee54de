//! How an error travels between processes.
//!
//! The order of the variants and fields here is the format, so the public enum is free to change.
//! Any change here needs a new version in the handshake.

use std::io::ErrorKind;

use serde::{Deserialize, Serialize};

use crate::error::CollectiveError;

/// For `#[serde(with = "WireError")]`.
#[derive(Serialize, Deserialize)]
#[serde(remote = "CollectiveError")]
pub(crate) enum WireError {
    Config(String),
    System {
        action: String,
        cause: String,
        #[serde(with = "kind")]
        kind: ErrorKind,
    },
    WrongSecret {
        address: String,
    },
    Conflict(String),
    NeverJoined {
        missing: Vec<usize>,
        seconds: f64,
    },
    Mismatch {
        ranks: [usize; 2],
        calls: [String; 2],
    },
    ModelsDiffer {
        rank: usize,
        parameters: [String; 2],
    },
    ReplicasDiffer {
        parameter: String,
        ranks: Vec<usize>,
    },
    InvalidCall {
        rank: usize,
        reason: String,
    },
    Aborted {
        rank: usize,
        reason: String,
    },
    Finished {
        rank: usize,
        job_rank: Option<usize>,
        calls: u64,
    },
    Lost {
        rank: usize,
        cause: String,
    },
    Timeout {
        rank: usize,
        call: String,
        seconds: f64,
        cause: String,
        others: String,
    },
    Deadlock {
        ranks: Vec<usize>,
        cycle: String,
    },
    OtherGroupFailed {
        cause: String,
        is_survivable: bool,
    },
    OrchestratorLost(String),
    Excluded,
    NoQuorum {
        silent: Vec<usize>,
    },
    Plan(String),
    NotRegistered(u64),
    AlreadyRegistered(u64),
}

/// A kind travels as its position in a list of ours, since the standard library numbers none.
mod kind {
    use std::io::ErrorKind::{self, *};

    use serde::{Deserialize, Deserializer, Serializer};

    /// A kind that is not listed arrives as the first.
    #[rustfmt::skip]
    const KINDS: [ErrorKind; 39] = [
        Other, NotFound, PermissionDenied, ConnectionRefused, ConnectionReset, HostUnreachable,
        NetworkUnreachable, ConnectionAborted, NotConnected, AddrInUse, AddrNotAvailable,
        NetworkDown, BrokenPipe, AlreadyExists, WouldBlock, NotADirectory, IsADirectory,
        DirectoryNotEmpty, ReadOnlyFilesystem, StaleNetworkFileHandle, InvalidInput, InvalidData,
        TimedOut, WriteZero, StorageFull, NotSeekable, QuotaExceeded, FileTooLarge, ResourceBusy,
        ExecutableFileBusy, Deadlock, CrossesDevices, TooManyLinks, InvalidFilename,
        ArgumentListTooLong, Interrupted, Unsupported, UnexpectedEof, OutOfMemory,
    ];

    pub fn serialize<S: Serializer>(kind: &ErrorKind, serializer: S) -> Result<S::Ok, S::Error> {
        let position = KINDS.iter().position(|listed| listed == kind);
        serializer.serialize_u8(position.unwrap_or(0) as u8)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ErrorKind, D::Error> {
        let position = usize::from(u8::deserialize(deserializer)?);
        Ok(KINDS.get(position).copied().unwrap_or(Other))
    }
}
