//! Proves that both ends of a new connection know the secret, and agrees on keys.
//!
//! The caller sends [`MAGIC`] and the first message of Noise `NNpsk0`. The callee answers with
//! [`MAGIC`] and the second message, or with zeros in its place if the secret is wrong. Nothing of
//! a length that the other side chooses is read before it has proved itself.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use socket2::{SockRef, TcpKeepalive};

use super::secret::Secret;
use super::stream::SecureStream;

/// The last byte is the version of every protocol and of the shared-memory layout.
const MAGIC: [u8; 8] = *b"burnccl\x03";
const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// A public key and a tag.
const MESSAGE: usize = 48;
/// How long either side waits for the other before it has proved itself.
pub const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("it has another secret")]
    WrongSecret,
    #[error("it runs another version of burn-ccl")]
    WrongVersion,
    #[error("it is not a burn-ccl job")]
    NotBurnCcl,
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn noise(secret: &Secret, is_caller: bool) -> Result<snow::HandshakeState, snow::Error> {
    let key = secret.key();
    // ring has all but the key exchange.
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    let builder = snow::Builder::with_resolver(NOISE.parse()?, Box::new(resolver));
    let builder = builder.prologue(&MAGIC)?.psk(0, &key)?;
    if is_caller { builder.build_initiator() } else { builder.build_responder() }
}

pub fn dial(
    address: SocketAddr,
    secret: &Secret,
    limit: Duration,
) -> Result<SecureStream, HandshakeError> {
    let deadline = Instant::now() + limit;
    let socket = TcpStream::connect_timeout(&address, limit)?;
    // Dialling a free local port can connect a socket to itself.
    if socket.local_addr()? == address {
        SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        return Err(io::Error::from(ErrorKind::ConnectionRefused).into());
    }
    configure(&socket)?;
    let mut noise = noise(secret, true).map_err(io::Error::other)?;
    write(&socket, Some(&mut noise))?;
    let answer = read(&socket, deadline)?;
    noise.read_message(&answer, &mut []).map_err(|_| HandshakeError::WrongSecret)?;
    finish(socket, noise)
}

/// The first message could be a replay, so the caller is proved only by the next one it sends.
pub fn answer(socket: TcpStream, secret: &Secret) -> Result<SecureStream, HandshakeError> {
    configure(&socket)?;
    let mut noise = noise(secret, false).map_err(io::Error::other)?;
    let verdict = read(&socket, Instant::now() + DEADLINE).and_then(|opening| {
        noise.read_message(&opening, &mut []).map_err(|_| HandshakeError::WrongSecret)
    });
    if matches!(verdict, Err(HandshakeError::WrongSecret | HandshakeError::WrongVersion)) {
        write(&socket, None)?;
    }
    verdict?;
    write(&socket, Some(&mut noise))?;
    finish(socket, noise)
}

fn write(mut socket: &TcpStream, noise: Option<&mut snow::HandshakeState>) -> io::Result<()> {
    let mut packet = [0; MAGIC.len() + MESSAGE];
    packet[..MAGIC.len()].copy_from_slice(&MAGIC);
    if let Some(noise) = noise {
        noise.write_message(&[], &mut packet[MAGIC.len()..]).map_err(io::Error::other)?;
    }
    socket.write_all(&packet)
}

fn read(mut socket: &TcpStream, deadline: Instant) -> Result<[u8; MESSAGE], HandshakeError> {
    let (mut packet, mut filled) = ([0; MAGIC.len() + MESSAGE], 0);
    while filled < packet.len() {
        let left = deadline.saturating_duration_since(Instant::now());
        socket.set_read_timeout(Some(left.max(Duration::from_micros(1))))?;
        match socket.read(&mut packet[filled..]) {
            Ok(0) => return Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
            Ok(bytes) => filled += bytes,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(io::Error::from(ErrorKind::TimedOut).into());
            }
            Err(error) => return Err(error.into()),
        }
        if !MAGIC.starts_with(&packet[..filled.min(MAGIC.len() - 1)]) {
            return Err(HandshakeError::NotBurnCcl);
        }
    }
    let (magic, message) = packet.split_last_chunk().expect("the packet ends with the message");
    if magic == MAGIC { Ok(*message) } else { Err(HandshakeError::WrongVersion) }
}

fn finish(socket: TcpStream, noise: snow::HandshakeState) -> Result<SecureStream, HandshakeError> {
    socket.set_read_timeout(Some(DEADLINE))?;
    Ok(SecureStream::new(socket, noise.into_stateless_transport_mode().map_err(io::Error::other)?))
}

/// The system's probes notice a host that has vanished, and unlike a heartbeat of our own, they
/// are answered for a process that is merely stopped in a debugger.
fn configure(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_write_timeout(Some(DEADLINE))?;
    let probes =
        TcpKeepalive::new().with_time(Duration::from_secs(4)).with_interval(Duration::from_secs(2));
    SockRef::from(socket).set_tcp_keepalive(&probes.with_retries(5))
}

/// Gives up on a connection whose data goes unacknowledged. For control connections only: the
/// limit also ends one whose reader is merely busy.
pub fn limit_silence(socket: &TcpStream) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    SockRef::from(socket).set_tcp_user_timeout(Some(Duration::from_secs(9)))?;
    socket.set_read_timeout(None)
}
