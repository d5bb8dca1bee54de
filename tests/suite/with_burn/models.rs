//! Small models of each kind, their data, and one process's training as the reference.

use burn::data::dataloader::batcher::Batcher;
use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::{AdamConfig, ModuleOptimizer};
use burn::tensor::{Device, Tensor, TensorData};
use burn_ccl::train::Elementwise;

use crate::with_burn::backend::device;

pub const FEATURES: usize = 16;

pub trait Net: Module + Sync {
    fn new(device: &Device) -> Self;
    /// One loss for each row.
    fn losses(&self, rows: Tensor<2>) -> Tensor<2>;

    /// The mean loss of these samples, and their number.
    fn loss(&self, samples: &[usize]) -> (Tensor<1>, usize) {
        (self.losses(rows(samples, &device().autodiff())).mean(), samples.len())
    }
}

/// Values from 0 to 1 that depend on the sample alone.
pub fn rows(samples: &[usize], device: &Device) -> Tensor<2> {
    let row = |&sample: &usize| {
        (0..FEATURES).map(move |at| ((sample + 3) * (at + 7) * 37 % 101) as f32 / 101.0)
    };
    Tensor::from_data(
        TensorData::new(samples.iter().flat_map(row).collect(), [samples.len(), FEATURES]),
        device,
    )
}

#[derive(Module, Debug)]
pub struct Mlp {
    pub layers: Vec<Linear>,
}

impl Mlp {
    pub fn through(&self, layers: &[usize], rows: Tensor<2>) -> Tensor<2> {
        let output =
            layers.iter().fold(rows.clone(), |rows, &at| self.layers[at].forward(rows).tanh());
        (output - rows).square().mean_dim(1)
    }
}

impl Net for Mlp {
    fn new(device: &Device) -> Self {
        Self {
            layers: (0..4).map(|_| LinearConfig::new(FEATURES, FEATURES).init(device)).collect(),
        }
    }

    fn losses(&self, rows: Tensor<2>) -> Tensor<2> {
        self.through(&[0, 1, 2, 3], rows)
    }
}

#[derive(Module, Debug)]
pub struct Cnn {
    convolution: Conv2d,
    output: Linear,
}

impl Net for Cnn {
    fn new(device: &Device) -> Self {
        Self {
            convolution: Conv2dConfig::new([1, 3], [3, 3]).init(device),
            output: LinearConfig::new(12, FEATURES).init(device),
        }
    }

    fn losses(&self, rows: Tensor<2>) -> Tensor<2> {
        let maps = self.convolution.forward(rows.clone().reshape([-1, 1, 4, 4])).tanh();
        (self.output.forward(maps.flatten(1, 3)) - rows).square().mean_dim(1)
    }
}

/// Its embeddings are its output layer too.
#[derive(Module, Debug)]
pub struct Transformer {
    embedding: Embedding,
    encoder: TransformerEncoder,
}

impl Net for Transformer {
    fn new(device: &Device) -> Self {
        let encoder = TransformerEncoderConfig::new(8, 16, 2, 2).with_dropout(0.0).init(device);
        Self { embedding: EmbeddingConfig::new(10, 8).init(device), encoder }
    }

    fn losses(&self, rows: Tensor<2>) -> Tensor<2> {
        let hidden = self.encoder.forward(TransformerEncoderInput::new(
            self.embedding.forward((rows.clone() * 10.0).int()),
        ));
        let logits = hidden.matmul(self.embedding.weight.val().transpose().unsqueeze());
        (logits.tanh().mean_dim(2).squeeze_dim::<2>(2) - rows).square().mean_dim(1)
    }
}

/// With Adam's usual epsilon, rounding in a gradient near zero decides the sign of a whole step.
pub fn adam_config() -> AdamConfig {
    AdamConfig::new().with_epsilon(1e-3)
}

/// Any optimizer, with the claim that it is elementwise.
pub struct Given(pub ModuleOptimizer);

impl Elementwise for Given {
    fn optimizer(&self) -> ModuleOptimizer {
        self.0.clone()
    }
}

pub struct Unbatched;

impl Batcher<usize, Vec<usize>> for Unbatched {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
        items
    }
}

/// Every float of the model, in order.
pub fn weights(model: &impl Module) -> Vec<f32> {
    struct Weights(Vec<f32>);

    impl ModuleVisitor for Weights {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if param.shape().num_elements() > 0 {
                self.0.extend(param.val().into_data().iter::<f32>());
            }
        }
    }

    let mut weights = Weights(Vec::new());
    model.visit(&mut weights);
    weights.0
}

/// The ranks agree bit for bit, and with `expected` within `tolerance`.
#[track_caller]
pub fn assert_agree(ranks: &[Vec<f32>], expected: &[f32], tolerance: f32) {
    assert!(
        ranks.iter().all(|rank| *rank == ranks[0] && rank.len() == expected.len()),
        "the ranks differ"
    );
    let errors = ranks[0].iter().zip(expected).map(|(found, expected)| (found - expected).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap();
    assert!(worst <= tolerance, "off by {worst}");
}
