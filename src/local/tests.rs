//! The link on real memory, one call at a time.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;

use super::*;
use crate::link::{DEPTH, Envelope, Link, Outgoing, Queue, Role, ZeroCopy};
use crate::rank::Rank;

type End = LocalLink<Segment>;

/// Lent ranges of this length begin and end within a page.
const BYTES: usize = 20_000;

fn end(segment: &Arc<Segment>, rank: u32) -> End {
    LocalLink::new(segment.clone(), Rank(rank), Queue::Collectives(0), None)
}

fn envelope(bytes: usize) -> Envelope {
    Envelope { bytes: bytes as u32, ..Envelope::zeroed() }
}

fn has_arrived(link: &mut End, from: u32, bytes: usize) -> bool {
    // SAFETY: there is no landing.
    unsafe { link.arrived(Rank(from), Role::Plain, &envelope(bytes), None) }.unwrap()
}

#[test]
fn a_message_that_is_read_late_frees_no_cell() {
    let segment = Arc::new(Segment::private(Rank::all(2).collect(), BYTES, 1).unwrap());
    let (mut first, mut second) = (end(&segment, 0), end(&segment, 1));
    let signal = |link: &mut End, to| {
        let message =
            Outgoing { envelope: &envelope(0), role: Role::Plain, zero_copy: None, skew: 0 };
        assert!(link.has_room(Rank(to), Role::Plain).unwrap());
        link.reserve(Rank(to), &message).unwrap();
        // SAFETY: the payload is empty.
        unsafe { link.commit(Rank(to), &message, std::ptr::dangling()) }.unwrap();
    };
    // It says that 0 messages have been released, which is also the low half of 65,536.
    signal(&mut second, 0);
    for _ in 0..(1 << 16) - DEPTH {
        signal(&mut first, 1);
        assert!(has_arrived(&mut second, 0, 0));
        second.release(Rank(0), Role::Plain);
    }
    (0..DEPTH).for_each(|_| signal(&mut first, 1));
    assert!(has_arrived(&mut first, 1, 0));
    assert!(!first.has_room(Rank(1), Role::Plain).unwrap());
}

#[test]
fn a_user_is_known_by_the_id_outside_its_namespace() {
    let rootless = "         0       1000          1\n         1     100000      65536\n";
    let cases = [
        ("0 0 4294967295\n", 1000, Some(1000)),
        (rootless, 0, Some(1000)),
        (rootless, 33, Some(100_032)),
        (rootless, 65_537, None),
        ("", 65_534, None),
    ];
    for (uid_map, user, outer) in cases {
        assert_eq!(system::outer_user(uid_map, user), outer);
    }
}

/// Ranks 0 and 1 are threads of one process, and have lent neighbouring parts of one buffer to rank
/// 2, which is about to write its replies.
struct Loans {
    segment: Arc<Segment>,
    buffer: Allocation,
    lenders: [End; 2],
    borrower: End,
    replies: [*mut u8; 2],
}

impl Loans {
    fn new() -> Self {
        let file = MemoryFile::create().unwrap();
        let [first, second] = [1, 2].map(|pid_namespace| Owner { pid: 1, pid_namespace });
        let ranks = vec![(Rank(0), first), (Rank(1), first), (Rank(2), second)];
        let [segment, other] = [0, 2].map(|own| {
            let handle = file.handle().unwrap();
            let segment =
                Segment::shared(handle, ranks.clone(), Rank(own), BYTES, 1, Duration::MAX);
            Arc::new(segment.unwrap())
        });
        let buffer = Allocation::new(Some(&segment), 3 * BYTES).unwrap();
        let (mut lenders, mut borrower) = ([end(&segment, 0), end(&segment, 1)], end(&other, 2));
        let envelope = &envelope(BYTES);
        let replies = [0, 1].map(|rank| {
            let (link, part) = (&mut lenders[rank], buffer.start().wrapping_add(rank * BYTES));
            let zero_copy = Some(ZeroCopy { payload: part, reply: part });
            let loan = Outgoing { envelope, role: Role::Loan, zero_copy, skew: 0 };
            assert_eq!(link.reserve(Rank(2), &loan).unwrap(), None);
            // SAFETY: the part lies in the buffer, and is left alone until it has been reclaimed.
            unsafe { link.commit(Rank(2), &loan, part) }.unwrap();

            assert!(has_arrived(&mut borrower, rank as u32, BYTES));
            assert!(borrower.peek(Rank::new(rank), Role::Plain).unwrap().is_revocable);
            let reply = Outgoing { envelope, role: Role::Reply, zero_copy: None, skew: 0 };
            borrower.reserve(Rank::new(rank), &reply).unwrap().unwrap()
        });
        Self { segment, buffer, lenders, borrower, replies }
    }

    fn fail(&mut self, rank: usize) {
        self.lenders[rank].withdraw();
        self.lenders[rank].reclaim();
    }
}

fn fill(start: *mut u8, bytes: usize, value: u8) {
    // SAFETY: the tests pass mapped memory, and have one thread.
    unsafe { start.write_bytes(value, bytes) }
}

fn contents(buffer: &Allocation) -> Vec<u8> {
    // SAFETY: the buffers are that long, and the tests have one thread.
    unsafe { std::slice::from_raw_parts(buffer.start(), 3 * BYTES) }.to_vec()
}

#[test]
fn a_buffer_keeps_its_values_through_two_failures_and_late_replies() {
    let mut loans = Loans::new();
    let start = loans.buffer.start();
    fill(start.wrapping_add(2 * BYTES), BYTES, 3);
    loans.fail(0);
    fill(start, BYTES, 1);
    loans.fail(1);
    loans.replies.into_iter().for_each(|reply| fill(reply, BYTES, 9));
    assert!(contents(&loans.buffer) == [[1; BYTES], [0; BYTES], [3; BYTES]].concat());
}

#[test]
fn a_reply_to_a_page_that_another_rank_has_taken_back_does_not_count() {
    let mut loans = Loans::new();
    assert!(loans.borrower.confirm(Rank(1)).is_ok());
    loans.fail(0);
    assert!(loans.borrower.confirm(Rank(1)).is_err());
}

#[test]
fn a_late_reply_does_not_reach_the_next_allocation() {
    let mut loans = Loans::new();
    (0..2).for_each(|rank| loans.fail(rank));
    drop(loans.buffer);
    let next = Allocation::new(Some(&loans.segment), 3 * BYTES).unwrap();
    loans.replies.into_iter().for_each(|reply| fill(reply, BYTES, 9));
    assert!(contents(&next) == [0; 3 * BYTES]);
}
