//! Which process of the job this is, and where the job meets.

use super::CollectiveConfig;
use super::launchers::{self, Launcher};
use super::variables::{invalid, or_variable, setting, variable};
use crate::error::Result;
use crate::global::Secret;
use crate::rank::MAX_RANKS;

pub(crate) struct Placement {
    /// `None` if the orchestrator is to number the nodes.
    pub node: Option<usize>,
    pub nodes: usize,
    pub meeting_point: MeetingPoint,
}

pub(crate) struct MeetingPoint {
    pub address: Address,
    pub secret: Secret,
    /// The launcher's name for the job. Empty without a launcher.
    pub job: String,
}

pub(crate) enum Address {
    /// `host:port`.
    Given(String),
    /// The launcher names a host, but no port.
    OnHost(String),
}

impl CollectiveConfig {
    /// `None` if this process is the whole group.
    pub(crate) fn placement(&self, is_elastic: bool) -> Result<Option<Placement>> {
        if self.nodes == Some(1) && self.node.is_none() {
            return Ok(None);
        }
        let launcher = self.launcher(is_elastic)?;
        let (mut node, mut nodes) = (self.given_node()?, self.given_nodes()?);
        if let Some(launcher) = &launcher {
            (node, nodes) = (Some(launcher.rank), Some(launcher.size));
        } else if node.is_none() && nodes.is_some() {
            // A Kubernetes indexed Job.
            node = variable("JOB_COMPLETION_INDEX")?;
        } else if self.node.is_none() && (node, nodes) == (Some(0), Some(1)) {
            launchers::check_alone_is_meant()?;
        }
        let nodes = match (node, nodes) {
            (None, None) if self.address.is_some() => {
                return invalid("there is a global address, but no number of nodes");
            }
            (None, None) if is_set("JOB_COMPLETION_INDEX") && is_set("BURN_CCL_ADDR") => {
                return invalid(
                    "an indexed Job does not say how many pods it has: set BURN_CCL_SIZE to its \
                     `completions`",
                );
            }
            (None, None | Some(1)) => return Ok(None),
            // Others may yet join an elastic job of one.
            (Some(0), Some(1)) if !is_elastic || self.meeting_point_under(None).is_err() => {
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
        Ok(Some(Placement { node, nodes, meeting_point: self.meeting_point_under(launcher)? }))
    }

    fn given_node(&self) -> Result<Option<usize>> {
        setting(self.node, "BURN_CCL_RANK")
    }

    fn given_nodes(&self) -> Result<Option<usize>> {
        setting(self.nodes, "BURN_CCL_SIZE")
    }

    /// The launcher that has placed this process, unless our own settings do.
    fn launcher(&self, is_elastic: bool) -> Result<Option<Launcher>> {
        if self.given_node()?.is_some() {
            return Ok(None);
        }
        launchers::detect(self.given_nodes()?, is_elastic)
    }

    /// For a process that is no rank.
    pub(crate) fn meeting_point(&self) -> Result<MeetingPoint> {
        self.meeting_point_under(self.launcher(true)?)
    }

    fn meeting_point_under(&self, launcher: Option<Launcher>) -> Result<MeetingPoint> {
        let (address, job) = match (or_variable(self.address.clone(), "BURN_CCL_ADDR")?, launcher) {
            (Some(address), launcher) => {
                // As PyTorch's `init_method` is written.
                let address = address.trim_prefix("tcp://").to_owned();
                check_address(&address)?;
                (Address::Given(address), launcher.map_or_default(|it| it.job))
            }
            (None, Some(Launcher { host: Some(host), job, .. })) => (Address::OnHost(host), job),
            (None, Some(Launcher { description, .. })) => {
                return invalid(format!(
                    "{description} does not say where rank 0 is: set BURN_CCL_ADDR to its host and a free \
                     port, such as node1:29500"
                ));
            }
            (None, None) => {
                return invalid(
                    "several processes need a place to meet: set BURN_CCL_ADDR to host:port",
                );
            }
        };
        let secret = self.secret.clone().map_or_else(Secret::from_env, Ok)?;
        Ok(MeetingPoint { address, secret, job })
    }
}

fn is_set(name: &str) -> bool {
    matches!(variable::<String>(name), Ok(Some(_)))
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
