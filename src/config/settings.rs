//! Fills the gaps in a configuration from the environment, and checks the result.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::typed::{Count, Timeout};
use super::variables::{
    PathSetting, expand_home, invalid, is_on, or_variable, path_setting, setting,
};
use super::{CollectiveConfig, LinkChoice, VendorChoice};
use crate::error::{CollectiveError, Result};
use crate::link::MAX_CHANNELS;
use crate::rank::MAX_RANKS;
use crate::strategies::{AllReduceStrategy, Catalog, ExecutionPlan, TuningTable};

const JOIN_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const CALL_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// For `BURN_CCL_TRACE=on`.
const TRACE_FOLDER: &str = "burn-ccl-traces";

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
        let timeout = setting(self.timeout.map(Timeout), "BURN_CCL_TIMEOUT")?.map(|it| it.0);
        if timeout == Some(Duration::ZERO) {
            return invalid(
                "the timeout (BURN_CCL_TIMEOUT) must be above 0 s; for none, use `inf`",
            );
        }
        let connections = setting(self.connections.map(Count), "BURN_CCL_CONNECTIONS")?;
        let connections = connections.map(|Count(number)| number);
        if let Some(number) = connections.filter(|number| !(1..=MAX_CHANNELS).contains(number)) {
            return invalid(format!(
                "the connections (BURN_CCL_CONNECTIONS) must be from 1 to {MAX_CHANNELS}, not {number}"
            ));
        }
        let interface = setting(self.interface.clone(), "BURN_CCL_INTERFACE")?;
        Ok(Settings {
            catalog: Arc::new(self.catalog()?),
            encrypts: is_on(self.encrypts, "BURN_CCL_ENCRYPT")?,
            installs_hooks: self.installs_hooks()?,
            interface: interface.as_deref().map(address_of).transpose()?,
            connections,
            servers: setting(self.servers.map(Count), "BURN_CCL_SERVERS")?.map_or(0, |it| it.0),
            trace: self.trace.clone().or_else(trace_folder),
            link: setting(self.link, "BURN_CCL_LINK")?.unwrap_or_default(),
            vendor: setting(self.vendor, "BURN_CCL_VENDOR")?.unwrap_or_default(),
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
        for path in plan_files()? {
            plans.push(ExecutionPlan::load(path)?);
        }
        let tuning = match (&self.tuning, path_setting("BURN_CCL_TUNING")) {
            (Some(table), _) => table.clone(),
            (None, PathSetting::Off) => TuningTable::default(),
            (None, PathSetting::Path(path)) => TuningTable::load(path)?,
            (None, PathSetting::NotSet | PathSetting::On) => TuningTable::default_path()
                .filter(|it| it.exists())
                .map_or(Ok(TuningTable::default()), TuningTable::load)?,
        };
        Ok(Catalog::new(self.preferences, plans, tuning))
    }
}

fn trace_folder() -> Option<PathBuf> {
    match path_setting("BURN_CCL_TRACE") {
        PathSetting::NotSet | PathSetting::Off => None,
        PathSetting::On => Some(TRACE_FOLDER.into()),
        PathSetting::Path(folder) => Some(folder),
    }
}

fn plan_files() -> Result<Vec<PathBuf>> {
    match path_setting("BURN_CCL_PLANS") {
        PathSetting::NotSet | PathSetting::Off => Ok(Vec::new()),
        PathSetting::On => invalid("BURN_CCL_PLANS must list plan files as PATH does, or be `off`"),
        PathSetting::Path(list) => {
            // `$BURN_CCL_PLANS:mine.json` leaves an empty entry if the variable was not set.
            let paths = std::env::split_paths(&list).filter(|path| !path.is_empty());
            Ok(paths.map(expand_home).collect())
        }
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
