//! Nodes of our own in Burn's autodiff graph.

use std::fmt;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, BackendTensor, DispatchTensor, DispatchTensorKind as Kind};
use burn::tensor::Tensor;

/// Turns a node's gradient into its input's, or consumes it and returns `None`.
type BackwardFn = Box<dyn FnOnce(DispatchTensor) -> Option<DispatchTensor> + Send>;

/// The number of a tensor's node, if it is in the graph of a backend that this build knows.
pub fn node<const D: usize>(tensor: &Tensor<D>) -> Option<u64> {
    let Kind::Autodiff(kind) = tensor.clone().into_dispatch().kind else { return None };
    match *kind {
        Kind::Flex(BackendTensor::Autodiff(tensor)) => Some(tensor.id().value),
        #[cfg(feature = "gpu")]
        Kind::Cube(BackendTensor::Autodiff(tensor)) => Some(tensor.id().value),
        _ => None,
    }
}

/// Makes `output`, which is outside the graph, a function of `input`. The node lies deeper than
/// `anchor`, and the backward pass runs deep nodes first.
///
/// `None` if `input` is not in the graph of a backend that this build knows.
pub fn attach<const D: usize, const A: usize>(
    input: &Tensor<D>,
    anchor: &Tensor<A>,
    output: Tensor<D>,
    backward: impl FnOnce(Tensor<D>) -> Option<Tensor<D>> + Send + 'static,
) -> Option<Tensor<D>> {
    let backward: BackwardFn =
        Box::new(|gradient| backward(Tensor::from_dispatch(gradient)).map(Tensor::into_dispatch));
    let (input, anchor) = (input.clone().into_dispatch(), anchor.clone().into_dispatch());
    let (Kind::Autodiff(from), Kind::Autodiff(below)) = (input.kind, anchor.kind) else {
        return None;
    };

    macro_rules! on {
        ($backend:ident) => {
            |from, below, output| match (from, below, output) {
                (
                    Kind::$backend(BackendTensor::Autodiff(from)),
                    Kind::$backend(BackendTensor::Autodiff(below)),
                    Kind::$backend(BackendTensor::Float(output)),
                ) => {
                    let wrap = |it| Kind::$backend(BackendTensor::Float(it));
                    let unwrap = |kind| match kind {
                        Kind::$backend(BackendTensor::Float(it)) => it,
                        _ => unreachable!("a gradient stays on its backend"),
                    };
                    let node = BackwardNode::<burn::backend::$backend> { backward, wrap, unwrap };
                    Some(Kind::$backend(BackendTensor::Autodiff(node.add(from, below, output))))
                }
                _ => None,
            }
        };
    }
    let output = output.into_dispatch().kind;
    let kind = match *from {
        #[cfg(feature = "gpu")]
        Kind::Cube(_) => on!(Cube)(*from, *below, output),
        _ => on!(Flex)(*from, *below, output),
    };
    Some(Tensor::from_dispatch(DispatchTensor {
        kind: Kind::Autodiff(Box::new(kind?)),
        autodiff: input.autodiff,
    }))
}

struct BackwardNode<B: Backend> {
    backward: BackwardFn,
    wrap: fn(FloatTensor<B>) -> Kind,
    unwrap: fn(Kind) -> FloatTensor<B>,
}

impl<B: Backend> BackwardNode<B> {
    fn add(
        self,
        input: FloatTensor<Autodiff<B>>,
        anchor: FloatTensor<Autodiff<B>>,
        output: FloatTensor<B>,
    ) -> FloatTensor<Autodiff<B>> {
        // Whatever the checkpointing strategy, the output is kept and never computed again.
        self.prepare::<NoCheckpointing>([input.node(), anchor.node()])
            .compute_bound()
            .stateless(output)
    }
}

impl<B: Backend> Backward<B, 2> for BackwardNode<B> {
    type State = ();

    fn backward(self, ops: Ops<(), 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let kind = (self.wrap)(gradients.consume::<B>(&ops.node));
        let gradient = (self.backward)(DispatchTensor { kind, autodiff: Default::default() });
        if let Some((input, gradient)) = ops.parents[0].as_ref().zip(gradient) {
            gradients.register::<B>(input.id, (self.unwrap)(gradient.kind));
        }
    }
}

impl<B: Backend> fmt::Debug for BackwardNode<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("burn-ccl")
    }
}
