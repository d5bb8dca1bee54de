//! Makes the ranks' models equal.

use std::collections::HashMap;

use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, GradientCheckpointingStrategy, Int, Tensor};

use super::parameters::{self, Parameter, leaf_like};
use super::paths::{self, PathVisitor};
use super::statistics::Statistics;
use crate::communicator::Communicator;
use crate::error::{CollectiveError, Result};

/// Fails on every rank, with the first parameter in which two ranks' models differ.
pub fn compare(comm: &Communicator, model: &impl Module) -> Result<()> {
    let mut own = Describe::default();
    paths::visit(model, &mut own);
    let first = comm.broadcast_value(Some(&own.lines), 0)?;
    let line =
        |lines: &[String], at: usize| lines.get(at).cloned().unwrap_or("no more parameters".into());
    let pairs =
        (0..first.len().max(own.lines.len())).map(|at| [line(&first, at), line(&own.lines, at)]);
    let differences = comm.all_gather_value(&pairs.into_iter().find(|[a, b]| a != b))?;
    match differences.into_iter().enumerate().find_map(|(rank, it)| Some((rank, it?))) {
        Some((rank, parameters)) => {
            Err(comm.endpoint.fail(CollectiveError::ModelsDiffer { rank, parameters }))
        }
        None => Ok(()),
    }
}

#[derive(Default)]
struct Describe {
    paths: HashMap<ParamId, String>,
    lines: Vec<String>,
}

impl Describe {
    fn add<const D: usize, K: Basic>(
        &mut self,
        path: String,
        id: ParamId,
        tensor: &Tensor<D, K>,
        state: &str,
    ) {
        let first = self.paths.entry(id).or_insert(path.clone());
        let tie = if *first == path { String::new() } else { format!(", tied to `{first}`") };
        let dtype = if tensor.dtype().is_bool() { "bool" } else { tensor.dtype().name() };
        self.lines.push(format!("`{path}` as {dtype} {:?}{state}{tie}", tensor.dims()));
    }
}

impl PathVisitor for Describe {
    fn visit_float<const D: usize>(&mut self, path: String, param: &Param<Tensor<D>>) {
        self.add(path, param.id, param, if param.is_require_grad() { "" } else { ", frozen" });
    }

    fn visit_other<const D: usize, K: Basic>(
        &mut self,
        path: String,
        id: ParamId,
        tensor: &Tensor<D, K>,
    ) {
        self.add(path, id, tensor, "");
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
    // A model that is outside the graph has no settings of autodiff to keep.
    match model.devices().first().and_then(|device| device.gradient_checkpointing_strategy()) {
        Some(strategy) => {
            let changes = changes_in_training(&own, model);
            set_trainable(own.map(&mut Restore(strategy)), &changes)
        }
        None => own,
    }
}

/// The paths that are trainable in only one of `model` and `original`, each with its setting in
/// `original`. Burn forgets what a user's mapper has frozen when it copies or loads.
pub fn changes_in_training(model: &impl Module, original: &impl Module) -> HashMap<String, bool> {
    let pairs = parameters::list(model).into_iter().zip(parameters::list(original));
    let changes: Vec<_> = pairs
        .map(|(now, before)| Some(before.is_trainable).filter(|&it| it != now.is_trainable))
        .collect();
    if changes.iter().all(Option::is_none) {
        return HashMap::new();
    }
    let paths = paths::of_floats(model).into_iter();
    paths.zip(changes).filter_map(|(path, change)| Some((path, change?))).collect()
}

pub fn set_trainable<M: Module>(model: M, flags: &HashMap<String, bool>) -> M {
    struct Set<I>(I);

    impl<I: Iterator<Item = Option<bool>>> ModuleMapper for Set<I> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            match self.0.next().flatten() {
                Some(is_trainable) => param.set_require_grad(is_trainable),
                None => param,
            }
        }
    }

    if flags.is_empty() {
        return model;
    }
    let paths = paths::of_floats(&model);
    model.map(&mut Set(paths.iter().map(|path| flags.get(path).copied())))
}

/// Whose parameter ids a copy has. An optimizer's state and its groups are keyed by them.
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
    let identities = comm.broadcast_value(Some(&identities(&model)), source)?;
    let unshared = unshare(&model);
    drop(model);
    refuse_tied_statistics(comm, &unshared, &identities)?;
    let mut copy =
        CopyFromSource { comm, source, ids, identities, leaves: Vec::new(), outcome: Ok(()) };
    let model = unshared.map(&mut copy);
    copy.outcome.map(|()| model)
}

/// A float parameter's id, and the first position that has the same leaf of the graph. Equal ids do
/// not mean one leaf: Burn separates tied parameters when it loads or updates them.
type Identity = (u64, usize);

fn identities(model: &impl Module) -> Vec<Identity> {
    let mut first = HashMap::new();
    let all = parameters::list(model).into_iter().zip(parameters::nodes(model)).enumerate();
    let identity = |(at, (parameter, node)): (usize, (Parameter, Option<u64>))| {
        let id = parameter.id.val();
        (id, node.map_or(at, |node| *first.entry((id, node)).or_insert(at)))
    };
    all.map(identity).collect()
}

/// Clones of a layer update one set of statistics, but [`unshare`] gives each its own.
fn refuse_tied_statistics(
    comm: &Communicator,
    model: &impl Module,
    identities: &[Identity],
) -> Result<()> {
    let repeats: Vec<_> = (0..identities.len()).filter(|&at| identities[at].1 != at).collect();
    if repeats.is_empty() {
        return Ok(());
    }
    let statistics = Statistics::find(model, &parameters::list(model));
    let Some(&at) = repeats.iter().find(|&&at| statistics.contains(at)) else { return Ok(()) };
    let paths = paths::of_floats(model);
    Err(comm.endpoint.invalid(format!(
        "`{}` and `{}` are clones that share their running statistics: call one layer twice, or \
         give the clone its own with `valid().train()`",
        paths[identities[at].1], paths[at]
    )))
}

struct CopyFromSource<'a> {
    comm: &'a Communicator,
    source: usize,
    ids: Ids,
    identities: Vec<Identity>,
    /// The float parameters so far.
    leaves: Vec<DispatchTensor>,
    outcome: Result<()>,
}

impl CopyFromSource<'_> {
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

impl ModuleMapper for CopyFromSource<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (id, first) = self.identities[self.leaves.len()];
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
