//! A tensor in the memory of a CubeCL device, with or without Burn's fusion.

use std::any::{Any, TypeId};
use std::ops::Range;

use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{BackendTensor, Cube, DispatchTensor, DispatchTensorKind, StreamId};
use burn::tensor::{Bytes, Shape};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;
use cubecl::server::Handle;

use super::description::Description;
use super::downcast::downcast;
use super::fusion::{Unfuse, Unfused};
use super::host_tensor::HostTensor;
use crate::communicator::{Communicator, View};
use crate::device::Memory;
use crate::device::gpu::{DeviceBuffers, device_error, follow_streams, part};
use crate::element::{DataType, ReduceOperation};
use crate::error::Result;
use crate::kernels::device::{
    PackDirection, ReduceKernel, Region, Sources, pack, partial_checksums,
};

/// Always contiguous, and never `bool`, whose storage differs from device to device.
pub struct DeviceTensor {
    tensor: CubeTensor,
    data_type: DataType,
}

impl DeviceTensor {
    fn new(tensor: CubeTensor, data_type: DataType) -> Self {
        let is_empty = tensor.meta.num_elements() == 0;
        Self { tensor: if is_empty { tensor } else { into_contiguous(tensor) }, data_type }
    }

    /// The device of a tensor that [`of`](Self::of) takes.
    pub fn device_of(tensor: &DispatchTensor) -> Option<cubecl::Device> {
        use burn::backend::TensorMetadata;
        match &tensor.kind {
            DispatchTensorKind::Cube(BackendTensor::Float(cube) | BackendTensor::Int(cube)) => {
                DataType::try_from(cube.dtype()).is_ok().then(|| cube.device())
            }
            _ => None,
        }
    }

    pub fn of(tensor: DispatchTensor) -> Self {
        Self::of_unfused(Cube::unfuse(primitive_of(tensor)))
    }

    /// For tensors of one device.
    pub fn of_many(tensors: impl IntoIterator<Item = DispatchTensor>) -> Vec<Self> {
        let primitives = tensors.into_iter().map(primitive_of).collect();
        Cube::unfuse_many(primitives).into_iter().map(Self::of_unfused).collect()
    }

    fn of_unfused((tensor, writer): Unfused) -> Self {
        // From here on, whatever waits for this thread's stream has waited for the tensor.
        follow_streams(&tensor.client, &tensor.device, &[writer, tensor.handle.stream]);
        let data_type = tensor.dtype.try_into().expect("it has a device");
        Self::new(tensor, data_type)
    }

    pub fn into_dispatch(self) -> DispatchTensor {
        let kind =
            if self.data_type.is_float() { BackendTensor::Float } else { BackendTensor::Int };
        let kind = DispatchTensorKind::Cube(kind(Cube::fuse(self.tensor)));
        DispatchTensor { kind, autodiff: Default::default() }
    }

    /// Gives back a primitive of any backend but `Cube`, or `Dispatch` on it.
    pub fn of_primitive<P: Any>(primitive: P) -> Result<Self, P> {
        let wrap = |cube| DispatchTensor {
            kind: DispatchTensorKind::Cube(BackendTensor::Float(cube)),
            autodiff: Default::default(),
        };
        let any: &dyn Any = &primitive;
        let tensor = any.downcast_ref::<DispatchTensor>().cloned();
        let tensor = tensor.or_else(|| any.downcast_ref::<FloatTensor<Cube>>().cloned().map(wrap));
        match tensor.filter(|it| it.autodiff == Default::default() && Self::device_of(it).is_some())
        {
            Some(tensor) => {
                drop(primitive);
                Ok(Self::of(tensor))
            }
            None => Err(primitive),
        }
    }

    pub fn into_primitive<P: Any>(self) -> P {
        let primitive = match TypeId::of::<P>() == TypeId::of::<DispatchTensor>() {
            true => downcast(self.into_dispatch()).ok(),
            false => downcast(Cube::fuse(self.tensor)).ok(),
        };
        primitive.expect("it came from such a primitive")
    }

    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    pub fn shape(&self) -> &[usize] {
        self.tensor.meta.shape()
    }

    pub fn is_on_same_device(&self, other: &Self) -> bool {
        self.tensor.device == other.tensor.device
    }

    pub fn client(&self) -> &Client {
        &self.tensor.client
    }

    pub fn device(&self) -> &cubecl::Device {
        &self.tensor.device
    }

    pub fn handle(&self) -> &Handle {
        &self.tensor.handle
    }

    pub fn length(&self) -> usize {
        self.tensor.meta.num_elements()
    }

    fn bytes(&self) -> usize {
        self.length() * self.data_type.size()
    }

    /// Other memory of the same device as a tensor.
    pub fn with(&self, handle: Handle, description: &Description) -> Self {
        let CubeTensor { client, device, .. } = &self.tensor;
        let (shape, data_type) = (Shape::from(&description.shape[..]), description.data_type);
        let tensor = CubeTensor::new_contiguous(
            client.clone(),
            device.clone(),
            shape,
            handle,
            data_type.into(),
        );
        Self { tensor, data_type }
    }

    /// Room on the same device. The size may come from another rank, so too much is an error.
    pub fn allocate(&self, description: &Description, comm: &Communicator) -> Result<Self> {
        let (client, bytes) = (&self.tensor.client, description.bytes());
        if bytes as u64 > client.properties().memory.max_page_size {
            return Err(device_error(
                &comm.endpoint,
                format!("{bytes} bytes are more than one buffer holds"),
            ));
        }
        Ok(self.with(client.empty(bytes), description))
    }

    /// Whether a kernel can read this as 32-bit words.
    pub fn is_whole_words(&self) -> bool {
        self.bytes() > 0 && self.bytes().is_multiple_of(4)
    }

    /// For a tensor of [whole words](Self::is_whole_words).
    pub fn start_checksum(self, comm: &Communicator) -> impl FnOnce() -> Result<u32> {
        let client = self.tensor.client.clone();
        let sums = partial_checksums(&client, &self.tensor.handle, self.bytes() / 4);
        move || {
            let sums =
                client.read_one(sums).map_err(|error| device_error(&comm.endpoint, error))?;
            let sums = sums.as_chunks().0.iter().map(|&sum| u32::from_le_bytes(sum));
            Ok(sums.fold(0, u32::wrapping_add))
        }
    }

    /// A copy of `host` on the same device.
    pub fn upload(&self, host: &HostTensor) -> Self {
        self.with(self.tensor.client.create_from_slice(host.bytes()), &host.description())
    }

    pub fn download(&self, comm: &Communicator) -> Result<HostTensor> {
        let description = Description::new(self.data_type, self.shape());
        if self.bytes() == 0 {
            return HostTensor::allocate(&description, comm);
        }
        let read = self.tensor.client.read_one(part(&self.tensor.handle, 0..self.bytes()));
        let bytes = read.map_err(|error| device_error(&comm.endpoint, error))?;
        Ok(HostTensor::from_bytes(Bytes::from_bytes_vec(bytes.to_vec()), &description))
    }

    pub fn swap_to_front(self, dim: usize) -> Self {
        let swapped = Self::new(CubeBackend::float_swap_dims(self.tensor, 0, dim), self.data_type);
        // A dimension of length 1 has kept its stride, which Burn's fused kernels can misread.
        let description = Description::new(swapped.data_type, swapped.shape());
        swapped.with(swapped.tensor.handle.clone(), &description)
    }

    /// Copies these elements of `source` to the position `start`.
    pub fn assign(&mut self, start: usize, source: &Self, elements: Range<usize>) {
        let from = Region { handle: source.tensor.handle.clone(), start: elements.start };
        let to = Region { handle: self.tensor.handle.clone(), start };
        let copy = ReduceKernel {
            client: &self.tensor.client,
            data_type: self.data_type,
            op: ReduceOperation::Sum,
        };
        copy.run(Sources::Apart(&[from]), &[to], elements.len());
    }

    /// Writes to a new buffer if another tensor shares this one, or another thread made it.
    pub fn lend(&mut self, call: impl FnOnce(View) -> Result<()>) -> Result<()> {
        let (shape, bytes) = (self.tensor.meta.shape().clone(), self.bytes());
        let input = match is_writable(&self.tensor.handle) {
            true => self.tensor.handle.clone(),
            false => std::mem::replace(&mut self.tensor.handle, self.tensor.client.empty(bytes)),
        };
        self.lend_from(input, bytes, Some(&shape), call)
    }

    pub fn fill(
        &mut self,
        input: Option<&Self>,
        shape: Option<&[usize]>,
        call: impl FnOnce(View) -> Result<()>,
    ) -> Result<()> {
        let handle = input.unwrap_or(self).tensor.handle.clone();
        self.lend_from(handle, input.map_or(0, Self::bytes), shape, call)
    }

    fn lend_from(
        &self,
        input: Handle,
        bytes: usize,
        shape: Option<&[usize]>,
        call: impl FnOnce(View) -> Result<()>,
    ) -> Result<()> {
        let buffers = DeviceBuffers { input, input_bytes: bytes, ..self.buffers() };
        call(View { data_type: self.data_type, shape, memory: Memory::Device(&buffers) })
    }

    /// This as both the input and the output.
    pub fn buffers(&self) -> DeviceBuffers {
        let CubeTensor { client, device, handle, .. } = &self.tensor;
        DeviceBuffers {
            client: client.clone(),
            device: device.clone(),
            data_type: self.data_type,
            input: handle.clone(),
            input_bytes: self.bytes(),
            output: handle.clone(),
            output_bytes: self.bytes(),
        }
    }

    /// Lends tensors of one type and device as one buffer, by packing them into a bucket and back.
    pub fn lend_many(
        tensors: &mut [&mut Self],
        call: impl FnOnce(View) -> Result<()>,
    ) -> Result<()> {
        let (client, data_type) = (tensors[0].tensor.client.clone(), tensors[0].data_type);
        let whole = Description::new(data_type, &[tensors.iter().map(|each| each.length()).sum()]);
        let bucket = tensors[0].with(client.empty(whole.bytes()), &whole);
        let copy = |tensors: &[&mut Self], direction| {
            let mut end = 0;
            let pieces =
                Vec::from_iter(tensors.iter().filter(|each| each.length() > 0).map(|each| {
                    end += each.length();
                    (Region::of(&each.tensor.handle), end - each.length(), each.length())
                }));
            pack(&client, data_type, &bucket.tensor.handle, &pieces, direction);
        };
        copy(tensors, PackDirection::Pack);
        bucket.lend_from(bucket.tensor.handle.clone(), whole.bytes(), None, call)?;
        // A stream that has followed this one in the call would not wait again for older buffers.
        for each in tensors.iter_mut() {
            each.tensor.handle = client.empty(each.bytes());
        }
        copy(tensors, PackDirection::Unpack);
        Ok(())
    }
}

fn primitive_of(tensor: DispatchTensor) -> FloatTensor<Cube> {
    match tensor.kind {
        DispatchTensorKind::Cube(BackendTensor::Float(cube) | BackendTensor::Int(cube)) => cube,
        _ => unreachable!("it has a device"),
    }
}

/// Whether a result may overwrite `handle`. Another stream's kernel may still be reading a buffer
/// that is bound. And other threads wait only for the stream that allocated a buffer, so they would
/// not wait for a write to it on another.
pub fn is_writable(handle: &Handle) -> bool {
    handle.can_mut() && !handle.memory.is_bound() && handle.stream == StreamId::current()
}
