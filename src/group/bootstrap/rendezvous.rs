//! Reaching the meeting point, and becoming it if nobody has.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::deadline::Deadline;
use super::orchestrator::Orchestrator;
use super::protocol::Greeting;
use crate::config::{Address, MeetingPoint};
use crate::error::{CollectiveError, Result};
use crate::global::acceptor::{listening_ip, reachable};
use crate::global::handshake::{self, HandshakeError};
use crate::global::secret::Secret;
use crate::global::stream::SecureStream;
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

#[derive(Clone)]
pub(crate) struct Rendezvous {
    /// `host:port`, or several such to choose from.
    addresses: Vec<String>,
    secret: Secret,
    job: String,
    /// Whether this process runs the orchestrator if the address is its own and free.
    may_host: bool,
    /// The orchestrator that this process runs.
    pub(super) hosted: Option<Orchestrator>,
    refused_since: Option<Instant>,
}

impl Rendezvous {
    pub fn new(MeetingPoint { address, secret, job }: MeetingPoint, may_host: bool) -> Self {
        match address {
            Address::Given(address) => Self::at(address, secret, job, may_host),
            Address::OnHost(host) => Self::derived(&host, &secret, job, may_host),
        }
    }

    pub fn at(address: String, secret: Secret, job: String, may_host: bool) -> Self {
        Self { addresses: vec![address], secret, job, may_host, hosted: None, refused_since: None }
    }

    /// At a port of `host` that follows from the job's name. The name goes into the secret too, so
    /// that a job never joins another whose port is the same.
    fn derived(host: &str, secret: &Secret, job: String, may_host: bool) -> Self {
        let port = |candidate| {
            PORTS.start
                + (digest(job.bytes().map(u64::from).chain([candidate])) >> 32)
                    % (PORTS.end - PORTS.start)
        };
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        let addresses =
            (0..CANDIDATES).map(|candidate| format!("{host}:{}", port(candidate))).collect();
        let secret = Secret::new(format!("{}\0{job}", secret.expose()));
        Self { addresses, ..Self::at(String::new(), secret, job, may_host) }
    }

    /// The same place, for a later group of the job.
    pub fn again(&self, may_host: bool) -> Self {
        Self { may_host, hosted: None, refused_since: None, ..self.clone() }
    }

    pub fn job(&self) -> &str {
        &self.job
    }

    /// Whether an orchestrator answers within `limit`, if need be one that this process now runs.
    pub fn is_open(&mut self, limit: Duration) -> bool {
        matches!(self.attempt(limit), Ok(Ok(_)))
    }

    /// What the orchestrator says that its ranks are doing.
    pub fn status(mut self) -> Result<String> {
        let answer = self.attempt(handshake::DEADLINE)?.and_then(|(mut stream, _)| {
            stream.writer.send(&Greeting::Status)?;
            stream.reader.receive()
        });
        let job = format!("the job at {}", self.addresses[0]);
        answer.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => CollectiveError::join_timeout(handshake::DEADLINE, job),
            _ => CollectiveError::system(format!("ask {job}"), error),
        })
    }

    /// Dials until an orchestrator answers, since ranks start in any order. Also returns where this
    /// process should listen.
    pub(super) fn connect(&mut self, deadline: &Deadline) -> Result<(SecureStream, IpAddr)> {
        loop {
            let cause = match self.attempt(handshake::DEADLINE.min(deadline.limit))? {
                Ok(reached) => return Ok(reached),
                Err(cause) => cause,
            };
            if !deadline.has_time_left()? {
                let address = self.addresses.join(" or ");
                let awaited = format!(
                    "rank 0 or an orchestrator at {address}: {cause}; check BURN_CCL_ADDR, or raise BURN_CCL_TIMEOUT"
                );
                return Err(CollectiveError::join_timeout(deadline.limit, awaited));
            }
            let pause = deadline.elapsed() / 8;
            std::thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(250)));
        }
    }

    /// The outer error is final; the inner one is worth another try.
    fn attempt(&mut self, limit: Duration) -> Result<io::Result<(SecureStream, IpAddr)>> {
        if let [only] = &self.addresses[..] {
            return self.attempt_at(&only.clone(), limit);
        }
        let (mut cause, mut refusals) = (io::Error::other("nobody is there"), Vec::new());
        for address in self.addresses.clone() {
            match self.attempt_at(&address, limit.min(IDENTIFY)) {
                Ok(Ok(reached)) => return Ok(Ok(reached)),
                Ok(Err(error)) => cause = error,
                Err(refusal) => refusals.push(refusal),
            }
        }
        let is_hopeless = refusals.len() == self.addresses.len();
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
    fn attempt_at(
        &mut self,
        name: &str,
        limit: Duration,
    ) -> Result<io::Result<(SecureStream, IpAddr)>> {
        let addresses = match name.to_socket_addrs() {
            Ok(addresses) => addresses,
            Err(error) => return Ok(Err(error)),
        };
        let mut cause = io::Error::other("the name has no address");
        for address in addresses {
            let is_taken =
                self.may_host && self.hosted.is_none() && self.try_to_host(name, address)?;
            let limit = if is_taken { limit.min(IDENTIFY) } else { limit };
            match handshake::dial(reachable(address), &self.secret, limit) {
                Ok(stream) => {
                    return Ok(stream
                        .socket()
                        .local_addr()
                        .map(|own| (stream, listening_ip(name, own.ip()))));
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
        let serve =
            |listener| Orchestrator::on(listener, self.secret.clone(), Some(self.job.clone()));
        match TcpListener::bind(address).and_then(serve) {
            Ok(orchestrator) => self.hosted = Some(orchestrator),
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
