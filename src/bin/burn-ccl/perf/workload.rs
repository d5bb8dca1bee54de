//! What is timed: one collective, through slices or through tensors.

use std::ops::DerefMut;

use burn::tensor::{Device, Tensor, TensorData};
use burn_ccl::{CollectiveError, Communicator, Counts, ReduceOperation, Slices};

use super::case::{Benchmark::*, Case};
use super::check::{self, Sample};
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

impl<'a> Setup<'a> {
    /// `None` if the collective cannot be called this way.
    pub fn workload<T: Sample>(
        self,
        device: Option<&'a Device>,
    ) -> Result<Option<Box<dyn Workload + 'a>>> {
        let Case { benchmark, rank, .. } = self.case;
        let (input, output) = (self.case.input_length(), self.case.output_length());
        Ok(match (device, self.in_place) {
            (Some(_), true) if !benchmark.is_usually_in_place() => None,
            (None, true) if matches!(benchmark, Alltoallv | Sendrecv) => None,
            (Some(device), _) => Some(Box::new(TensorWorkload::<T> {
                device,
                counts: self.case.variable_counts(rank),
                input: None,
                output: None,
                setup: self,
            })),
            (None, in_place) => Some(Box::new(SliceWorkload::<T> {
                counts: self.case.variable_counts(rank),
                input: self.allocate(if in_place { 0 } else { input })?,
                output: self.allocate(if in_place { input.max(output) } else { output })?,
                setup: self,
            })),
        })
    }

    fn allocate<T: Sample>(&self, length: usize) -> Result<Memory<T>> {
        if self.shared {
            return Ok(Box::new(self.comm.shared_slice(length)?));
        }
        let memory = bytemuck::try_zeroed_vec::<T>(length);
        Ok(Box::new(
            memory.map_err(|()| format!("there is not enough memory for {length} elements"))?,
        ))
    }

    /// The operator, the root, the next rank and the previous one.
    fn arguments(&self) -> (ReduceOperation, usize, usize, usize) {
        let Case { op, root, rank, size, .. } = self.case;
        (
            op.unwrap_or(ReduceOperation::Sum),
            root.unwrap_or(0),
            (rank + 1) % size,
            (rank + size - 1) % size,
        )
    }
}

type Memory<T> = Box<dyn DerefMut<Target = [T]>>;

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

/// In place, the result replaces the input. Out of place, the input is cloned for each call.
struct TensorWorkload<'a, T: Sample> {
    setup: Setup<'a>,
    counts: Vec<usize>,
    device: &'a Device,
    input: Option<Tensor<1, T::Kind>>,
    output: Option<Tensor<1, T::Kind>>,
}

impl<T: Sample> Workload for TensorWorkload<'_, T> {
    fn load(&mut self, round: usize) -> Result<()> {
        let Setup { comm, case, shared, .. } = &self.setup;
        let data = TensorData::new(check::input::<T>(case, round).collect(), [case.input_length()]);
        let tensor = Tensor::from_data(data, (self.device, T::dtype()));
        (self.input, self.output) =
            (Some(if *shared { comm.shared_tensor(tensor)? } else { tensor }), None);
        Ok(())
    }

    fn call(&mut self) -> std::result::Result<(), CollectiveError> {
        let (comm, (op, root, next, previous)) = (self.setup.comm, self.setup.arguments());
        let last = self.output.take().filter(|_| self.setup.in_place);
        let tensor =
            if self.setup.in_place { last.or(self.input.take()) } else { self.input.clone() };
        let tensor = tensor.expect("it has been loaded");
        self.output = match self.setup.case.benchmark {
            AllReduce => Some(comm.all_reduce(tensor, op)?),
            Reduce => comm.reduce(tensor, op, root)?,
            Broadcast => Some(comm.broadcast(tensor, root)?),
            AllGather => Some(comm.all_gather(tensor, 0)?),
            ReduceScatter => Some(comm.reduce_scatter(tensor, op, 0)?),
            Gather => comm.gather(tensor, 0, root)?,
            Scatter => Some(comm.scatter(root, Some(tensor), 0, self.device)?),
            Alltoall => Some(comm.all_to_all(tensor, 0, 0)?),
            Alltoallv => Some(comm.all_to_all_v(tensor, 0, &self.counts)?.0),
            Sendrecv => Some(comm.send_receive(tensor, next, previous)?),
        };
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(self.device.sync()?)
    }

    fn count_wrong(&self, round: usize) -> Result<usize> {
        let data = self.output.as_ref().map(Tensor::to_data);
        let output = data.as_ref().map_or(Ok(&[][..]), TensorData::as_slice::<T>)?;
        Ok(check::count_wrong(&self.setup.case, round, output))
    }
}
