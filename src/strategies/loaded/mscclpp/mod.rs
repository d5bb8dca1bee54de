//! Plans of MSCCL++.
//!
//! Its operations are one-sided, and ordered by signals between thread blocks. So they are not
//! translated one by one. The plan is run once here, and [`Flow`] records where its data goes. One
//! run speaks for all only if no two accesses race, so that is proved first.

mod actions;
mod flow;
mod format;
mod ordering;
mod parts;
mod races;
mod schedule;

use self::actions::Action;
use self::flow::Flow;
use self::format::File;
use self::parts::Position;
use super::{ExecutionPlan, PlanBuilder, refuse};
use crate::error::Result;

/// Bounds the time that a file takes. The unit is a look at one entry of a vector clock.
struct Budget(usize);

impl Budget {
    const WHOLE: Self = Self(u32::MAX as usize);
    /// What it takes to translate and prove one operand.
    const OPERAND: usize = 1 << 10;
    /// What it takes to find something in a hash map.
    const LOOKUP: usize = 1 << 7;

    fn spend(&mut self, work: usize) -> Result<(), String> {
        self.0 = self.0.checked_sub(work).ok_or("it is too large to be proved")?;
        Ok(())
    }
}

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
