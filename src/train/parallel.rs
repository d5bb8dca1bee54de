//! Data-parallel training in a loop of the user's own.

use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Tensor};
use parking_lot::Mutex;

use super::buckets::Buckets;
use super::replica::{self, Statistics};
use super::round::{Round, Verdict, cast};
use super::{graph, parameters};
use crate::communicator::Communicator;
use crate::element::ReduceOperation;
use crate::error::Result;

/// Short enough that little is left to send when the backward pass ends, and long enough that a
/// call's latency is lost in it, on networks from 1 to 100 Gbit/s.
const BUCKET_BYTES: usize = 2 << 20;

/// Trains one model on several ranks, each on its own part of the data, as one rank would on all
/// of it.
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
    bucket_bytes: usize,
    wire: Option<DType>,
    max_norm: Option<f64>,
    overlaps: Option<bool>,
    wants_to_stop: bool,
    has_stopped: bool,
    /// Made anew when layers are frozen or thawed.
    layout: Option<Layout>,
}

struct Layout {
    buckets: Arc<Buckets>,
    statistics: Statistics,
    /// Set if gradients travel during the backward pass.
    anchors: Option<Vec<Tensor<1>>>,
}

impl DataParallel {
    /// Returns `model` with rank 0's weights. If the ranks' models differ, the error names the first
    /// parameter in which they do.
    pub fn new<M: Module>(comm: &Communicator, model: M) -> Result<(Self, M)> {
        replica::compare(comm, &model)?;
        let model = replica::copy_from_first(comm, model)?;
        Ok((Self::unchecked(comm.clone()), model))
    }

    /// For a model that the caller makes equal on all ranks.
    pub(super) fn unchecked(comm: Communicator) -> Self {
        Self {
            comm,
            bucket_bytes: BUCKET_BYTES,
            wire: None,
            max_norm: None,
            overlaps: None,
            wants_to_stop: false,
            has_stopped: false,
            layout: None,
        }
    }

    pub(super) fn move_to(&mut self, comm: Communicator) {
        (self.comm, self.layout) = (comm, None);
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

    /// How many bytes of gradients travel in one call: 2 MiB by default. No tensor is split.
    pub fn with_bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, layout: None, ..self }
    }

    /// Whether gradients travel while the backward pass still runs. That takes a thread, so by
    /// default they do unless the ranks share one host and keep all its cores busy.
    pub fn with_overlap(self, overlaps: bool) -> Self {
        Self { overlaps: Some(overlaps), layout: None, ..self }
    }

    /// Runs the forward and backward pass of this rank's `batches`, and returns the mean gradients
    /// over all ranks' samples. Running statistics are averaged too.
    ///
    /// `loss` returns the mean loss of a batch, and how many samples that is the mean of. It must
    /// use the model that it is given. `batches` is usually `iterator.next()`; with
    /// `iterator.by_ref().take(4)`, four are accumulated and sent once.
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
        let round = Arc::new(Mutex::new(self.open(model)));
        let layout = self.layout.as_ref().expect("a round is open");
        let mut batches = batches.into_iter().peekable();
        while let Some(batch) = batches.next() {
            let anchors = layout.anchors.as_ref().filter(|_| batches.peek().is_none());
            let hooks = anchors.map(|anchors| Hooks {
                at: 0,
                buckets: &layout.buckets,
                anchors,
                round: &round,
            });
            let hooked = hooks.map(|mut hooks| model.clone().map(&mut hooks));
            let (mean, samples) = loss(hooked.as_ref().unwrap_or(model), batch);
            let weight = round.lock().count(samples);
            // The mean of no samples is NaN, and a loss that no weight went into has no gradients.
            if samples > 0 && mean.is_tracked() {
                let gradients = if weight == 1.0 { mean } else { mean * weight }.backward();
                let gradients = GradientsParams::from_grads(gradients, model);
                let mut round = round.lock();
                parameters::drain(model, gradients, |at, gradient| round.add(at, gradient))
            }
        }
        self.close(model, &mut round.lock())
    }

    /// Like [`step`](Self::step), for a loop that runs the backward pass itself. Each item is the
    /// gradients of a batch's mean loss, and its number of samples. Nothing overlaps.
    pub fn average<M: Module>(
        &mut self,
        model: &M,
        batches: impl IntoIterator<Item = (GradientsParams, usize)>,
    ) -> Result<Option<GradientsParams>> {
        let mut round = self.open(model);
        for (gradients, samples) in batches.into_iter().filter(|batch| batch.1 > 0) {
            let weight = round.count(samples);
            parameters::drain(model, gradients, |at, it| {
                round.add(at, if weight == 1.0 { it } else { it * weight })
            });
        }
        self.close(model, &mut round)
    }

    /// Makes this rank's next step, and every later one, return `None` on all ranks.
    pub fn stop(&mut self) {
        self.wants_to_stop = true;
    }

    /// Whether a step has returned `None` because some rank asked to [`stop`](Self::stop).
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    fn open(&mut self, model: &impl Module) -> Round {
        let all = parameters::list(model);
        if self.layout.as_ref().is_none_or(|layout| layout.buckets.parameters != all) {
            let statistics = Statistics::find(model, &all);
            let buckets = Arc::new(Buckets::new(all, self.bucket_bytes));
            let device = model.devices().into_iter().next();
            let device =
                device.filter(|device| buckets.members.len() > 1 && self.should_overlap(device));
            let anchors = device.and_then(|device| buckets.anchors(&device));
            self.layout = Some(Layout { buckets, statistics, anchors });
        }
        let buckets = self.layout.as_ref().expect("it has just been made").buckets.clone();
        let mut round = Round::new(self.comm.clone(), buckets, self.wire);
        round.presence.wants_to_stop = self.wants_to_stop;
        round
    }

    fn should_overlap(&self, device: &Device) -> bool {
        self.overlaps.unwrap_or_else(|| {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let is_idle_while_waiting = self.comm.topology().hosts().len() > 1
                || device.clone().without_autodiff() != Device::flex();
            self.comm.size() > 1 && (is_idle_while_waiting || cores >= 2 * self.comm.size())
        })
    }

    fn close(&mut self, model: &impl Module, round: &mut Round) -> Result<Option<GradientsParams>> {
        let (verdict, mut means) = round.finish()?;
        let statistics = &self.layout.as_ref().expect("a round is open").statistics;
        match verdict {
            Verdict::Step { statistics: weight, .. } => {
                statistics.average(&self.comm, model, weight)?
            }
            Verdict::NoSamples => return Ok(None),
            Verdict::Stop => {
                self.has_stopped = true;
                return statistics.average(&self.comm, model, 1.0).map(|()| None);
            }
            Verdict::ModelsDiffer => {
                replica::compare(&self.comm, model)?;
                return Err(self.comm.invalid("the ranks have different bucket sizes"));
            }
        }
        if let Some(max_norm) = self.max_norm {
            self.clip(&mut means, max_norm)?;
        }
        Ok(Some(parameters::gather(model, |at| means[at].take())))
    }

    fn clip(&self, gradients: &mut [Option<Tensor<1>>], max_norm: f64) -> Result<()> {
        let squares =
            gradients.iter().flatten().map(|it| cast(it.clone(), DType::F32).square().sum());
        let Some(sum) = squares.reduce(|sum, square| square.to_device(&sum.device()) + sum) else {
            return Ok(());
        };
        // Devices may sum in different orders, and the ranks must not drift apart by a bit.
        let norm = self.comm.all_reduce(sum.sqrt(), ReduceOperation::Max)?;
        let factor = ((norm + 1e-6).recip() * max_norm).clamp_max(1.0);
        for slot in gradients {
            *slot =
                slot.take().map(|it| cast(factor.clone().to_device(&it.device()), it.dtype()) * it);
        }
        Ok(())
    }
}

/// Puts a node after each parameter, which hands its gradient to the round.
struct Hooks<'a> {
    at: usize,
    buckets: &'a Buckets,
    anchors: &'a [Tensor<1>],
    round: &'a Arc<Mutex<Round>>,
}

impl ModuleMapper for Hooks<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (at, round) = (self.at, Arc::downgrade(self.round));
        self.at += 1;
        let Some(bucket) = self.buckets.homes[at].filter(|_| !self.buckets.is_tied[at]) else {
            return param;
        };
        param.map(|weights| {
            let hook = move |gradient| {
                round.upgrade()?.lock().complete(at, parameters::flatten(gradient));
                None
            };
            graph::attach(&weights, &self.anchors[bucket], weights.clone().inner(), hook)
                .unwrap_or(weights)
        })
    }
}
