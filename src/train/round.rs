//! The collectives of one training step: a roll call, then each bucket as soon as it is full, then
//! which parameters were used. Every rank makes these same calls, whatever it has computed.

use std::sync::{Arc, OnceLock};

use burn::tensor::{DType, Tensor};

use super::buckets::Buckets;
use crate::communicator::{Communicator, Handle};
use crate::element::ReduceOperation::{Max, Mean, Sum};
use crate::error::Result;

/// What a rank says in the roll call.
#[derive(Clone, Copy, Default)]
pub struct Presence {
    pub samples: usize,
    /// The number of samples over which this rank's gradients, as they are added, are a mean.
    pub unit: usize,
    pub wants_to_stop: bool,
}

/// What the roll call settles, the same on every rank but for the factors.
#[derive(Clone, Copy)]
pub enum Verdict {
    /// The mean over the ranks is the mean over the samples, once gradients and running statistics
    /// have been multiplied by these.
    Step {
        gradients: f64,
        statistics: f64,
    },
    NoSamples,
    Stop,
    ModelsDiffer,
}

enum Sent {
    Done(Result<Vec<Tensor<1>>>),
    Going(Handle<Vec<Tensor<1>>>),
}

pub struct Round {
    comm: Communicator,
    buckets: Arc<Buckets>,
    wire: Option<DType>,
    pub presence: Presence,
    /// By position.
    gradients: Vec<Option<Tensor<1>>>,
    is_used: Vec<u8>,
    /// How many final gradients each bucket lacks.
    missing: Vec<usize>,
    sent: Vec<Sent>,
    /// Whether a gradient has come after its bucket left.
    is_late: bool,
    verdict: Arc<OnceLock<Result<Verdict>>>,
}

impl Round {
    pub fn new(comm: Communicator, buckets: Arc<Buckets>, wire: Option<DType>) -> Self {
        Self {
            comm,
            wire,
            presence: Presence::default(),
            gradients: vec![None; buckets.parameters.len()],
            is_used: vec![0; buckets.parameters.len()],
            missing: buckets.members.iter().map(Vec::len).collect(),
            sent: Vec::new(),
            is_late: false,
            verdict: Arc::default(),
            buckets,
        }
    }

    /// Counts a batch in, and returns what its mean gradients must be multiplied by.
    pub fn count(&mut self, samples: usize) -> f64 {
        if self.presence.samples == 0 {
            self.presence.unit = samples;
        }
        self.presence.samples += samples;
        samples as f64 / self.presence.unit.max(1) as f64
    }

    pub fn add(&mut self, position: usize, gradient: Tensor<1>) {
        self.is_late |= self.buckets.homes[position].is_some_and(|home| home < self.sent.len());
        self.is_used[position] = 1;
        self.gradients[position] = Some(match self.gradients[position].take() {
            Some(earlier) => earlier + gradient,
            None => gradient,
        });
    }

    /// Adds a parameter's last gradient of the step, and starts the buckets that are then due.
    pub fn complete(&mut self, position: usize, gradient: Tensor<1>) {
        self.add(position, gradient);
        self.missing[self.buckets.homes[position].expect("only those with a bucket are hooked")] -=
            1;
        while self.missing.get(self.sent.len()) == Some(&0) {
            let job = self.next_bucket();
            self.sent.push(Sent::Going(self.comm.start(job)));
        }
    }

    /// Takes the next bucket's gradients, and returns the work of averaging them.
    fn next_bucket(&mut self) -> impl FnOnce(&Communicator) -> Result<Vec<Tensor<1>>> + use<> {
        let (buckets, index, wire) = (self.buckets.clone(), self.sent.len(), self.wire);
        let own =
            Vec::from_iter(buckets.members[index].iter().map(|&at| self.gradients[at].take()));
        let roll_call = self.roll_call();
        move |comm| {
            let Verdict::Step { gradients: factor, .. } = roll_call(comm)? else {
                return Ok(Vec::new());
            };
            let parameters = || buckets.members[index].iter().map(|&at| &buckets.parameters[at]);
            let on_wire =
                |dtype: DType| wire.filter(|wire| wire.size() < dtype.size()).unwrap_or(dtype);
            let terms = own.into_iter().zip(parameters()).map(|(gradient, it)| match gradient {
                Some(gradient) if factor == 1.0 => cast(gradient, on_wire(it.dtype)),
                Some(gradient) => cast(gradient * factor, on_wire(it.dtype)),
                None => Tensor::zeros([it.length()], (&it.device, on_wire(it.dtype))),
            });
            let means = comm.all_reduce_many(terms.collect(), Mean)?;
            Ok(means.into_iter().zip(parameters()).map(|(mean, it)| cast(mean, it.dtype)).collect())
        }
    }

    /// Whichever thread runs it first makes the call.
    fn roll_call(&self) -> impl FnOnce(&Communicator) -> Result<Verdict> + use<> {
        let (verdict, own, digest) = (self.verdict.clone(), self.presence, self.buckets.digest);
        move |comm| {
            let call = || {
                let mut sums = [own.samples as u64, own.wants_to_stop.into(), digest >> 16];
                comm.all_reduce(&mut sums, Sum)?;
                let share = |samples: usize| (samples * comm.size()) as f64 / sums[0] as f64;
                Ok(match sums {
                    [.., sum] if sum != (digest >> 16) * comm.size() as u64 => {
                        Verdict::ModelsDiffer
                    }
                    [_, (1..), _] => Verdict::Stop,
                    [0, ..] => Verdict::NoSamples,
                    _ => {
                        Verdict::Step { gradients: share(own.unit), statistics: share(own.samples) }
                    }
                })
            };
            verdict.get_or_init(call).clone()
        }
    }

    /// Returns the mean gradient at each position that any rank has used.
    pub fn finish(&mut self) -> Result<(Verdict, Vec<Option<Tensor<1>>>)> {
        // The verdict may be under way in the background, behind which a call here would wait.
        if let Some(Sent::Going(_)) = self.sent.first() {
            self.sent = self.sent.drain(..).map(|sent| Sent::Done(sent.wait())).collect();
        }
        if self.is_late {
            return Err(self.comm.invalid(
                "its loss uses another copy of the model beside the one that it is given",
            ));
        }
        let verdict = self.roll_call()(&self.comm)?;
        while self.sent.len() < self.missing.len() {
            let means = self.next_bucket()(&self.comm);
            self.sent.push(Sent::Done(means));
        }
        for (members, sent) in self.buckets.members.iter().zip(self.sent.drain(..)) {
            members
                .iter()
                .zip(sent.wait()?)
                .for_each(|(&at, mean)| self.gradients[at] = Some(mean));
        }
        if let Verdict::Step { .. } = verdict {
            self.comm.all_reduce(&mut self.is_used, Max)?;
        }
        let means = self
            .gradients
            .drain(..)
            .zip(&self.is_used)
            .map(|(mean, &used)| mean.filter(|_| used > 0));
        Ok((verdict, means.collect()))
    }
}

impl Sent {
    fn wait(self) -> Result<Vec<Tensor<1>>> {
        match self {
            Self::Done(means) => means,
            Self::Going(handle) => handle.wait(),
        }
    }
}

pub fn cast(tensor: Tensor<1>, dtype: DType) -> Tensor<1> {
    if tensor.dtype() == dtype { tensor } else { tensor.cast(dtype) }
}
