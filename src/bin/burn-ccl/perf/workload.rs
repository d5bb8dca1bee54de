//! What is timed: one collective, through slices or through tensors.

use burn_ccl::{CollectiveError, Communicator, ReduceOperation};

use super::case::Case;
use crate::error::Result;

pub trait Workload {
    /// Fills the buffers with the inputs of check number `round`.
    fn load(&mut self, round: usize) -> Result<()>;
    fn call(&mut self) -> std::result::Result<(), CollectiveError>;
    /// Waits for what the calls have left queued on a device.
    fn finish(&self) -> Result<()> {
        Ok(())
    }
    /// Counts the wrong elements after one call on the inputs of `round`.
    fn count_wrong(&self, round: usize) -> Result<usize>;
}

pub struct Setup<'a> {
    pub comm: &'a Communicator,
    pub case: Case,
    pub in_place: bool,
    pub shared: bool,
}

impl Setup<'_> {
    /// The operator, the root, the next rank and the previous one.
    pub fn arguments(&self) -> (ReduceOperation, usize, usize, usize) {
        let Case { op, root, rank, size, .. } = self.case;
        (
            op.unwrap_or(ReduceOperation::Sum),
            root.unwrap_or(0),
            (rank + 1) % size,
            (rank + size - 1) % size,
        )
    }
}
