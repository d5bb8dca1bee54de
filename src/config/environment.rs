//! Fills the gaps in a configuration from the environment, and checks the result.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use super::launchers::{self, Launcher};
use super::{CollectiveConfig, LinkChoice, VendorChoice};
use crate::error::{CollectiveError, Result};
use crate::global::{Rendezvous, Role, Secret};
use crate::link::MOST_RAILS;
use crate::rank::MAX_RANKS;
use crate::strategies::{AllReduceStrategy, Catalog, ExecutionPlan, TuningTable};

const JOIN_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const CALL_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// How a group behaves. Its subgroups inherit this.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub catalog: Arc<Catalog>,
    pub link: LinkChoice,
    pub vendor: VendorChoice,
    pub host: String,
    pub encrypts: bool,
    pub interface: Option<IpAddr>,
    pub connections: Option<usize>,
    pub servers: usize,
    pub trace: Option<PathBuf>,
    pub join_timeout: Duration,
    pub call_timeout: Duration,
}

impl Settings {
    /// The names and values that all ranks must have in common.
    pub fn shared(&self) -> Vec<(String, String)> {
        let order = if cfg!(target_endian = "little") { "little-endian" } else { "big-endian" };
        let others = [
            ("BURN_CCL_LINK", format!("{:?}", self.link)),
            ("BURN_CCL_VENDOR", format!("{:?}", self.vendor)),
            ("BURN_CCL_ENCRYPT", if self.encrypts { "on" } else { "off" }.into()),
            ("the list of plans", format!("{:?}", self.catalog.plans)),
            ("the byte order", order.into()),
        ];
        let strategies =
            self.catalog.preferences.named().map(|(name, value)| (name, format!("{value:?}")));
        strategies.chain(others.map(|(name, value)| (name.into(), value))).collect()
    }
}

/// This process's place among several.
pub(crate) struct Launch {
    pub node: Option<usize>,
    pub nodes: usize,
    /// The number that the process was launched with.
    pub slot: Option<usize>,
    pub role: Role,
    pub rendezvous: Rendezvous,
    /// The job's own meeting point, if this meeting is held elsewhere.
    pub venue: Option<Rendezvous>,
}

struct Switch(bool);

impl FromStr for Switch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "on" | "1" | "true" => Ok(Self(true)),
            "off" | "0" | "false" => Ok(Self(false)),
            _ => Err("it must be `on` or `off`"),
        }
    }
}

pub(super) fn invalid<T>(reason: impl Into<String>) -> Result<T> {
    Err(CollectiveError::Config(reason.into()))
}

/// A variable that is empty counts as not set.
pub(super) fn variable<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    let Some(text) = std::env::var_os(name) else { return Ok(None) };
    match text.to_string_lossy().trim() {
        "" => Ok(None),
        text => {
            text.parse().map(Some).or_else(|error| invalid(format!("{name} is `{text}`: {error}")))
        }
    }
}

fn or_variable<T: FromStr<Err: Display>>(value: Option<T>, name: &str) -> Result<Option<T>> {
    value.map_or_else(|| variable(name), |value| Ok(Some(value)))
}

impl CollectiveConfig {
    pub(crate) fn settings(&self) -> Result<Settings> {
        if !(1..=MAX_RANKS).contains(&self.devices()) {
            return invalid(format!(
                "the number of devices must be from 1 to {MAX_RANKS}, not {}",
                self.devices()
            ));
        }
        if let Some((name, _)) =
            self.preferences.named().find(|(_, it)| *it == AllReduceStrategy::Tree(0))
        {
            return invalid(format!("{name} is a tree of arity 0; it needs at least 1"));
        }
        let seconds =
            or_variable(self.timeout.map(|timeout| timeout.as_secs_f64()), "BURN_CCL_TIMEOUT")?;
        let timeout = match seconds {
            Some(seconds) if seconds > 0.0 => {
                Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
            }
            Some(seconds) => {
                return invalid(format!(
                    "the timeout (BURN_CCL_TIMEOUT) must be above 0 s, not {seconds}"
                ));
            }
            None => None,
        };
        let connections = or_variable(self.connections, "BURN_CCL_CONNECTIONS")?;
        if let Some(number) = connections.filter(|number| !(1..=MOST_RAILS).contains(number)) {
            return invalid(format!(
                "the connections (BURN_CCL_CONNECTIONS) must be from 1 to {MOST_RAILS}, not {number}"
            ));
        }
        let interface = or_variable(self.interface.clone(), "BURN_CCL_INTERFACE")?;
        Ok(Settings {
            catalog: Arc::new(self.catalog()?),
            encrypts: or_variable(self.encrypts.map(Switch), "BURN_CCL_ENCRYPT")?
                .is_none_or(|it| it.0),
            interface: interface.as_deref().map(address_of).transpose()?,
            connections,
            servers: or_variable(self.servers, "BURN_CCL_SERVERS")?.unwrap_or(0),
            trace: self.trace.clone().or(path_variable("BURN_CCL_TRACE")),
            link: or_variable(self.link, "BURN_CCL_LINK")?.unwrap_or_default(),
            vendor: or_variable(self.vendor, "BURN_CCL_VENDOR")?.unwrap_or_default(),
            host: or_variable(self.host.clone(), "BURN_CCL_HOST")?.unwrap_or_default(),
            join_timeout: timeout.unwrap_or(JOIN_TIMEOUT),
            call_timeout: timeout.unwrap_or(CALL_TIMEOUT),
        })
    }

    fn catalog(&self) -> Result<Catalog> {
        let mut plans = self.plans.clone();
        for path in path_variable("BURN_CCL_PLANS").iter().flat_map(std::env::split_paths) {
            plans.push(ExecutionPlan::load(path)?);
        }
        let tuning = match (&self.tuning, path_variable("BURN_CCL_TUNING")) {
            (Some(table), _) => table.clone(),
            (None, Some(path)) if path.as_os_str() == "off" => TuningTable::default(),
            (None, Some(path)) => TuningTable::load(path)?,
            (None, None) => TuningTable::default_path()
                .filter(|it| it.exists())
                .map_or(Ok(TuningTable::default()), TuningTable::load)?,
        };
        Ok(Catalog::new(self.preferences, plans, tuning))
    }

    /// `None` if this process is the whole group.
    pub(crate) fn launch(&self, role: Role) -> Result<Option<Launch>> {
        if self.nodes == Some(1) && self.node.is_none() {
            return Ok(None);
        }
        let launcher = self.launcher()?;
        let (mut node, mut nodes) =
            (or_variable(self.node, "BURN_CCL_RANK")?, or_variable(self.nodes, "BURN_CCL_SIZE")?);
        if let Some(launcher) = &launcher {
            (node, nodes) = (Some(launcher.rank), Some(launcher.size));
        } else if node.is_none() && nodes.is_some() {
            // A Kubernetes indexed Job.
            node = variable("JOB_COMPLETION_INDEX")?;
        }
        let nodes = match (node, nodes) {
            (None, None) if self.address.is_some() => {
                return invalid("there is a global address, but no number of nodes");
            }
            (None, None | Some(1)) => return Ok(None),
            // Others may yet join an elastic job of one.
            (Some(0), Some(1))
                if role != Role::Elastic || self.rendezvous(None, false).is_err() =>
            {
                return Ok(None);
            }
            (Some(_), None) => return invalid("BURN_CCL_RANK is set, but BURN_CCL_SIZE is not"),
            (None, Some(_)) if self.nodes.is_none() => {
                return invalid("BURN_CCL_SIZE is set, but BURN_CCL_RANK is not");
            }
            (_, Some(nodes)) if !(1..=MAX_RANKS).contains(&nodes) => {
                return invalid(format!(
                    "the number of nodes (BURN_CCL_SIZE) must be from 1 to {MAX_RANKS}, not {nodes}"
                ));
            }
            (Some(node), Some(nodes)) if node >= nodes => {
                return invalid(format!(
                    "there is no rank {node} in a group of {nodes}: ranks count from 0"
                ));
            }
            (_, Some(nodes)) => nodes,
        };
        let rendezvous = self.rendezvous(launcher, node.unwrap_or(0) == 0)?;
        Ok(Some(Launch { node, nodes, slot: node, role, rendezvous, venue: None }))
    }

    /// The launcher that has placed this process, unless our own settings do.
    fn launcher(&self) -> Result<Option<Launcher>> {
        if or_variable(self.node, "BURN_CCL_RANK")?.is_some() {
            return Ok(None);
        }
        let nodes = or_variable(self.nodes, "BURN_CCL_SIZE")?;
        Ok(launchers::detect()?.filter(|launcher| nodes.is_none_or(|nodes| nodes == launcher.size)))
    }

    /// For a process that is no rank.
    pub(crate) fn meeting_point(&self) -> Result<Rendezvous> {
        self.rendezvous(self.launcher()?, false)
    }

    fn rendezvous(&self, launcher: Option<Launcher>, may_host: bool) -> Result<Rendezvous> {
        let secret = || self.secret.clone().map_or_else(Secret::from_env, Ok);
        match (or_variable(self.address.clone(), "BURN_CCL_ADDR")?, launcher) {
            (Some(address), launcher) => {
                check_address(&address)?;
                Ok(Rendezvous::new(
                    address,
                    secret()?,
                    launcher.map(|it| it.job).unwrap_or_default(),
                    may_host,
                ))
            }
            (None, Some(Launcher { host: Some(host), job, .. })) => {
                Ok(Rendezvous::derived(&host, &secret()?, job, may_host))
            }
            (None, Some(Launcher { name, .. })) => invalid(format!(
                "{name} does not say where rank 0 is: set BURN_CCL_ADDR to its host and a free port, such as node1:29500"
            )),
            (None, None) => {
                invalid("several processes need a place to meet: set BURN_CCL_ADDR to host:port")
            }
        }
    }
}

fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The address of the interface that has this name or address. IPv4 comes first.
fn address_of(interface: &str) -> Result<IpAddr> {
    let all = if_addrs::get_if_addrs()
        .map_err(|error| CollectiveError::system("list the network interfaces", error))?;
    let own = all.iter().filter(|it| {
        it.name == interface && !it.is_link_local() || Ok(it.ip()) == interface.parse()
    });
    own.map(|it| it.ip()).min().map_or_else(
        || {
            let known = Vec::from_iter(all.iter().map(|it| format!("{} ({})", it.name, it.ip())))
                .join(", ");
            invalid(format!(
                "the interface (BURN_CCL_INTERFACE) is `{interface}`, but this host has {known}"
            ))
        },
        Ok,
    )
}

fn check_address(address: &str) -> Result<()> {
    let is_valid = address.rsplit_once(':').is_some_and(|(host, port)| {
        let is_name = !host.is_empty() && !host.contains([':', '/', ' ', '[']);
        port.parse::<std::num::NonZeroU16>().is_ok()
            && (is_name || address.parse::<std::net::SocketAddr>().is_ok())
    });
    if !is_valid {
        return invalid(format!(
            "the address (BURN_CCL_ADDR) is `{address}`, but must be like `host:29500` or `[::1]:29500`"
        ));
    }
    Ok(())
}
