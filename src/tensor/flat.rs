//! A contiguous tensor, in host or device memory, and the way back to a Burn tensor.

use std::ops::Range;

use burn::backend::{
    AutodiffBackend, BackendTensor, Dispatch, DispatchAutodiffContext, DispatchTensor,
    DispatchTensorKind,
};
use burn::tensor::kind::{Basic, Kind};
use burn::tensor::{DType, Device, Tensor};

use super::description::Description;
#[cfg(feature = "gpu")]
use super::device_tensor::DeviceTensor;
use super::host_tensor::HostTensor;
use crate::communicator::{Communicator, View};
use crate::element::DataType;
use crate::error::Result;
use crate::rank::Rank;

#[cfg_attr(
    feature = "gpu",
    expect(clippy::large_enum_variant, reason = "a box would cost each call an allocation")
)]
pub enum Flat {
    Host(HostTensor),
    #[cfg(feature = "gpu")]
    Device(DeviceTensor),
}

/// Evaluates `$body` on whichever kind it is.
macro_rules! either {
    ($flat:expr, $it:ident => $body:expr) => {
        match $flat {
            Flat::Host($it) => $body,
            #[cfg(feature = "gpu")]
            Flat::Device($it) => $body,
        }
    };
}

/// What a result needs in order to be a tensor like the input.
pub enum Origin {
    /// The call works on the backend's own memory.
    Direct(DispatchAutodiffContext),
    /// The values have been copied out through `TensorData`.
    Copied(Box<Device>, DType),
}

/// Takes a tensor out of the autodiff graph, and returns how it was in it.
#[inline]
pub fn untrack(mut tensor: DispatchTensor) -> (DispatchTensor, DispatchAutodiffContext) {
    let context = tensor.autodiff;
    if matches!(tensor.kind, DispatchTensorKind::Autodiff(_)) {
        tensor = Dispatch::inner(tensor);
    }
    (tensor, context)
}

impl Flat {
    #[inline]
    pub fn of<const D: usize, K: Basic>(
        tensor: Tensor<D, K>,
        comm: &Communicator,
    ) -> Result<(Self, Origin)> {
        let (tensor, context) = untrack(tensor.into_dispatch());
        #[cfg(feature = "gpu")]
        if DeviceTensor::device_of(&tensor).is_some() {
            return Ok((Self::Device(DeviceTensor::of(tensor)), Origin::Direct(context)));
        }
        let (host, origin) = Origin::fetch::<D, K>(tensor, context, comm)?;
        Ok((Self::Host(host), origin))
    }

    /// A tensor of one element on `device`, from which to [`allocate`](Self::allocate) one that
    /// another rank has described.
    pub fn placeholder<const D: usize, K: Basic>(
        device: &Device,
        description: &Description,
        comm: &Communicator,
    ) -> Result<(Self, Origin)> {
        let Description { data_type, shape } = description;
        let dtype = match (*data_type).into() {
            DType::Bool(_) => device.settings().bool_dtype.into(),
            dtype => dtype,
        };
        let is_of_kind = match K::KIND {
            Kind::Float => dtype.is_float(),
            Kind::Int => dtype.is_int() || dtype.is_uint(),
            Kind::Bool => dtype.is_bool(),
        };
        if shape.len() != D || !is_of_kind {
            return Err(comm.endpoint.invalid(format!(
                "it expects a Tensor<{D}, {:?}>, but is sent {data_type} {shape:?}",
                K::KIND
            )));
        }
        if !dtype.is_bool() && !device.supports_dtype(dtype) {
            return Err(comm.endpoint.invalid(format!(
                "it is sent {data_type} {shape:?}, but {device:?} has no {data_type}"
            )));
        }
        Self::of(Tensor::<1, K>::empty([1], (device, dtype)), comm)
    }

    pub fn data_type(&self) -> DataType {
        either!(self, it => it.data_type())
    }

    pub fn shape(&self) -> &[usize] {
        either!(self, it => it.shape())
    }

    pub fn description(&self) -> Description {
        Description::new(self.data_type(), self.shape())
    }

    /// Room for a result, in the same memory as this.
    pub fn allocate(&self, description: &Description, comm: &Communicator) -> Result<Self> {
        match self {
            Self::Host(_) => HostTensor::allocate(description, comm).map(Self::Host),
            #[cfg(feature = "gpu")]
            Self::Device(near) => near.allocate(description, comm).map(Self::Device),
        }
    }

    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    pub fn into_host(self, comm: &Communicator) -> Result<HostTensor> {
        match self {
            Self::Host(host) => Ok(host),
            #[cfg(feature = "gpu")]
            Self::Device(tensor) => tensor.download(comm),
        }
    }

    /// What rank `from` has offered, if that can be copied to the same device as this.
    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    pub fn take_offer(
        &self,
        description: &Description,
        offer: &[u8],
        from: Rank,
        comm: &Communicator,
    ) -> Result<Option<Self>> {
        match self {
            Self::Host(_) => Ok(None),
            #[cfg(feature = "gpu")]
            Self::Device(near) => {
                let room = near.allocate(description, comm)?;
                let is_taken =
                    comm.router.offers.take(&comm.endpoint, from, offer, &room.buffers());
                Ok(is_taken.then_some(Self::Device(room)))
            }
        }
    }

    /// The same values, in the same memory as `other`.
    pub fn move_to(self, other: &Self, comm: &Communicator) -> Result<Self> {
        match (self, other) {
            (flat, Self::Host(_)) => flat.into_host(comm).map(Self::Host),
            #[cfg(feature = "gpu")]
            (Self::Device(own), Self::Device(other)) if own.is_on_same_device(other) => {
                Ok(Self::Device(own))
            }
            #[cfg(feature = "gpu")]
            (flat, Self::Device(other)) => Ok(Self::Device(other.upload(&flat.into_host(comm)?))),
        }
    }

    /// Swaps `dim` and the first dimension, so that parts along `dim` lie end to end.
    pub fn swap_to_front(self, dim: usize) -> Self {
        match self {
            _ if dim == 0 => self,
            Self::Host(host) => Self::Host(host.swap_to_front(dim)),
            #[cfg(feature = "gpu")]
            Self::Device(tensor) => Self::Device(tensor.swap_to_front(dim)),
        }
    }

    /// Lends the values to a call in place.
    #[inline]
    pub fn lend(&mut self, call: impl FnOnce(View) -> Result<()>) -> Result<()> {
        either!(self, it => it.lend(call))
    }

    /// Lends this as the output of a call, and `input`, on the same device, as its input.
    pub fn fill(
        &mut self,
        input: Option<&Self>,
        shape: Option<&[usize]>,
        call: impl FnOnce(View) -> Result<()>,
    ) -> Result<()> {
        match (self, input) {
            (Self::Host(output), Some(Self::Host(input))) => output.fill(Some(input), shape, call),
            #[cfg(feature = "gpu")]
            (Self::Device(output), Some(Self::Device(input))) => {
                output.fill(Some(input), shape, call)
            }
            (output, _) => either!(output, it => it.fill(None, shape, call)),
        }
    }

    /// Copies these elements of `source`, on the same device, to the position `start`.
    pub fn assign(&mut self, start: usize, source: &Self, elements: Range<usize>) {
        match (self, source) {
            (Self::Host(to), Self::Host(from)) => to.assign(start, from, elements),
            #[cfg(feature = "gpu")]
            (Self::Device(to), Self::Device(from)) => to.assign(start, from, elements),
            #[cfg(feature = "gpu")]
            _ => unreachable!("they are on the same device"),
        }
    }
}

impl Origin {
    /// Brings an untracked tensor into host memory, unless it is there.
    #[inline]
    pub fn fetch<const D: usize, K: Basic>(
        tensor: DispatchTensor,
        context: DispatchAutodiffContext,
        comm: &Communicator,
    ) -> Result<(HostTensor, Self)> {
        use BackendTensor::{Bool, Float, Int};
        match tensor.kind {
            DispatchTensorKind::Flex(Float(flex) | Int(flex) | Bool(flex))
                if flex.dtype() != DType::Flex32 =>
            {
                Ok((HostTensor::new(flex, comm)?, Self::Direct(context)))
            }
            kind => {
                let tensor = Tensor::<D, K>::from_dispatch(track(kind, context));
                let origin = Self::Copied(tensor.device().into(), tensor.dtype());
                Ok((HostTensor::from_data(tensor.try_into_data(), comm)?, origin))
            }
        }
    }

    #[inline]
    pub fn restore<const D: usize, K: Basic>(self, flat: Flat) -> Tensor<D, K> {
        let (kind, context) = match (flat, self) {
            (Flat::Host(host), Self::Copied(device, dtype)) => {
                return Tensor::from_data(host.into_flex().into_data(), (&*device, dtype));
            }
            (Flat::Host(host), Self::Direct(context)) => {
                let kind = match K::KIND {
                    Kind::Float => BackendTensor::Float(host.into_flex()),
                    Kind::Int => BackendTensor::Int(host.into_flex()),
                    Kind::Bool => BackendTensor::Bool(host.into_flex()),
                };
                (DispatchTensorKind::Flex(kind), context)
            }
            #[cfg(feature = "gpu")]
            (Flat::Device(tensor), Self::Direct(context)) => (tensor.into_dispatch().kind, context),
            #[cfg(feature = "gpu")]
            (Flat::Device(_), Self::Copied(..)) => unreachable!("only host tensors are fetched"),
        };
        Tensor::from_dispatch(track(kind, context))
    }
}

/// Undoes [`untrack`], but with no history.
#[inline]
pub fn track(kind: DispatchTensorKind, context: DispatchAutodiffContext) -> DispatchTensor {
    use burn::backend::TensorMetadata;
    let mut tensor = DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled };
    if context != tensor.autodiff && tensor.dtype().is_float() {
        tensor = Dispatch::from_inner(tensor);
    }
    tensor.autodiff = context;
    tensor
}
