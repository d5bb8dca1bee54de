#![no_main]

use burn_ccl::plan::{ExecutionPlan, TuningTable};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(plan) = ExecutionPlan::from_json(text) {
        assert_eq!(ExecutionPlan::from_json(&plan.to_json()).unwrap(), plan);
        plan.transfers();
    }
    if let Ok(table) = TuningTable::from_json(text) {
        assert_eq!(TuningTable::from_json(&table.to_json()).unwrap(), table);
    }
});
