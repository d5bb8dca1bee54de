//! Listens on a port, and passes on the callers that know the secret.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::SockRef;

use super::greeting::Greeting;
use super::handshake;
use super::secret::Secret;
use super::stream::SecureStream;
use crate::local::Uninherited;

/// Beyond this many callers that have yet to prove themselves, the oldest is dropped. So silent
/// ones cannot use up the threads or descriptors, or keep anyone out.
const MAX_UNAUTHENTICATED: usize = 256;

/// Stops listening when dropped.
pub struct Acceptor {
    address: SocketAddr,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    /// Calls `serve` with each connection and its first message, on a thread of its own.
    pub fn start(
        listener: TcpListener,
        secret: Secret,
        serve: impl Fn(SecureStream, Greeting) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        // All ranks of a large job call at once.
        SockRef::from(&listener).listen(4096)?;
        let (address, stop) = (listener.local_addr()?, Arc::new(AtomicBool::new(false)));
        let shared =
            Arc::new((secret, serve, Mutex::new(VecDeque::<(u64, Uninherited<TcpStream>)>::new())));
        let admit = move |ticket: u64, socket: TcpStream| {
            let mut unauthenticated = shared.2.lock();
            unauthenticated.push_back((ticket, Uninherited::new(socket.try_clone()?)));
            if unauthenticated.len() > MAX_UNAUTHENTICATED {
                let _ =
                    unauthenticated.pop_front().map(|(_, oldest)| oldest.shutdown(Shutdown::Both));
            }
            let shared = shared.clone();
            spawn("burn-ccl caller", move || {
                let (secret, serve, unauthenticated) = &*shared;
                let stream = handshake::answer(socket, secret).ok();
                let caller =
                    stream.and_then(|mut stream| Some((stream.reader.receive().ok()?, stream)));
                unauthenticated.lock().retain(|pending| pending.0 != ticket);
                if let Some((greeting, stream)) = caller {
                    serve(stream, greeting);
                }
            })
        };
        let (stopped, listener) = (stop.clone(), Uninherited::new(listener));
        let thread = spawn("burn-ccl listener", move || {
            let callers = listener.incoming().take_while(|_| !stopped.load(Ordering::Acquire));
            for (ticket, socket) in (0..).zip(callers) {
                if socket.and_then(|socket| admit(ticket, socket)).is_err() {
                    // Out of descriptors or threads, most likely: let some come back.
                    thread::sleep(Duration::from_millis(20));
                }
            }
        })?;
        Ok(Self { address, stop, thread: Some(thread) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        // Connecting is the only portable way to wake a thread from `accept`.
        if TcpStream::connect_timeout(&reachable(self.address), Duration::from_secs(1)).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

/// Where this host reaches a listener that was bound to `address`.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(body)
}

/// Where to listen, given the address by which this host reaches the meeting point `name`.
///
/// Many systems resolve their own name to loopback while other hosts get the real address. Only
/// then, or if `name` asks for it, is every interface opened.
pub fn listening_ip(name: &str, own: IpAddr) -> IpAddr {
    let is_public = name
        .parse()
        .map_or(!name.starts_with("localhost:"), |it: SocketAddr| it.ip().is_unspecified());
    match own {
        IpAddr::V4(ip) if ip.is_loopback() && is_public => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(ip) if ip.is_loopback() && is_public => Ipv6Addr::UNSPECIFIED.into(),
        _ => own,
    }
}
