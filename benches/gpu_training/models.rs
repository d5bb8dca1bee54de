//! The models that are timed. Each makes up its own batch.

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{
    BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear,
    LinearConfig, PaddingConfig2d,
};
use burn::tensor::activation::{log_softmax, relu, silu};
use burn::tensor::{Device, Distribution, Int, Tensor};

const VOCABULARY: usize = 32_003;
const WIDTH: usize = 1000;

#[derive(Module, Debug)]
pub struct Model {
    transformer: Option<TransformerEncoder>,
    convolutions: Vec<Convolution>,
    language: Option<Language>,
}

#[derive(Module, Debug)]
struct Convolution {
    filter: Conv2d,
    norm: BatchNorm,
}

/// A large embedding and head with odd sizes, around gated layers.
#[derive(Module, Debug)]
struct Language {
    embedding: Embedding,
    layers: Vec<(LayerNorm, Linear, Linear, Linear)>,
    head: Linear,
}

impl Model {
    pub fn new(name: &str, device: &Device) -> Self {
        let none = Self { transformer: None, convolutions: Vec::new(), language: None };
        let encoder = |width: usize, layers| {
            let config = TransformerEncoderConfig::new(width, 4 * width, width / 64, layers);
            Some(config.with_dropout(0.0).init(device))
        };
        match name {
            "transformer" => Self { transformer: encoder(768, 12), ..none },
            "small" => Self { transformer: encoder(256, 2), ..none },
            "cnn" => Self { convolutions: convolutions(device), ..none },
            "language" => Self { language: Some(Language::new(device)), ..none },
            _ => panic!("the models are transformer, small, cnn and language"),
        }
    }

    /// The loss of each of `samples` samples.
    pub fn losses(&self, samples: usize, device: &Device) -> Tensor<2> {
        if let Some(language) = &self.language {
            return language.losses(samples, device);
        }
        let errors: Tensor<2> = match &self.transformer {
            Some(encoder) => {
                let shape = [samples, 256, encoder.d_model];
                let input = Tensor::<3>::random(shape, Distribution::Default, device);
                (encoder.forward(TransformerEncoderInput::new(input.clone())) - input).flatten(1, 2)
            }
            None => {
                let images =
                    Tensor::random([4 * samples, 3, 64, 64], Distribution::Default, device);
                let layer = |maps, it: &Convolution| relu(it.norm.forward(it.filter.forward(maps)));
                self.convolutions.iter().fold(images, layer).reshape([samples as i32, -1])
            }
        };
        errors.square().mean_dim(1)
    }
}

/// The 17 convolutions of ResNet-18's main path.
fn convolutions(device: &Device) -> Vec<Convolution> {
    let widths: Vec<_> = [3, 64].into_iter().chain((0..16).map(|at| 64 << (at / 4))).collect();
    let layer = |&[from, to]: &[usize; 2]| Convolution {
        filter: Conv2dConfig::new([from, to], [3, 3])
            .with_stride([if to == 2 * from { 2 } else { 1 }; 2])
            .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
            .with_bias(false)
            .init(device),
        norm: BatchNormConfig::new(to).init(device),
    };
    widths.array_windows().map(layer).collect()
}

impl Language {
    fn new(device: &Device) -> Self {
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let layer = |_| {
            let norm = LayerNormConfig::new(WIDTH).init(device);
            (norm, linear(WIDTH, 2750), linear(WIDTH, 2750), linear(2750, WIDTH))
        };
        Self {
            embedding: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            layers: (0..6).map(layer).collect(),
            head: linear(WIDTH, VOCABULARY),
        }
    }

    fn losses(&self, samples: usize, device: &Device) -> Tensor<2> {
        let any_word = Distribution::Uniform(0.0, VOCABULARY as f64 - 1.0);
        let words = Tensor::<2, Int>::random([samples, 256], any_word, device);
        let mut hidden = self.embedding.forward(words.clone());
        for (norm, gate, up, down) in &self.layers {
            let normed = norm.forward(hidden.clone());
            hidden = hidden + down.forward(silu(gate.forward(normed.clone())) * up.forward(normed));
        }
        let scores = log_softmax(self.head.forward(hidden), 2);
        -scores.gather(2, words.unsqueeze_dim(2)).flatten::<2>(1, 2).mean_dim(1)
    }
}
