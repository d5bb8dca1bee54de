//! Which gradients travel together, and in which order.

use std::collections::HashMap;

use burn::tensor::{DType, Tensor};

use super::graph;
use super::parameters::Parameter;
use crate::signature::digest;
use crate::tensor::bucket::DeviceBucket;

/// The largest buffer that every GPU runtime can bind. Only a single tensor, or the user's choice,
/// makes a bucket larger.
pub const LARGEST_BUCKET: usize = 128 << 20;

/// An assumed upper bound on a model's autodiff nodes per parameter. If it is too low, buckets are
/// sent late. Each node costs the backward pass some 30 ns.
const DEPTH_PER_PARAMETER: usize = 24;

pub struct Buckets {
    pub parameters: Vec<Parameter>,
    /// The positions of the parameters in each bucket. The last layers come first, as they do in
    /// the backward pass. A bucket has one type.
    pub contents: Vec<Vec<usize>>,
    /// The bucket of each position. Frozen parameters have none, nor have repeats of a tied one.
    pub bucket_of: Vec<Option<usize>>,
    /// For each position, whether another has the same id. Only Burn knows how their gradients
    /// combine.
    pub is_tied: Vec<bool>,
    /// Whether this rank packs its gradients into [`DeviceBucket`]s.
    pub are_on_device: bool,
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

        let contents = fill(&parameters, order, bucket_bytes);
        let mut bucket_of = vec![None; parameters.len()];
        for (bucket, positions) in contents.iter().enumerate() {
            positions.iter().for_each(|&at| bucket_of[at] = Some(bucket));
        }
        let facts = bucket_of.iter().zip(&parameters).flat_map(|(bucket, it)| {
            [bucket.map_or(0, |bucket| bucket + 1), it.dtype.size()]
                .into_iter()
                .chain(it.shape.iter().copied())
        });
        let is_with_first = |it: &Parameter| it.device == parameters[0].device;
        let fits_device_bucket = |it: &Parameter| DeviceBucket::can_hold(&it.device, it.dtype);
        Self {
            are_on_device: parameters.iter().all(|it| is_with_first(it) && fits_device_bucket(it)),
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

/// Deals the positions in `order` into buckets, which come in the order of their last positions.
fn fill(parameters: &[Parameter], order: Vec<usize>, bucket_bytes: usize) -> Vec<Vec<usize>> {
    struct Bucket {
        dtype: DType,
        bytes: usize,
        positions: Vec<usize>,
    }

    let mut buckets: Vec<Bucket> = Vec::new();
    for at in order {
        let dtype = parameters[at].dtype;
        let bytes = parameters[at].length() * dtype.size();
        let has_room = |bucket: &Bucket| {
            bucket.bytes < bucket_bytes && bucket.bytes + bytes <= bucket_bytes.max(LARGEST_BUCKET)
        };
        let mut bucket = match buckets.iter().rposition(|bucket| bucket.dtype == dtype) {
            Some(last) if has_room(&buckets[last]) => buckets.remove(last),
            _ => Bucket { dtype, bytes: 0, positions: Vec::new() },
        };
        bucket.bytes += bytes;
        bucket.positions.push(at);
        buckets.push(bucket);
    }
    buckets.into_iter().map(|bucket| bucket.positions).collect()
}
