//! The first message on a connection, which says what it is for.

use std::net::SocketAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::handshake::{self, HandshakeError};
use super::secret::Secret;
use super::stream::SecureStream;
use crate::link::Queue;
use crate::local::HostId;
use crate::rank::Rank;

/// The pause before each further try, in milliseconds.
const PAUSES: [u64; 4] = [0, 100, 500, 2000];

#[derive(Serialize, Deserialize)]
pub enum Greeting {
    /// Answered with whether it is accepted.
    Data { group: u64, key: ConnectionKey, encrypted: bool },
    /// Answered with the callee's whereabouts, and a number for `ControlBack`.
    Control(Whereabouts),
    /// The second socket of a control connection. Answered with nothing.
    ControlBack(u64),
    /// Answered with the callee's time, and so is every later message.
    Clock,
}

/// What a data connection is for. `from` dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectionKey {
    pub from: Rank,
    pub to: Rank,
    pub queue: Queue,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Whereabouts {
    pub host_id: Option<HostId>,
    pub pid: u32,
}

impl Whereabouts {
    pub fn own() -> Self {
        Self { host_id: HostId::of_this_process(), pid: std::process::id() }
    }

    /// The process's number, if this process can see it.
    pub fn local_pid(&self) -> Option<u32> {
        (self.host_id.is_some() && self.host_id == HostId::of_this_process()).then_some(self.pid)
    }
}

/// Dials, greets and returns the answer. It waits for as long as the callee's host answers, and the
/// connection `is_wanted`.
pub fn call<Answer: DeserializeOwned>(
    address: SocketAddr,
    secret: &Secret,
    greeting: impl Fn(&SecureStream) -> Greeting,
    is_wanted: &dyn Fn() -> bool,
) -> Result<(SecureStream, Answer), HandshakeError> {
    let mut stream = handshake::dial_patiently(address, secret, is_wanted)?;
    let greeting = greeting(&stream);
    stream.writer.send(&greeting)?;
    handshake::await_answer(stream.socket(), is_wanted)?;
    let answer = stream.reader.receive()?;
    Ok((stream, answer))
}

/// Tries again if the callee [hangs up](handshake::is_hang_up).
pub fn persist<T>(attempt: impl Fn() -> Result<T, HandshakeError>) -> Result<T, HandshakeError> {
    for pause in PAUSES {
        match attempt() {
            Err(HandshakeError::Io(error)) if handshake::is_hang_up(&error) => {}
            outcome => return outcome,
        }
        std::thread::sleep(Duration::from_millis(pause));
    }
    attempt()
}
