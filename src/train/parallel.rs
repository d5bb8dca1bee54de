//! Data-parallel training in a loop of the user's own.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Tensor};

use super::agreement::{self, CheckSchedule};
use super::averaging::Accumulation;
use super::buckets::Buckets;
use super::clipping::clip;
use super::pacing::Pacing;
use super::parameters::{self, Parameter};
use super::reducer::GradientReducer;
use super::replica::{self, Ids};
use super::roll_call::Verdict;
use super::statistics::Statistics;
use super::step::{OpenStep, StepSetup};
use super::{loader, random, weighting};
use crate::communicator::Communicator;
use crate::error::Result;
use crate::tensor::bucket::BucketMemory;

/// Trains one model on several ranks, each on its own part of the data, as one rank would on all
/// of it.
///
/// Ranks draw different random numbers from `new` on, even if all have seeded their devices alike.
/// They compare their weights in the first steps and then in every hundredth, and a difference is
/// an error.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::optim::SgdConfig;
/// use burn::tensor::Tensor;
/// use burn_ccl::{Communicator, train::DataParallel};
///
/// let comm = Communicator::from_env()?;
/// let device = comm.device("cpu")?.autodiff();
/// let (mut parallel, mut model) = DataParallel::new(&comm, LinearConfig::new(4, 1).init(&device))?;
/// let mut optimizer = SgdConfig::new().init();
///
/// let mut batches = (0..10).map(|_| Tensor::<2>::ones([8, 4], &device));
/// while let Some(gradients) = parallel.step(&model, batches.next(), |model, batch| {
///     (model.forward(batch).square().mean(), 8)
/// })? {
///     model = optimizer.step(0.01, model, gradients);
/// }
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
pub struct DataParallel {
    pub(super) comm: Communicator,
    bucket_bytes: Option<usize>,
    wire: Option<DType>,
    max_norm: Option<f64>,
    overlaps: Option<bool>,
    wants_to_stop: bool,
    has_stopped: bool,
    /// The learning rate, if the caller knows it and the ranks are to compare it.
    pub(super) rate: f64,
    /// A random id that all ranks of this data-parallel group share.
    group: u64,
    pacing: Pacing,
    bucket_memory: BucketMemory,
    checks: CheckSchedule,
    setup: Option<Arc<StepSetup>>,
}

impl DataParallel {
    /// Returns `model` with rank 0's weights and parameter ids. If the ranks' models differ, the
    /// error names the first parameter in which they do.
    ///
    /// An optimizer's state is keyed by those ids, so to resume it is enough that rank 0 loads the
    /// weights, and all ranks the optimizer. Take the ids for parameter groups from the model that
    /// this returns.
    pub fn new<M: Module>(comm: &Communicator, model: M) -> Result<(Self, M)> {
        let mut parallel = Self::unaligned(comm.clone());
        let model = parallel.synchronize(model)?;
        Ok((parallel, model))
    }

    /// Returns `model` with rank 0's weights and parameter ids, as [`new`](Self::new) does. All
    /// ranks call this after adding parameters, such as adapters or a new head, which each would
    /// otherwise initialise at random.
    pub fn synchronize<M: Module>(&mut self, model: M) -> Result<M> {
        self.align(model, 0, Ids::OfSource)
    }

    /// The caller must [align](Self::align) a model before the first step.
    pub(super) fn unaligned(comm: Communicator) -> Self {
        Self {
            comm,
            bucket_bytes: None,
            wire: None,
            max_norm: None,
            overlaps: None,
            wants_to_stop: false,
            has_stopped: false,
            rate: 0.0,
            group: 0,
            pacing: Pacing::ON_HOST,
            bucket_memory: BucketMemory::default(),
            checks: CheckSchedule::new(&[]),
            setup: None,
        }
    }

    /// Starts afresh, in the group as it is now, from the weights of rank `source`.
    pub(super) fn align<M: Module>(&mut self, model: M, source: usize, ids: Ids) -> Result<M> {
        let model = replica::copy(&self.comm, model, source, ids)?;
        let all = parameters::list(&model);
        let own = (RandomState::new().hash_one(()), Pacing::of(&self.comm, &all));
        (self.group, self.pacing) = self.comm.broadcast_value(Some(&own), 0)?;
        // A stalled rank of an earlier group may yet write to its buckets.
        self.bucket_memory = BucketMemory::default();
        (self.checks, self.setup) = (CheckSchedule::new(&all), None);
        self.prepare_thread(&all);
        Ok(model)
    }

    /// Sends wider gradients as `bf16`, which halves the bytes of `f32`. Each rank's gradient is
    /// rounded, and then their mean once more.
    pub fn with_bf16_on_the_wire(self) -> Self {
        Self { wire: Some(DType::BF16), ..self }
    }

    /// Scales the averaged gradients down, where needed, to this norm over all parameters together.
    /// An optimizer's own clipping works too, on each averaged gradient alone.
    pub fn with_max_norm(self, max_norm: f64) -> Self {
        Self { max_norm: Some(max_norm), ..self }
    }

    /// How many bytes of gradients travel in one call. The default is 2 MiB on the CPU, and 8 to
    /// 128 MiB on GPUs, by their route. No tensor is split.
    pub fn with_bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes: Some(bucket_bytes), setup: None, ..self }
    }

    /// Whether gradients travel while the backward pass still runs. That takes a thread, so by
    /// default they do unless the ranks keep all cores of one host busy, or average on the one GPU
    /// that they share.
    pub fn with_overlap(self, overlaps: bool) -> Self {
        Self { overlaps: Some(overlaps), setup: None, ..self }
    }

    /// Runs the forward and backward pass of this rank's `batches`, and returns the mean gradients
    /// over all ranks' samples. Running statistics are averaged too.
    ///
    /// `loss` returns the mean loss of a batch, and how many samples that is the mean of. It must
    /// use the model that it is given. `batches` is usually `iterator.next()`; with
    /// `iterator.by_ref().take(4)`, four are accumulated and sent once. A batch of 0 samples counts
    /// for nothing, in the running statistics too.
    ///
    /// A rank that has run out of batches keeps calling this, and keeps getting the others'
    /// gradients. All ranks get `None` together, once none has a batch or one has asked to
    /// [`stop`](Self::stop).
    pub fn step<M: Module, B>(
        &mut self,
        model: &M,
        batches: impl IntoIterator<Item = B>,
        mut loss: impl FnMut(&M, B) -> (Tensor<1>, usize),
    ) -> Result<Option<GradientsParams>> {
        let mut step = self.open(model, Accumulation::Mean);
        let mut batches = batches.into_iter().peekable();
        while let Some(batch) = batches.next() {
            step.run(model, batches.peek().is_none(), |model| loss(model, batch));
        }
        // Other backward passes that the user has run are not in these gradients, so clear their
        // flag.
        weighting::take_unweighted();
        self.close(model, step)
    }

    /// Like [`step`](Self::step), for a loop that runs the backward pass itself. Each item is the
    /// gradients of a batch's mean loss, and its number of samples. Nothing overlaps.
    pub fn average<M: Module>(
        &mut self,
        model: &M,
        batches: impl IntoIterator<Item = (GradientsParams, usize)>,
    ) -> Result<Option<GradientsParams>> {
        let mut step = self.open(model, Accumulation::Mean);
        let mut has_empty_batch = false;
        for (gradients, samples) in batches {
            step.add(model, samples as f64, || gradients);
            has_empty_batch |= samples == 0;
        }
        let has_samples = step.reducer.lock().report.weight > 0.0;
        if has_empty_batch && has_samples && !step.after.is_finite() {
            return Err(self.comm.endpoint.invalid(
                "a batch of no samples has made its running statistics NaN: call `step`, or give \
                 `average` an iterator that runs each batch when it is asked for it",
            ));
        }
        step.reducer.lock().report.is_unweighted = weighting::take_unweighted().into();
        self.close(model, step)
    }

    /// Makes this rank's next step, and every later one, return `None` on all ranks.
    pub fn stop(&mut self) {
        self.wants_to_stop = true;
    }

    /// Whether a step has returned `None` because some rank asked to [`stop`](Self::stop).
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    pub(super) fn open(&mut self, model: &impl Module, accumulation: Accumulation) -> OpenStep {
        let setup = self.setup(model);
        self.prepare_thread(&setup.buckets.parameters);
        let (buckets, memory) = (setup.buckets.clone(), self.bucket_memory.clone());
        let mut reducer =
            GradientReducer::new(self.comm.clone(), buckets, memory, self.wire, accumulation);
        reducer.report.wants_to_stop = self.wants_to_stop.into();
        reducer.report.wants_check = self.checks.is_due().into();
        reducer.report.rate = self.rate;
        OpenStep::new(model, setup, reducer)
    }

    /// Done before every step, since the user may seed the device again at any time.
    fn prepare_thread(&self, all: &[Parameter]) {
        weighting::set_group(self.group);
        if let Some(first) = all.first() {
            random::diverge(&self.comm, &first.device);
        }
    }

    pub(super) fn setup(&mut self, model: &impl Module) -> Arc<StepSetup> {
        let all = parameters::list(model);
        if let Some(setup) = self.setup.as_ref().filter(|it| it.buckets.parameters == all) {
            return setup.clone();
        }
        self.checks.note_change(&all);
        let statistics = Statistics::find(model, &all);
        let bucket_bytes = self.bucket_bytes.unwrap_or(self.pacing.bucket_bytes);
        let buckets = Arc::new(Buckets::new(all, bucket_bytes));
        let device = model.devices().into_iter().next();
        let device =
            device.filter(|device| buckets.contents.len() > 1 && self.should_overlap(device));
        let anchors = device.and_then(|device| buckets.anchors(&device));
        self.setup.insert(Arc::new(StepSetup { buckets, statistics, anchors })).clone()
    }

    fn should_overlap(&self, device: &Device) -> bool {
        self.overlaps.unwrap_or_else(|| {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let is_idle_while_waiting = self.comm.endpoint.topology().hosts().len() > 1
                || device.clone().without_autodiff() != Device::flex();
            let has_spare_core = is_idle_while_waiting || cores >= 2 * self.comm.size();
            self.comm.size() > 1 && self.pacing.gains_by_overlap && has_spare_core
        })
    }

    pub(super) fn close(
        &mut self,
        model: &impl Module,
        step: OpenStep,
    ) -> Result<Option<GradientsParams>> {
        // `Elastic` repeats a failed step, so the running statistics must be restored.
        let restore = |_: &_| step.setup.statistics.write(model, step.before.clone());
        self.exchange(model, &step).inspect_err(restore)
    }

    fn exchange(
        &mut self,
        model: &impl Module,
        step: &OpenStep,
    ) -> Result<Option<GradientsParams>> {
        let OpenStep { setup, reducer, before, after } = step;
        let mut reducer = reducer.lock();
        let (tally, mut means) = reducer.finish()?;
        if loader::is_reading_a_cut() && after.differs_from(before) {
            return Err(self.comm.endpoint.invalid(
                "each rank gets one range of the data, as from `Sharding::loader` or a loader with \
                 workers or a seed of its own, and batch normalisation would go wrong on data that \
                 is sorted: make the loader with `Sharding::build_loader`",
            ));
        }
        let weight = match tally.verdict {
            Verdict::Step => Some(reducer.report.weight / tally.mean_weight),
            Verdict::Stop => Some(1.0),
            Verdict::NoSamples => None,
            Verdict::ModelsDiffer => {
                replica::compare(&self.comm, model)?;
                return Err(self.comm.endpoint.invalid("the ranks have different bucket sizes"));
            }
        };
        if let Some(weight) = weight {
            setup.statistics.write(model, after.clone().average(&self.comm, weight)?);
        }
        let is_end = tally.verdict != Verdict::Step;
        if tally.wants_check || is_end && self.checks.is_due_at_end() {
            self.check(model)?;
        }
        if is_end {
            self.has_stopped |= tally.verdict == Verdict::Stop;
            return Ok(None);
        }
        self.checks.note_step();
        if let Some(max_norm) = self.max_norm {
            means = clip(&self.comm, means, max_norm)?;
        }
        Ok(Some(parameters::gather(model, |at| means[at].take())))
    }

    /// Fails on all ranks unless their weights are equal.
    pub(super) fn check(&mut self, model: &impl Module) -> Result<()> {
        let setup = self.setup(model);
        // The running statistics need no check, since every step averages them.
        agreement::check(&self.comm, model, |at| !setup.statistics.contains(at))?;
        self.checks.note_check();
        Ok(())
    }
}
