//! The collectives of one training step: a roll call, then each bucket as soon as it is full, then
//! which parameters were used. Every rank makes these same calls, whatever it has computed.

use std::sync::{Arc, OnceLock};

use burn::tensor::{DType, Tensor};

use super::buckets::Buckets;
use super::precision::{cast, scale, widen};
use super::roll_call::{Report, Tally, Verdict, roll_call};
use crate::communicator::{Communicator, Handle};
use crate::element::ReduceOperation::{Max, Mean};
use crate::error::Result;
use crate::signature::digest;

/// How a rank's weighted gradients are combined, before the mean over the ranks is taken.
#[derive(Clone, Copy)]
pub enum Accumulation {
    /// They are divided by the ranks' mean weight, which gives the mean over all samples.
    Mean,
    /// They are added up, as burn-train does.
    #[cfg(feature = "train")]
    Sum,
}

enum Sent {
    Done(Result<Vec<Tensor<1>>>),
    InFlight(Handle<Vec<Tensor<1>>>),
}

pub struct GradientReducer {
    comm: Communicator,
    buckets: Arc<Buckets>,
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
    /// How many final gradients each bucket lacks.
    missing: Vec<usize>,
    sent: Vec<Sent>,
    /// Set if the user's loss function has done something that overlap does not support.
    misuse: Option<&'static str>,
    tally: Arc<OnceLock<Result<Tally>>>,
}

impl GradientReducer {
    pub fn new(
        comm: Communicator,
        buckets: Arc<Buckets>,
        wire: Option<DType>,
        accumulation: Accumulation,
    ) -> Self {
        Self {
            comm,
            wire,
            accumulation,
            report: Report { buckets: buckets.digest, ..Report::default() },
            unit: 0.0,
            batch: None,
            gradients: vec![None; buckets.parameters.len()],
            is_used: vec![0; buckets.parameters.len()],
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
            Some(earlier) => widen(earlier) + widen(term),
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
            let job = self.next_bucket();
            self.sent.push(Sent::InFlight(self.comm.start(job)));
        }
    }

    /// Takes the next bucket's gradients, and returns the work of averaging them.
    fn next_bucket(&mut self) -> impl FnOnce(&Communicator) -> Result<Vec<Tensor<1>>> + use<> {
        let (buckets, index, wire) = (self.buckets.clone(), self.sent.len(), self.wire);
        let own: Vec<_> =
            buckets.contents[index].iter().map(|&at| self.gradients[at].take()).collect();
        let (roll_call, unit, accumulation) = (self.roll_call(), self.unit, self.accumulation);
        move |comm| {
            let tally = roll_call(comm)?;
            if tally.verdict != Verdict::Step {
                return Ok(Vec::new());
            }
            let divisor = match accumulation {
                Accumulation::Mean => tally.mean_weight,
                #[cfg(feature = "train")]
                Accumulation::Sum => 1.0,
            };
            let factor = unit / divisor;
            let is_own_mean = tally.is_even && divisor == tally.mean_weight;
            let parameters = || buckets.contents[index].iter().map(|&at| &buckets.parameters[at]);
            let terms = own.into_iter().zip(parameters()).map(|(gradient, parameter)| {
                let dtype = on_wire(parameter.dtype, wire, is_own_mean);
                match gradient {
                    Some(gradient) => cast(scale(gradient, factor), dtype),
                    None => Tensor::zeros([parameter.length()], (&parameter.device, dtype)),
                }
            });
            let means = comm.all_reduce_many(terms.collect(), Mean)?;
            Ok(means.into_iter().zip(parameters()).map(|(mean, it)| cast(mean, it.dtype)).collect())
        }
    }

    /// Returns a job that makes the roll call. Only the first such job to run communicates.
    fn roll_call(&self) -> impl FnOnce(&Communicator) -> Result<Tally> + use<> {
        let (tally, own) = (self.tally.clone(), self.report);
        move |comm| tally.get_or_init(|| roll_call(comm, own)).clone()
    }

    /// Returns the mean gradient at each position that any rank has used.
    pub fn finish(&mut self) -> Result<(Tally, Vec<Option<Tensor<1>>>)> {
        // Wait for the background buckets first: they may be making the roll call, and a call here
        // would queue behind them.
        if let Some(Sent::InFlight(_)) = self.sent.first() {
            self.sent = self.sent.drain(..).map(|sent| Sent::Done(sent.wait())).collect();
        }
        if let Some(misuse) = self.misuse {
            return Err(self.comm.endpoint.invalid(misuse));
        }
        let tally = self.roll_call()(&self.comm)?;
        while self.sent.len() < self.missing.len() {
            let means = self.next_bucket()(&self.comm);
            self.sent.push(Sent::Done(means));
        }
        for (contents, sent) in self.buckets.contents.iter().zip(self.sent.drain(..)) {
            for (&at, mean) in contents.iter().zip(sent.wait()?) {
                self.gradients[at] = Some(mean);
            }
        }
        if tally.verdict == Verdict::Step {
            self.comm.all_reduce(&mut self.is_used, Max)?;
        }
        let means = self.gradients.drain(..).zip(&self.is_used);
        Ok((tally, means.map(|(mean, &used)| mean.filter(|_| used > 0)).collect()))
    }
}

/// The type in which gradients of `dtype` travel. `is_own_mean` says that each rank sends the plain
/// mean over its own samples.
fn on_wire(dtype: DType, narrower: Option<DType>, is_own_mean: bool) -> DType {
    match dtype {
        // Any other term may overflow `f16`, even where the result does not.
        DType::F16 if !is_own_mean => DType::F32,
        _ => narrower.filter(|narrower| narrower.size() < dtype.size()).unwrap_or(dtype),
    }
}

impl Sent {
    fn wait(self) -> Result<Vec<Tensor<1>>> {
        match self {
            Self::Done(means) => means,
            Self::InFlight(handle) => handle.wait(),
        }
    }
}
