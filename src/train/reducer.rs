//! The collectives of one training step: a roll call, then each bucket as soon as it is full, then
//! which parameters were used. Every rank makes these same calls, whatever it has computed.

use std::sync::{Arc, OnceLock};

use burn::tensor::{DType, Tensor};

use super::averaging::{Accumulation, Contribution, Gradients};
use super::buckets::Buckets;
use super::parameters::{Gradient, Parameter};
use super::precision::{add, cast, scale};
use super::roll_call::{Report, Tally, Verdict, roll_call};
use crate::communicator::{Communicator, Handle};
use crate::element::ReduceOperation::Max;
use crate::error::Result;
use crate::signature::digest;
use crate::tensor::bucket::{BucketMemory, zeros};

pub struct GradientReducer {
    comm: Communicator,
    buckets: Arc<Buckets>,
    memory: BucketMemory,
    wire: Option<DType>,
    accumulation: Accumulation,
    pub report: Report,
    /// The weight of the first batch. Gradients are kept in this unit, so most need no scaling.
    unit: f64,
    /// The weight of the batch whose gradients are coming in.
    batch: Option<f64>,
    /// By position.
    gradients: Vec<Option<Tensor<1>>>,
    is_used: Vec<u8>,
    /// By position. Views of a device's buckets are here before their values are.
    means: Vec<Option<Gradient>>,
    /// How many final gradients each bucket lacks.
    missing: Vec<usize>,
    /// The first buckets, which are being averaged in the background.
    sent: Vec<Handle<Vec<Tensor<1>>>>,
    /// Set if the user's loss function has done something that overlap does not support.
    misuse: Option<&'static str>,
    tally: Arc<OnceLock<Result<Tally>>>,
}

impl GradientReducer {
    pub fn new(
        comm: Communicator,
        buckets: Arc<Buckets>,
        memory: BucketMemory,
        wire: Option<DType>,
        accumulation: Accumulation,
    ) -> Self {
        Self {
            comm,
            memory,
            wire,
            accumulation,
            report: Report {
                buckets: buckets.digest,
                has_device_buckets: buckets.are_on_device.into(),
                ..Report::default()
            },
            unit: 0.0,
            batch: None,
            gradients: vec![None; buckets.parameters.len()],
            is_used: vec![0; buckets.parameters.len()],
            means: vec![None; buckets.parameters.len()],
            missing: buckets.contents.iter().map(Vec::len).collect(),
            sent: Vec::new(),
            misuse: None,
            tally: Arc::default(),
            buckets,
        }
    }

    /// Starts a batch. Until it [ends](Self::end_batch), gradients get this weight.
    pub fn begin_batch(&mut self, weight: f64) {
        if self.report.weight == 0.0 {
            self.unit = weight;
        }
        self.report.weight += weight;
        self.report.batches = digest([self.report.batches, weight.to_bits()]);
        self.batch = Some(weight);
    }

    pub fn end_batch(&mut self) {
        self.batch = None;
    }

    pub fn add(&mut self, position: usize, gradient: Tensor<1>) {
        if self.buckets.bucket_of[position].is_some_and(|bucket| bucket < self.sent.len()) {
            self.misuse =
                Some("its loss uses another copy of the model beside the one that it is given");
        }
        let term = scale(gradient, self.batch.expect("a batch has begun") / self.unit);
        self.is_used[position] = 1;
        self.gradients[position] = Some(match self.gradients[position].take() {
            Some(earlier) => add(earlier, term),
            None => term,
        });
    }

    /// Adds a parameter's last gradient of the step, and starts the buckets that are then due.
    pub fn complete(&mut self, position: usize, gradient: Tensor<1>) {
        if self.batch.is_none() {
            self.misuse = Some("its loss runs a backward pass: that needs `with_overlap(false)`");
            return;
        }
        self.add(position, gradient);
        let bucket = self.buckets.bucket_of[position].expect("only those with a bucket are hooked");
        self.missing[bucket] -= 1;
        while self.missing.get(self.sent.len()) == Some(&0) {
            self.send_next_bucket();
        }
    }

    fn send_next_bucket(&mut self) {
        let (mut contribution, roll_call) = (self.take_bucket(self.sent.len()), self.roll_call());
        if let Gradients::Packed(bucket) = &mut contribution.gradients {
            bucket.detach();
        }
        self.sent.push(self.comm.start(move |comm| match roll_call(comm)? {
            tally if tally.verdict == Verdict::Step => contribution.average(comm, tally),
            _ => Ok(Vec::new()),
        }));
    }

    fn take_bucket(&mut self, number: usize) -> Contribution {
        let (parameters, positions) = (&self.buckets.parameters, &self.buckets.contents[number]);
        let unused = |it: &Parameter| zeros(it.length(), &it.device, it.dtype);
        let own = positions.iter().map(|&at| (&parameters[at], self.gradients[at].take()));
        let (gradients, weight) = if self.buckets.are_on_device {
            // The others' weights may not be known yet. The mean over this rank's samples fits the
            // parameters' type, and usually needs no more scaling.
            let to_mean = self.unit / self.report.weight;
            let own = own.map(|(parameter, gradient)| match gradient {
                Some(sum) => {
                    cast(scale(sum, to_mean), parameter.dtype).to_device(&parameter.device)
                }
                None => unused(parameter),
            });
            let bucket = self.memory.pack(&self.comm, number, own.collect());
            for (index, &at) in positions.iter().enumerate() {
                self.means[at] = Some(Gradient(bucket.view(index, &parameters[at].shape)));
            }
            (Gradients::Packed(bucket.into()), self.report.weight)
        } else {
            let own =
                own.map(|(parameter, gradient)| gradient.unwrap_or_else(|| unused(parameter)));
            (Gradients::Apart(own.collect()), self.unit)
        };
        let dtype = parameters[positions[0]].dtype;
        Contribution { gradients, weight, dtype, wire: self.wire, accumulation: self.accumulation }
    }

    /// Returns a job that makes the roll call. Only the first such job to run communicates.
    fn roll_call(&self) -> impl FnOnce(&Communicator) -> Result<Tally> + use<> {
        let (tally, own) = (self.tally.clone(), self.report);
        move |comm| tally.get_or_init(|| roll_call(comm, own)).clone()
    }

    /// Returns the mean gradient at each position that any rank has used.
    pub fn finish(&mut self) -> Result<(Tally, Vec<Option<Gradient>>)> {
        if let Some(misuse) = self.misuse {
            return Err(self.comm.endpoint.invalid(misuse));
        }
        let means = if self.sent.is_empty() { self.average_now() } else { self.await_sent() }?;
        let tally = self.roll_call()(&self.comm)?;
        if tally.verdict != Verdict::Step {
            return Ok((tally, Vec::new()));
        }
        for (positions, means) in self.buckets.contents.iter().zip(means) {
            for (&at, mean) in positions.iter().zip(means) {
                self.means[at] = Some(Gradient::flat(mean));
            }
        }
        self.comm.all_reduce(&mut self.is_used, Max)?;
        let means = self.means.drain(..).zip(&self.is_used);
        Ok((tally, means.map(|(mean, &used)| mean.filter(|_| used > 0)).collect()))
    }

    /// Averages all buckets on this thread.
    fn average_now(&mut self) -> Result<Vec<Vec<Tensor<1>>>> {
        let tally = self.roll_call()(&self.comm)?;
        if tally.verdict != Verdict::Step {
            return Ok(Vec::new());
        }
        // All are packed before the first call waits for the device.
        let all: Vec<_> = (0..self.missing.len()).map(|number| self.take_bucket(number)).collect();
        all.into_iter().map(|contribution| contribution.average(&self.comm, tally)).collect()
    }

    /// Sends the remaining buckets after those in the background, and waits for all.
    fn await_sent(&mut self) -> Result<Vec<Vec<Tensor<1>>>> {
        while self.sent.len() < self.missing.len() {
            self.send_next_bucket();
        }
        let outcomes: Vec<_> = self.sent.drain(..).map(Handle::wait).collect();
        outcomes.into_iter().collect()
    }
}
