//! Sends the outputs of a training step to the other ranks, so that metrics such as AUROC and F1
//! see the global batch. Only Burn's own output types can be read.

use std::any::Any;

use burn::tensor::kind::Basic;
use burn::tensor::{Device, Tensor, TensorData};
use burn::train::{ClassificationOutput, MultiLabelClassificationOutput, RegressionOutput};
use serde::{Deserialize, Serialize};

use crate::train::precision::{cast, widen};

/// One rank's output in host memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct HostOutput {
    loss: TensorData,
    output: TensorData,
    targets: TensorData,
}

/// Evaluates `$body` with `$Output` as each of the types.
macro_rules! for_each_type {
    ($Output:ident => $body:block) => {{
        {
            type $Output = ClassificationOutput;
            $body
        }
        {
            type $Output = MultiLabelClassificationOutput;
            $body
        }
        {
            type $Output = RegressionOutput;
            $body
        }
    }};
}

impl HostOutput {
    /// `None` for other types, and for more than `most_elements` of predictions.
    pub fn of(item: &dyn Any, most_elements: usize) -> Result<Option<Self>, String> {
        for_each_type!(Output => {
            if let Some(Output { loss, output, targets }) = item.downcast_ref()
                && output.shape().num_elements() <= most_elements
            {
                let (loss, output, targets) = (read(loss)?, read(output)?, read(targets)?);
                return Ok(Some(Self { loss, output, targets }));
            }
        });
        Ok(None)
    }
}

/// A number for each row of an output's targets, coarse enough that devices agree on it.
pub fn target_digests(item: &dyn Any) -> Option<Vec<u32>> {
    let mut targets = None;
    for_each_type!(Output => {
        targets = targets.or_else(|| read(&item.downcast_ref::<Output>()?.targets).ok());
    });
    let targets = targets?;
    let values: Vec<f64> = targets.iter().collect();
    let width = targets.shape()[1..].iter().product::<usize>().max(1);
    let digest = |row: &[f64]| {
        let sum: f64 = row.iter().zip(1..).map(|(value, place)| value * f64::from(place)).sum();
        (sum as f32).to_bits() >> 10
    };
    Some(values.chunks(width).map(digest).collect())
}

fn read<const D: usize, K: Basic>(tensor: &Tensor<D, K>) -> Result<TensorData, String> {
    tensor.clone().try_into_data().map_err(|error| error.to_string())
}

/// The output that one process has for all these batches together, each of which comes with its
/// weight. Those that differ in width stay apart.
pub fn join<O: 'static>(parts: &[(f64, HostOutput)], device: &Device) -> Vec<O> {
    let has_width_of = |a: &HostOutput, b: &HostOutput| {
        a.output.shape()[1..] == b.output.shape()[1..]
            && a.targets.shape()[1..] == b.targets.shape()[1..]
    };
    let join_alike = |parts: &[(f64, HostOutput)]| {
        let mut joined: Option<O> = None;
        for_each_type!(Output => {
            if let Some(slot) = (&mut joined as &mut dyn Any).downcast_mut::<Option<Output>>() {
                *slot = Some(Output {
                    loss: join_losses(parts, device),
                    output: stack(parts, |part| &part.output, device),
                    targets: stack(parts, |part| &part.targets, device),
                });
            }
        });
        joined
    };
    parts.chunk_by(|a, b| has_width_of(&a.1, &b.1)).filter_map(join_alike).collect()
}

/// A loss is either its batch's mean, or one for each sample.
fn join_losses(parts: &[(f64, HostOutput)], device: &Device) -> Tensor<1> {
    let losses: Tensor<1> = stack(parts, |part| &part.loss, device);
    if losses.dims() != [parts.len()] {
        return losses;
    }
    let total: f64 = parts.iter().map(|(weight, _)| weight).sum();
    // A batch of zero weight has a loss of NaN, which multiplying by zero would not remove.
    let counted: Vec<_> = parts.iter().filter(|(weight, _)| *weight > 0.0).cloned().collect();
    if counted.is_empty() {
        return losses.mean();
    }
    let shares: Vec<_> = counted.iter().map(|(weight, _)| weight / total).collect();
    let losses: Tensor<1> = stack(&counted, |part| &part.loss, device);
    let (dtype, losses) = (losses.dtype(), widen(losses));
    let shares = Tensor::<1>::from_data(&shares[..], (device, losses.dtype()));
    cast((losses * shares).sum(), dtype)
}

fn stack<const D: usize, K: Basic>(
    parts: &[(f64, HostOutput)],
    field: fn(&HostOutput) -> &TensorData,
    device: &Device,
) -> Tensor<D, K> {
    let fields = parts.iter().map(|(_, part)| field(part));
    Tensor::cat(fields.map(|it| Tensor::from_data(it.clone(), (device, it.dtype()))).collect(), 0)
}
