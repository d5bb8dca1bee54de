//! A bucket in the memory of a CubeCL device.
//!
//! The thread that computes packs it and makes its views. Averaging it takes nothing of Burn, so
//! another thread may do that without making fusion depend on timing.

use std::collections::HashMap;
use std::sync::Arc;

use burn::backend::{DispatchDevice, DispatchTensor, StreamId};
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_cubecl::ops::numeric::zeros_client;
use cubecl::future::DynFut;
use cubecl::future::reader::read_sync;
use cubecl::server::{Handle, ServerError};
use parking_lot::Mutex;

use super::layout::{ALIGNMENT, padding};
use crate::communicator::{Communicator, View, whole};
use crate::device::gpu::{device_error, part, wait_for_stream};
use crate::device::{Memory, Route, side_stream};
use crate::element::DataType;
use crate::element::ReduceOperation::Mean;
use crate::error::Result;
use crate::kernels::device::{PackDirection, Region, pack, scale};
use crate::tensor::description::Description;
use crate::tensor::device_tensor::{DeviceTensor, is_writable};
use crate::tensor::many::signature_and_types;

/// The memory of a model's buckets, by their numbers. Clones share it.
///
/// Each is an allocation outside CubeCL's pool that lasts from step to step. So other processes map
/// it once, and a stream that uses it need not wait for all that the allocating one has queued.
#[derive(Clone, Default)]
pub struct BucketMemory(Arc<Mutex<HashMap<usize, Handle>>>);

impl BucketMemory {
    /// Queues the copy of `tensors`, which have one type and device, into the bucket `number`.
    pub fn pack(
        &self,
        comm: &Communicator,
        number: usize,
        tensors: Vec<Tensor<1>>,
    ) -> DeviceBucket {
        let tensors = DeviceTensor::of_many(tensors.into_iter().map(Tensor::into_dispatch));
        let (first, data_type) = (&tensors[0], tensors[0].data_type());
        let (mut places, mut end) = (Vec::new(), 0);
        for length in tensors.iter().map(DeviceTensor::length) {
            places.push((end, length));
            end += length + padding(length);
        }
        let capacity = end.max(ALIGNMENT);
        // On that route the host never waits, so only the pool knows when a bucket is free again.
        let is_pooled = comm.router.agreed_route().is_some_and(|it| it.route == Route::OneDevice);
        let memory = if is_pooled {
            first.client().empty(capacity * data_type.size())
        } else {
            self.reserve(number, first, capacity)
        };
        let memory = part(&memory, 0..end * data_type.size());

        let filled = tensors.iter().zip(&places).filter(|(tensor, _)| tensor.length() > 0);
        let pieces: Vec<_> = filled
            .map(|(tensor, &(start, length))| (Region::of(tensor.handle()), start, length))
            .collect();
        pack(first.client(), data_type, &memory, &pieces, PackDirection::Pack);
        let whole = first.with(memory, &Description::new(data_type, &[end]));
        DeviceBucket { whole, places, is_pooled, fence: None }
    }

    /// The last step's memory, unless something still has a view of it, as momentum does at first.
    fn reserve(&self, number: usize, like: &DeviceTensor, length: usize) -> Handle {
        let (client, mut all) = (like.client(), self.0.lock());
        let fits = |memory: &Handle| {
            let bytes = length * like.data_type().size();
            memory.service == client.service_id() && memory.size() >= bytes as u64
        };
        // A launch holds its buffers until CubeCL's thread has come to it.
        let is_free = |memory: &Handle| {
            is_writable(memory) || client.check([]).is_ok() && is_writable(memory)
        };
        if let Some(memory) = all.get(&number).filter(|memory| fits(memory) && is_free(memory)) {
            return memory.clone();
        }
        all.remove(&number);
        let (device, dtype) = (like.device().clone(), like.data_type().into());
        // The padding travels too.
        let zeros = |device| zeros_client(client.clone(), device, Shape::from([length]), dtype);
        // The mode holds for the whole stream, on which a worker may allocate meanwhile.
        let allocate = || client.memory_dedicated_allocation(device, zeros);
        let zeros = client.exclusive(allocate).expect("a failure only marks the buffer");
        all.entry(number).or_insert(zeros.handle).clone()
    }
}

pub struct DeviceBucket {
    whole: DeviceTensor,
    /// The start and the length of each tensor.
    places: Vec<(usize, usize)>,
    is_pooled: bool,
    fence: Option<Fence>,
}

struct Fence {
    packed: DynFut<Result<(), ServerError>>,
    then_on: StreamId,
}

impl DeviceBucket {
    pub fn can_hold(device: &Device, dtype: DType) -> bool {
        matches!(device.as_dispatch(), DispatchDevice::Cube(_)) && DataType::try_from(dtype).is_ok()
    }

    /// The tensor `index`, which nothing may read before [`average`](Self::average) has returned.
    pub fn view(&self, index: usize, shape: &Shape) -> DispatchTensor {
        let ((start, length), whole) = (self.places[index], &self.whole);
        assert_eq!(length, shape.num_elements(), "a gradient has the size of its parameter");
        let size = whole.data_type().size();
        let memory = match length {
            0 => whole.client().empty(0),
            _ => part(whole.handle(), start * size..(start + length) * size),
        };
        whole.with(memory, &Description::new(whole.data_type(), shape)).into_dispatch()
    }

    /// Lets another thread average this, without waiting for what this thread queues from now on.
    pub fn detach(&mut self) {
        self.fence = Some(Fence { packed: self.whole.client().sync(), then_on: side_stream() });
    }

    /// Replaces the values with the ranks' mean of `factor` times them, sent as `wire`.
    pub fn average(mut self, comm: &Communicator, factor: f64, wire: DType) -> Result<()> {
        let (endpoint, wire) = (&comm.endpoint, wire.try_into().expect("it is a float type"));
        let fence = self.fence.take();
        let wait = || {
            wait_for_stream(self.whole.client(), self.whole.device())
                .map_err(|error| device_error(endpoint, error))
        };
        let Some(Fence { packed, then_on }) = fence else {
            self.all_reduce(comm, factor, wire)?;
            // Other threads' streams wait by themselves only for fresh memory.
            return if self.is_pooled { Ok(()) } else { wait() };
        };
        read_sync(packed).map_err(|error| device_error(endpoint, error))?;
        then_on.executes(|| self.all_reduce(comm, factor, wire).and_then(|()| wait()))
    }

    fn all_reduce(&self, comm: &Communicator, factor: f64, wire: DataType) -> Result<()> {
        let (client, length) = (self.whole.client(), self.whole.length());
        let own = (self.whole.handle(), self.whole.data_type());
        if wire == own.1 {
            if factor != 1.0 {
                scale(client, own, None, length, factor);
            }
            return self.call(comm, own);
        }
        let converted = (&client.empty(length * wire.size()), wire);
        scale(client, own, Some(converted), length, factor);
        self.call(comm, converted)?;
        scale(client, converted, Some(own), length, 1.0);
        Ok(())
    }

    fn call(&self, comm: &Communicator, (memory, data_type): (&Handle, DataType)) -> Result<()> {
        let lengths: Vec<_> =
            self.places.iter().flat_map(|&(_, length)| [length, padding(length)]).collect();
        let parts = lengths.chunks(1).map(|shape| (data_type, shape));
        let (signature, _) = signature_and_types(comm, parts, Mean)?;
        let description = Description::new(data_type, self.whole.shape());
        let buffers = self.whole.with(memory.clone(), &description).buffers();
        let view = View { data_type, shape: None, memory: Memory::Device(&buffers) };
        whole::all_reduce_as(comm, signature, view)
    }
}
