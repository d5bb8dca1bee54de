//! One rule of a tuning table, and the names that it may use.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::choice::{Levels, Strategy, folded};
use crate::collective::Collective;

const CROWDED: &str = ", more than cores";
/// What `Topology::shape` writes before that, with `#` for each number.
const SHAPES: [&str; 3] =
    ["# threads", "# processes", "# ranks on # hosts, # connections, # servers"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    pub group: String,
    pub collective: String,
    /// The rule covers sizes up to this that no smaller rule does.
    pub up_to_bytes: u64,
    pub strategy: String,
    pub tile: Option<usize>,
}

impl Rule {
    /// With each name spelled as the tuner writes it.
    pub(super) fn normalized(self) -> Result<Self, String> {
        let collective = collective_named(&self.collective)?;
        let strategy = Named::parse(collective, &self.strategy).map_err(|reason| {
            format!("its strategy is none that {} has: {reason}", collective.name())
        })?;
        Ok(Self {
            group: shape_named(&self.group)?,
            collective: collective.name().into(),
            strategy: strategy.to_string(),
            ..self
        })
    }
}

fn collective_named(name: &str) -> Result<Collective, String> {
    Collective::ALL.into_iter().find(|it| folded(it.name()) == folded(name)).ok_or_else(|| {
        let known = Collective::ALL.map(Collective::name).join(", ");
        format!("its collective `{name}` is not one of {known}")
    })
}

fn shape_named(name: &str) -> Result<String, String> {
    let lower = name.to_ascii_lowercase().replace(',', ", ");
    let words: Vec<_> = lower.split_whitespace().collect();
    let is_number = |word: &str| word.parse::<usize>().is_ok_and(|it| it.to_string() == word);
    let pattern: Vec<_> = words.iter().map(|&it| if is_number(it) { "#" } else { it }).collect();
    let pattern = pattern.join(" ");
    if name.contains('#') || !SHAPES.contains(&pattern.trim_suffix(CROWDED)) {
        return Err(format!(
            "its group `{name}` is not like `4 threads`, `4 processes` or `8 ranks on 2 hosts, 1 \
             connections, 0 servers`, with or without `{CROWDED}`"
        ));
    }
    Ok(words.join(" "))
}

/// What a rule's strategy stands for. It displays as `Catalog::name` does.
pub(super) enum Named<'a> {
    BuiltIn(Levels),
    Servers,
    /// A job need not have loaded it: one table serves jobs with different plans.
    Plan(&'a str),
}

impl<'a> Named<'a> {
    pub fn parse(collective: Collective, name: &'a str) -> Result<Self, String> {
        if let Some((word, plan)) = name.split_once(' ')
            && word.eq_ignore_ascii_case("plan")
        {
            return Ok(Self::Plan(plan));
        }
        if folded(name) == "servers" && collective == Collective::AllReduce {
            return Ok(Self::Servers);
        }
        let strategy = |name: &str| match folded(name).as_str() {
            // The tuner's name for `direct`.
            "oneshot" if collective.has_blocks() => Ok(Strategy::OneShot),
            _ => Strategy::of(collective, name),
        };
        let lower = name.to_ascii_lowercase();
        let levels = lower.trim().strip_suffix(" between").filter(|_| !collective.has_blocks());
        let Some((local, global)) = levels.and_then(|it| it.split_once(" within hosts,")) else {
            return Ok(Self::BuiltIn(Levels { whole: strategy(name)?, ..Levels::default() }));
        };
        let level = |name: &str| match strategy(name.trim())? {
            Strategy::Auto | Strategy::Hierarchical => Err(format!("`{name}` cannot be a level")),
            flat => Ok(flat),
        };
        Ok(Self::BuiltIn(Levels {
            local: level(local)?,
            global: level(global)?,
            ..Levels::default()
        }))
    }
}

impl fmt::Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn(Levels { whole, local: Strategy::Auto, .. }) => whole.fmt(f),
            Self::BuiltIn(Levels { local, global, .. }) => {
                write!(f, "{local} within hosts, {global} between")
            }
            Self::Servers => f.write_str("servers"),
            Self::Plan(name) => write!(f, "plan {name}"),
        }
    }
}
