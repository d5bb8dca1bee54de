//! One feed-forward layer split over the ranks: each holds some of the hidden units, and an
//! all-reduce adds up what they contribute.
//!
//! ```sh
//! burn-ccl run -n 4 -- tensor_parallel
//! ```

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::{Device, Distribution, Tensor, activation::gelu};
use burn_ccl::{CollectiveError, Communicator};

const WIDTH: usize = 16;
const HIDDEN: usize = 256;

#[derive(Module, Debug)]
struct SplitLayer {
    up: Linear,
    down: Linear,
}

impl SplitLayer {
    fn new(ranks: usize, device: &Device) -> Self {
        let share = HIDDEN.div_ceil(ranks);
        Self {
            up: LinearConfig::new(WIDTH, share).init(device),
            down: LinearConfig::new(share, WIDTH).with_bias(false).init(device),
        }
    }

    /// Every rank passes the same input, and gets the same output.
    fn forward(&self, comm: &Communicator, input: Tensor<2>) -> Result<Tensor<2>, CollectiveError> {
        comm.differentiable().all_reduce(self.down.forward(gelu(self.up.forward(input))))
    }
}

fn main() -> Result<(), CollectiveError> {
    let comm = Communicator::from_env()?;
    let device = comm.device("cpu")?.autodiff();
    let (mut layer, mut optimizer) =
        (SplitLayer::new(comm.size(), &device), AdamConfig::new().init());
    for step in 0..=500 {
        let input =
            comm.broadcast(Tensor::random([64, WIDTH], Distribution::Default, &device), 0)?;
        let loss = (layer.forward(&comm, input.clone())? - input.sin()).square().mean();
        if comm.rank() == 0 && step % 100 == 0 {
            println!("step {step}: loss {:.5}", loss.clone().into_scalar::<f32>());
        }
        // Gradients are those of the sum of the ranks' losses, and here all have the same one.
        let gradients = GradientsParams::from_grads((loss / comm.size() as f64).backward(), &layer);
        layer = optimizer.step(3e-3, layer, gradients);
    }
    Ok(())
}
