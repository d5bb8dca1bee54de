//! Algorithms from outside the crate: written with the builder, or read from a file.

mod builder;
mod mscclpp;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;

pub use self::builder::{Place, PlanBuilder, Protocol};
use super::choice::{Levels, Preferences, Strategy};
use super::plan::Plan;
use super::recipe::Recipe;
use super::selector::{self, Load, Request};
use super::topology::{Location, Topology};
use super::verifier::{Claim, Transfer, verify};
use crate::collective::Collective;
use crate::error::{CollectiveError, Result};
use crate::rank::Rank;
use crate::signature::digest;

/// An algorithm for one collective and one number of ranks, which has been proved right.
///
/// Run it with [`Communicator::executor`](crate::Communicator::executor), or let `Auto` choose it
/// with [`CollectiveConfig::with_plan`](crate::CollectiveConfig::with_plan).
#[derive(Clone)]
pub struct ExecutionPlan(Arc<Proved>);

struct Proved {
    source: PlanBuilder,
    plans: Vec<Plan>,
    is_single_step: bool,
    load: Load,
    digest: u64,
}

fn refuse(reason: impl ToString) -> CollectiveError {
    CollectiveError::Plan(reason.to_string())
}

impl ExecutionPlan {
    fn prove(source: PlanBuilder) -> Result<Self> {
        let mut plans = source.plans().map_err(refuse)?;
        let proof = verify(source.claim(&plans)).map_err(refuse)?;
        proof
            .completions
            .iter()
            .for_each(|&(rank, step)| plans[rank.index()].steps[step].completes = true);
        let digest = digest(
            serde_json::to_vec(&source).expect("it is plain data").into_iter().map(u64::from),
        );
        let load = Load::of(&plans, proof.hops);
        Ok(Self(Arc::new(Proved {
            source,
            plans,
            is_single_step: proof.is_single_step,
            load,
            digest,
        })))
    }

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

    /// The plan as a versioned document, with a step on each line.
    pub fn to_json(&self) -> String {
        self.0.source.to_json()
    }

    /// One of our own strategies, by the name that `burn-ccl perf` takes, for `ranks` in equal
    /// numbers on `hosts`.
    pub fn built_in(
        collective: Collective,
        strategy: &str,
        ranks: usize,
        hosts: usize,
    ) -> Result<Self> {
        PlanBuilder::new(strategy, collective, ranks, ranks).plans().map_err(refuse)?;
        let per_host = ranks.div_ceil(hosts.max(1));
        let whole = Strategy::of(collective, strategy).map_err(refuse)?;
        let place = |rank| Location {
            machine: rank / per_host,
            host: rank / per_host,
            process: rank,
            crowded: false,
        };
        let topology = Topology::new((0..ranks).map(place).collect());
        let levels = Levels { whole, ..Levels::default() };
        let wishes =
            Preferences { all_reduce: levels, reduce: levels, broadcast: levels, blocks: levels };
        let request = Request { collective, bytes: 1 << 20, single_step: false, is_even: true };
        let recipe =
            Recipe { collective, algorithm: selector::built_in(request, &topology, &wishes).0 };
        PlanBuilder::of(
            strategy,
            collective,
            &Vec::from_iter(Rank::all(ranks).map(|rank| recipe.plan(&topology, rank))),
        )
        .build()
    }

    /// The same plan, with messages of another kind.
    pub fn with_protocol(&self, protocol: Protocol) -> Result<Self> {
        self.0.source.clone().protocol(protocol).build()
    }

    /// What traces and tuning tables call it.
    pub fn name(&self) -> &str {
        &self.0.source.name
    }

    /// What it computes.
    pub fn collective(&self) -> Collective {
        self.0.source.collective
    }

    /// How many ranks it is for.
    pub fn ranks(&self) -> usize {
        self.0.plans.len()
    }

    /// The least and the greatest size of a call, in bytes, with all blocks together.
    pub fn sizes(&self) -> RangeInclusive<u64> {
        self.0.source.min_bytes..=self.0.source.max_bytes
    }

    /// Whether input and output may be the same memory. If not, a call in place copies its input.
    pub fn is_in_place(&self) -> bool {
        self.0.source.in_place
    }

    /// How its data travels.
    pub fn protocol(&self) -> Protocol {
        self.0.source.protocol
    }

    /// Every message of the plan, for drawing it.
    pub fn transfers(&self) -> Vec<Transfer> {
        verify(Claim { in_place: false, ..self.0.source.claim(&self.0.plans) })
            .expect("it has been proved")
            .transfers
    }

    #[inline]
    pub(super) fn covers(&self, request: Request) -> bool {
        request.collective == self.collective()
            && request.is_even
            && self.sizes().contains(&(request.bytes as u64))
    }

    pub(super) fn is_single_step(&self) -> bool {
        self.0.is_single_step
    }

    pub(super) fn load_on_links(&self) -> Load {
        self.0.load
    }

    pub(super) fn steps_of(&self, rank: Rank) -> &Plan {
        &self.0.plans[rank.index()]
    }
}

impl PartialEq for ExecutionPlan {
    fn eq(&self, other: &Self) -> bool {
        self.0.digest == other.0.digest
    }
}

/// Ranks compare their plans by this.
impl fmt::Debug for ExecutionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({:016x})", self.name(), self.0.digest)
    }
}

impl fmt::Display for ExecutionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {} on {} ranks", self.name(), self.collective(), self.ranks())?;
        if self.collective().has_blocks() {
            f.write_str(" in equal blocks")?;
        }
        match self.sizes().into_inner() {
            (0, u64::MAX) => f.write_str(", of any size"),
            (least, most) => write!(f, ", of {least} to {most} bytes"),
        }
    }
}
