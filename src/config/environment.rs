//! Fills the gaps in a configuration from the environment, and checks the result.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use super::{CollectiveConfig, LinkChoice, VendorChoice};
use crate::error::{CollectiveError, Result};
use crate::global::{Rendezvous, Secret};
use crate::rank::MAX_RANKS;
use crate::strategies::{AllReduceStrategy, Preferences};

const JOIN_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const CALL_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// How a group behaves. Its subgroups inherit this.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub preferences: Preferences,
    pub link: LinkChoice,
    pub vendor: VendorChoice,
    pub host: String,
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
            ("the byte order", order.into()),
        ];
        let strategies = self.preferences.named().map(|(name, value)| (name, format!("{value:?}")));
        strategies.chain(others.map(|(name, value)| (name.into(), value))).collect()
    }
}

/// This process's place among several.
pub(crate) struct Launch {
    pub node: Option<usize>,
    pub nodes: usize,
    pub rendezvous: Rendezvous,
}

fn invalid<T>(reason: impl Into<String>) -> Result<T> {
    Err(CollectiveError::Config(reason.into()))
}

/// A variable that is empty counts as not set.
fn variable<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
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
        Ok(Settings {
            preferences: self.preferences,
            link: or_variable(self.link, "BURN_CCL_LINK")?.unwrap_or_default(),
            vendor: or_variable(self.vendor, "BURN_CCL_VENDOR")?.unwrap_or_default(),
            host: or_variable(self.host.clone(), "BURN_CCL_HOST")?.unwrap_or_default(),
            join_timeout: timeout.unwrap_or(JOIN_TIMEOUT),
            call_timeout: timeout.unwrap_or(CALL_TIMEOUT),
        })
    }

    /// `None` if this process is the whole group.
    pub(crate) fn launch(&self) -> Result<Option<Launch>> {
        if self.nodes == Some(1) && self.node.is_none() {
            return Ok(None);
        }
        let node = or_variable(self.node, "BURN_CCL_RANK")?;
        let nodes = match (node, or_variable(self.nodes, "BURN_CCL_SIZE")?) {
            (None, None) if self.address.is_some() => {
                return invalid("there is a global address, but no number of nodes");
            }
            (None, None | Some(1)) | (Some(0), Some(1)) => return Ok(None),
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
        let Some(address) = or_variable(self.address.clone(), "BURN_CCL_ADDR")? else {
            return invalid(
                "several processes need a place to meet: set BURN_CCL_ADDR to host:port",
            );
        };
        check_address(&address)?;
        let secret = self.secret.clone().map_or_else(Secret::from_env, Ok)?;
        let rendezvous = Rendezvous::new(address, secret, String::new(), node.unwrap_or(0) == 0);
        Ok(Some(Launch { node, nodes, rendezvous }))
    }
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
