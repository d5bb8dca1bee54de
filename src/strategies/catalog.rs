//! Every algorithm that a group may use, built in or loaded, and the choice among them.

use super::choice::{Levels, Preferences, Strategy};
use super::loaded::ExecutionPlan;
use super::plan::Plan;
use super::recipe::{Algorithm, Recipe};
use super::rule::Named;
use super::selector::{self, Request};
use super::topology::Topology;
use super::tuning::TuningTable;
use crate::collective::Collective;
use crate::rank::Rank;

/// How one call runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Choice {
    pub algorithm: Algorithm,
    /// The bytes in one message, if not the usual.
    pub tile: Option<usize>,
}

/// The same on every rank.
#[derive(Clone, Debug, Default)]
pub(crate) struct Catalog {
    pub preferences: Preferences,
    pub plans: Vec<ExecutionPlan>,
    pub tuning: TuningTable,
    /// Whether the first plan must take every call of its collective.
    is_bound: bool,
}

impl Catalog {
    pub fn new(preferences: Preferences, plans: Vec<ExecutionPlan>, tuning: TuningTable) -> Self {
        Self { preferences, plans, tuning, is_bound: false }
    }

    pub fn bound_to(&self, plan: ExecutionPlan) -> Self {
        Self { plans: vec![plan], is_bound: true, ..self.clone() }
    }

    pub fn bound(&self) -> Option<&ExecutionPlan> {
        self.plans.first().filter(|_| self.is_bound)
    }

    /// If the catalog is bound to a plan for this collective that cannot take the call, the reason.
    #[inline]
    pub fn objection(&self, request: Request) -> Option<String> {
        let plan = self.bound().filter(|plan| {
            plan.collective().index() == request.collective.index() && !plan.covers(request)
        })?;
        Some(format!("its call of {} bytes is not one for the plan {plan}", request.bytes))
    }

    pub fn select(&self, request: Request, topology: &Topology) -> Choice {
        let plain = |algorithm| Choice { algorithm, tile: None };
        let (built_in, extras) = (
            selector::built_in(request, topology, &self.preferences),
            self.extras(request, topology),
        );
        if let Some((loaded, _)) =
            extras.iter().find(|it| self.is_bound && it.0 == Algorithm::Loaded(0))
        {
            return plain(*loaded);
        } else if !self.preferences.is_open(request.collective) {
            return plain(built_in.0);
        }
        let cheaper = |best: (_, f64), it: (_, f64)| if it.1 < best.1 { it } else { best };
        let usual = extras.into_iter().fold(built_in, cheaper).0;
        let tuned = self.tuning.rule(request, topology).and_then(|rule| {
            let algorithm = match Named::parse(request.collective, &rule.strategy).ok()? {
                Named::BuiltIn(levels) if levels == Levels::default() => usual,
                Named::BuiltIn(levels) => {
                    let asked = selector::built_in(request, topology, &Preferences::all(levels)).0;
                    // The selector falls back where the strategy cannot take the call.
                    let is_open = levels.whole == Strategy::Hierarchical;
                    Some(asked).filter(|&it| is_open || self.name(it) == rule.strategy)?
                }
                Named::Servers | Named::Plan(_) => {
                    let mut extras = self.extras(request, topology).into_iter().map(|it| it.0);
                    extras.find(|&it| self.name(it) == rule.strategy)?
                }
            };
            Some(Choice { algorithm, tile: rule.tile })
        });
        tuned.unwrap_or(plain(usual))
    }

    /// Every algorithm that can take the call.
    pub fn candidates(&self, request: Request, topology: &Topology) -> Vec<Algorithm> {
        let usual = selector::built_in(request, topology, &Preferences::default()).0;
        let flat = selector::flat(request).map(Algorithm::Flat).filter(|&it| it != usual);
        [usual]
            .into_iter()
            .chain(flat)
            .chain(self.extras(request, topology).into_iter().map(|it| it.0))
            .collect()
    }

    /// The aggregation servers and the loaded plans that can take the call, each with its cost.
    fn extras(&self, request: Request, topology: &Topology) -> Vec<(Algorithm, f64)> {
        let fits = |plan: &ExecutionPlan| {
            plan.ranks() == topology.size()
                && plan.covers(request)
                && (plan.is_single_step() || !request.single_step)
        };
        let loaded = self.plans.iter().enumerate().filter(|(_, plan)| fits(plan));
        let loaded = loaded.map(|(index, plan)| {
            (Algorithm::Loaded(index), selector::time_of(plan.load_on_links(), request, topology))
        });
        loaded.chain(selector::through_servers(request, topology)).collect()
    }

    pub fn loaded(&self, algorithm: Algorithm) -> Option<&ExecutionPlan> {
        if let Algorithm::Loaded(index) = algorithm { self.plans.get(index) } else { None }
    }

    pub fn plan(
        &self,
        collective: Collective,
        algorithm: Algorithm,
        topology: &Topology,
        rank: Rank,
    ) -> Plan {
        match self.loaded(algorithm) {
            Some(plan) => plan.steps_of(rank).clone(),
            None => Recipe { collective, algorithm }.plan(topology, rank),
        }
    }

    /// The name in traces and tuning tables. Tables are stored, so it must not change.
    pub fn name(&self, algorithm: Algorithm) -> String {
        let name = |strategy: Strategy| strategy.to_string();
        match algorithm {
            Algorithm::Flat(strategy) => name(strategy),
            Algorithm::Hierarchical { local, global } => {
                format!("{local} within hosts, {global} between")
            }
            Algorithm::Send(_) | Algorithm::Receive(_) => name(Strategy::OneShot),
            Algorithm::Ask(_) | Algorithm::Answer(_) => "on the device".into(),
            Algorithm::Aggregated { .. } => "servers".into(),
            Algorithm::Loaded(index) => format!("plan {}", self.plans[index].name()),
        }
    }
}
