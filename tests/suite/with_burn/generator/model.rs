//! The programs' model. Its weights follow from a salt, so that every process can make them.

use burn::module::{Lora, Module, ModuleMapper, Param};
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{DType, Tensor, TensorData};

use super::program::{Clipping, Program};
use crate::with_burn::backend::{backend, device};
use crate::with_burn::models::{FEATURES, rows};

const WIDTH: usize = 6;

#[derive(Module, Debug)]
pub struct Model {
    pub input: Linear,
    first: Linear,
    second: Linear,
    /// Used for one sample in seven.
    rare: Linear,
    unused: Linear,
    /// Nothing else has three dimensions. Burn's fusion drops what it joins with an empty tensor.
    empty: Option<Param<Tensor<3>>>,
    half: Option<Param<Tensor<1>>>,
    /// Gives a GPU's bucket an odd length, and a share for every rank to reduce.
    wide: Option<Param<Tensor<1>>>,
    head: Linear,
}

impl Model {
    /// As `program` has it before its first change.
    pub fn new(program: &Program, salt: usize) -> Self {
        let device = device().autodiff();
        let zeros = |dtype| Param::from_tensor(Tensor::zeros([WIDTH], (&device, dtype)));
        let model = Self {
            input: linear(FEATURES, WIDTH),
            first: linear(WIDTH, WIDTH),
            second: linear(WIDTH, WIDTH),
            rare: linear(WIDTH, 1),
            unused: linear(WIDTH, 1),
            empty: (program.has_empty_parameter)
                .then(|| Param::from_tensor(Tensor::zeros([0, 2, 3], &device))),
            half: program.half_parameter.map(zeros),
            // It would dominate the norm of all gradients, and so hide the others.
            wide: (backend() != "cpu" && program.clipping != Clipping::WholeNorm)
                .then(|| Param::from_tensor(Tensor::zeros([70_001], &device))),
            head: linear(WIDTH, 1),
        };
        let mut model = model.map(&mut Fill::new(salt, ""));
        if program.is_tied {
            model.second.weight = model.first.weight.clone();
        }
        if program.has_frozen_layer {
            model.rare = model.rare.no_grad();
        }
        model
    }

    /// With the parameters that `program` adds before `step`.
    pub fn changed(mut self, program: &Program, step: usize, salt: usize) -> Self {
        if program.adapters_at == Some(step) {
            self = self.apply_lora(Lora::new(2, 2.0)).map(&mut Fill::new(salt + 10, "lora"));
        }
        if program.new_head_at == Some(step) {
            self.head = linear(WIDTH, 1).map(&mut Fill::new(salt + 20, ""));
        }
        self
    }

    /// The mean over `samples`, whose class rises with their number.
    pub fn loss(&self, samples: &[usize]) -> Tensor<1> {
        let device = self.input.weight.device();
        if samples.is_empty() {
            return Tensor::full([1], f32::NAN, &device);
        }
        let mut hidden = self.input.forward(rows(samples, &device));
        if let Some(half) = &self.half {
            hidden = hidden + half.val().cast(DType::F32).unsqueeze();
        }
        let hidden = keep_busy(self.first.forward(hidden.tanh()).tanh());
        let hidden = keep_busy(self.second.forward(hidden).tanh());
        let classes: Vec<_> = samples.iter().map(|&it| (it / 8 % 4) as f32 / 2.0 - 0.5).collect();
        let classes = Tensor::<1>::from_data(&classes[..], &device).unsqueeze_dim(1);
        let mut sum = (self.head.forward(hidden.clone()) - classes.clone()).square().sum();
        if let Some(wide) = &self.wide {
            sum = sum + (wide.val() - wide.val().detach()).sum() * classes.sum();
        }
        for at in (0..samples.len()).filter(|&at| samples[at].is_multiple_of(7)) {
            sum = sum + self.rare.forward(hidden.clone().narrow(0, at, 1)).square().sum();
        }
        let mean = sum / samples.len() as f32;
        self.empty.iter().fold(mean, |mean, empty| mean + empty.val().sum())
    }
}

fn linear(inputs: usize, outputs: usize) -> Linear {
    LinearConfig::new(inputs, outputs).init(&device().autodiff())
}

/// Adds nothing, by way of enough work in both passes that the host runs ahead of a GPU.
fn keep_busy(hidden: Tensor<2>) -> Tensor<2> {
    if backend() == "cpu" {
        return hidden;
    }
    let side = std::env::var("BUSY").map_or(3072, |side| side.parse().unwrap());
    let large = Tensor::<2>::full([side, side], 1e-3, &hidden.device());
    let large = large * hidden.clone().mean().unsqueeze();
    hidden + (large.clone().matmul(large).mean() * 0.0).unsqueeze()
}

/// Gives values to the parameters whose path has a part that is `within`.
struct Fill {
    salt: usize,
    within: &'static str,
    path: Vec<String>,
}

impl Fill {
    fn new(salt: usize, within: &'static str) -> Self {
        Self { salt: 1000 * salt, within, path: Vec::new() }
    }
}

impl ModuleMapper for Fill {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let length = param.shape().num_elements();
        if length == 0 || !self.path.iter().any(|part| part.contains(self.within)) {
            return param;
        }
        self.salt += length;
        // Small, so that a last bit of a half type is.
        let largest = if param.dtype() == DType::F32 { 0.4 } else { 0.05 };
        let values = (0..length).map(|at| largest * ((self.salt + at * at) as f32).sin());
        let data = TensorData::new(values.collect(), param.shape());
        param.map(|old| Tensor::from_data(data, (&old.device(), old.dtype())).require_grad())
    }
}
