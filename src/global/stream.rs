//! The two directions of an authenticated connection, as byte streams.
//!
//! Encrypted, a stream is a series of Noise transport messages, each after its length in two
//! bytes. Both halves work on a socket that blocks and on one that does not.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::StatelessTransportState;

use crate::local::Uninherited;

pub type Socket = Arc<Uninherited<TcpStream>>;

const TAG: usize = 16;
const LARGEST_RECORD: usize = u16::MAX as usize;
/// The largest is a status report, which has some 400 bytes for each rank.
pub const LARGEST_CONTROL_MESSAGE: usize = 8 << 20;

pub struct SecureStream {
    pub reader: Reader,
    pub writer: Writer,
}

struct Cipher {
    keys: Arc<StatelessTransportState>,
    nonce: u64,
    record: Vec<u8>,
    plain: Vec<u8>,
}

/// The receiving end of a socket, from which another thread may take data for later.
pub struct Inlet {
    pub socket: Socket,
    drained: Mutex<VecDeque<u8>>,
}

pub struct Reader {
    inlet: Arc<Inlet>,
    cipher: Option<Cipher>,
    /// How much of the cipher's record has been received.
    filled: usize,
    /// What the caller has yet to take of the cipher's plain text.
    unread: std::ops::Range<usize>,
}

pub struct Writer {
    socket: Socket,
    cipher: Option<Cipher>,
    /// What the socket would not take.
    backlog: VecDeque<u8>,
}

impl SecureStream {
    pub fn new(socket: Uninherited<TcpStream>, keys: StatelessTransportState) -> Self {
        let (socket, keys) = (Arc::new(socket), Arc::new(keys));
        let cipher =
            || Some(Cipher { keys: keys.clone(), nonce: 0, record: Vec::new(), plain: Vec::new() });
        let inlet = Arc::new(Inlet { socket: socket.clone(), drained: Mutex::default() });
        Self {
            reader: Reader { inlet, cipher: cipher(), filled: 0, unread: 0..0 },
            writer: Writer { socket, cipher: cipher(), backlog: VecDeque::new() },
        }
    }

    pub fn socket(&self) -> &Socket {
        self.reader.socket()
    }

    /// Both ends must do this between the same two messages.
    pub fn stop_encrypting(&mut self) {
        (self.reader.cipher, self.writer.cipher) = (None, None);
    }
}

/// Turns "would block" into no bytes, and the end of the stream into an error.
fn progress(mut transfer: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        return match transfer() {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "its connection closed")),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            other => other,
        };
    }
}

impl Inlet {
    fn read(&self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let mut drained = self.drained.lock();
        if drained.is_empty() {
            progress(|| (&**self.socket).read_vectored(parts))
        } else {
            drained.read_vectored(parts)
        }
    }

    /// Moves what has arrived into memory, and returns how much that was. The socket must not block.
    pub fn drain(&self) -> io::Result<usize> {
        let (mut drained, mut buffer) = (self.drained.lock(), [0; 16 << 10]);
        let before = drained.len();
        while let bytes @ 1.. = progress(|| (&**self.socket).read(&mut buffer))? {
            drained.extend(&buffer[..bytes]);
        }
        Ok(drained.len() - before)
    }

    /// Drops what has arrived, and returns whether there was anything.
    pub fn discard(&self) -> bool {
        let _ = self.drain();
        !std::mem::take(&mut *self.drained.lock()).is_empty()
    }
}

impl Reader {
    pub fn socket(&self) -> &Socket {
        &self.inlet.socket
    }

    pub fn inlet(&self) -> Arc<Inlet> {
        self.inlet.clone()
    }

    /// Whether it holds a part of a record, which would be lost if the stream ended now.
    pub fn is_amid_record(&self) -> bool {
        self.filled > 0
    }

    /// Fills `parts` in order with what has arrived, and returns how much that was.
    pub fn read(&mut self, parts: [&mut [u8]; 2]) -> io::Result<usize> {
        if self.cipher.is_none() {
            return self.inlet.read(&mut parts.map(IoSliceMut::new));
        }
        let mut total = 0;
        for mut part in parts {
            while !part.is_empty() {
                if self.unread.is_empty() && !self.open_record()? {
                    return Ok(total);
                }
                let cipher = self.cipher.as_ref().expect("checked above");
                let taken = part.write(&cipher.plain[self.unread.clone()])?;
                self.unread.start += taken;
                total += taken;
            }
        }
        Ok(total)
    }

    /// Appends the next record to `buffer`, if all of it has arrived. The stream must be encrypted.
    pub fn read_record(&mut self, buffer: &mut Vec<u8>) -> io::Result<bool> {
        let has_arrived = !self.unread.is_empty() || self.open_record()?;
        let cipher = self.cipher.as_ref().expect("the stream is encrypted");
        buffer.extend_from_slice(&cipher.plain[std::mem::take(&mut self.unread)]);
        Ok(has_arrived)
    }

    /// Decrypts the next record if all of it has arrived. Never reads past its end, since what
    /// follows may not be encrypted.
    fn open_record(&mut self) -> io::Result<bool> {
        let cipher = self.cipher.as_mut().expect("the stream is encrypted");
        let end = loop {
            let end = match cipher.record[..self.filled] {
                [low, high, ..] => 2 + usize::from(u16::from_le_bytes([low, high])),
                _ => 2,
            };
            if self.filled == end {
                break end;
            }
            grow(&mut cipher.record, end);
            match self.inlet.read(&mut [IoSliceMut::new(&mut cipher.record[self.filled..end])])? {
                0 => return Ok(false),
                bytes => self.filled += bytes,
            }
        };
        grow(&mut cipher.plain, end);
        let opened =
            cipher.keys.read_message(cipher.nonce, &cipher.record[2..end], &mut cipher.plain);
        let forged =
            |_| io::Error::new(ErrorKind::InvalidData, "its traffic was altered on the way");
        (self.unread, self.filled) = (0..opened.map_err(forged)?, 0);
        cipher.nonce += 1;
        Ok(true)
    }

    /// Receives a control message. The socket's read timeout applies to each read.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut length = [0; 4];
        self.fill(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > LARGEST_CONTROL_MESSAGE {
            return Err(io::Error::new(ErrorKind::InvalidData, "it sent an oversized message"));
        }
        let mut body = vec![0; length];
        self.fill(&mut body)?;
        postcard::from_bytes(&body).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
    }

    fn fill(&mut self, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            match self.read([buffer, &mut []])? {
                0 => return Err(ErrorKind::TimedOut.into()),
                bytes => buffer = &mut buffer[bytes..],
            }
        }
        Ok(())
    }
}

fn grow(buffer: &mut Vec<u8>, length: usize) {
    buffer.resize(buffer.len().max(length), 0);
}

impl Writer {
    /// Sends `head`, then `body`, and keeps a copy of whatever the socket does not take.
    pub fn write(&mut self, mut head: &[u8], mut body: &[u8]) -> io::Result<()> {
        let Some(cipher) = &mut self.cipher else {
            return send_or_keep(&self.socket, &mut self.backlog, [head, body]);
        };
        while !head.is_empty() || !body.is_empty() {
            let (first, rest) = body.split_at(body.len().min(LARGEST_RECORD - TAG - head.len()));
            let plain = if head.is_empty() {
                first
            } else {
                cipher.plain.clear();
                cipher.plain.extend_from_slice(head);
                cipher.plain.extend_from_slice(first);
                &cipher.plain
            };
            grow(&mut cipher.record, plain.len() + TAG);
            let sealed = cipher.keys.write_message(cipher.nonce, plain, &mut cipher.record);
            let record = &cipher.record[..sealed.map_err(io::Error::other)?];
            cipher.nonce += 1;
            let length = (record.len() as u16).to_le_bytes();
            send_or_keep(&self.socket, &mut self.backlog, [&length, record])?;
            (head, body) = (&[], rest);
        }
        Ok(())
    }

    /// Offers the backlog to the socket, and returns how much of it is left.
    pub fn flush(&mut self) -> io::Result<usize> {
        if !self.backlog.is_empty() {
            let parts = <[_; 2]>::from(self.backlog.as_slices()).map(IoSlice::new);
            let sent = progress(|| send(&self.socket, &parts))?;
            self.backlog.drain(..sent);
        }
        Ok(self.backlog.len())
    }

    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// Sends a control message. The socket's write timeout applies to each write.
    pub fn send<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
        self.write(&(body.len() as u32).to_le_bytes(), &body)?;
        while let before @ 1.. = self.backlog() {
            if self.flush()? == before {
                return Err(ErrorKind::TimedOut.into());
            }
        }
        Ok(())
    }
}

fn send_or_keep(
    socket: &TcpStream,
    backlog: &mut VecDeque<u8>,
    parts: [&[u8]; 2],
) -> io::Result<()> {
    let mut sent = 0;
    if backlog.is_empty() {
        sent = progress(|| send(socket, &parts.map(IoSlice::new)))?;
    }
    for part in parts {
        backlog.extend(part.get(sent..).unwrap_or_default());
        sent = sent.saturating_sub(part.len());
    }
    Ok(())
}

/// `writev` would raise SIGPIPE in a program that has not set it aside.
fn send(socket: &TcpStream, parts: &[IoSlice]) -> io::Result<usize> {
    #[cfg(target_os = "linux")]
    const FLAGS: i32 = libc::MSG_NOSIGNAL;
    #[cfg(not(target_os = "linux"))]
    const FLAGS: i32 = 0;
    socket2::SockRef::from(socket).send_vectored_with_flags(parts, FLAGS)
}
