//! The values that are easy to get wrong.

use burn_ccl::ReduceOperation::{self, *};
use burn_ccl::{Communicator, Element};
use half::{bf16, f16};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{ALL_LINKS, Links, form, in_parallel, on_each};
use crate::slices::strategies;

fn everywhere<T: Send>(size: usize, body: impl Fn(Communicator) -> T + Sync) -> Vec<Vec<T>> {
    let groups =
        ALL_LINKS.into_iter().flat_map(|links| strategies().into_iter().map(move |it| (links, it)));
    groups.map(|(links, config)| in_parallel(form(links, size, config), &body)).collect()
}

/// Long enough for both the vector code and the scalar code after it.
fn all_reduced<T: Element>(comm: &Communicator, value: T, op: ReduceOperation) -> [T; 2] {
    let mut values = [value; 259];
    comm.all_reduce(&mut values, op).unwrap();
    [values[0], values[258]]
}

#[test]
fn floats_have_the_same_bits_on_every_rank_and_in_every_run() {
    let run = || {
        everywhere(7, |comm| {
            let mut rng = SmallRng::seed_from_u64(comm.rank() as u64);
            let mut bits = Vec::new();
            for length in [5, 20_011] {
                let mut values: Vec<f32> = (0..length)
                    .map(|_| rng.random_range(-1.0..1.0) * 10f32.powi(rng.random_range(-6..6)))
                    .collect();
                comm.all_reduce(&mut values, Sum).unwrap();
                bits.extend(values.into_iter().map(f32::to_bits));
            }
            bits
        })
    };
    let groups = run();
    assert!(groups.iter().all(|ranks| ranks.iter().all(|bits| *bits == ranks[0])));
    assert!(groups.iter().any(|ranks| ranks[0] != groups[0][0]), "the order must matter");
    assert!(groups == run());
}

#[test]
fn extremes_neither_overflow_nor_vanish() {
    everywhere(9, |comm| {
        for value in [f16::MAX, f16::MIN, f16::MIN_POSITIVE_SUBNORMAL] {
            assert_eq!(all_reduced(&comm, value, Mean), [value; 2]);
        }
        // Added one by one in bf16, the ones would all be rounded away.
        for large in 0..comm.size() {
            let value = bf16::from_f32(if comm.rank() == large { 256.0 } else { 1.0 });
            assert_eq!(all_reduced(&comm, value, Sum), [bf16::from_f32(264.0); 2]);
        }
        assert_eq!(all_reduced(&comm, u64::MAX, Mean), [u64::MAX; 2]);
        assert_eq!(all_reduced(&comm, i64::MIN, Mean), [i64::MIN; 2]);
        assert_eq!(
            all_reduced(&comm, u32::MAX - u32::from(comm.rank() == 3), Mean),
            [u32::MAX - 1; 2]
        );
        assert_eq!(
            all_reduced(&comm, i8::MIN + i8::from(comm.rank() == 3), Mean),
            [i8::MIN + 1; 2]
        );
    });
}

#[test]
fn a_nan_on_any_rank_wins_min_and_max() {
    everywhere(5, |comm| {
        for (source, op) in (0..comm.size()).flat_map(|source| [(source, Min), (source, Max)]) {
            let value = if comm.rank() == source { f32::NAN } else { comm.rank() as f32 };
            assert!(all_reduced(&comm, value, op).iter().all(|it| it.is_nan()));
            assert!(all_reduced(&comm, f64::from(value), op).iter().all(|it| it.is_nan()));
            assert!(all_reduced(&comm, f16::from_f32(value), op).iter().all(|it| it.is_nan()));
            assert!(all_reduced(&comm, bf16::from_f32(value), op).iter().all(|it| it.is_nan()));
        }
    });
}

#[test]
fn serde_values_of_any_length_and_kind() {
    let value = |rank: usize| serde_json::json!({ "rank": rank, "log": "é".repeat(rank * rank * 31), "none": null });
    for (links, size) in ALL_LINKS.into_iter().flat_map(|it| [(it, 5), (it, 11)]) {
        on_each(links, size, |comm| {
            let own = value(comm.rank());
            assert_eq!(comm.all_gather_value(&own).unwrap(), Vec::from_iter((0..size).map(value)));
            for root in 0..5 {
                assert_eq!(
                    comm.broadcast_value((root == comm.rank()).then_some(&own), root).unwrap(),
                    value(root)
                );
            }
        });
    }
}

#[test]
#[ignore = "needs 9 GiB of memory; CI runs it"]
fn more_than_4_gib_and_2_to_the_32_elements() {
    const PERIOD: usize = 251 * 1024;
    let pattern = |scale: usize| Vec::from_iter((0..PERIOD).map(|at| (at % 251 * scale) as u8));
    for links in [Links::Threads, Links::SharedMemory, Links::Tcp] {
        on_each(links, 2, |comm| {
            let mut values = pattern(comm.rank() + 1).repeat((1 << 32) / PERIOD + 2);
            comm.all_reduce(&mut values, Sum).unwrap();
            comm.broadcast(&mut values, 1).unwrap();
            let expected = pattern(3);
            assert!(values.chunks(PERIOD).all(|chunk| chunk == expected));
        });
    }
}
