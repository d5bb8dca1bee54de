//! Reaching the meeting point, and becoming it if nobody has.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::acceptor::reachable;
use super::handshake::{self, Refusal};
use super::orchestrator::Orchestrator;
use super::secret::Secret;
use super::wire::Wire;
use crate::error::{CollectiveError, Result};

/// How long the holder of our port gets to show that it is an orchestrator.
const IDENTIFY: Duration = Duration::from_secs(3);

/// How long to keep trying to join, and what else ends the attempt.
pub(crate) struct Patience<'a> {
    since: Instant,
    pub(super) limit: Duration,
    interruption: &'a dyn Fn() -> Option<CollectiveError>,
}

impl<'a> Patience<'a> {
    pub fn new(limit: Duration, interruption: &'a dyn Fn() -> Option<CollectiveError>) -> Self {
        Self { since: Instant::now(), limit, interruption }
    }

    pub(super) fn waited(&self) -> Duration {
        self.since.elapsed()
    }

    /// Whether there is time left. An interruption is an error.
    pub(super) fn remains(&self) -> Result<bool> {
        (self.interruption)().map_or(Ok(self.waited() < self.limit), Err)
    }
}

pub(crate) struct Rendezvous {
    /// `host:port`.
    address: String,
    secret: Secret,
    job: String,
    /// Whether this process runs the orchestrator if the address is its own and free.
    may_host: bool,
    /// The orchestrator that this process runs.
    pub(super) hosted: Option<Orchestrator>,
    taken_since: Option<Instant>,
}

impl Rendezvous {
    pub fn new(address: String, secret: Secret, job: String, may_host: bool) -> Self {
        Self { address, secret, job, may_host, hosted: None, taken_since: None }
    }

    pub fn job(&self) -> &str {
        &self.job
    }

    /// Calls until an orchestrator answers, since ranks start in any order.
    pub(super) fn connect(&mut self, patience: &Patience) -> Result<Wire> {
        loop {
            let cause = match self.attempt()? {
                Ok(wire) => return Ok(wire),
                Err(cause) => cause,
            };
            if !patience.remains()? {
                let seconds = patience.limit.as_secs_f64();
                let action = format!(
                    "reach rank 0 or an orchestrator at {} within {seconds} s",
                    self.address
                );
                return Err(CollectiveError::system(action, cause));
            }
            let pause =
                (patience.waited() / 8).clamp(Duration::from_millis(2), Duration::from_millis(250));
            std::thread::sleep(pause);
        }
    }

    /// The outer error is final; the inner one is worth another try. That includes a name that
    /// does not resolve, as a pod's does not before it has started.
    fn attempt(&mut self) -> Result<io::Result<Wire>> {
        let addresses = match self.address.to_socket_addrs() {
            Ok(addresses) => Vec::from_iter(addresses),
            Err(error) => return Ok(Err(error)),
        };
        let mut cause = io::Error::other("the name has no address");
        for address in addresses {
            let is_taken = self.may_host && self.hosted.is_none() && self.try_to_host(address)?;
            let limit = if is_taken { IDENTIFY } else { handshake::DEADLINE };
            match handshake::dial(reachable(address), &self.secret, limit) {
                Ok(wire) => return Ok(Ok(wire)),
                Err(Refusal::WrongSecret) => {
                    return Err(CollectiveError::WrongSecret { address: self.address.clone() });
                }
                Err(refusal) if is_taken && self.stays_taken(&refusal) => {
                    let cause = format!(
                        "port {} is taken ({refusal}); choose another in BURN_CCL_ADDR",
                        address.port()
                    );
                    return Err(CollectiveError::system(
                        format!("listen on {}", self.address),
                        cause,
                    ));
                }
                Err(Refusal::Io(error)) => cause = error,
                Err(refusal) => {
                    return Err(CollectiveError::system(
                        format!("join at {}", self.address),
                        refusal,
                    ));
                }
            }
        }
        Ok(Err(cause))
    }

    /// An orchestrator that is just stopping hangs up too, but frees the port a moment later.
    fn stays_taken(&mut self, refusal: &Refusal) -> bool {
        let hung_up = matches!(refusal, Refusal::Io(error) if error.kind() != ErrorKind::TimedOut);
        !hung_up || self.taken_since.get_or_insert_with(Instant::now).elapsed() > IDENTIFY
    }

    /// Returns whether something else on this host holds the port.
    fn try_to_host(&mut self, address: SocketAddr) -> Result<bool> {
        let address = SocketAddr::new(self.listening_ip(address.ip()), address.port());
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

    /// Where to listen, given the address by which this host reaches the meeting point.
    ///
    /// Many systems resolve their own name to loopback while other hosts get the real address.
    /// Only then is every interface opened.
    pub(super) fn listening_ip(&self, own: IpAddr) -> IpAddr {
        let is_host_name =
            self.address.parse::<SocketAddr>().is_err() && !self.address.starts_with("localhost:");
        match own {
            IpAddr::V4(ip) if ip.is_loopback() && is_host_name => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(ip) if ip.is_loopback() && is_host_name => Ipv6Addr::UNSPECIFIED.into(),
            _ => own,
        }
    }
}
