//! Ranks that disagree about tensors, or pass nonsense, all get an error.

use burn::tensor::{Bool, Int, Tensor};
use burn_ccl::ReduceOperation::{Max, Sum};

use crate::mistakes::{Mistake, check_on_every_link, check_on_every_link_and_strategy, pick};
use crate::with_burn::backend::device;

fn ones(shape: [usize; 2]) -> Tensor<2> {
    Tensor::ones(shape, &device())
}

const DISAGREEMENTS: &[Mistake] = &[(
    |comm, odd| comm.all_reduce(ones(pick(odd, [2, 3], [3, 2])), Sum).map(drop),
    &["[2, 3]", "[3, 2]"],
)];

const OTHER_DISAGREEMENTS: &[Mistake] = &[
    (|comm, odd| comm.all_gather(ones([2, pick(odd, 4, 3)]), 0).map(drop), &["[2, 3]", "[2, 4]"]),
    (
        |comm, odd| comm.all_gather(ones([2, 2]), pick(odd, 1, 0)).map(drop),
        &["dimension 0", "dimension 1"],
    ),
    (
        |comm, odd| comm.reduce_scatter(ones([6, pick(odd, 4, 3)]), Sum, 0).map(drop),
        &["[6, 3]", "[6, 4]"],
    ),
    (
        |comm, odd| comm.all_to_all(ones([pick(odd, 5, 6), 2]), 0, 1).map(drop),
        &["[5, 2]", "[6, 2]"],
    ),
    (|comm, odd| comm.gather(ones([1, 1]), 0, pick(odd, 1, 0)).map(drop), &["root 0", "root 1"]),
    (
        |comm, odd| {
            comm.all_reduce_many(vec![ones([1, pick(odd, 1, 2)]), ones([1, pick(odd, 2, 1)])], Sum)
                .map(drop)
        },
        &["parts"],
    ),
];

const NONSENSE: &[Mistake] = &[
    (|comm, odd| comm.all_gather(ones([1, 1]), pick(odd, 2, 0)).map(drop), &["dimension 2"]),
    (
        |comm, odd| {
            if odd {
                comm.all_reduce(Tensor::<1, Bool>::empty([1], &device()), Max).map(drop)
            } else {
                Ok(())
            }
        },
        &["bool"],
    ),
    (
        |comm, odd| {
            if odd {
                comm.broadcast_from::<2, Int>(0, None, &device()).map(drop)
            } else {
                comm.broadcast_from(0, Some(ones([1, 1])), &device()).map(drop)
            }
        },
        &["Int", "f32 [1, 1]"],
    ),
];

#[test]
fn disagreements_name_both_values_on_every_link_and_strategy() {
    check_on_every_link_and_strategy(DISAGREEMENTS);
}

#[test]
fn every_other_call_is_checked_too() {
    check_on_every_link(OTHER_DISAGREEMENTS);
    check_on_every_link(NONSENSE);
}
