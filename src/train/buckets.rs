//! Which gradients travel together, and in which order.

use std::collections::HashMap;

use burn::tensor::Tensor;

use super::graph;
use super::parameters::Parameter;
use crate::signature::digest;

/// An assumed upper bound on a model's autodiff nodes per parameter. If it is too low, buckets are
/// sent late. Each node costs the backward pass some 30 ns.
const DEPTH_PER_PARAMETER: usize = 24;

pub struct Buckets {
    pub parameters: Vec<Parameter>,
    /// The positions of the parameters in each bucket. The last layers come first, as they do in
    /// the backward pass.
    pub contents: Vec<Vec<usize>>,
    /// The bucket of each position. Frozen parameters have none, nor have repeats of a tied one.
    pub bucket_of: Vec<Option<usize>>,
    /// For each position, whether another has the same id. Only Burn knows how their gradients
    /// combine.
    pub is_tied: Vec<bool>,
    /// Equal on ranks that have the same buckets.
    pub digest: u64,
}

impl Buckets {
    pub fn new(parameters: Vec<Parameter>, bucket_bytes: usize) -> Self {
        let mut positions = HashMap::<_, Vec<usize>>::new();
        for (at, parameter) in parameters.iter().enumerate() {
            positions.entry(parameter.id).or_default().push(at);
        }
        let is_tied = Vec::from_iter(parameters.iter().map(|it| positions[&it.id].len() > 1));
        let is_due = |&at: &usize| {
            let same = &positions[&parameters[at].id];
            same[0] == at && same.iter().any(|&other| parameters[other].is_trainable)
        };
        let mut order = Vec::from_iter((0..parameters.len()).rev().filter(is_due));
        order.sort_by_key(|&at| is_tied[at]);

        let mut contents: Vec<Vec<usize>> = Vec::new();
        let mut bucket_of = vec![None; parameters.len()];
        let mut filled = 0;
        for at in order {
            if contents.is_empty() || filled >= bucket_bytes {
                contents.push(Vec::new());
                filled = 0;
            }
            filled += parameters[at].length() * parameters[at].dtype.size();
            bucket_of[at] = Some(contents.len() - 1);
            contents.last_mut().expect("there is one").push(at);
        }
        let facts = bucket_of.iter().zip(&parameters).flat_map(|(bucket, it)| {
            [bucket.map_or(0, |bucket| bucket + 1), it.dtype.size()]
                .into_iter()
                .chain(it.shape.iter().copied())
        });
        Self {
            digest: digest(facts.map(|fact| fact as u64)),
            parameters,
            contents,
            bucket_of,
            is_tied,
        }
    }

    /// For each bucket, an autodiff node at such a depth that a hook attached to it runs right
    /// after the backward pass of the bucket's layers. Anchors carry no gradient, so one set serves
    /// every step.
    ///
    /// Only speed depends on how Burn orders its nodes.
    pub fn anchors(&self, like: &burn::tensor::Device) -> Option<Vec<Tensor<1>>> {
        let mut anchor = Tensor::<1>::zeros([1], like);
        let mut anchors = Vec::new();
        for contents in self.contents.iter().rev() {
            anchors.push(anchor.clone());
            for _ in 0..contents.len() * DEPTH_PER_PARAMETER {
                anchor = graph::attach(&anchor, &anchor, anchor.clone().inner(), |_| None)?;
            }
        }
        anchors.reverse();
        Some(anchors)
    }
}
