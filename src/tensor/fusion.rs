//! Takes tensors out of Burn's fusion, and puts them back.

use std::fmt;
use std::marker::PhantomData;
use std::sync::mpsc;

use burn::backend::tensor::FloatTensor;
use burn::backend::{BackendTypes, StreamId};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::Operation;
use burn_fusion::{ExecutionError, Fusion, FusionBackend, FusionHandle, FusionRuntime, NoOp};
use burn_ir::{
    CustomOpIr, HandleContainer, InitOperationIr, OperationIr, OperationOutput, TensorIr,
};

/// A tensor, and the stream that wrote it last, as far as that is known.
pub type Unfused = (CubeTensor, StreamId);

/// A user's features decide whether `Cube` is fused, without turning on any of ours.
pub trait Unfuse: BackendTypes {
    fn unfuse(tensor: Self::FloatTensorPrimitive) -> Unfused;

    /// For tensors of one device.
    fn unfuse_many(tensors: Vec<Self::FloatTensorPrimitive>) -> Vec<Unfused> {
        tensors.into_iter().map(Self::unfuse).collect()
    }

    fn fuse(tensor: CubeTensor) -> Self::FloatTensorPrimitive;
}

impl Unfuse for CubeBackend {
    fn unfuse(tensor: CubeTensor) -> Unfused {
        let writer = tensor.handle.stream;
        (tensor, writer)
    }

    fn fuse(tensor: CubeTensor) -> CubeTensor {
        tensor
    }
}

/// Integer tensors have the same primitives and handles as float ones.
impl<B> Unfuse for Fusion<B>
where
    B: FusionBackend<
            FloatTensorPrimitive = CubeTensor,
            FusionRuntime: FusionRuntime<FusionDevice = cubecl::Device>,
        >,
{
    fn unfuse(tensor: FloatTensor<Self>) -> Unfused {
        let writer = tensor.stream;
        (tensor.client.clone().resolve_tensor_float::<B>(tensor), writer)
    }

    /// Waits for fusion's thread once, and not once for each tensor.
    fn unfuse_many(tensors: Vec<FloatTensor<Self>>) -> Vec<Unfused> {
        let Some(client) = tensors.first().map(|first| first.client.clone()) else {
            return Vec::new();
        };
        let writers: Vec<_> = tensors.iter().map(|tensor| tensor.stream).collect();
        let inputs: Vec<_> = tensors.into_iter().map(|tensor| tensor.into_ir()).collect();
        let description = OperationIr::Custom(CustomOpIr::new("burn-ccl", &inputs, &[]));
        let (sender, receiver) = mpsc::channel();
        let operation = HandOut::<B> { inputs, sender, backend: PhantomData };
        client.register(StreamId::current(), description, operation);
        client.sync(|| ());
        let tensors = receiver.try_recv().expect("Burn could not compute a tensor: see its log");
        tensors.into_iter().zip(writers).collect()
    }

    fn fuse(tensor: CubeTensor) -> FloatTensor<Self> {
        let client = burn_fusion::get_client::<B>(&tensor.device);
        let (shape, dtype) = (tensor.meta.shape().clone(), tensor.dtype);
        let handle = B::float_tensor_handle(tensor);
        let init = InitOperationIr::create(shape, dtype, || client.register_tensor_handle(handle));
        client.register(StreamId::current(), OperationIr::Init(init), NoOp::<B>::new()).output()
    }
}

/// An operation that sends its inputs out of fusion's thread.
struct HandOut<B> {
    inputs: Vec<TensorIr>,
    sender: mpsc::Sender<Vec<CubeTensor>>,
    backend: PhantomData<B>,
}

impl<B> Operation<B::FusionRuntime> for HandOut<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
{
    fn execute(
        &self,
        handles: &mut HandleContainer<FusionHandle<B::FusionRuntime>>,
    ) -> Result<(), ExecutionError> {
        let tensors = self.inputs.iter().map(|input| handles.get_float_tensor::<B>(input));
        _ = self.sender.send(tensors.collect());
        Ok(())
    }
}

impl<B> fmt::Debug for HandOut<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("burn-ccl")
    }
}
