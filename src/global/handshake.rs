//! Proves that both ends of a new connection know the secret, and agrees on keys.
//!
//! The caller sends [`MAGIC`] and the first message of Noise `NNpsk0`. The callee answers with
//! [`MAGIC`] and the second message, or with zeros in its place if the secret is wrong. Nothing of
//! a length that the other side chooses is read before it has proved itself.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use socket2::{Domain, SockRef, TcpKeepalive, Type};

use super::secret::Secret;
use super::stream::SecureStream;
use super::tcp_state::check_answers;
use crate::local::Uninherited;

/// The last byte is the version of every protocol and of the shared-memory layout.
const MAGIC: [u8; 8] = *b"burnccl\x05";
const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// A public key and a tag.
const MESSAGE: usize = 48;
/// How long either side waits for the other before it has proved itself.
pub const DEADLINE: Duration = Duration::from_secs(10);
/// How long a host gets to accept a connection, which it does for a stopped process too.
const CONNECT_LIMIT: Duration = Duration::from_secs(6);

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

/// Whether this process lacks descriptors or memory, which is no fault of the other side's.
pub fn is_exhaustion(error: &io::Error) -> bool {
    cfg_select! {
        unix => matches!(
            error.raw_os_error(),
            Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM)
        ),
        _ => error.kind() == io::ErrorKind::OutOfMemory,
    }
}

/// Whether the other side has dropped the connection. It does so to a caller that stalls, as one does
/// that is stopped for a while, and when very many call at once.
pub fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    )
}

fn connect(address: SocketAddr, limit: Duration) -> io::Result<Uninherited<TcpStream>> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    let socket = Uninherited::new(TcpStream::from(socket));
    SockRef::from(&*socket).connect_timeout(&address.into(), limit)?;
    Ok(socket)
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
    open(connect(address, limit)?, secret, |_| Ok(deadline))
}

/// Waits for the callee as [`await_answer`] does.
pub fn dial_patiently(
    address: SocketAddr,
    secret: &Secret,
    is_wanted: &dyn Fn() -> bool,
) -> Result<SecureStream, HandshakeError> {
    let wait =
        |socket: &TcpStream| await_answer(socket, is_wanted).map(|()| Instant::now() + DEADLINE);
    open(connect(address, CONNECT_LIMIT)?, secret, wait)
}

/// Returns once there is something to read. It waits for as long as the other host answers, and the
/// connection `is_wanted`.
pub fn await_answer(socket: &TcpStream, is_wanted: &dyn Fn() -> bool) -> io::Result<()> {
    let interval = Duration::from_millis(250).try_into().expect("a valid time");
    while poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&interval)) != Ok(1) {
        check_answers(socket)?;
        if !is_wanted() {
            return Err(ErrorKind::TimedOut.into());
        }
    }
    Ok(())
}

/// `wait` comes before the callee's answer is read, and returns the deadline for that.
fn open(
    socket: Uninherited<TcpStream>,
    secret: &Secret,
    wait: impl FnOnce(&TcpStream) -> io::Result<Instant>,
) -> Result<SecureStream, HandshakeError> {
    // Dialling a free local port can connect a socket to itself.
    if socket.local_addr()? == socket.peer_addr()? {
        SockRef::from(&*socket).set_linger(Some(Duration::ZERO))?;
        return Err(io::Error::from(ErrorKind::ConnectionRefused).into());
    }
    configure(&socket)?;
    let mut noise = noise(secret, true).map_err(io::Error::other)?;
    write(&socket, Some(&mut noise))?;
    let answer = read(&socket, wait(&socket)?)?;
    noise.read_message(&answer, &mut []).map_err(|_| HandshakeError::WrongSecret)?;
    finish(socket, noise)
}

/// The first message could be a replay, so the caller is proved only by the next one it sends.
pub fn answer(socket: TcpStream, secret: &Secret) -> Result<SecureStream, HandshakeError> {
    let socket = Uninherited::new(socket);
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

fn finish(
    socket: Uninherited<TcpStream>,
    noise: snow::HandshakeState,
) -> Result<SecureStream, HandshakeError> {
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
