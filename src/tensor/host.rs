//! A tensor in host memory, and the way back to where it came from.

use std::borrow::BorrowMut;

use burn::backend::flex::{FlexTensor, Layout};
use burn::backend::{BackendTensor, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind};
use burn::tensor::kind::{Basic, Kind};
use burn::tensor::{BoolStore, Bytes, DType, Device, Shape, Tensor, TensorData};
use half::{bf16, f16};

use super::description::Description;
use crate::communicator::{Communicator, View};
use crate::element::DataType;
use crate::error::{CollectiveError, Result};
use crate::executor::Buffers;

/// Flex serves as the container for every backend's values. This one is always contiguous.
pub struct Host<T = FlexTensor> {
    tensor: T,
    data_type: DataType,
}

macro_rules! dtypes {
    ($($ours:ident = $burn:pat, $dtype:expr, $element:ty;)*) => {
        fn data_type(dtype: DType) -> Option<DataType> {
            match dtype {
                $($burn => Some(DataType::$ours),)*
                _ => None,
            }
        }

        pub fn dtype(data_type: DataType) -> DType {
            match data_type {
                $(DataType::$ours => $dtype,)*
            }
        }

        /// Copies the storage first if another tensor shares it.
        fn storage_mut(tensor: &mut FlexTensor, data_type: DataType) -> &mut [u8] {
            match data_type {
                $(DataType::$ours => bytemuck::cast_slice_mut(tensor.storage_mut::<$element>()),)*
            }
        }
    };
    ($($name:ident: $element:ty),*) => {
        dtypes! {
            $($name = DType::$name, DType::$name, $element;)*
            Bool = DType::Bool(BoolStore::Native | BoolStore::U8), DType::Bool(BoolStore::Native), u8;
        }
    };
}

dtypes!(
    F64: f64, F32: f32, F16: f16, BF16: bf16, I64: i64, I32: i32, I16: i16, I8: i8,
    U64: u64, U32: u32, U16: u16, U8: u8
);

impl<T: BorrowMut<FlexTensor>> Host<T> {
    #[inline]
    pub fn new(mut tensor: T, comm: &Communicator) -> Result<Self> {
        let data_type = data_type(tensor.borrow().dtype()).ok_or_else(|| {
            comm.invalid(format!(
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
        Description { data_type: self.data_type, shape: self.shape().into() }
    }

    #[inline]
    fn length(&self) -> usize {
        self.tensor.borrow().layout().num_elements() * self.data_type.size()
    }

    #[inline]
    fn range(&self) -> std::ops::Range<usize> {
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

    pub fn lend(&mut self, call: impl FnOnce(View) -> Result<()>) -> Result<()> {
        let (data_type, shape) = (self.data_type, self.tensor.borrow().layout().shape().clone());
        call(View { data_type, shape: Some(&shape), buffers: Buffers::in_place(self.bytes_mut()) })
    }
}

impl Host {
    #[inline]
    pub fn of<const D: usize, K: Basic>(
        tensor: Tensor<D, K>,
        comm: &Communicator,
    ) -> Result<(Self, Home)> {
        match tensor.into_dispatch() {
            DispatchTensor {
                kind:
                    DispatchTensorKind::Flex(
                        BackendTensor::Float(flex)
                        | BackendTensor::Int(flex)
                        | BackendTensor::Bool(flex),
                    ),
                autodiff,
            } if flex.dtype() != DType::Flex32 => {
                Ok((Self::new(flex, comm)?, Home::Flex(autodiff)))
            }
            other => {
                let tensor = Tensor::<D, K>::from_dispatch(other);
                let home = Home::Device(tensor.device().into(), tensor.dtype());
                Ok((Self::from_data(tensor.try_into_data(), comm)?, home))
            }
        }
    }

    pub fn from_data(data: Result<TensorData, impl ToString>, comm: &Communicator) -> Result<Self> {
        let data = data.map_err(|error| {
            comm.abort(CollectiveError::system(
                format!("read the tensor of rank {}", comm.rank()),
                error,
            ))
        })?;
        let data = match data.dtype() {
            DType::Flex32 => data.convert_dtype(DType::F32),
            DType::Bool(BoolStore::U32) => data.convert_dtype(dtype(DataType::Bool)),
            _ => data,
        };
        Self::new(FlexTensor::from_data(data), comm)
    }

    /// The size may come from another rank, so a lack of memory is an error.
    pub fn zeros(description: &Description, comm: &Communicator) -> Result<Self> {
        let Description { data_type, ref shape } = *description;
        let bytes = description.elements().saturating_mul(data_type.size());
        let zeros = bytemuck::try_zeroed_vec(bytes).map_err(|()| {
            comm.abort(CollectiveError::system(
                format!("allocate {data_type} {shape:?} on rank {}", comm.rank()),
                "out of memory",
            ))
        })?;
        Ok(Self::from_bytes(Bytes::from_bytes_vec(zeros), description))
    }

    pub fn from_bytes(bytes: Bytes, Description { data_type, shape }: &Description) -> Self {
        let layout = Layout::contiguous(Shape::from(&shape[..]));
        Self { tensor: FlexTensor::new(bytes, layout, dtype(*data_type)), data_type: *data_type }
    }

    /// Swaps `dim` and the first dimension, so that parts along `dim` lie end to end.
    pub fn led_by(mut self, dim: usize) -> Self {
        if dim != 0 {
            self.tensor = self.tensor.transpose(0, dim);
            compact(&mut self.tensor);
        }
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

/// Where a result goes.
pub enum Home {
    Flex(DispatchAutodiffContext),
    Device(Box<Device>, DType),
}

impl Home {
    /// For a tensor that another rank has described, if it can be a `Tensor<D, K>` on `device`.
    pub fn on<const D: usize, K: Basic>(
        device: &Device,
        description: &Description,
        comm: &Communicator,
    ) -> Result<Self> {
        let Description { data_type, shape } = description;
        let dtype = match dtype(*data_type) {
            DType::Bool(_) => device.settings().bool_dtype.into(),
            dtype => dtype,
        };
        let is_of_kind = match K::KIND {
            Kind::Float => dtype.is_float(),
            Kind::Int => dtype.is_int() || dtype.is_uint(),
            Kind::Bool => dtype.is_bool(),
        };
        if shape.len() != D || !is_of_kind {
            return Err(comm.invalid(format!(
                "it expects a Tensor<{D}, {:?}>, but is sent {data_type} {shape:?}",
                K::KIND
            )));
        }
        if !dtype.is_bool() && !device.supports_dtype(dtype) {
            return Err(comm.invalid(format!(
                "it is sent {data_type} {shape:?}, but {device:?} has no {data_type}"
            )));
        }
        Ok(Self::Device(device.clone().into(), dtype))
    }

    #[inline]
    pub fn receive<const D: usize, K: Basic>(self, host: Host) -> Tensor<D, K> {
        let flex = host.into_flex();
        match self {
            Self::Device(device, dtype) => Tensor::from_data(flex.into_data(), (&*device, dtype)),
            Self::Flex(autodiff) => {
                let kind = DispatchTensorKind::Flex(match K::KIND {
                    Kind::Float => BackendTensor::Float(flex),
                    Kind::Int => BackendTensor::Int(flex),
                    Kind::Bool => BackendTensor::Bool(flex),
                });
                Tensor::from_dispatch(DispatchTensor { kind, autodiff })
            }
        }
    }
}

/// The Flex tensor within `tensor`, if there is one that can be worked on where it lies.
pub fn flex_within(tensor: &mut DispatchTensor) -> Option<&mut FlexTensor> {
    match &mut tensor.kind {
        DispatchTensorKind::Flex(BackendTensor::Float(flex) | BackendTensor::Int(flex))
            if flex.dtype() != DType::Flex32 =>
        {
            Some(flex)
        }
        _ => None,
    }
}
