//! The meeting point: introduces a job's processes to each other, and then relays their news. No
//! data passes through it.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, io};

use super::driver::Driver;
use super::listener::listen;
use crate::config::CollectiveConfig;
use crate::error::{CollectiveError, Result};
use crate::global::acceptor::{Acceptor, listening_ip};
use crate::global::secret::Secret;
use crate::group::protocol::{Coordinator, Event, ProcessId, REFUSAL_PERIOD};
use crate::local::install_fork_handlers;

/// A running orchestrator. It serves any number of jobs that know its secret, and stops once it
/// has been dropped and their last process has gone.
///
/// By default rank 0 runs one, so most programs never need this type.
#[derive(Clone)]
pub struct Orchestrator(Arc<Running>);

struct Running {
    acceptor: Acceptor,
    driver: Arc<Driver<Coordinator>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.driver.stop();
    }
}

/// Does not keep the orchestrator running.
pub(super) struct WeakOrchestrator(Weak<Running>);

impl WeakOrchestrator {
    pub fn upgrade(&self) -> Option<Orchestrator> {
        self.0.upgrade().map(Orchestrator)
    }

    pub fn has_stopped(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// Runs an orchestrator on `address` with [`Secret::from_env`], until the process ends.
pub fn start_global_orchestrator(address: impl ToSocketAddrs + fmt::Display) -> Result<()> {
    let _orchestrator = Orchestrator::start(address, Secret::from_env()?)?;
    loop {
        std::thread::park();
    }
}

impl Orchestrator {
    /// Starts listening on `address`, in the background. Port 0 takes any free port.
    ///
    /// This installs the [fork handlers](crate::CollectiveConfig::with_process_hooks), unless
    /// `BURN_CCL_HOOKS` is `off`.
    pub fn start(address: impl ToSocketAddrs + fmt::Display, secret: Secret) -> Result<Self> {
        if CollectiveConfig::default().installs_hooks()? {
            install_fork_handlers();
        }
        let refused = |error| CollectiveError::system(format!("listen on {address}"), error);
        let public = |it: SocketAddr| {
            SocketAddr::new(listening_ip(&address.to_string(), it.ip()), it.port())
        };
        let candidates: Vec<_> = address.to_socket_addrs().map_err(refused)?.map(public).collect();
        candidates.iter().try_for_each(|candidate| secret.check_for(candidate.ip()))?;
        TcpListener::bind(&*candidates).and_then(|it| Self::on(it, secret, None)).map_err(refused)
    }

    pub(super) fn on(
        listener: TcpListener,
        secret: Secret,
        only_job: Option<String>,
    ) -> io::Result<Self> {
        let process = ProcessId::own().map_err(io::Error::other)?;
        let driver = Driver::new(Coordinator::new(process, only_job), None)?;
        let for_callers = driver.clone();
        let on_control = move |it| _ = for_callers.add(it, |id| Some(Event::Accepted(id)));
        let acceptor = listen(listener, secret, on_control, |_, _, _, _| ())?;
        let running = Arc::new(Running { acceptor, driver });

        let (weak, mut kept_for_clients) = (Arc::downgrade(&running), None);
        running.driver.start("burn-ccl orchestrator", move |driver| {
            let has_clients = driver.with(|coordinator| coordinator.has_clients());
            drop(std::mem::replace(&mut kept_for_clients, has_clients.then(|| weak.upgrade())));
            Duration::MAX
        })?;
        Ok(Self(running))
    }

    pub(super) fn downgrade(&self) -> WeakOrchestrator {
        WeakOrchestrator(Arc::downgrade(&self.0))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.0.acceptor.address()
    }

    /// The `BURN_CCL_RANK` of the first process to leave its group, fail or die. When ranks fail
    /// one after another, this is the one that the others followed.
    pub fn first_to_stop(&self) -> Option<usize> {
        self.0.driver.with(|coordinator| coordinator.record.first_to_stop)
    }

    /// How many processes with this `BURN_CCL_RANK` have got into a group. It tells a launcher
    /// whether one that it has restarted is still waiting.
    pub fn admissions(&self, rank: usize) -> u64 {
        self.0.driver.with(|it| it.record.admissions.get(&rank).copied().unwrap_or(0))
    }

    /// Whether the job has re-formed without this `BURN_CCL_RANK`, and not taken it in again.
    pub fn is_left_out(&self, rank: usize) -> bool {
        self.0.driver.with(|coordinator| coordinator.record.left_out.contains(&rank))
    }

    /// Returns once all who came to a failed meeting have been told, so that this process may exit.
    pub(super) fn finish_refusing(&self, expects_latecomers: bool) {
        let is_done =
            |it: &Coordinator| (!expects_latecomers || !it.expects_latecomers()).then_some(());
        self.0.driver.wait_for(REFUSAL_PERIOD, is_done);
    }
}
