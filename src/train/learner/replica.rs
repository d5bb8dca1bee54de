//! One rank's `Learner`, kept equal to the others'.

use std::collections::HashMap;
use std::sync::mpsc;

use burn::module::ParamGroup;
use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::optim::{GradientsParams, OptimizerRecord};
use burn::train::checkpoint::{
    AsyncCheckpointer, Checkpoint, Checkpointer, CheckpointerError, KeepLastNCheckpoints,
};
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel, LearningCheckpointer};

use crate::communicator::Communicator;
use crate::error::Result;
use crate::train::replica::{Ids, changes_in_training, set_trainable, unshare};
use crate::train::{DataParallel, parameters, records};

pub struct Replica<M: LearnerModel> {
    pub learner: Learner<M>,
    /// The learner's model, but with running statistics of its own. Ranks that are threads may have
    /// been given clones of one model, and a learner's cannot be replaced.
    pub model: M,
    pub parallel: DataParallel,
    /// The right setting for each path that loading has frozen or unfrozen in the learner's model.
    is_trainable: HashMap<String, bool>,
}

impl<M: LearnerModel> Replica<M> {
    pub fn new(comm: &Communicator, learner: Learner<M>) -> Self {
        let parallel = DataParallel::unaligned(comm.clone());
        Self { model: learner.model(), learner, parallel, is_trainable: HashMap::new() }
    }

    /// Takes rank 0's weights, and the state of its optimizer and scheduler.
    pub fn align(&mut self, store: &EventStoreClient) -> Result<()> {
        self.model = self.parallel.align(self.learner.model(), 0, Ids::Own)?;
        let all = parameters::list(&self.model);
        // Burn cannot compute with an empty tensor from a record.
        let empty = all.iter().filter(|it| it.length() == 0).map(|it| it.id).collect();
        let filled = ParamGroup::all().exclude(ParamGroup::from_ids(empty));
        self.learner.load_model(self.model.clone().into_record_group(filled).allow_partial(true));
        self.is_trainable = changes_in_training(&self.learner.model(), &self.model);

        let comm = &self.parallel.comm;
        let (optimizer, scheduler) =
            if comm.rank() == 0 { state_of(&self.learner, store) } else { Default::default() };
        let optimizer = records::broadcast_optimizer(comm, 0, &all, || optimizer)?;
        let scheduler =
            records::broadcast(comm, 0, || scheduler.into_bytes(), LrSchedulerRecord::from_bytes)?;
        self.learner.load_optim(optimizer);
        self.learner.load_scheduler(scheduler);
        Ok(())
    }

    pub fn optimize(&mut self, gradients: GradientsParams) {
        // The running statistics are the same on every rank by now, so threads may share them.
        let setup = self.parallel.setup(&self.model);
        setup.statistics.write(&self.learner.model(), setup.statistics.peek(&self.model));
        self.learner.lr_step();
        self.learner.optimizer_step(gradients);
        self.model = set_trainable(self.learner.model(), &self.is_trainable);
        if !setup.statistics.is_empty() {
            self.model = unshare(&self.model);
        }
    }
}

/// A learner exposes these records only to a checkpointer.
fn state_of<M: LearnerModel>(
    learner: &Learner<M>,
    store: &EventStoreClient,
) -> (OptimizerRecord, LrSchedulerRecord) {
    let ((model, _), (optimizer, optimizers), (scheduler, schedulers)) =
        (RecordCatcher::start(), RecordCatcher::start(), RecordCatcher::start());
    let strategy = Box::new(KeepLastNCheckpoints::new(1));
    LearningCheckpointer::new(model, optimizer, scheduler, strategy).checkpoint(learner, 1, store);
    optimizers.recv().ok().zip(schedulers.recv().ok()).expect("the first epoch is saved")
}

struct RecordCatcher<R>(mpsc::Sender<R>);

impl<R: Checkpoint> RecordCatcher<R> {
    fn start() -> (AsyncCheckpointer<R>, mpsc::Receiver<R>) {
        let (sender, receiver) = mpsc::channel();
        (AsyncCheckpointer::new(Self(sender)), receiver)
    }
}

impl<R: Checkpoint> Checkpointer<R> for RecordCatcher<R> {
    fn save(&self, _: usize, record: R) -> Result<(), CheckpointerError> {
        // The model's record has no receiver, and is dropped.
        _ = self.0.send(record);
        Ok(())
    }

    fn delete(&self, _: usize) -> Result<(), CheckpointerError> {
        Ok(())
    }

    fn restore(&self, _: usize) -> Result<R, CheckpointerError> {
        Err(CheckpointerError::Unknown("nothing is kept".into()))
    }
}
