//! The collectives on tensors, against Burn's own operations on one device.

use burn::tensor::kind::Basic;
use burn::tensor::{Bool, Device, Element, Float, Int, Tensor, TensorData, s};
use burn_ccl::Communicator;
use burn_ccl::ReduceOperation::{self, *};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::harness::{ALL_LINKS, Links, on_each};
use crate::reference::{Value, for_each_number, inputs, reduced};
use crate::with_burn::backend::{backend, device};

fn tensor<T: Value + Element, K: Basic>(values: &[T], shape: [usize; 3]) -> Tensor<3, K> {
    let data = TensorData::new(values.into(), shape);
    if T::dtype().is_bool() {
        Tensor::from_data(data, &device())
    } else {
        Tensor::from_data(data, (&device(), T::dtype()))
    }
}

#[track_caller]
pub fn assert_same<const D: usize, K: Basic>(found: Tensor<D, K>, expected: Tensor<D, K>) {
    assert_eq!(
        (found.dtype(), found.device(), found.dims()),
        (expected.dtype(), expected.device(), expected.dims())
    );
    if expected.shape().num_elements() > 0 {
        found.into_data().assert_eq(&expected.into_data(), true);
    }
}

/// The part of `rank`, where the first ranks get one more.
fn part<K: Basic>(whole: &Tensor<3, K>, dim: usize, rank: usize, size: usize) -> Tensor<3, K> {
    let start = |rank: usize| whole.dims()[dim] / size * rank + rank.min(whole.dims()[dim] % size);
    whole.clone().slice_dim(dim, start(rank)..start(rank + 1))
}

fn joined<K: Basic>(parts: impl IntoIterator<Item = Tensor<3, K>>, dim: usize) -> Tensor<3, K> {
    Tensor::cat(parts.into_iter().collect(), dim)
}

const SHAPE: [usize; 3] = [11, 2, 10];

fn reductions<T: Value + Element, K: Basic>(comm: &Communicator, rng: &mut SmallRng) {
    let (rank, size) = (comm.rank(), comm.size());
    for (index, op) in ReduceOperation::ALL.into_iter().enumerate() {
        let all = inputs::<T>(rng, size, SHAPE.iter().product());
        let (own, total) =
            (tensor::<T, K>(&all[rank], SHAPE), tensor::<T, K>(&reduced(&all, op), SHAPE));
        let (root, dim) = (index % size, index % 3);
        // Vulkan and Metal let a device divide floats with an error of 2.5 units in the last place.
        let is_rounded = op == Mean && T::dtype().is_float() && !size.is_power_of_two();
        if is_rounded && matches!(backend().as_str(), "vulkan" | "metal" | "wgpu") {
            let epsilon = T::dtype().finfo().unwrap().epsilon;
            let found = comm.all_reduce(own, op).unwrap().into_data();
            let close = |(a, b): (f64, f64)| (a - b).abs() <= 2.5 * epsilon * b.abs();
            assert!(found.iter().zip(total.into_data().iter()).all(close));
            continue;
        }
        assert_same(comm.all_reduce(own.clone(), op).unwrap(), total.clone());
        assert_same(
            comm.all_reduce(comm.shared_tensor(own.clone()).unwrap(), op).unwrap(),
            total.clone(),
        );
        assert_same(
            comm.reduce_scatter(own.clone(), op, dim).unwrap(),
            part(&total, dim, rank, size),
        );
        let on_root = comm.reduce(own.clone(), op, root).unwrap();
        assert_eq!(on_root.map(|found| assert_same(found, total.clone())).is_some(), rank == root);
        let pieces = (0..4).map(|index| part(&own, dim, index, 4)).collect();
        assert_same(joined(comm.all_reduce_many(pieces, op).unwrap(), dim), total);
        assert_same(own, tensor(&all[rank], SHAPE));
    }
}

fn movements<T: Value + Element, K: Basic>(comm: &Communicator, rng: &mut SmallRng) {
    let (rank, size) = (comm.rank(), comm.size());
    let all: Vec<_> = inputs::<T>(rng, size, SHAPE.iter().product())
        .iter()
        .map(|it| tensor::<T, K>(it, SHAPE))
        .collect();
    let own = || all[rank].clone();
    for (dim, length) in SHAPE.into_iter().enumerate() {
        let root = dim % size;
        let (whole, offer) = (&all[root], (rank == root).then(own));
        assert_same(comm.broadcast(own(), root).unwrap(), whole.clone());
        assert_same(comm.broadcast_from(root, offer.clone(), &device()).unwrap(), whole.clone());
        let share = comm.scatter(root, offer, dim, &device()).unwrap();
        assert_same(share.clone(), part(whole, dim, rank, size));
        assert_same(comm.all_gather(share.clone(), dim).unwrap(), whole.clone());
        let gathered = comm.gather(share.clone(), dim, root).unwrap();
        assert_eq!(gathered.map(|found| assert_same(found, whole.clone())).is_some(), rank == root);

        let from = (rank + size - 1) % size;
        assert_same(
            comm.send_receive(share.clone(), (rank + 1) % size, from).unwrap(),
            part(whole, dim, from, size),
        );
        for split in 0..3 {
            let expected = joined(all.iter().map(|input| part(input, split, rank, size)), dim);
            assert_same(comm.all_to_all(own(), split, dim).unwrap(), expected);
        }
        // From uneven parts along one dimension to uneven parts along the next.
        let next = (dim + 1) % 3;
        assert_same(comm.all_to_all(share, next, dim).unwrap(), part(whole, next, rank, size));

        // Each rank sends everything to the next one.
        let only =
            |peer| Vec::from_iter((0..size).map(|rank| if rank == peer { length } else { 0 }));
        let (received, lengths) = comm.all_to_all_v(own(), dim, &only((rank + 1) % size)).unwrap();
        assert_same(received, all[from].clone());
        assert_eq!(lengths, only(from));
    }
}

fn every_collective<T: Value + Element>(comm: &Communicator, rng: &mut SmallRng) {
    if !device().supports_dtype(T::dtype()) {
    } else if T::dtype().is_float() {
        reductions::<T, Float>(comm, rng);
        movements::<T, Float>(comm, rng);
    } else {
        reductions::<T, Int>(comm, rng);
        movements::<T, Int>(comm, rng);
    }
}

fn every_collective_and_type(links: Links, size: usize) {
    on_each(links, size, |comm| {
        let rng = &mut SmallRng::seed_from_u64(size as u64);
        for_each_number!(every_collective(&comm, rng));
        movements::<bool, Bool>(&comm, rng);
    });
}

#[test]
fn every_collective_and_type_along_every_dimension_in_pairs() {
    ALL_LINKS.into_iter().for_each(|links| every_collective_and_type(links, 2));
}

#[test]
fn every_collective_and_type_along_every_dimension_in_other_groups() {
    for links in ALL_LINKS {
        for size in [1, 3, 4, 5, 6, 7, 8, 9] {
            // A GPU compiles kernels for each size, and has one route for all links but the threads'.
            let is_worth_it = matches!((links, size), (Links::Threads, 1 | 9) | (Links::Mixed, 5));
            if is_worth_it || backend() == "cpu" {
                every_collective_and_type(links, size);
            }
        }
    }
}

#[test]
fn views_reduce_as_their_copies_and_leave_their_source_alone() {
    let base = |scale: usize| {
        Tensor::<1, Int>::arange(0..48, &device()).float().reshape([6, 8]) * scale as f32
    };
    let views: [fn(Tensor<2>) -> Tensor<2>; 7] = [
        |it| it,
        |it| it.transpose(),
        |it| it.slice(s![2..5, ..]),
        |it| it.slice(s![..3, ..]),
        |it| it.slice(s![1..;2, 3..7]),
        |it| it.flip([0, 1]),
        |it| it.slice(s![1..2, ..]).expand([5, 8]),
    ];
    for links in ALL_LINKS {
        on_each(links, 3, |comm| {
            for view in views {
                let held = base(comm.rank() + 1);
                assert_same(comm.all_reduce(view(held.clone()), Sum).unwrap(), view(base(6)));
                assert_same(comm.broadcast(view(held.clone()), 1).unwrap(), view(base(2)));
                assert_same(held.clone(), base(comm.rank() + 1));
                assert_same(comm.all_reduce(view(held), Sum).unwrap(), view(base(6)));
            }
        });
    }
}

#[test]
fn flex_tensors_stay_where_they_are() {
    let address = |tensor: &Tensor<1>| {
        tensor.clone().try_into_primitive::<burn::backend::Flex>().unwrap().bytes().as_ptr()
    };
    on_each(Links::SharedMemory, 2, |comm| {
        let ones = || Tensor::<1>::ones([100_000], &Device::flex());
        for tensor in [ones(), comm.shared_tensor(ones()).unwrap()] {
            let before = address(&tensor);
            let tensor = comm.all_reduce(tensor + 1.0, Sum).unwrap();
            assert_eq!(address(&tensor), before);
            assert_same(tensor, ones() * 4.0);
        }
    });
}

#[test]
fn autodiff_tensors_stay_on_their_device() {
    on_each(Links::Threads, 2, |comm| {
        let device = device().autodiff();
        let (floats, integers) =
            (Tensor::<1>::ones([3], &device), Tensor::<1, Int>::ones([3], &device));
        assert_same(comm.all_reduce(floats.clone().require_grad(), Sum).unwrap(), floats * 2.0);
        assert_same(comm.all_reduce(integers.clone(), Sum).unwrap(), integers * 2);
    });
}

#[test]
fn one_fused_call_takes_several_types() {
    on_each(Links::Tcp, 2, |comm| {
        let ones = |dtype| Tensor::<1>::ones([5], (&Device::flex(), dtype));
        let dtypes = [burn::tensor::DType::F16, burn::tensor::DType::F64, burn::tensor::DType::F16];
        let sums = comm.all_reduce_many(dtypes.map(ones).into(), Sum).unwrap();
        assert_eq!(sums.len(), 3);
        sums.into_iter().zip(dtypes).for_each(|(sum, dtype)| assert_same(sum, ones(dtype) * 2.0));
        assert!(comm.all_reduce_many(Vec::<Tensor<1>>::new(), Sum).unwrap().is_empty());
    });
}
