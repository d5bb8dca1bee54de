//! Files that an earlier release wrote. They must open in every later one, so they never change.

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::plan::{Collective, ExecutionPlan, TuningTable};
use serde_json::Value;

use crate::harness::{Links, on_each};
use crate::plans::check;

#[test]
fn a_plan_of_format_1_opens_and_runs() {
    let plan = ExecutionPlan::from_json(include_str!("../stored/plan-1.json")).unwrap();
    assert_eq!(plan.to_string(), r#""two-shot": all_reduce on 3 ranks, of any size"#);
    on_each(Links::Mixed, 3, |comm| {
        check::<i32>(&comm.executor(&plan).unwrap(), Collective::AllReduce, Sum, 10_007)
    });
}

#[test]
fn a_tuning_table_of_format_1_opens_with_all_its_rules() {
    let stored = include_str!("../stored/tuning-1.json");
    let rules = |text: &str| serde_json::from_str::<Value>(text).unwrap()["rules"].take();
    let table = TuningTable::from_json(stored).unwrap();
    assert_eq!(rules(&table.to_json()), rules(stored));
    assert_ne!(table, TuningTable::default());
}
