//! Algorithms from outside the crate: written with the builder, or read from a file.

mod builder;
mod mscclpp;
mod proved;

use serde::Deserialize;
use serde::de::IgnoredAny;

pub use self::builder::{Place, PlanBuilder, Protocol};
pub use self::proved::ExecutionPlan;
use self::proved::refuse;
use super::choice::{Levels, Preferences, Strategy};
use super::recipe::Recipe;
use super::selector::{self, Request};
use super::topology::{Location, Topology};
use crate::collective::Collective;
use crate::error::Result;
use crate::rank::Rank;

impl ExecutionPlan {
    /// Reads and proves a plan in the format that [`to_json`](Self::to_json) writes, or in that of
    /// MSCCL++. A plan that is wrong is refused with the rank, step and chunk at fault.
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: Option<u64>,
            gpus: Option<IgnoredAny>,
        }

        let malformed = |error| refuse(format!("this is no plan: {error}"));
        match serde_json::from_str(text).map_err(malformed)? {
            Head { version: Some(builder::VERSION), .. } => {
                Self::prove(serde_json::from_str(text).map_err(malformed)?)
            }
            Head { version: Some(version), .. } => Err(refuse(format!(
                "its version is {version}, and this build reads {}",
                builder::VERSION
            ))),
            Head { gpus: Some(_), .. } => {
                mscclpp::import(&serde_json::from_str(text).map_err(malformed)?)
            }
            _ => Err(refuse(
                "this is no plan: it has neither our `version` nor the `gpus` of MSCCL++",
            )),
        }
    }

    /// A built-in strategy, by the name that `burn-ccl perf` takes, for `ranks` spread evenly over
    /// `hosts`.
    pub fn built_in(
        collective: Collective,
        strategy: &str,
        ranks: usize,
        hosts: usize,
    ) -> Result<Self> {
        PlanBuilder::new(strategy, collective, ranks, ranks).plans().map_err(refuse)?;
        let per_host = ranks.div_ceil(hosts.max(1));
        let whole = Strategy::of(collective, strategy).map_err(refuse)?;
        let location = |rank| Location {
            machine: rank / per_host,
            host: rank / per_host,
            process: rank,
            crowded: false,
        };
        let topology = Topology::new((0..ranks).map(location).collect());
        let levels = Levels { whole, ..Levels::default() };
        let preferences =
            Preferences { all_reduce: levels, reduce: levels, broadcast: levels, blocks: levels };
        let request = Request { collective, bytes: 1 << 20, single_step: false, is_even: true };
        let (algorithm, _) = selector::built_in(request, &topology, &preferences);
        let recipe = Recipe { collective, algorithm };
        let plans: Vec<_> = Rank::all(ranks).map(|rank| recipe.plan(&topology, rank)).collect();
        PlanBuilder::of(strategy, collective, &plans).build()
    }
}
