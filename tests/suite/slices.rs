//! Every collective on slices, against the reference: a table over link, strategy, group size,
//! type and operator, with seeded lengths, roots and values.

use burn_ccl::{
    AllReduceStrategy as A, BlockStrategy, BroadcastStrategy as B, CollectiveConfig, Communicator,
    Counts, ReduceOperation, ReduceStrategy as R,
};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::harness::{ALL_LINKS, Links, config, form, in_parallel};
use crate::observing::connections_used;
use crate::reference::{Value, block, for_each_number, inputs, reduced};

/// Between them, these have every strategy of every collective.
pub fn strategies() -> Vec<CollectiveConfig> {
    let flat = [
        (A::Auto, R::Auto, B::Auto, BlockStrategy::Auto),
        (A::Centralized, R::Centralized, B::Centralized, BlockStrategy::Direct),
        (A::Tree(2), R::Tree(2), B::Tree(2), BlockStrategy::Ring),
        (A::Ring, R::Tree(1), B::Tree(1), BlockStrategy::Ring),
        (A::HalvingDoubling, R::Tree(3), B::Tree(3), BlockStrategy::Auto),
        (A::OneShot, R::Auto, B::Auto, BlockStrategy::Direct),
        (A::TwoShot, R::TwoShot, B::Auto, BlockStrategy::Auto),
    ];
    let flat = flat.map(|(all_reduce, reduce, broadcast, blocks)| {
        let config = config().with_all_reduce_strategy(all_reduce).with_reduce_strategy(reduce);
        config.with_broadcast_strategy(broadcast).with_block_strategy(blocks)
    });
    let levels = [(A::Ring, A::TwoShot), (A::Tree(2), A::Ring), (A::TwoShot, A::HalvingDoubling)]
        .map(|(local, global)| {
            config()
                .with_all_reduce_strategy(A::Hierarchical)
                .with_local_all_reduce_strategy(local)
                .with_global_all_reduce_strategy(global)
                .with_reduce_strategy(R::Hierarchical)
                .with_local_reduce_strategy(R::Tree(2))
                .with_global_reduce_strategy(R::Tree(1))
                .with_broadcast_strategy(B::Hierarchical)
                .with_local_broadcast_strategy(B::Tree(2))
                .with_global_broadcast_strategy(B::Tree(1))
        });
    [&flat[..], &levels].concat()
}

/// One rank's view of a trial. All ranks draw the same numbers.
struct Trial<'a> {
    comm: &'a Communicator,
    rng: SmallRng,
    /// Sizes in bytes. A length is one of these, give or take an element.
    sizes: &'a [usize],
    /// Whether this rank's buffers are in shared memory.
    shared: bool,
}

impl Trial<'_> {
    fn length<T>(&mut self) -> usize {
        (self.sizes.choose(&mut self.rng).unwrap() / size_of::<T>() + self.rng.random_range(0..3))
            .saturating_sub(1)
    }

    fn root(&mut self) -> usize {
        self.rng.random_range(0..self.comm.size())
    }

    fn counts<T>(&mut self) -> Vec<usize> {
        match (self.rng.random_bool(0.5), self.length::<T>()) {
            (true, length) => vec![length; self.comm.size()],
            (false, _) => (0..self.comm.size()).map(|_| self.length::<T>()).collect(),
        }
    }

    /// A copy of `values` that starts one element into its allocation.
    fn place<T: Value>(&self, values: &[T]) -> Box<dyn std::ops::DerefMut<Target = [T]>> {
        let padded = [&[T::zeroed()], values].concat();
        if !self.shared {
            return Box::new(padded);
        }
        let mut slice = self.comm.shared_slice(padded.len()).unwrap();
        slice.copy_from_slice(&padded);
        Box::new(slice)
    }

    /// Calls in place or out of place, and checks the output and that the input is left alone.
    /// In place, the shorter of the two lies `offset` into the longer.
    #[track_caller]
    fn check<T: Value>(
        &mut self,
        input: &[T],
        expected: &[T],
        offset: usize,
        call: impl Fn(Option<&[T]>, &mut [T]),
    ) {
        let mut output = vec![T::zeroed(); expected.len()];
        if self.rng.random_bool(0.5) {
            let (placed, mut output) = (self.place(input), self.place(&output));
            call(Some(&placed[1..]), &mut output[1..]);
            return assert!(output[1..] == *expected && placed[1..] == *input, "out of place");
        }
        let mut whole = expected.to_vec();
        if input.len() < expected.len() {
            output[offset..][..input.len()].copy_from_slice(input);
        } else {
            (output, whole) = (input.to_vec(), input.to_vec());
            whole[if expected.len() < input.len() { offset } else { 0 }..][..expected.len()]
                .copy_from_slice(expected);
        }
        let mut buffer = self.place(&output);
        call(None, &mut buffer[1..]);
        assert!(buffer[1..] == whole, "in place");
    }
}

/// Passes slices in whichever form `Trial::check` has chosen.
macro_rules! call {
    ($comm:ident.$method:ident($($argument:expr),*)) => {
        |input, output| match input {
            Some(input) => $comm.$method((input, output) $(, $argument)*).unwrap(),
            None => $comm.$method(output $(, $argument)*).unwrap(),
        }
    };
}

fn as_counts(counts: &[usize]) -> Counts<'_> {
    if counts.iter().all(|&count| count == counts[0]) {
        Counts::Even
    } else {
        Counts::PerRank(counts)
    }
}

fn reductions<T: Value>(trial: &mut Trial, ops: &[ReduceOperation]) {
    let (comm, rank, size) = (trial.comm, trial.comm.rank(), trial.comm.size());
    for &op in ops {
        let (length, root) = (trial.length::<T>(), trial.root());
        let all = inputs::<T>(&mut trial.rng, size, length);
        let total = reduced(&all, op);
        trial.check(&all[rank], &total, 0, call!(comm.all_reduce(op)));
        trial.check(
            &all[rank],
            if rank == root { &total } else { &[] },
            0,
            call!(comm.reduce(op, root)),
        );

        let mut pieces: Vec<_> = all[rank].chunks(length / 5 + 1).map(Vec::from).collect();
        pieces.insert(pieces.len() / 2, Vec::new());
        comm.all_reduce_many_slices(&mut pieces, op).unwrap();
        assert!(pieces.concat() == total, "fused");

        let counts = trial.counts::<T>();
        let all = inputs::<T>(&mut trial.rng, size, counts.iter().sum());
        let (total, offset) = (reduced(&all, op), counts[..rank].iter().sum());
        trial.check(
            &all[rank],
            block(&total, &counts, rank),
            offset,
            call!(comm.reduce_scatter_slice(op, as_counts(&counts))),
        );
    }
}

fn movements<T: Value>(trial: &mut Trial) {
    let (comm, rank, size) = (trial.comm, trial.comm.rank(), trial.comm.size());
    let (length, root) = (trial.length::<T>(), trial.root());
    let all = inputs::<T>(&mut trial.rng, size, length);
    trial.check(&all[rank], &all[root], 0, call!(comm.broadcast(root)));

    let (to, from) = ((rank + root) % size, (rank + size - root) % size);
    let (sent, mut received) = (trial.place(&all[rank]), trial.place(&all[rank]));
    comm.send_receive_slice(&sent[1..], to, &mut received[1..], from).unwrap();
    assert!(received[1..] == all[from]);

    let lengths = trial.counts::<T>();
    let (counts, offset) = (as_counts(&lengths), lengths[..rank].iter().sum());
    let whole = inputs::<T>(&mut trial.rng, 1, lengths.iter().sum()).remove(0);
    let (own, on_root) =
        (block(&whole, &lengths, rank), if rank == root { &whole[..] } else { &[] });
    let root_offset = if rank == root { offset } else { 0 };
    trial.check(own, &whole, offset, call!(comm.all_gather_slice(counts)));
    trial.check(own, on_root, root_offset, call!(comm.gather_slice(root, counts)));
    trial.check(on_root, own, root_offset, call!(comm.scatter_slice(root, counts)));

    let all = inputs::<T>(&mut trial.rng, size, size * length);
    let expected: Vec<_> =
        all.iter().flat_map(|input| &input[rank * length..][..length]).copied().collect();
    trial.check(&all[rank], &expected, 0, call!(comm.all_to_all_slice()));

    let matrix: Vec<_> = (0..size).map(|_| trial.counts::<T>()).collect();
    let all: Vec<_> = matrix
        .iter()
        .map(|row| inputs::<T>(&mut trial.rng, 1, row.iter().sum()).remove(0))
        .collect();
    let expected: Vec<_> =
        (0..size).flat_map(|peer| block(&all[peer], &matrix[peer], rank)).copied().collect();
    let (column, mut output) =
        (Vec::from_iter(matrix.iter().map(|row| row[rank])), vec![T::zeroed(); expected.len()]);
    comm.all_to_all_v_slice(&all[rank], &matrix[rank], &mut output, &column).unwrap();
    assert!(output == expected);
}

fn every_case(
    links: Links,
    sizes: impl IntoIterator<Item = usize>,
    lengths: &[usize],
    body: impl Fn(&mut Trial) + Sync,
) {
    for size in sizes {
        for (index, config) in strategies().into_iter().enumerate() {
            let seed = (size * 100 + index) as u64;
            println!("{links:?}, {size} ranks, strategies {index}, seed {seed}");
            in_parallel(form(links, size, config), |comm| {
                let shared = (comm.rank() + index) % 3 == 0 || index == 6;
                body(&mut Trial {
                    comm: &comm,
                    rng: SmallRng::seed_from_u64(seed),
                    sizes: lengths,
                    shared,
                });
            });
        }
    }
}

#[test]
fn every_type_and_operator_on_1_to_9_ranks() {
    for links in ALL_LINKS {
        every_case(links, 1..=9, &[0, 8, 56, 204, 1009], |trial| {
            for_each_number!(reductions(trial, &ReduceOperation::ALL));
            for_each_number!(movements(trial));
            movements::<bool>(trial);
        });
    }
}

#[test]
fn lengths_on_either_side_of_a_tile_or_a_round() {
    for links in ALL_LINKS {
        let sizes = if links == Links::Mixed { [5, 8] } else { [2, 3] };
        let edges = [16, 128, 256, 512, 768, 1024, 2048].map(|kib| kib << 10);
        every_case(links, sizes, &edges[..if links == Links::Mixed { 4 } else { 7 }], |trial| {
            reductions::<f64>(trial, &[ReduceOperation::Mean]);
            reductions::<i64>(trial, &[ReduceOperation::Sum]);
            movements::<u64>(trial);
        });
    }
}

#[test]
fn large_calls_are_dealt_out_over_several_connections() {
    for (links, size) in [(Links::Tcp, 3), (Links::Mixed, 6)] {
        for (seed, config) in (0..).zip(strategies()) {
            let folder = tempfile::tempdir().unwrap();
            let config = config.with_connections(3).with_trace(folder.path());
            in_parallel(form(links, size, config), |comm| {
                let rng = SmallRng::seed_from_u64(seed);
                let trial = &mut Trial {
                    comm: &comm,
                    rng,
                    sizes: &[100, 512 << 10, 900_000],
                    shared: false,
                };
                reductions::<i64>(trial, &[ReduceOperation::Sum]);
                movements::<u64>(trial);
                // The trial's lengths are random, and may all be too short to be dealt out.
                comm.all_reduce(&mut vec![0_u8; 4 << 20], ReduceOperation::Sum).unwrap();
            });
            for rank in 0..size {
                assert_eq!(connections_used(folder.path(), rank), 3, "{links:?}, seed {seed}");
            }
        }
    }
}
