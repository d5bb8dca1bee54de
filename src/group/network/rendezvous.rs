//! Reaching the meeting point, and becoming it if nobody has.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::connection::Connection;
use super::deadline::Deadline;
use super::orchestrator::{Orchestrator, WeakOrchestrator};
use crate::config::{Address, MeetingPoint};
use crate::error::{CollectiveError, Result};
use crate::global::acceptor::{listening_ip, reachable};
use crate::global::greeting::Greeting;
use crate::global::handshake::{self, HandshakeError};
use crate::global::secret::Secret;
use crate::group::protocol::Message;
use crate::signature::digest;

/// How long the holder of our port gets to show that it is an orchestrator.
const IDENTIFY: Duration = Duration::from_secs(3);
/// A job without an address takes the first free one of this many ports, from a range that systems
/// and Kubernetes do not hand out themselves.
const CANDIDATES: u64 = 4;
const PORTS: std::ops::Range<u64> = 20_000..29_000;
/// A wrong secret at such a port may mean that another job holds it. It counts as an error only if
/// no other candidate has answered for this long.
const WAIT_FOR_OTHER_PORT: Duration = Duration::from_secs(10);

/// The orchestrators that ranks of this process have started. A job that forms again meets at the
/// one that still runs: with a second, at another candidate port, its ranks would never all meet.
static HOSTED: Mutex<Vec<(Place, WeakOrchestrator)>> = Mutex::new(Vec::new());

#[derive(Clone, PartialEq)]
struct Place {
    /// A forked child lacks its parent's orchestrators.
    pid: u32,
    /// `host:port`, or several such to choose from.
    addresses: Vec<String>,
    secret: Secret,
    job: String,
}

pub(crate) struct Rendezvous {
    place: Place,
    /// As the user gave it.
    own_secret: Secret,
    /// Whether this process runs the orchestrator if the address is its own and free.
    may_host: bool,
    /// The orchestrator that this process runs.
    pub(super) hosted: Option<Orchestrator>,
    refused_since: Option<Instant>,
}

/// A connection to the orchestrator.
pub(super) struct Arrival {
    pub connection: Connection,
    pub meeting_point: SocketAddr,
    /// This end of the connection, where the others can reach this host too.
    pub own: SocketAddr,
    pub listening_ip: IpAddr,
}

impl Rendezvous {
    pub fn new(MeetingPoint { address, secret, job }: &MeetingPoint, may_host: bool) -> Self {
        let (addresses, place_secret) = match address {
            Address::Given(address) => (vec![address.clone()], secret.clone()),
            // The name goes into the secret, so that a job never joins another whose port is the same.
            Address::OnHost(host) => {
                (candidates(host, job), Secret::new(format!("{}\0{job}", secret.expose())))
            }
        };
        let place =
            Place { pid: std::process::id(), addresses, secret: place_secret, job: job.clone() };
        let mut all = HOSTED.lock();
        all.retain(|(_, orchestrator)| !orchestrator.has_stopped());
        let hosted =
            all.iter().filter(|it| may_host && it.0 == place).find_map(|it| it.1.upgrade());
        Self { place, own_secret: secret.clone(), may_host, hosted, refused_since: None }
    }

    pub(super) fn secret(&self) -> &Secret {
        &self.place.secret
    }

    pub(super) fn check_secret_for(&self, ip: IpAddr) -> Result<()> {
        self.own_secret.check_for(ip)
    }

    /// What the orchestrator says that its ranks are doing.
    pub fn status(mut self) -> Result<String> {
        let answer = self.attempt(handshake::DEADLINE)?.and_then(|it| ask_status(it.connection));
        let job = format!("the job at {}", self.place.addresses[0]);
        answer.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => CollectiveError::join_timeout(handshake::DEADLINE, job),
            _ => CollectiveError::system(format!("ask {job}"), error),
        })
    }

    /// Dials until an orchestrator answers, since ranks start in any order.
    pub(super) fn connect(&mut self, deadline: &Deadline) -> Result<Arrival> {
        loop {
            match self.attempt(handshake::DEADLINE.min(deadline.limit))? {
                Ok(arrival) => return Ok(arrival),
                Err(cause) => self.pause(deadline, &cause)?,
            }
        }
    }

    /// Between two attempts, of which the last has failed for `cause`.
    pub(super) fn pause(&self, deadline: &Deadline, cause: &dyn fmt::Display) -> Result<()> {
        if deadline.time_left()?.is_zero() {
            let address = self.place.addresses.join(" or ");
            let awaited = format!(
                "rank 0 or an orchestrator at {address}: {cause}; check BURN_CCL_ADDR, or raise BURN_CCL_TIMEOUT"
            );
            return Err(CollectiveError::join_timeout(deadline.limit, awaited));
        }
        let pause = deadline.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(250)));
        Ok(())
    }

    /// How many nanoseconds the orchestrator's clock is ahead, as far as round trips can tell.
    pub(super) fn clock_offset(&self, arrival: &Arrival) -> Option<i64> {
        let lead = |a: SystemTime, b| {
            a.duration_since(b)
                .map_or_else(|it| -(it.duration().as_nanos() as i64), |it| it.as_nanos() as i64)
        };
        let mut stream = handshake::dial(arrival.meeting_point, self.secret(), IDENTIFY).ok()?;
        stream.writer.send(&Greeting::Clock).ok()?;
        stream.reader.receive::<SystemTime>().ok()?;
        let mut bounds = (i64::MIN, i64::MAX);
        for _ in 0..16 {
            let asked = SystemTime::now();
            let theirs = stream.writer.send(&()).and_then(|()| stream.reader.receive()).ok()?;
            bounds =
                (bounds.0.max(lead(theirs, SystemTime::now())), bounds.1.min(lead(theirs, asked)));
        }
        // If the clocks could be equal, as those of one host are, assume that they are.
        Some(if (bounds.0..=bounds.1).contains(&0) { 0 } else { bounds.0.midpoint(bounds.1) })
    }

    /// The outer error is final; the inner one is worth another try.
    fn attempt(&mut self, limit: Duration) -> Result<io::Result<Arrival>> {
        if let [only] = &self.place.addresses[..] {
            return self.attempt_at(&only.clone(), limit);
        }
        let (mut cause, mut refusals) = (io::Error::other("nobody is there"), Vec::new());
        for address in self.place.addresses.clone() {
            match self.attempt_at(&address, limit.min(IDENTIFY)) {
                Ok(Ok(reached)) => return Ok(Ok(reached)),
                Ok(Err(error)) => cause = error,
                Err(refusal) => refusals.push(refusal),
            }
        }
        let is_hopeless = refusals.len() == self.place.addresses.len();
        match refusals
            .into_iter()
            .find(|it| is_hopeless || matches!(it, CollectiveError::WrongSecret { .. }))
        {
            Some(refusal)
                if is_hopeless
                    || self.refused_since.get_or_insert_with(Instant::now).elapsed()
                        > WAIT_FOR_OTHER_PORT =>
            {
                Err(refusal)
            }
            _ => Ok(Err(cause)),
        }
    }

    /// A name that does not resolve is worth another try: a pod's does not before it has started.
    fn attempt_at(&mut self, name: &str, limit: Duration) -> Result<io::Result<Arrival>> {
        let addresses = match name.to_socket_addrs() {
            Ok(addresses) => addresses,
            Err(error) => return Ok(Err(error)),
        };
        let mut cause = io::Error::other("the name has no address");
        for address in addresses {
            self.check_secret_for(listening_ip(name, address.ip()))?;
            let is_taken =
                self.may_host && self.hosted.is_none() && self.try_to_host(name, address)?;
            let limit = if is_taken { limit.min(IDENTIFY) } else { limit };
            let (meeting_point, since) = (reachable(address), Instant::now());
            match Connection::dial(meeting_point, self.secret(), &|| since.elapsed() < limit) {
                Ok(connection) => {
                    return Ok(connection.inbound_socket().local_addr().map(|own| {
                        let listening_ip = listening_ip(name, own.ip());
                        Arrival { connection, meeting_point, own, listening_ip }
                    }));
                }
                Err(HandshakeError::WrongSecret) => {
                    return Err(CollectiveError::WrongSecret { address: name.into() });
                }
                Err(refusal) if is_taken && self.stays_taken(&refusal) => {
                    let cause = format!(
                        "port {} is taken ({refusal}); choose another in BURN_CCL_ADDR",
                        address.port()
                    );
                    let cause = io::Error::new(ErrorKind::AddrInUse, cause);
                    return Err(CollectiveError::system(format!("listen on {name}"), cause));
                }
                Err(HandshakeError::Io(error)) => cause = error,
                Err(refusal) => {
                    let cause = io::Error::new(ErrorKind::InvalidData, refusal);
                    return Err(CollectiveError::system(format!("join at {name}"), cause));
                }
            }
        }
        Ok(Err(cause))
    }

    /// An orchestrator that is just stopping hangs up too, but frees the port a moment later.
    fn stays_taken(&mut self, refusal: &HandshakeError) -> bool {
        let hung_up =
            matches!(refusal, HandshakeError::Io(error) if error.kind() != ErrorKind::TimedOut);
        !hung_up || self.refused_since.get_or_insert_with(Instant::now).elapsed() > IDENTIFY
    }

    /// Returns whether something else on this host holds the port.
    fn try_to_host(&mut self, name: &str, address: SocketAddr) -> Result<bool> {
        let address = SocketAddr::new(listening_ip(name, address.ip()), address.port());
        let Place { secret, job, .. } = self.place.clone();
        match TcpListener::bind(address).and_then(|it| Orchestrator::on(it, secret, Some(job))) {
            Ok(orchestrator) => {
                HOSTED.lock().push((self.place.clone(), orchestrator.downgrade()));
                self.hosted = Some(orchestrator);
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(true),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(CollectiveError::system(format!("listen on {address}"), error));
            }
            // Another host's address, or a family that this one lacks.
            Err(_) => {}
        }
        Ok(false)
    }
}

/// The ports of `host` at which a job of this name may meet.
fn candidates(host: &str, job: &str) -> Vec<String> {
    let port = |candidate| {
        let hash = digest(job.bytes().map(u64::from).chain([candidate])) >> 32;
        PORTS.start + hash % (PORTS.end - PORTS.start)
    };
    let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
    (0..CANDIDATES).map(|candidate| format!("{host}:{}", port(candidate))).collect()
}

fn ask_status(mut connection: Connection) -> io::Result<String> {
    let (since, mut answers) = (Instant::now(), Vec::new());
    connection.queue(&Message::Status);
    connection.flush();
    while answers.is_empty() {
        let is_wanted = || since.elapsed() < handshake::DEADLINE;
        handshake::await_answer(connection.inbound_socket(), &is_wanted)?;
        connection.receive(&mut answers)?;
    }
    match answers.swap_remove(0) {
        Message::Text(text) => Ok(text),
        _ => Err(ErrorKind::InvalidData.into()),
    }
}
