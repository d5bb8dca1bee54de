//! The workload on tensors. No other file of the command uses Burn.

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Float, Int, Tensor, TensorData, bf16, f16};
use burn_ccl::{CollectiveError, Communicator};

use super::case::Benchmark::*;
use super::check::{self, Sample};
use super::workload::{Setup, Workload};
use crate::error::Result;

/// A sample type that tensors can hold.
pub trait TensorSample: Sample + burn::tensor::Element {
    type Kind: Basic;
}

macro_rules! tensor_samples {
    ($kind:ty: $($type:ty),*) => {$(
        impl TensorSample for $type {
            type Kind = $kind;
        }
    )*};
}

tensor_samples!(Float: f16, bf16, f32, f64);
tensor_samples!(Int: i8, i16, i32, i64, u8, u16, u32, u64);

pub struct TensorDevice(Device);

impl TensorDevice {
    pub fn open(comm: &Communicator, name: &str) -> Result<Self> {
        Ok(Self(comm.device(name)?))
    }

    pub fn supports<T: TensorSample>(&self) -> bool {
        self.0.supports_dtype(T::dtype())
    }

    /// `None` if the collective cannot be called this way.
    pub fn workload<'a, T: TensorSample>(
        &'a self,
        setup: Setup<'a>,
    ) -> Option<Box<dyn Workload + 'a>> {
        if setup.in_place && !setup.case.benchmark.is_usually_in_place() {
            return None;
        }
        Some(Box::new(TensorWorkload::<T> {
            device: &self.0,
            counts: setup.case.variable_counts(setup.case.rank),
            input: None,
            output: None,
            setup,
        }))
    }
}

/// In place, the result replaces the input. Out of place, the input is cloned for each call.
struct TensorWorkload<'a, T: TensorSample> {
    setup: Setup<'a>,
    counts: Vec<usize>,
    device: &'a Device,
    input: Option<Tensor<1, T::Kind>>,
    output: Option<Tensor<1, T::Kind>>,
}

impl<T: TensorSample> Workload for TensorWorkload<'_, T> {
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
