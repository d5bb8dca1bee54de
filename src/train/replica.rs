//! Makes the ranks' models equal.

use std::collections::HashMap;

use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, GradientCheckpointingStrategy, Int, Tensor};

use super::graph;
use super::parameters::leaf_like;
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};

/// Fails on every rank, with the first parameter in which two ranks' models differ.
pub fn compare(comm: &Communicator, model: &impl Module) -> Result<()> {
    let mut own = Describe::default();
    model.visit(&mut own);
    let first = comm.broadcast_value(Some(&own.lines), 0)?;
    let line =
        |lines: &[String], at: usize| lines.get(at).cloned().unwrap_or("no more parameters".into());
    let pairs =
        (0..first.len().max(own.lines.len())).map(|at| [line(&first, at), line(&own.lines, at)]);
    let differences = comm.all_gather_value(&pairs.into_iter().find(|[a, b]| a != b))?;
    match differences.into_iter().enumerate().find_map(|(rank, it)| Some((rank, it?))) {
        Some((rank, parameters)) => {
            Err(comm.abort(CollectiveError::ModelsDiffer { rank, parameters }))
        }
        None => Ok(()),
    }
}

#[derive(Default)]
struct Describe {
    path: Vec<String>,
    paths: HashMap<ParamId, String>,
    lines: Vec<String>,
}

impl Describe {
    fn add<const D: usize, K: Basic>(&mut self, id: ParamId, tensor: &Tensor<D, K>, state: &str) {
        let path = self.path.join(".");
        let first = self.paths.entry(id).or_insert(path.clone());
        let tie = if *first == path { String::new() } else { format!(", tied to `{first}`") };
        let dtype = if tensor.dtype().is_bool() { "bool" } else { tensor.dtype().name() };
        self.lines.push(format!("`{path}` as {dtype} {:?}{state}{tie}", tensor.dims()));
    }
}

impl ModuleVisitor for Describe {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(param.id, param, if param.is_require_grad() { "" } else { ", frozen" });
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.id, param, "");
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.id, param, "");
    }
}

/// A copy of `model` with running statistics of its own. A clone would share them.
pub fn unshare<M: Module>(model: &M) -> M {
    struct Restore(GradientCheckpointingStrategy);

    impl ModuleMapper for Restore {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|tensor| match tensor.is_autodiff() {
                true => tensor.with_gradient_checkpointing_strategy(self.0),
                false => tensor,
            })
        }
    }

    let own = model.valid().train();
    match model.devices().first().and_then(|device| device.gradient_checkpointing_strategy()) {
        Some(strategy) => own.map(&mut Restore(strategy)),
        None => own,
    }
}

/// Whose parameter ids a copy has. An optimizer's state and its groups go by them.
#[derive(Clone, Copy, PartialEq)]
pub enum Ids {
    /// For an optimizer that is yet to be made or loaded.
    OfSource,
    /// For one that has been made already.
    Own,
}

/// Gives every rank the values of `source`, in an [unshared](unshare) model.
pub fn copy<M: Module>(comm: &Communicator, model: M, source: usize, ids: Ids) -> Result<M> {
    compare(comm, &model)?;
    let mut own = Leaves::default();
    model.visit(&mut own);
    let places = comm.broadcast_value(Some(&own.places), source)?;
    let unshared = unshare(&model);
    drop(model);
    let mut copy = Copy { comm, source, ids, places, leaves: Vec::new(), outcome: Ok(()) };
    let model = unshared.map(&mut copy);
    copy.outcome.map(|()| model)
}

/// A float parameter's id, and the first position that has the same leaf of the graph. Equal ids do
/// not mean one leaf: Burn parts tied parameters when it loads or updates them.
type Place = (u64, usize);

#[derive(Default)]
struct Leaves {
    first: HashMap<u64, usize>,
    places: Vec<Place>,
}

impl ModuleVisitor for Leaves {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let at = self.places.len();
        let first = graph::node(param).map_or(at, |node| *self.first.entry(node).or_insert(at));
        self.places.push((param.id.val(), first));
    }
}

struct Copy<'a> {
    comm: &'a Communicator,
    source: usize,
    ids: Ids,
    places: Vec<Place>,
    /// The float parameters so far.
    leaves: Vec<DispatchTensor>,
    outcome: Result<()>,
}

impl Copy<'_> {
    fn broadcast<const D: usize, K: Basic>(&mut self, own: Tensor<D, K>) -> Tensor<D, K> {
        let copy = match own.dtype() {
            DType::QFloat(_) => {
                let data = self.comm.broadcast_value(Some(&own.to_data()), self.source);
                data.map(|data| Tensor::from_data(data, (&own.device(), own.dtype())))
            }
            _ => self.comm.broadcast(own.clone(), self.source),
        };
        copy.unwrap_or_else(|error| {
            self.outcome = Err(error);
            own
        })
    }
}

impl ModuleMapper for Copy<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, first) = self.places[self.leaves.len()];
        let mut param = param.map(|own| match self.leaves.get(first) {
            Some(leaf) => Tensor::from_dispatch(leaf.clone()),
            None if own.dtype().is_float() => leaf_like(self.broadcast(own.clone()), own),
            None => self.broadcast(own),
        });
        self.leaves.push(param.base().into_dispatch());
        if self.ids == Ids::OfSource {
            param.id = id.into();
        }
        param
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.map(|own| self.broadcast(own))
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        param.map(|own| self.broadcast(own))
    }
}
