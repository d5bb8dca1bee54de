//! Untyped memory, beside ranks that pass slices.

use burn_ccl::ReduceOperation::{Mean, Sum};
use burn_ccl::{Communicator, Counts, DataType, Element, Untyped};
use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use half::{bf16, f16};

use crate::harness::{ALL_LINKS, Links, Result, assert_mentions, on_each};

/// Passes copies of `input` and `output` that start at an odd address, and returns the output.
fn misaligned<T: Element + Pod>(
    input: Option<&[T]>,
    output: &[T],
    call: impl FnOnce(Untyped) -> Result<()>,
) -> Vec<T> {
    let shifted = |values: &[T]| [&[0], cast_slice::<T, u8>(values)].concat();
    let (input, mut output) = (input.map(shifted), shifted(output));
    let memory = match &input {
        Some(input) => Untyped::new(DataType::of::<T>(), &input[1..], &mut output[1..]),
        None => Untyped::in_place(DataType::of::<T>(), &mut output[1..]),
    };
    call(memory).unwrap();
    pod_collect_to_vec(&output[1..])
}

/// Rank 1 passes slices, and the others untyped memory.
fn mean_is_right<T: Element + Pod + PartialEq>(comm: &Communicator, from: fn(u8) -> T) {
    for length in [0, 1, 70_001] {
        let ramp = |start: usize| (0..length).map(move |at| from((start + at % 50) as u8));
        let mut values: Vec<T> = ramp(10 * comm.rank()).collect();
        match comm.rank() {
            1 => comm.all_reduce(&mut values, Mean).unwrap(),
            _ => values = misaligned(None, &values, |memory| comm.all_reduce(memory, Mean)),
        }
        assert!(values.into_iter().eq(ramp(10)), "{} x {length}", DataType::of::<T>());
    }
}

#[test]
fn every_type_reduces_at_any_alignment() {
    for links in ALL_LINKS {
        on_each(links, 3, |comm| {
            macro_rules! each {
                ($($type:ty),*) => { $(mean_is_right(&comm, |value| value as $type);)* };
            }
            each!(f64, f32, i64, i32, i16, i8, u64, u32, u16);
            mean_is_right(&comm, std::convert::identity::<u8>);
            mean_is_right(&comm, f16::from);
            mean_is_right(&comm, bf16::from);
        });
    }
}

#[test]
fn counts_are_in_elements_in_every_call() {
    for links in ALL_LINKS {
        on_each(links, 2, |comm| {
            let (rank, counts) = (comm.rank(), Counts::PerRank(&[1, 2]));
            let whole = [1, 2, 3].map(|value| value * (rank as i32 + 1));
            let own = &whole[..rank + 1];
            let call = |input: &[i32], length, call: &dyn Fn(Untyped) -> Result<()>| {
                misaligned(Some(input), &vec![0; length], call)
            };
            let on_rank = |results: [&'static [i32]; 2]| results[rank];

            assert_eq!(call(&whole, 3, &|it| comm.broadcast(it, 1)), [2, 4, 6]);
            let reduced = call(&whole, 3, &|it| comm.reduce(it, Sum, 1));
            assert_eq!(reduced, on_rank([&[0; 3], &[3, 6, 9]]));
            assert_eq!(call(own, 3, &|it| comm.all_gather_slice(it, counts)), [1, 2, 4]);
            let gathered = call(own, 3 * rank, &|it| comm.gather_slice(it, 1, counts));
            assert_eq!(gathered, on_rank([&[], &[1, 2, 4]]));
            let scattered = call(&whole, rank + 1, &|it| comm.scatter_slice(it, 0, counts));
            assert_eq!(scattered, on_rank([&[1], &[2, 3]]));
            let sums = call(&whole, rank + 1, &|it| comm.reduce_scatter_slice(it, Sum, counts));
            assert_eq!(sums, on_rank([&[3], &[6, 9]]));
            let swapped = call(&whole[..2], 2, &|it| comm.all_to_all_slice(it));
            assert_eq!(swapped, on_rank([&[1, 2], &[2, 4]]));
            let ragged = |it: Untyped| comm.all_to_all_v_untyped(it, &[1, 2], &[rank + 1; 2]);
            assert_eq!(call(&whole, 2 * (rank + 1), &ragged), on_rank([&[1, 2], &[2, 3, 4, 6]]));
        });
    }
}

#[test]
fn messages_meet_typed_ones() {
    on_each(Links::Tcp, 2, |comm| {
        if comm.rank() == 0 {
            let send = |it: Untyped| comm.send_receive_untyped(it, Some(1), None);
            let receive = |it: Untyped| comm.send_receive_untyped(it, None, Some(1));
            let both = |it: Untyped| comm.send_receive_untyped(it, Some(1), Some(1));
            assert_eq!(misaligned(None, &[7_u16, 8], send), [7, 8]);
            assert_eq!(misaligned(None, &[0_u16; 2], receive), [7, 8]);
            assert_eq!(misaligned(Some(&[9_u16, 10]), &[0], both), [11]);
        } else {
            let mut values = [0_u16; 2];
            comm.receive_slice(&mut values, 0).unwrap();
            comm.send_slice(&values, 0).unwrap();
            comm.send_receive_slice(&[11_u16], 0, &mut values, 0).unwrap();
            assert_eq!(values, [9, 10]);
        }
    });
}

#[test]
fn large_sends_in_the_background_do_not_hold_up_receives() {
    const BYTES: usize = 32 << 20;
    for links in ALL_LINKS {
        on_each(links, 2, |comm| {
            let peer = 1 - comm.rank();
            let send = comm.start_send_untyped(DataType::F32, vec![comm.rank() as u8; BYTES], peer);
            let receive = comm.start_receive_untyped(DataType::F32, vec![9; BYTES], peer);
            assert!(receive.wait().unwrap() == vec![peer as u8; BYTES]);
            assert_eq!(send.wait().unwrap().len(), BYTES);
        });
    }
}

#[test]
fn mistakes_are_errors_for_all() {
    type Mistake = fn(&Communicator, &mut [u8]) -> Result<()>;
    fn floats(bytes: &mut [u8]) -> Untyped<'_> {
        Untyped::in_place(DataType::F32, bytes)
    }
    let cases: [(Mistake, &str); 5] = [
        (|comm, bytes| comm.all_reduce(floats(&mut bytes[..7]), Sum), "7 bytes"),
        (|comm, bytes| comm.all_reduce(Untyped::in_place(DataType::I32, bytes), Sum), "i32"),
        (|comm, bytes| comm.all_reduce(Untyped::in_place(DataType::Bool, bytes), Sum), "bool"),
        (|comm, bytes| comm.all_to_all_v_untyped(floats(bytes), &[1, 1], &[1, 1]), "an output"),
        (|comm, bytes| comm.send_receive_untyped(floats(bytes), Some(0), Some(0)), "in place"),
    ];
    for (mistake, word) in cases {
        let outcomes = on_each(Links::SharedMemory, 2, |comm| match comm.rank() {
            0 => comm.all_reduce(&mut [1.0_f32; 2], Sum),
            _ => mistake(&comm, &mut [0; 8]),
        });
        outcomes.iter().for_each(|outcome| assert_mentions(outcome, &["rank 1", word]));
    }
}
