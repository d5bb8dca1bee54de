//! A plan that the verifier has accepted.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::builder::{PlanBuilder, Protocol};
use crate::collective::Collective;
use crate::error::{CollectiveError, Result};
use crate::rank::Rank;
use crate::signature::digest;
use crate::strategies::plan::Plan;
use crate::strategies::selector::{Load, Request};
use crate::strategies::verifier::{Claim, Transfer, verify};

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

pub(super) fn refuse(reason: impl ToString) -> CollectiveError {
    CollectiveError::Plan(reason.to_string())
}

impl PlanBuilder {
    /// Proves the plan right, or says at which rank, step and chunk it is wrong.
    pub fn build(&self) -> Result<ExecutionPlan> {
        ExecutionPlan::prove(self.clone())
    }
}

impl ExecutionPlan {
    pub(super) fn prove(source: PlanBuilder) -> Result<Self> {
        let mut plans = source.plans().map_err(refuse)?;
        let proof = verify(source.claim(&plans)).map_err(refuse)?;
        for &(rank, step) in &proof.completions {
            plans[rank.index()].steps[step].completes = true;
        }
        let json = serde_json::to_vec(&source).expect("it is plain data");
        let digest = digest(json.into_iter().map(u64::from));
        let load = Load::of(&plans, proof.hops);
        Ok(Self(Arc::new(Proved {
            source,
            plans,
            is_single_step: proof.is_single_step,
            load,
            digest,
        })))
    }

    /// The plan as a versioned document, with a step on each line.
    pub fn to_json(&self) -> String {
        self.0.source.to_json()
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
    pub(in crate::strategies) fn covers(&self, request: Request) -> bool {
        request.collective == self.collective()
            && request.is_even
            && self.sizes().contains(&(request.bytes as u64))
    }

    pub(in crate::strategies) fn is_single_step(&self) -> bool {
        self.0.is_single_step
    }

    pub(in crate::strategies) fn load_on_links(&self) -> Load {
        self.0.load
    }

    pub(in crate::strategies) fn steps_of(&self, rank: Rank) -> &Plan {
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
