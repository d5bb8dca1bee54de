//! Plans from outside the crate, on tensors.

use burn::tensor::Tensor;
use burn_ccl::ExecutionPlan;
use burn_ccl::ReduceOperation::Sum;
use serde_json::json;

use crate::harness::{Links, config, form, in_parallel};
use crate::observing::strategies_at;
use crate::plans::STORED;
use crate::with_burn::backend::{backend, device};
use crate::with_burn::tensors::assert_same;

#[test]
fn a_stored_plan_runs_on_tensors() {
    let (plan, folder) = (ExecutionPlan::from_json(STORED).unwrap(), tempfile::tempdir().unwrap());
    in_parallel(form(Links::SharedMemory, 2, config().with_trace(folder.path())), |comm| {
        let executor = comm.executor(&plan).unwrap();
        let ones = || Tensor::<1>::ones([777], &device());
        assert_same(executor.all_reduce(ones(), Sum).unwrap(), ones() * 2);
    });
    // On a GPU, the call on the device encloses that on the host, and has a route instead.
    let expected =
        if backend() == "cpu" { json!(["plan stored"]) } else { json!(["plan stored", null]) };
    assert_eq!(json!(strategies_at(folder.path(), 1, 777 * 4)), expected);
}
