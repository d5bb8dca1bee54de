//! Measured choices, which take the place of the cost model's.

use serde::{Deserialize, Serialize};

use super::rule::Rule;
use super::selector::Request;
use super::topology::Topology;
use crate::error::{CollectiveError, Result};

const VERSION: u64 = 1;
/// A limit, since the table is sent to every rank.
const MOST_RULES: usize = 10_000;

/// The fastest strategy and tile size for each collective and size, on groups of certain shapes.
/// Made by [`Communicator::tune`](crate::Communicator::tune), or `burn-ccl tune`.
///
/// A group of another shape ignores it, as does a call that a rule's strategy cannot take.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TuningTable {
    rules: Vec<Rule>,
}

#[derive(Serialize, Deserialize)]
struct Document<R> {
    version: u64,
    rules: R,
}

impl TuningTable {
    pub(crate) fn new(rules: Vec<Rule>) -> Self {
        Self { rules }
    }

    /// Reads the format that [`to_json`](Self::to_json) writes. A rule that names an unknown
    /// strategy, collective or shape of group is an error.
    pub fn from_json(text: &str) -> Result<Self> {
        let refuse = |reason| CollectiveError::Plan(format!("this is no tuning table: {reason}"));
        let head: Document<serde::de::IgnoredAny> =
            serde_json::from_str(text).map_err(|it| refuse(it.to_string()))?;
        if head.version != VERSION {
            return Err(refuse(format!(
                "its version is {}, and this build reads {VERSION}",
                head.version
            )));
        }
        let Document::<Vec<Rule>> { rules, .. } =
            serde_json::from_str(text).map_err(|it| refuse(it.to_string()))?;
        let is_long =
            |rule: &Rule| rule.group.len() + rule.collective.len() + rule.strategy.len() > 400;
        if rules.len() > MOST_RULES || rules.iter().any(is_long) {
            return Err(refuse(format!(
                "it has more than {MOST_RULES} rules, or one with over 400 bytes of text"
            )));
        }
        let check = |(rule, number): (Rule, usize)| {
            let refuse = |reason| CollectiveError::Plan(format!("tuning rule {number}: {reason}"));
            rule.normalized().map_err(refuse)
        };
        Ok(Self { rules: rules.into_iter().zip(1..).map(check).collect::<Result<_>>()? })
    }

    /// The table as a versioned document.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(&Document { version: VERSION, rules: &self.rules })
            .expect("it is plain data")
            + "\n"
    }

    /// Merges in `newer`, whose rules replace any for the same shapes of group.
    pub fn update(&mut self, newer: Self) {
        self.rules.retain(|old| newer.rules.iter().all(|new| new.group != old.group));
        self.rules.extend(newer.rules);
    }

    pub(super) fn rule(&self, request: Request, topology: &Topology) -> Option<&Rule> {
        let group = (!self.rules.is_empty()).then(|| topology.shape())?;
        let applies = |rule: &&Rule| {
            rule.group == group
                && rule.collective == request.collective.name()
                && rule.up_to_bytes >= request.bytes as u64
        };
        self.rules.iter().filter(applies).min_by_key(|rule| rule.up_to_bytes)
    }
}
