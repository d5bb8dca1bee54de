//! Plans of MSCCL++.
//!
//! Its operations are one-sided, and ordered by signals between thread blocks. So they are not
//! translated one by one. The plan is simulated once here, and [`Flow`] records where its data
//! goes. One run represents every other only if no two accesses race, so that is proved first.

mod actions;
mod budget;
mod flow;
mod format;
mod ordering;
mod parts;
mod races;
mod schedule;

use self::actions::Action;
use self::budget::Budget;
use self::flow::Flow;
use self::format::File;
use self::parts::Position;
use super::builder::PlanBuilder;
use super::proved::{ExecutionPlan, refuse};
use crate::error::Result;

/// Thread blocks that share an operation may treat the parts of a chunk differently. So the plan is
/// proved at each position within a chunk where one's part begins.
pub fn import(file: &File) -> Result<ExecutionPlan> {
    file.check().and_then(|()| parts::check_complete(file)).map_err(refuse)?;
    let mut budget = Budget::WHOLE;
    let mut prove = |position| translate(file, position, &mut budget).map_err(refuse)?.build();
    let plan = prove(Position::START)?;
    for position in parts::later_positions(file) {
        prove(position)?;
    }
    Ok(plan)
}

fn translate(file: &File, position: Position, budget: &mut Budget) -> Result<PlanBuilder, String> {
    let mut flow = Flow::new(file)?;
    let threads = actions::threads(file, &flow, position, budget)?;
    let events = schedule::run(file, &threads, budget)?;
    races::check(file, &threads, &events, budget)?;
    schedule::check_balance(&events)?;
    for event in &events {
        if let Action::Move { sources, destinations } = event.action {
            flow.reduce(event.thread.rank, sources, destinations)
                .map_err(|fault| format!("{event}: {fault}"))?;
        }
    }
    flow.finish()
}
