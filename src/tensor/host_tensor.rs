//! A tensor in host memory.

use std::borrow::BorrowMut;
use std::ops::Range;

use burn::backend::flex::{FlexTensor, Layout};
use burn::tensor::{BoolStore, Bytes, DType, Shape, TensorData};
use half::{bf16, f16};

use super::buffer_pool::{PooledBuffer, SMALLEST_POOLED};
use super::description::Description;
use super::storage::into_bytes;
use crate::communicator::{Communicator, View};
use crate::device::Memory;
use crate::element::DataType;
use crate::error::{CollectiveError, Result};
use crate::executor::Buffers;

/// Flex serves as the container for every backend's values. This one is always contiguous.
pub struct HostTensor<T = FlexTensor> {
    tensor: T,
    data_type: DataType,
}

/// Copies the storage first if another tensor shares it.
fn storage_mut(tensor: &mut FlexTensor, data_type: DataType) -> &mut [u8] {
    macro_rules! as_bytes {
        ($($name:ident: $element:ty),*) => {
            match data_type {
                $(DataType::$name => bytemuck::cast_slice_mut(tensor.storage_mut::<$element>()),)*
            }
        };
    }
    as_bytes!(
        F64: f64, F32: f32, F16: f16, BF16: bf16, I64: i64, I32: i32, I16: i16, I8: i8,
        U64: u64, U32: u32, U16: u16, U8: u8, Bool: u8
    )
}

impl<T: BorrowMut<FlexTensor>> HostTensor<T> {
    #[inline]
    pub fn new(mut tensor: T, comm: &Communicator) -> Result<Self> {
        let data_type = DataType::try_from(tensor.borrow().dtype()).map_err(|()| {
            comm.endpoint.invalid(format!(
                "tensors of {:?} cannot travel; dequantize or cast first",
                tensor.borrow().dtype()
            ))
        })?;
        compact(tensor.borrow_mut());
        Ok(Self { tensor, data_type })
    }

    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.tensor.borrow().layout().shape()
    }

    pub fn description(&self) -> Description {
        Description::new(self.data_type, self.shape())
    }

    #[inline]
    fn length(&self) -> usize {
        self.tensor.borrow().layout().num_elements() * self.data_type.size()
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        let start = self.tensor.borrow().layout().start_offset() * self.data_type.size();
        start..start + self.length()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.tensor.borrow().bytes()[self.range()]
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let range = self.range();
        if range.is_empty() {
            &mut []
        } else {
            &mut storage_mut(self.tensor.borrow_mut(), self.data_type)[range]
        }
    }

    /// Writes to new memory if another tensor shares this one's, which saves a copy.
    pub fn lend(&mut self, call: impl FnOnce(View) -> Result<()>) -> Result<()> {
        let (data_type, shape) = (self.data_type, self.tensor.borrow().layout().shape().clone());
        let is_worth_it = !self.tensor.borrow().is_unique() && self.length() >= SMALLEST_POOLED;
        let pooled = is_worth_it.then(|| PooledBuffer::take(self.length()).ok()).flatten();
        let Some(mut pooled) = pooled else {
            let buffers = Buffers::in_place(self.bytes_mut());
            return call(View { data_type, shape: Some(&shape), memory: Memory::Host(buffers) });
        };
        let buffers = Buffers::apart(self.bytes(), &mut pooled);
        call(View { data_type, shape: Some(&shape), memory: Memory::Host(buffers) })?;
        let dtype = self.tensor.borrow().dtype();
        *self.tensor.borrow_mut() =
            FlexTensor::new(into_bytes(pooled), Layout::contiguous(shape), dtype);
        Ok(())
    }
}

impl HostTensor {
    pub fn fill(
        &mut self,
        input: Option<&Self>,
        shape: Option<&[usize]>,
        call: impl FnOnce(View) -> Result<()>,
    ) -> Result<()> {
        let data_type = self.data_type;
        let buffers = Buffers::apart(input.map_or(&[], Self::bytes), self.bytes_mut());
        call(View { data_type, shape, memory: Memory::Host(buffers) })
    }

    pub fn assign(&mut self, start: usize, source: &Self, elements: Range<usize>) {
        let size = self.data_type.size();
        let bytes = &source.bytes()[elements.start * size..elements.end * size];
        self.bytes_mut()[start * size..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn from_data(data: Result<TensorData, impl ToString>, comm: &Communicator) -> Result<Self> {
        let data = data.map_err(|error| {
            comm.endpoint.fail(CollectiveError::library(
                format!("read the tensor of rank {}", comm.rank()),
                error,
            ))
        })?;
        let data = match data.dtype() {
            DType::Flex32 => data.convert_dtype(DType::F32),
            DType::Bool(BoolStore::U32) => data.convert_dtype(DataType::Bool.into()),
            _ => data,
        };
        Self::new(FlexTensor::from_data(data), comm)
    }

    /// Room for a result. The size may come from another rank, so a lack of memory is an error.
    pub fn allocate(description: &Description, comm: &Communicator) -> Result<Self> {
        let Description { data_type, ref shape } = *description;
        let bytes = match description.bytes() {
            bytes @ SMALLEST_POOLED.. => PooledBuffer::take(bytes).ok().map(into_bytes),
            bytes => Some(Bytes::from_bytes_vec(vec![0; bytes])),
        };
        let bytes = bytes.ok_or_else(|| {
            let action = format!("allocate {data_type} {shape:?} on rank {}", comm.rank());
            comm.endpoint.fail(CollectiveError::out_of_memory(action))
        })?;
        Ok(Self::from_bytes(bytes, description))
    }

    pub fn from_bytes(bytes: Bytes, Description { data_type, shape }: &Description) -> Self {
        let layout = Layout::contiguous(Shape::from(&shape[..]));
        Self { tensor: FlexTensor::new(bytes, layout, (*data_type).into()), data_type: *data_type }
    }

    pub fn swap_to_front(mut self, dim: usize) -> Self {
        self.tensor = self.tensor.transpose(0, dim);
        compact(&mut self.tensor);
        self
    }

    #[inline]
    pub fn into_flex(mut self) -> FlexTensor {
        if self.data_type == DataType::Bool && self.bytes().iter().any(|&byte| byte > 1) {
            // Only another process could have sent these, and they are no `bool`s.
            self.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        self.tensor
    }
}

/// A view of storage that others share is copied too, or writing to it would copy all of that.
#[inline]
fn compact(tensor: &mut FlexTensor) {
    if !tensor.is_contiguous() || !tensor.is_unique() || tensor.layout().num_elements() == 0 {
        *tensor = tensor.to_contiguous();
    }
}
