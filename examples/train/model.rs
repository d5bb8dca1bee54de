//! A classifier with one hidden layer. Nothing here knows of other ranks.

use std::hash::{DefaultHasher, Hasher};

use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Int, Tensor, activation::relu};

use crate::data::{CLASSES, Images, PIXELS};

#[derive(Module, Debug)]
pub struct Model {
    hidden: Linear,
    output: Linear,
}

impl Model {
    pub fn new(device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(PIXELS, 256).init(device),
            output: LinearConfig::new(256, CLASSES).init(device),
        }
    }

    fn forward(&self, images: Tensor<2>) -> Tensor<2> {
        self.output.forward(relu(self.hidden.forward(images)))
    }

    pub fn loss(&self, set: &Images, indices: &[usize], device: &Device) -> Tensor<1> {
        let (images, labels) = set.batch(indices, device);
        CrossEntropyLossConfig::new().init(device).forward(self.forward(images), labels)
    }

    pub fn count_right(&self, set: &Images, indices: &[usize], device: &Device) -> Tensor<1, Int> {
        let (images, labels) = set.batch(indices, &device.clone().inner());
        self.valid().forward(images).argmax(1).flatten(0, 1).equal(labels).int().sum()
    }

    /// A hash of every bit of the weights.
    pub fn fingerprint(&self) -> String {
        struct Fingerprint(DefaultHasher);
        impl ModuleVisitor for Fingerprint {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0.write(param.val().into_data().as_bytes());
            }
        }
        let mut fingerprint = Fingerprint(DefaultHasher::new());
        self.visit(&mut fingerprint);
        format!("{:016x}", fingerprint.0.finish())
    }
}
