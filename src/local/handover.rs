//! Passes a file's descriptor to members that cannot open it through `/proc`, as those in another
//! user or PID namespace cannot.
//!
//! The socket is abstract, so it leaves no file behind. Any process of the network namespace can send
//! to it, or take its name once it has closed. So each side shows a password from the [`Ticket`],
//! which only the group's members get.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny,
};

use super::{Ticket, Token, Uninherited};

/// How long the owner waits on its socket at a time.
const OWNER_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a member asks again. The owner's death does not end a wait, but makes a request fail.
const RETRY_PERIOD: Duration = Duration::from_millis(100);

/// Hands the file to whoever has the ticket, until it is dropped.
pub(super) struct Handover {
    server: Arc<Server>,
    thread: Option<JoinHandle<()>>,
}

struct Server {
    file: Arc<File>,
    socket: Uninherited<UnixDatagram>,
    ticket: Ticket,
    is_stopped: AtomicBool,
}

impl Handover {
    pub fn start(file: Arc<File>) -> io::Result<Self> {
        let ticket = Ticket { name: random()?, request: random()?, reply: random()? };
        let socket = bind(ticket.name, OWNER_TIMEOUT)?;
        let server = Arc::new(Server { file, socket, ticket, is_stopped: AtomicBool::new(false) });
        let serving = server.clone();
        let thread = thread::Builder::new().name("burn-ccl memory".into());
        Ok(Self { server, thread: Some(thread.spawn(move || serving.run())?) })
    }

    pub fn ticket(&self) -> Ticket {
        self.server.ticket
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        let Server { socket, ticket, is_stopped, .. } = &*self.server;
        is_stopped.store(true, Ordering::Release);
        // If this does not wake the thread, its timeout does.
        let _ = address(ticket.name).and_then(|own| socket.send_to_addr(&[0], &own));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Server {
    fn run(&self) {
        while !self.is_stopped.load(Ordering::Acquire) {
            let mut password = Token::default();
            match rustix::net::recvfrom(&*self.socket, &mut password, RecvFlags::empty()) {
                Ok((.., Some(member))) if password == self.ticket.request => {
                    // A member that gets no reply says so itself.
                    let _ = rustix::io::retry_on_intr(|| self.reply(&member));
                }
                Ok(_) | Err(Errno::INTR | Errno::AGAIN) => {}
                Err(_) => return,
            }
        }
    }

    fn reply(&self, member: &SocketAddrAny) -> Result<usize, Errno> {
        let files = [self.file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let payload = [IoSlice::new(&self.ticket.reply)];
        rustix::net::sendmsg_addr(&*self.socket, member, &payload, &mut control, SendFlags::empty())
    }
}

/// Gets the file from its [`Handover`]. An owner that is stopped is awaited for about `limit`.
pub(super) fn fetch(ticket: Ticket, limit: Duration) -> io::Result<File> {
    let socket = bind(random()?, RETRY_PERIOD)?;
    socket.connect_addr(&address(ticket.name)?)?;
    let start = Instant::now();
    loop {
        // A member that was itself stopped past the limit may still find its reply.
        let is_last_try = start.elapsed() >= limit;
        match ask(&socket, ticket) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            outcome => return outcome,
        }
        if is_last_try {
            return Err(ErrorKind::TimedOut.into());
        }
    }
}

fn ask(socket: &UnixDatagram, ticket: Ticket) -> io::Result<File> {
    socket.send(&ticket.request)?;
    let mut password = Token::default();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let payload = &mut [IoSliceMut::new(&mut password)];
    rustix::net::recvmsg(socket, payload, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    if password == ticket.reply
        && let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next()
        && let Some(file) = files.next()
    {
        return Ok(file.into());
    }
    Err(io::Error::other("the reply lacks the descriptor or its password"))
}

fn bind(name: Token, timeout: Duration) -> io::Result<Uninherited<UnixDatagram>> {
    let socket = Uninherited::new(UnixDatagram::bind_addr(&address(name)?)?);
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    Ok(socket)
}

fn address(name: Token) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("burn-ccl-{:032x}", u128::from_le_bytes(name)))
}

fn random() -> io::Result<Token> {
    let mut bytes = Token::default();
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    const LIMIT: Duration = Duration::from_secs(20);

    #[test]
    fn the_file_goes_only_to_the_ticket_and_only_while_it_is_offered() {
        let file = Arc::new(tempfile::tempfile().unwrap());
        let handover = Handover::start(file.clone()).unwrap();
        let ticket = handover.ticket();
        let stranger = bind(random().unwrap(), LIMIT).unwrap();
        for guess in [&[][..], &ticket.name, &[0xff; 4096]] {
            stranger.send_to_addr(guess, &address(ticket.name).unwrap()).unwrap();
        }
        let inode = |file: &File| file.metadata().unwrap().ino();
        assert_eq!(inode(&fetch(ticket, LIMIT).unwrap()), inode(&file));
        // Requests are served in order, so the stranger's replies would have come by now.
        stranger.set_nonblocking(true).unwrap();
        assert_eq!(stranger.recv(&mut [0; 16]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert!(fetch(Ticket { reply: ticket.request, ..ticket }, LIMIT).is_err());
        drop(handover);
        assert!(fetch(ticket, LIMIT).is_err());
    }

    #[test]
    fn a_silent_owner_is_awaited_until_the_limit_or_its_end() {
        let ticket = Ticket { name: random().unwrap(), request: [1; _], reply: [2; _] };
        let owner = bind(ticket.name, LIMIT).unwrap();
        let member = thread::spawn(move || fetch(ticket, LIMIT));
        owner.recv(&mut [0; 16]).unwrap();
        assert_eq!(fetch(ticket, RETRY_PERIOD).unwrap_err().kind(), ErrorKind::TimedOut);

        drop(owner);
        let end = Instant::now();
        assert_eq!(member.join().unwrap().unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert!(end.elapsed() < Duration::from_secs(1));
    }
}
