//! The workload on slices.

use std::ops::DerefMut;

use burn_ccl::{CollectiveError, Counts, ReduceOperation, Slices};

use super::case::{Benchmark::*, Case};
use super::check::{self, Sample};
use super::workload::{Setup, Workload};
use crate::error::Result;

/// `None` if the collective cannot be called this way.
pub fn workload<T: Sample>(setup: Setup<'_>) -> Result<Option<Box<dyn Workload + '_>>> {
    let Setup { case, in_place, .. } = setup;
    if in_place && matches!(case.benchmark, Alltoallv | Sendrecv) {
        return Ok(None);
    }
    let (input, output) = (case.input_length(), case.output_length());
    Ok(Some(Box::new(SliceWorkload::<T> {
        counts: case.variable_counts(case.rank),
        input: allocate(&setup, if in_place { 0 } else { input })?,
        output: allocate(&setup, if in_place { input.max(output) } else { output })?,
        setup,
    })))
}

type Memory<T> = Box<dyn DerefMut<Target = [T]>>;

fn allocate<T: Sample>(setup: &Setup, length: usize) -> Result<Memory<T>> {
    if setup.shared {
        return Ok(Box::new(setup.comm.shared_slice(length)?));
    }
    let memory = bytemuck::try_zeroed_vec::<T>(length);
    Ok(Box::new(memory.map_err(|()| format!("there is not enough memory for {length} elements"))?))
}

struct SliceWorkload<'a, T> {
    setup: Setup<'a>,
    counts: Vec<usize>,
    input: Memory<T>,
    output: Memory<T>,
}

impl<T: Sample> Workload for SliceWorkload<'_, T> {
    fn load(&mut self, round: usize) -> Result<()> {
        let case = &self.setup.case;
        // No input has this value, so a call that leaves its output alone is caught.
        self.output.fill(T::from_exact(119.0));
        let input = if self.setup.in_place {
            &mut self.output[case.in_place(case.input_length())]
        } else {
            &mut self.input[..]
        };
        input.iter_mut().zip(check::input(case, round)).for_each(|(slot, value)| *slot = value);
        Ok(())
    }

    fn call(&mut self) -> std::result::Result<(), CollectiveError> {
        let (setup, input, output) = (&self.setup, &self.input[..], &mut self.output[..]);
        match setup.case.benchmark {
            Alltoallv => setup.comm.all_to_all_v_slice(input, &self.counts, output, &self.counts),
            Sendrecv => {
                let (.., next, previous) = setup.arguments();
                setup.comm.send_receive_slice(input, next, output, previous)
            }
            _ if setup.in_place => call_on(setup, output),
            _ => call_on(setup, (input, output)),
        }
    }

    fn count_wrong(&self, round: usize) -> Result<usize> {
        let case = &self.setup.case;
        let output = if self.setup.in_place {
            &self.output[case.in_place(case.output_length())]
        } else {
            &self.output[..]
        };
        Ok(check::count_wrong(case, round, output))
    }
}

fn call_on(setup: &Setup, slices: impl Slices) -> std::result::Result<(), CollectiveError> {
    let (comm, Case { op, root, .. }) = (setup.comm, setup.case);
    let (op, root) = (op.unwrap_or(ReduceOperation::Sum), root.unwrap_or(0));
    match setup.case.benchmark {
        AllReduce => comm.all_reduce(slices, op),
        Reduce => comm.reduce(slices, op, root),
        Broadcast => comm.broadcast(slices, root),
        AllGather => comm.all_gather_slice(slices, Counts::Even),
        ReduceScatter => comm.reduce_scatter_slice(slices, op, Counts::Even),
        Gather => comm.gather_slice(slices, root, Counts::Even),
        Scatter => comm.scatter_slice(slices, root, Counts::Even),
        Alltoall => comm.all_to_all_slice(slices),
        Alltoallv | Sendrecv => unreachable!("these take separate input and output slices"),
    }
}
