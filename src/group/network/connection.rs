//! A control connection: messages both ways, and an end that tells a death from a cut.
//!
//! When a process dies, its system closes each socket in order, unless that has unread data: then it
//! resets it, just as a firewall might. So between machines each direction has a socket of its own.
//! The one on which a process writes never has unread data, and its orderly end is proof of death.
//! Within a machine one socket will do, since the system says whether a process has exited.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use socket2::SockRef;

use crate::global::check_answers;
use crate::global::greeting::{Greeting, Whereabouts, call};
use crate::global::handshake::HandshakeError;
use crate::global::secret::Secret;
use crate::global::stream::{LARGEST_CONTROL_MESSAGE, Reader, SecureStream, Writer};
use crate::group::protocol::Message;

/// A peer that lets this much pile up counts as cut off.
const LARGEST_BACKLOG: usize = 64 << 20;
const LENGTH: usize = size_of::<u32>();

pub struct Connection {
    reader: Reader,
    writer: Writer,
    /// The peer's process, if it is on this machine.
    pub pid: Option<u32>,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    /// Why writing has failed. What the peer sent before that can still be read.
    write_error: Option<io::Error>,
}

impl Connection {
    pub fn new(reader: Reader, writer: Writer, pid: Option<u32>) -> io::Result<Self> {
        reader.socket().set_nonblocking(true)?;
        writer.socket().set_nonblocking(true)?;
        Ok(Self { reader, writer, pid, inbox: Vec::new(), outbox: Vec::new(), write_error: None })
    }

    /// Waits for as long as the callee's host answers, and the connection `is_wanted`.
    pub fn dial(
        address: SocketAddr,
        secret: &Secret,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Self, HandshakeError> {
        let greeting = |_: &_| Greeting::Control(Whereabouts::own());
        let (first, (callee, number)): (_, (Whereabouts, u64)) =
            call(address, secret, greeting, is_wanted)?;
        let (SecureStream { mut reader, writer }, pid) = (first, callee.local_pid());
        if pid.is_none() {
            let (second, ()) = call(address, secret, |_| Greeting::ControlBack(number), is_wanted)?;
            reader = second.reader;
        }
        Ok(Self::new(reader, writer, pid)?)
    }

    pub fn inbound_socket(&self) -> &TcpStream {
        self.reader.socket()
    }

    /// Nothing is sent before [`flush`](Self::flush).
    pub fn queue(&mut self, message: &Message) {
        let body = postcard::to_stdvec(message).expect("a message is plain data");
        self.outbox.extend((body.len() as u32).to_le_bytes());
        self.outbox.extend(body);
    }

    /// Returns whether the socket has taken everything, or never will.
    pub fn flush(&mut self) -> bool {
        let outbox = std::mem::take(&mut self.outbox);
        if self.write_error.is_none() {
            let backlog = self.writer.write(&[], &outbox).and_then(|()| self.writer.flush());
            self.write_error = match backlog {
                Ok(..LARGEST_BACKLOG) => None,
                Ok(_) => Some(io::Error::other("it has long stopped reading")),
                Err(error) => Some(error),
            };
        }
        self.write_error.is_some() || self.writer.backlog() == 0
    }

    /// Appends the messages that have arrived. The orderly end is [`ErrorKind::UnexpectedEof`].
    pub fn receive(&mut self, messages: &mut Vec<Message>) -> io::Result<()> {
        loop {
            match self.reader.read_record(&mut self.inbox) {
                Ok(true) => self.decode(messages)?,
                Ok(false) => return Ok(()),
                Err(_) if self.reader.is_amid_record() || !self.inbox.is_empty() => {
                    return Err(io::Error::other("its connection broke off in a message"));
                }
                // A write that meets a reset leaves only the end of the stream for the next read.
                Err(_) if self.pid.is_some() && self.write_error.is_some() => {
                    return Err(ErrorKind::ConnectionReset.into());
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn decode(&mut self, messages: &mut Vec<Message>) -> io::Result<()> {
        let mut rest = &self.inbox[..];
        while let Some((length, after)) = rest.split_first_chunk::<LENGTH>() {
            let length = u32::from_le_bytes(*length) as usize;
            if length > LARGEST_CONTROL_MESSAGE {
                return Err(io::Error::new(ErrorKind::InvalidData, "it sent an oversized message"));
            }
            let Some((body, after)) = after.split_at_checked(length) else { break };
            let garbled = |error| io::Error::new(ErrorKind::InvalidData, error);
            messages.push(postcard::from_bytes(body).map_err(garbled)?);
            rest = after;
        }
        self.inbox.drain(..self.inbox.len() - rest.len());
        Ok(())
    }

    /// Fails if the other host has stopped answering.
    pub fn check(&self) -> io::Result<()> {
        check_answers(self.reader.socket()).and(check_answers(self.writer.socket()))
    }

    pub fn write_error(&self) -> Option<&io::Error> {
        self.write_error.as_ref()
    }

    /// Closes it so that the peer does not take this process for dead.
    pub fn reset(self) {
        for socket in [self.inbound_socket(), self.writer.socket()] {
            let _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
        }
    }
}
