//! The real link under loom, which runs the interleavings of two threads and the values that the
//! memory model lets each load see.

mod end;
mod memory;

use std::assert_matches;

use loom::thread;

use self::end::End;
use crate::link::DEPTH;
use crate::link::Role::{Loan, Plain};
use crate::rank::Rank;

const FIRST: Rank = Rank(0);
const SECOND: Rank = Rank(1);

/// Lengths that travel in the cell, in a tile that is released in a batch, and in one that is not.
const TINY: u32 = 4;
const SMALL: u32 = 1 << 10;
const LARGE: u32 = 64 << 10;

/// One more than a ring holds.
const LAP: u32 = DEPTH as u32 + 1;
/// What an owner puts into a buffer that it has taken back.
const REUSED: u32 = 999;

/// Runs `test` with at most `preemptions` forced switches between its threads.
fn explore(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(test);
}

/// As [`explore`], once between threads and once between processes.
fn explore_both(preemptions: usize, test: fn(End, End)) {
    for is_between_processes in [false, true] {
        explore(preemptions, move || {
            let [first, second] = End::group(is_between_processes);
            test(first, second);
        });
    }
}

#[test]
fn cells_and_tiles_are_reused_only_once_released_in_a_batch_or_alone() {
    for bytes in [TINY, SMALL, LARGE] {
        explore(2, move || {
            let [mut sender, mut receiver] = End::group(false);
            let sender = thread::spawn(move || {
                (0..LAP).for_each(|value| sender.send(&[SECOND], Plain, bytes, value).unwrap());
            });
            (0..LAP).for_each(|value| assert_eq!(receiver.receive(FIRST, bytes).unwrap(), value));
            sender.join().unwrap();
        });
    }
}

#[test]
fn a_message_back_frees_the_tiles_that_its_sender_has_released_and_no_others() {
    explore(3, || {
        let [mut first, mut second] = End::group(false);
        let first = thread::spawn(move || {
            first.send(&[SECOND], Plain, SMALL, 1).unwrap();
            first.send(&[SECOND], Plain, SMALL, 2).unwrap();
            assert_eq!(first.receive(SECOND, TINY).unwrap(), 10);
            first.send(&[SECOND], Plain, SMALL, 3).unwrap();
        });
        assert_eq!(second.receive(FIRST, SMALL).unwrap(), 1);
        second.send(&[FIRST], Plain, TINY, 10).unwrap();
        assert_eq!(second.receive(FIRST, SMALL).unwrap(), 2);
        assert_eq!(second.receive(FIRST, SMALL).unwrap(), 3);
        first.join().unwrap();
    });
}

#[test]
fn a_tile_for_two_receivers_waits_for_both() {
    explore(3, || {
        let [mut sender, mut quick, mut slow] = End::group(false);
        let sender = thread::spawn(move || {
            sender.send(&[SECOND, Rank(2)], Plain, LARGE, 1).unwrap();
            sender.receive(SECOND, TINY).unwrap();
            sender.send(&[SECOND], Plain, LARGE, 2).unwrap();
        });
        assert_eq!(quick.receive(FIRST, LARGE).unwrap(), 1);
        quick.send(&[FIRST], Plain, TINY, 0).unwrap();
        assert_eq!(slow.receive(FIRST, LARGE).unwrap(), 1);
        assert_eq!(quick.receive(FIRST, LARGE).unwrap(), 2);
        sender.join().unwrap();
    });
}

#[test]
fn a_lent_tile_keeps_its_reply_until_that_is_taken() {
    explore(3, || {
        let [mut lender, mut borrower] = End::group(false);
        let lender = thread::spawn(move || {
            lender.send(&[SECOND], Loan, SMALL, 1).unwrap();
            // This message also says that the loan has been released.
            lender.receive(SECOND, TINY).unwrap();
            lender.send(&[SECOND], Loan, SMALL, 2).unwrap();
            assert_eq!(lender.reply(SECOND, SMALL).unwrap(), 10);
            assert_eq!(lender.reply(SECOND, SMALL).unwrap(), 20);
        });
        assert_eq!(borrower.answer(FIRST, SMALL, 10).unwrap(), 1);
        borrower.send(&[FIRST], Plain, TINY, 0).unwrap();
        assert_eq!(borrower.answer(FIRST, SMALL, 20).unwrap(), 2);
        lender.join().unwrap();
    });
}

#[test]
fn buffers_are_their_owners_again_once_the_call_has_settled() {
    explore_both(3, |mut lender, mut borrower| {
        let lender = thread::spawn(move || {
            lender.lend(SECOND, Loan, SMALL, 1, 0).unwrap();
            lender.lend(SECOND, Plain, LARGE, 2, 1).unwrap();
            lender.settle(SECOND).unwrap();
            assert_eq!(lender.model.read(lender.model.buffer(0)), 10);
            lender.model.write(lender.model.buffer(1), REUSED);
        });
        assert_eq!(borrower.answer(FIRST, SMALL, 10).unwrap(), 1);
        assert_eq!(borrower.receive(FIRST, LARGE).unwrap(), 2);
        lender.join().unwrap();
    });
}

#[test]
fn a_reader_of_withdrawn_memory_gets_what_was_lent_or_an_error() {
    explore_both(4, |mut lender, mut reader| {
        let lender = thread::spawn(move || {
            lender.lend(SECOND, Plain, LARGE, 1, 0).unwrap();
            lender.close();
            lender.model.write(lender.model.buffer(0), REUSED);
        });
        match reader.receive(FIRST, LARGE) {
            Ok(value) => assert_eq!(value, 1),
            Err(_) => reader.close(),
        }
        lender.join().unwrap();
    });
}

#[test]
fn no_reply_lands_in_withdrawn_memory() {
    explore_both(4, |mut lender, mut borrower| {
        let model = lender.model.clone();
        let lender = thread::spawn(move || {
            lender.lend(SECOND, Loan, LARGE, 1, 0).unwrap();
            lender.lend(SECOND, Loan, LARGE, 2, 1).unwrap();
            lender.close();
            (0..2).for_each(|buffer| lender.model.write(lender.model.buffer(buffer), REUSED));
        });
        let answered = (1..=2).try_for_each(|lent| {
            borrower.answer(FIRST, LARGE, 10).map(|value| assert_eq!(value, lent))
        });
        if answered.is_err() {
            borrower.close();
        }
        lender.join().unwrap();
        (0..2).for_each(|buffer| assert_eq!(model.read(model.buffer(buffer)), REUSED));
    });
}

/// A rank that both sends and receives closes the link that it sends on first.
#[test]
fn a_refused_borrower_is_not_waited_for() {
    explore(4, || {
        let [mut lender, mut reader] = End::group(false);
        let lender = thread::spawn(move || {
            lender.lend(SECOND, Plain, LARGE, 1, 0).unwrap();
            lender.close();
        });
        let outcome = reader.receive(FIRST, LARGE);
        lender.join().unwrap();
        assert_matches!(outcome, Ok(1) | Err(_));
    });
}
