//! Fills the gaps in a configuration from the environment, and checks the result.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::variables::{invalid, is_on, or_variable, path_variable};
use super::{CollectiveConfig, LinkChoice, VendorChoice};
use crate::error::{CollectiveError, Result};
use crate::link::MAX_CHANNELS;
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
    pub installs_hooks: bool,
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
        if let Some(number) = connections.filter(|number| !(1..=MAX_CHANNELS).contains(number)) {
            return invalid(format!(
                "the connections (BURN_CCL_CONNECTIONS) must be from 1 to {MAX_CHANNELS}, not {number}"
            ));
        }
        let interface = or_variable(self.interface.clone(), "BURN_CCL_INTERFACE")?;
        Ok(Settings {
            catalog: Arc::new(self.catalog()?),
            encrypts: is_on(self.encrypts, "BURN_CCL_ENCRYPT")?,
            installs_hooks: self.installs_hooks()?,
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

    pub(crate) fn installs_hooks(&self) -> Result<bool> {
        is_on(self.installs_hooks, "BURN_CCL_HOOKS")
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
