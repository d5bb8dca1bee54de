//! A program under the `Learner`, with or without `data_parallel`.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::InMemDataset;
use burn::optim::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::tensor::Tensor;
use burn::train::metric::LossMetric;
use burn::train::{
    InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use burn_ccl::Communicator;
use burn_ccl::train::{Distribute, Sharding};

use super::model::Model;
use super::program::{Loader, Program};
use crate::harness::Result;
use crate::with_burn::learner::figure;
use crate::with_burn::models::{Unbatched, weights};

thread_local! {
    /// On a GPU, the metrics of Burn's own loop may read an output before it has been written.
    static IS_BURNS_LOOP: Cell<bool> = const { Cell::new(false) };
}

impl InferenceStep for Model {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, samples: Vec<usize>) -> RegressionOutput {
        let loss = self.loss(&samples);
        let nothing = Tensor::zeros([samples.len(), 1], &loss.device());
        if IS_BURNS_LOOP.get() {
            loss.device().sync().unwrap();
        }
        RegressionOutput::new(loss, nothing.clone(), nothing)
    }
}

impl TrainStep for Model {
    type Input = Vec<usize>;
    type Output = RegressionOutput;

    fn step(&self, samples: Vec<usize>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, samples);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

/// With no group, its batches are as large as those of all ranks together.
fn loader(
    program: &Program,
    comm: Option<&Communicator>,
) -> Result<Arc<dyn DataLoader<Vec<usize>>>> {
    let batch_size = program.batch_size * if comm.is_some() { 1 } else { program.size };
    let builder = DataLoaderBuilder::new(Unbatched).batch_size(batch_size);
    let data = InMemDataset::new((0..program.samples).collect());
    Ok(match program.loader {
        Loader::Plain => builder.build(data),
        Loader::Shuffled => builder.shuffle(program.seed).build(data),
        Loader::Workers => {
            builder.batch_size(program.samples).shuffle(1).num_workers(2).build(data)
        }
        Loader::Built => {
            let alone = Communicator::threads(1)?;
            let sharding = Sharding::new(comm.unwrap_or(&alone[0]), program.samples, program.seed)?;
            sharding.build_loader(data, |own| builder.num_workers(1).build(own))
        }
    })
}

/// The weights, and then each epoch's losses as they were logged.
pub fn fit(program: &Program, comm: Option<&Communicator>) -> Result<Vec<f32>> {
    IS_BURNS_LOOP.set(comm.is_none_or(|comm| comm.size() == 1));
    let own_folder = tempfile::tempdir().unwrap();
    let mut folder: PathBuf = own_folder.path().into();
    if let Some(comm) = comm {
        folder = comm.broadcast_value(Some(&folder), 0)?;
    }
    let run = |from: Option<usize>, to: usize| {
        let valid = DataLoaderBuilder::new(Unbatched).batch_size(2);
        let valid = valid.build(InMemDataset::new((0..program.samples % 5 + 1).collect()));
        let mut training = SupervisedTraining::new(&folder, loader(program, comm)?, valid)
            .metric_train_numeric(LossMetric::new())
            .metric_valid_numeric(LossMetric::new())
            .with_application_logger(None)
            .with_default_checkpointers()
            .grads_accumulation(program.accumulation)
            .num_epochs(to);
        if let Some(epoch) = from {
            training = training.checkpoint(epoch);
        }
        if let Some(comm) = comm {
            training = training.data_parallel(comm, &folder);
        }
        let salt = comm.map_or(0, Communicator::rank);
        let model = Model::new(program, salt).changed(program, 0, salt);
        let optimizer = program.optimizer(&model);
        let schedule = ExponentialLrSchedulerConfig::new(program.rate(0), 0.8).init().unwrap();
        let result = training.launch(Learner::new(model, optimizer, schedule));
        assert!(result.error.is_none(), "{:?} in {program:#?}", result.error);
        // Rank 0 has written its files.
        comm.map(Communicator::barrier).transpose()?;
        Ok(weights(&result.model))
    };
    if let Some(epoch) = program.resume_at {
        run(None, epoch)?;
    }
    let mut found = run(program.resume_at, program.steps.len())?;
    for epoch in 1..=program.steps.len() {
        found.extend(["train", "valid"].map(|split| figure(&folder, split, epoch, "Loss") as f32));
    }
    comm.map(Communicator::barrier).transpose()?;
    Ok(found)
}
