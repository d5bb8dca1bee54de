//! Makes the ranks' models equal, and keeps their running statistics so.

use std::collections::HashMap;

use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, Tensor};

use super::parameters::{self, Parameter, Replacement, leaf_like};
use crate::communicator::Communicator;
use crate::element::ReduceOperation;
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

/// Gives every rank the values of rank 0, in a model that shares no state with clones of `model`.
pub fn copy_from_first<M: Module>(comm: &Communicator, model: M) -> Result<M> {
    let strategy =
        model.devices().first().and_then(|device| device.gradient_checkpointing_strategy());
    // The round trip is the only way to give a clone running statistics of its own.
    let own = model.valid().train();
    drop(model);
    let mut copy = Copy { comm, strategy, tied: HashMap::new(), outcome: Ok(()) };
    let model = own.map(&mut copy);
    copy.outcome.map(|()| model)
}

struct Copy<'a> {
    comm: &'a Communicator,
    strategy: Option<burn::tensor::GradientCheckpointingStrategy>,
    tied: HashMap<ParamId, DispatchTensor>,
    outcome: Result<()>,
}

impl Copy<'_> {
    fn broadcast<const D: usize, K: Basic>(&mut self, own: Tensor<D, K>) -> Tensor<D, K> {
        let first = match own.dtype() {
            DType::QFloat(_) => {
                let data = self.comm.broadcast_value(Some(&own.to_data()), 0);
                data.map(|data| Tensor::from_data(data, (&own.device(), own.dtype())))
            }
            _ => self.comm.broadcast(own.clone(), 0),
        };
        first.unwrap_or_else(|error| {
            self.outcome = Err(error);
            own
        })
    }
}

impl ModuleMapper for Copy<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        param.map(|mut own| {
            if let Some(tied) = self.tied.get(&id) {
                return Tensor::from_dispatch(tied.clone());
            }
            if let Some(strategy) = self.strategy.filter(|_| own.is_autodiff()) {
                own = own.with_gradient_checkpointing_strategy(strategy);
            }
            let first = self.broadcast(own.clone());
            let first = if own.dtype().is_float() { leaf_like(first, own) } else { first };
            self.tied.insert(id, first.clone().into_dispatch());
            first
        })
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

/// The positions of a model's running statistics, such as those of batch normalisation.
pub struct Statistics(Vec<usize>);

impl Statistics {
    /// A visitor sees them as frozen parameters. But they alone are shared between clones, so
    /// replacing one in a clone shows in the original.
    pub fn find(model: &impl Module, all: &[Parameter]) -> Self {
        let is_candidate = |at: usize| !all[at].is_trainable && all[at].dtype.is_float();
        if !(0..all.len()).any(is_candidate) {
            return Self(Vec::new());
        }
        let mut held = parameters::values(model, is_candidate);
        let mark =
            |at: usize| Tensor::empty([if all[at].length() == 1 { 2 } else { 1 }], &all[at].device);
        parameters::replace(model.clone(), |at| {
            is_candidate(at).then(|| Replacement(mark(at), None))
        });
        let marked = parameters::list(model);
        let positions =
            Vec::from_iter((0..all.len()).filter(|&at| marked[at].shape != all[at].shape));

        struct Restore<F>(usize, F);
        impl<F: FnMut(usize) -> Option<(Tensor<1>, burn::tensor::Shape)>> ModuleMapper for Restore<F> {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                self.0 += 1;
                match self.1(self.0 - 1) {
                    Some((values, shape)) => {
                        param.map(|mark| leaf_like(values.reshape(shape), mark))
                    }
                    None => param,
                }
            }
        }
        model
            .clone()
            .map(&mut Restore(0, |at: usize| Some((held[at].take()?, all[at].shape.clone()))));
        Self(positions)
    }

    /// Replaces each by its mean over the ranks, in which this rank's counts `weight` times.
    pub fn average(&self, comm: &Communicator, model: &impl Module, weight: f64) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        // Burn holds each update back until the next use; this is one.
        drop(model.valid());
        let is_statistic = |at: usize| self.0.binary_search(&at).is_ok();
        let own = parameters::values(model, is_statistic).into_iter().flatten();
        let means =
            comm.all_reduce_many(own.map(|it| it * weight).collect(), ReduceOperation::Mean)?;
        let mut means = means.into_iter().map(|mean| Replacement(mean, None));
        parameters::replace(model.clone(), |at| is_statistic(at).then(|| means.next()).flatten());
        Ok(())
    }
}
