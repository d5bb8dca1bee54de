//! A program in plain Burn, in a loop over `DataParallel`, and under `Elastic`.

use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::{GradientsParams, ModuleOptimizer};
use burn::store::ModuleRecord;
use burn::tensor::{Bytes, DType, Tensor};
use burn_ccl::Communicator;
use burn_ccl::train::{DataParallel, Elastic, ShardedOptimizer};

use super::model::Model;
use super::program::{Clipping, Entry, MAX_NORM, Program};
use crate::harness::Result;
use crate::with_burn::models::{Given, weights};

/// A model that is built as the one before `step` is, with other weights and ids.
fn fresh(program: &Program, step: usize, salt: usize) -> Model {
    (0..step).fold(Model::new(program, salt), |model, at| model.changed(program, at, salt))
}

/// What a restarted process has once it has loaded `model`.
fn reloaded(program: &Program, step: usize, model: Model) -> Model {
    let saved = model.into_record().into_bytes().unwrap();
    fresh(program, step, 7).load_record(ModuleRecord::from_bytes(saved).unwrap())
}

fn gradients(model: &Model, samples: &[usize]) -> GradientsParams {
    match samples {
        [] => GradientsParams::new(),
        _ => GradientsParams::from_grads(model.loss(samples).backward(), model),
    }
}

/// Nothing of burn-ccl runs here.
pub fn plain(program: &Program) -> Vec<f32> {
    let mut model = Model::new(program, 0);
    let mut optimizer = program.optimizer(&model);
    for (at, step) in program.steps.iter().enumerate() {
        if program.resume_at == Some(at) {
            model = reloaded(program, at, model);
            optimizer = program.optimizer(&model).load_record(optimizer.to_record());
        }
        model = model.changed(program, at, 0);
        let mut gradients = gradients(&model, &step.concat().concat());
        if program.clipping == Clipping::WholeNorm {
            gradients = clipped(&model, gradients);
        }
        model = optimizer.step(program.rate(at), model, gradients);
    }
    weights(&model)
}

fn clipped(model: &Model, gradients: GradientsParams) -> GradientsParams {
    /// Scales the gradients, and sums their squares.
    struct Scale(f64, GradientsParams, GradientsParams, f64);

    impl ModuleVisitor for Scale {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if let Some(gradient) = self.1.remove::<D>(param.id) {
                let values = gradient.clone().cast(DType::F32).into_data();
                self.3 += values.iter::<f64>().map(|value| value * value).sum::<f64>();
                self.2.register(param.id, gradient * self.0);
            }
        }
    }

    let scale = |factor, gradients| {
        let mut scale = Scale(factor, gradients, GradientsParams::new(), 0.0);
        model.visit(&mut scale);
        (scale.2, scale.3.sqrt())
    };
    let (gradients, norm) = scale(1.0, gradients);
    scale((MAX_NORM / norm).min(1.0), gradients).0
}

fn with_options(program: &Program, parallel: DataParallel) -> DataParallel {
    let parallel = parallel.with_overlap(program.overlaps).with_bucket_bytes(program.bucket_bytes);
    if program.clipping == Clipping::WholeNorm {
        parallel.with_max_norm(MAX_NORM)
    } else {
        parallel
    }
}

struct Rank {
    parallel: DataParallel,
    model: Model,
    whole: ModuleOptimizer,
    sharded: Option<ShardedOptimizer>,
}

impl Rank {
    fn new(program: &Program, comm: &Communicator, model: Model) -> Result<Self> {
        let (parallel, model) = DataParallel::new(comm, model)?;
        let whole = program.optimizer(&model);
        let sharded = (program.entry == Entry::Sharded)
            .then(|| ShardedOptimizer::new(comm, &Given(whole.clone())))
            .transpose()?;
        Ok(Self { parallel: with_options(program, parallel), model, whole, sharded })
    }

    /// Only rank 0 loads the weights, and all load its optimizer or their own shares.
    fn restarted(self, program: &Program, comm: &Communicator, step: usize) -> Result<Self> {
        let model = match comm.rank() {
            0 => reloaded(program, step, self.model),
            rank => fresh(program, step, rank),
        };
        let mut next = Self::new(program, comm, model)?;
        let state = comm.broadcast_value(Some(&self.whole.into_bytes().unwrap().to_vec()), 0)?;
        next.whole = next.whole.from_bytes(Bytes::from_bytes_vec(state)).unwrap();
        if let Some((old, new)) = self.sharded.zip(next.sharded.take()) {
            let folder = tempfile::tempdir().unwrap();
            old.save(folder.path().join("state"))?;
            next.sharded = Some(new.load(folder.path().join("state"))?);
        }
        Ok(next)
    }
}

pub fn data_parallel(program: &Program, comm: &Communicator) -> Result<Vec<f32>> {
    let mut rank = Rank::new(program, comm, Model::new(program, comm.rank()))?;
    for (at, step) in program.steps.iter().enumerate() {
        if program.resume_at == Some(at) {
            rank = rank.restarted(program, comm, at)?;
        }
        let Rank { parallel, model, whole, sharded } = &mut rank;
        let mut model = model.clone().changed(program, at, comm.rank());
        if [program.adapters_at, program.new_head_at].contains(&Some(at)) {
            model = parallel.synchronize(model)?;
        }
        let batches = step[comm.rank()].iter();
        let gradients = match program.entry {
            Entry::Average => {
                parallel.average(&model, batches.map(|it| (gradients(&model, it), it.len())))?
            }
            _ => parallel.step(&model, batches, |model, it| (model.loss(it), it.len()))?,
        };
        let (rate, gradients) = (program.rate(at), gradients.expect("some rank has samples"));
        rank.model = match sharded {
            Some(sharded) => sharded.step(rate, model, gradients)?,
            None => whole.step(rate, model, gradients),
        };
    }
    assert!(rank.parallel.average(&rank.model, [])?.is_none());
    Ok(weights(&rank.model))
}

pub fn elastic(program: &Program, comm: &Communicator) -> Result<Vec<f32>> {
    let model = Model::new(program, comm.rank());
    let optimizer = program.optimizer(&model);
    let model = model.changed(program, 0, comm.rank());
    let mut run = Elastic::new(comm.clone(), model, optimizer)?
        .with_options(|parallel| with_options(program, parallel));
    for (at, step) in program.steps.iter().enumerate() {
        run.step(program.rate(at), &step.concat().concat(), Model::loss)?;
    }
    Ok(weights(&run.finish()?.1))
}
