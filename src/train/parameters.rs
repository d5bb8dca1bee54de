//! A module's float parameters and their gradients, as flat tensors outside the autodiff graph.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Shape, Tensor};

use super::graph;
use crate::tensor::track;

/// The parameter at one position in a module. Tied parameters are several positions with one id.
#[derive(Clone, PartialEq)]
pub struct Parameter {
    pub id: ParamId,
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
    pub is_trainable: bool,
}

impl Parameter {
    fn of<const D: usize>(id: ParamId, tensor: &Tensor<D>) -> Self {
        let (shape, dtype, device) =
            (tensor.shape(), tensor.dtype(), tensor.device().without_autodiff());
        Self { id, shape, dtype, device, is_trainable: tensor.is_require_grad() }
    }

    pub fn length(&self) -> usize {
        self.shape.num_elements()
    }

    /// A shape of as many dimensions for `length` elements: this one if it fits, or else a column.
    pub fn shape_of_part(&self, length: usize) -> Shape {
        if length == self.length() {
            return self.shape.clone();
        }
        let mut dims = vec![1; self.shape.len()];
        dims[0] = length;
        dims.into()
    }
}

pub fn flatten<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let length = tensor.shape().num_elements();
    tensor.without_autodiff().reshape(Shape::from([length]))
}

/// The float parameters in the order of [`Module::visit`]. Unlike their ids, that is the same in
/// every process.
pub fn list(model: &impl Module) -> Vec<Parameter> {
    struct List(Vec<Parameter>);

    impl ModuleVisitor for List {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(Parameter::of(param.id, param));
        }
    }

    let mut list = List(Vec::new());
    model.visit(&mut list);
    list.0
}

/// The autodiff node of each position. A parameter keeps its node until its values change.
pub fn nodes(model: &impl Module) -> Vec<Option<u64>> {
    struct Nodes(Vec<Option<u64>>);

    impl ModuleVisitor for Nodes {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(graph::node(param));
        }
    }

    let mut nodes = Nodes(Vec::new());
    model.visit(&mut nodes);
    nodes.0
}

/// Passes each gradient to `take`, with its parameter's first position.
pub fn drain(model: &impl Module, gradients: GradientsParams, take: impl FnMut(usize, Tensor<1>)) {
    struct Drain<F>(usize, GradientsParams, F);

    impl<F: FnMut(usize, Tensor<1>)> ModuleVisitor for Drain<F> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if let Some(gradient) = self.1.remove::<D>(param.id) {
                self.2(self.0, flatten(gradient));
            }
            self.0 += 1;
        }
    }

    if !gradients.is_empty() {
        model.visit(&mut Drain(0, gradients, take));
    }
}

/// A gradient that is flat, or has its parameter's shape already. Under fusion, each reshape would
/// be one more operation for the optimizer.
#[derive(Clone)]
pub struct Gradient(pub DispatchTensor);

impl Gradient {
    pub fn flat(tensor: Tensor<1>) -> Self {
        Self(tensor.into_dispatch())
    }

    pub fn into_flat(self) -> Tensor<1> {
        let length = self.0.shape().num_elements();
        self.into_shape(Shape::from([length]))
    }

    fn into_shape<const D: usize>(self, shape: Shape) -> Tensor<D> {
        if self.0.shape() == shape {
            Tensor::from_dispatch(self.0)
        } else {
            Tensor::from_dispatch(Dispatch::float_reshape(self.0, shape))
        }
    }
}

/// The opposite of [`drain`].
pub fn gather(model: &impl Module, give: impl FnMut(usize) -> Option<Gradient>) -> GradientsParams {
    struct Gather<F>(usize, GradientsParams, F);

    impl<F: FnMut(usize) -> Option<Gradient>> ModuleVisitor for Gather<F> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if let Some(gradient) = self.2(self.0) {
                self.1.register::<D>(param.id, gradient.into_shape(param.shape()));
            }
            self.0 += 1;
        }
    }

    let mut gather = Gather(0, GradientsParams::new(), give);
    model.visit(&mut gather);
    gather.1
}

/// The values at the positions that `wanted` picks.
pub fn values(model: &impl Module, wanted: impl Fn(usize) -> bool) -> Vec<Option<Tensor<1>>> {
    struct Values<F>(Vec<Option<Tensor<1>>>, F);

    impl<F: Fn(usize) -> bool> ModuleVisitor for Values<F> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(self.1(self.0.len()).then(|| flatten(param.base())));
        }
    }

    let mut values = Values(Vec::new(), wanted);
    model.visit(&mut values);
    values.0
}

/// Puts in the values that `give` returns for a position, in the shape that comes with them. Each
/// becomes a new leaf of the graph.
pub fn replace<M: Module>(model: M, give: impl FnMut(usize) -> Option<(Tensor<1>, Shape)>) -> M {
    struct Replace<F>(usize, F);

    impl<F: FnMut(usize) -> Option<(Tensor<1>, Shape)>> ModuleMapper for Replace<F> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            self.0 += 1;
            match self.1(self.0 - 1) {
                Some((values, shape)) => param.map(|old| leaf_like(values.reshape(shape), old)),
                None => param,
            }
        }
    }

    model.map(&mut Replace(0, give))
}

/// `values` as a leaf that autodiff treats as it does `old`.
pub fn leaf_like<const D: usize>(values: Tensor<D>, old: Tensor<D>) -> Tensor<D> {
    let is_trainable = old.is_require_grad();
    let values = values.without_autodiff().into_dispatch();
    Tensor::<D>::from_dispatch(track(values.kind, old.into_dispatch().autodiff))
        .set_require_grad(is_trainable)
}
