//! Differentiable collectives, against the same function of all ranks' inputs on the CPU.

use burn::tensor::{Device, Tensor, Tolerance};
use burn_ccl::train::Differentiable;

use crate::harness::{Links, on_each};
use crate::with_burn::backend::device;
use crate::with_burn::models::rows;

const SIZE: usize = 3;

fn part(whole: Tensor<2>, dim: usize, rank: usize) -> Tensor<2> {
    let start = |rank: usize| whole.dims()[dim] / SIZE * rank + rank.min(whole.dims()[dim] % SIZE);
    whole.clone().slice_dim(dim, start(rank)..start(rank + 1))
}

fn sum(all: &[Tensor<2>]) -> Tensor<2> {
    all.iter().cloned().reduce(|a, b| a + b).unwrap()
}

#[test]
fn gradients_match_those_of_one_device() {
    type Split = fn(Differentiable, Tensor<2>) -> crate::harness::Result<Tensor<2>>;
    type Whole = fn(&[Tensor<2>], usize) -> Tensor<2>;
    // The rows of each rank's input, the call, and what a rank gets from it.
    let cases: [([usize; SIZE], Split, Whole); 5] = [
        ([4; 3], |comm, it| comm.all_reduce(it), |all, _| sum(all)),
        ([1, 5, 2], |comm, it| comm.all_gather(it, 0), |all, _| Tensor::cat(all.into(), 0)),
        ([4; 3], |comm, it| comm.reduce_scatter(it, 1), |all, rank| part(sum(all), 1, rank)),
        (
            [1, 5, 2],
            |comm, it| comm.all_to_all(it, 1, 0),
            |all, rank| part(Tensor::cat(all.into(), 0), 1, rank),
        ),
        (
            [4; 3],
            |comm, it| comm.all_to_all(it, 0, 0),
            |all, rank| Tensor::cat(all.iter().map(|it| part(it.clone(), 0, rank)).collect(), 0),
        ),
    ];
    let loss = |output: Tensor<2>, rank: usize| (output * (rank + 1) as f64).sin().sum();
    for (links, (lengths, split, whole)) in
        [Links::Threads, Links::Tcp].into_iter().flat_map(|links| cases.map(|case| (links, case)))
    {
        let input = |rank: usize, device: Device| {
            rows(&Vec::from_iter(10 * rank..10 * rank + lengths[rank]), &device.autodiff())
                .require_grad()
        };
        let found = on_each(links, SIZE, |comm| {
            let own = input(comm.rank(), device());
            let output = split(comm.differentiable(), own.clone().square()).unwrap();
            own.grad(&loss(output, comm.rank()).backward()).unwrap().into_data()
        });
        let inputs = Vec::from_iter((0..SIZE).map(|rank| input(rank, Device::flex())));
        let squares = Vec::from_iter(inputs.iter().map(|it| it.clone().square()));
        let gradients = (0..SIZE)
            .map(|rank| loss(whole(&squares, rank), rank))
            .reduce(|a, b| a + b)
            .unwrap()
            .backward();
        for (input, found) in inputs.iter().zip(found) {
            found.assert_approx_eq::<f32>(
                &input.grad(&gradients).unwrap().into_data(),
                Tolerance::absolute(1e-4),
            );
        }
    }
}

#[test]
fn a_replicated_tensor_gets_every_ranks_gradient() {
    on_each(Links::SharedMemory, SIZE, |comm| {
        let shared = Tensor::<1>::ones([2], &device().autodiff()).require_grad();
        let loss = (comm.differentiable().replicated(shared.clone()).unwrap()
            * (comm.rank() + 1) as f64)
            .sum();
        shared.grad(&loss.backward()).unwrap().into_data().assert_eq(&[6.0_f32; 2].into(), true);
    });
}
