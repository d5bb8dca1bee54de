//! One step, whose neighbour in shared memory acts at the worst moment. The step's rank is 1. Rank 0
//! is the neighbour, and rank 2 lies behind a link that copies at its commit, as TCP does.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::*;
use crate::collective::Collective;
use crate::element::{DataType, ReduceOperation};
use crate::link::{
    Incoming, Link, LinkError, LinkResult, Outgoing, Presence, Queue, Role, ZeroCopy,
};
use crate::local::{Allocation, LocalLink, MemoryFile, Segment};
use crate::signature::Signature;
use crate::strategies::Operand::{self, Input, Loan, Output, Peer, Reply};
use crate::strategies::{Location, Plan, Span, Step};

const BYTES: usize = 32 << 10;
const NEIGHBOUR: Rank = Rank(0);
const OWN: Rank = Rank(1);
const REMOTE: Rank = Rank(2);

/// The value of every byte of the rank's input, of its output, and of what the neighbour lends.
const INPUT: u8 = 1;
const OUTPUT: u8 = 10;
const LENT: u8 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    BeforeTheKernel,
    BeforeTheSend,
}

struct Network {
    interruption: Option<(Moment, Box<dyn FnOnce() + Send>)>,
    sent: Arc<Mutex<Vec<u8>>>,
}

impl Network {
    fn pass(&mut self, now: Moment) {
        if let Some((_, interrupt)) = self.interruption.take_if(|(moment, _)| *moment == now) {
            interrupt();
        }
    }
}

impl Link for Network {
    fn has_room(&mut self, _: Rank, _: Role) -> LinkResult<bool> {
        Ok(true)
    }

    unsafe fn arrived(
        &mut self,
        _: Rank,
        _: Role,
        _: &Envelope,
        _: Option<*mut u8>,
    ) -> LinkResult<bool> {
        Ok(false)
    }

    fn peek(&mut self, _: Rank, _: Role) -> LinkResult<Incoming> {
        unreachable!("nothing arrives")
    }

    fn reserve(&mut self, _: Rank, _: &Outgoing) -> LinkResult<Option<*mut u8>> {
        self.pass(Moment::BeforeTheKernel);
        Ok(None)
    }

    unsafe fn commit(&mut self, _: Rank, _: &Outgoing, payload: *const u8) -> LinkResult<()> {
        self.pass(Moment::BeforeTheSend);
        // SAFETY: the caller vouches for the payload, and all messages here are of one length.
        self.sent.lock().extend(unsafe { std::slice::from_raw_parts(payload, BYTES) });
        Ok(())
    }

    fn release(&mut self, _: Rank, _: Role) {}

    fn settle(&mut self) -> Result<Option<Rank>, (Rank, LinkError)> {
        Ok(None)
    }

    fn sleep(&mut self, _: Rank, _: Duration) {}

    fn presence(&self, _: Rank) -> Presence {
        Presence::Connected
    }

    fn withdraw(&mut self) {}
}

fn envelope() -> Envelope {
    Envelope { bytes: BYTES as u32, ..Envelope::zeroed() }
}

/// The neighbour's view of a host's memory, then the rank's.
fn host() -> [Arc<Segment>; 2] {
    let file = MemoryFile::create().unwrap();
    let ranks = vec![(NEIGHBOUR, 1), (OWN, 2)];
    let handle = file.handle().unwrap();
    let map = |own| Segment::shared(handle, ranks.clone(), own, BYTES, 1, Duration::MAX).unwrap();
    [NEIGHBOUR, OWN].map(map).map(Arc::new)
}

fn link(segment: &Arc<Segment>, rank: Rank) -> LocalLink<Segment> {
    LocalLink::new(segment.clone(), rank, Queue::Collectives(0), None)
}

/// Runs the step as far as it goes. Returns whether it failed, and what it sent to the remote rank.
fn run(
    segment: &Arc<Segment>,
    (sources, destinations): (&[Operand], &[Operand]),
    moment: Moment,
    interrupt: impl FnOnce() + Send + 'static,
) -> (bool, Vec<u8>) {
    let sent = Arc::<Mutex<Vec<u8>>>::default();
    let mut links = Links::new(3);
    let interruption = Some((moment, Box::new(interrupt) as _));
    links.add(Network { interruption, sent: sent.clone() }, [REMOTE]);
    links.add(link(segment, OWN), [NEIGHBOUR]);

    let (sources, destinations) = (sources.into(), destinations.into());
    let step = Step { span: Span::chunk(0), sources, destinations, completes: false };
    let plan = Plan::new(1, 1, vec![step]);
    let location = Location { machine: 0, host: 0, process: 0, crowded: false };
    let geometry = Geometry::new(&Topology::new(vec![location; 3]), &plan, BYTES);
    let program = Program::new(plan, "one step".into(), geometry, false);

    let (input, mut output) = (vec![INPUT; BYTES], vec![OUTPUT; BYTES]);
    let spec = CallSpec {
        signature: Signature::zeroed(),
        collective: Collective::AllReduce,
        cut: Cut::Whole(BYTES),
    };
    let call = spec.on(Buffers::apart(&input, &mut output));
    let tiling = Tiling::new(&spec.cut, &program, None, 3);
    let kernel = Kernel::new(DataType::U8, ReduceOperation::Sum).unwrap();
    let mut workspace = Workspace::default();
    let outcome =
        Run::new(&program, tiling, &call, kernel, envelope(), &mut links, &mut workspace).advance();
    let sent = sent.lock().clone();
    (outcome.is_err(), sent)
}

/// Lends shared memory to the rank. Returns how to fail the call, and free the memory.
fn lend(segment: &Arc<Segment>, role: Role) -> impl FnOnce() + Send + 'static {
    let (mut link, memory) =
        (link(segment, NEIGHBOUR), Allocation::new(Some(segment), BYTES).unwrap());
    let zero_copy = Some(ZeroCopy { payload: memory.start(), reply: memory.start() });
    let message = Outgoing { envelope: &envelope(), role, zero_copy, skew: 0 };
    assert_eq!(link.reserve(OWN, &message).unwrap(), None);
    // SAFETY: the allocation is that long, and is left alone until it has been reclaimed.
    unsafe {
        memory.start().write_bytes(LENT, BYTES);
        link.commit(OWN, &message, memory.start()).unwrap();
    }
    move || {
        link.withdraw();
        link.reclaim();
        drop(memory);
    }
}

#[test]
fn what_is_read_from_withdrawn_memory_is_never_passed_on() {
    let cases: [(Role, &[Operand], &[Operand], u8); 5] = [
        (Role::Plain, &[Peer(NEIGHBOUR)], &[Peer(REMOTE)], LENT),
        (Role::Plain, &[Peer(NEIGHBOUR)], &[Output, Peer(REMOTE)], LENT),
        (Role::Plain, &[Input, Peer(NEIGHBOUR)], &[Peer(REMOTE)], INPUT + LENT),
        (Role::Loan, &[Peer(NEIGHBOUR)], &[Reply(NEIGHBOUR), Peer(REMOTE)], LENT),
        (Role::Loan, &[Peer(NEIGHBOUR), Input], &[Reply(NEIGHBOUR), Peer(REMOTE)], INPUT + LENT),
    ];
    for (role, sources, destinations, expected) in cases {
        let interrupted = |moment| {
            let [theirs, own] = host();
            run(&own, (sources, destinations), moment, lend(&theirs, role))
        };
        let early = interrupted(Moment::BeforeTheKernel);
        assert!(early == (true, Vec::new()), "{sources:?} to {destinations:?}, too early");
        let late = interrupted(Moment::BeforeTheSend);
        assert!(late == (false, vec![expected; BYTES]), "{sources:?} to {destinations:?}");
    }
}

#[test]
fn a_reply_does_not_change_what_is_still_being_sent() {
    let [theirs, own] = host();
    let mut borrower = link(&theirs, NEIGHBOUR);
    let reply = move || {
        let envelope = &envelope();
        let message = Outgoing { envelope, role: Role::Reply, zero_copy: None, skew: 0 };
        // SAFETY: there is no landing, and the reply's place is as long as the loan.
        unsafe {
            assert!(borrower.arrived(OWN, Role::Plain, envelope, None).unwrap());
            borrower.peek(OWN, Role::Plain).unwrap();
            borrower.reserve(OWN, &message).unwrap().unwrap().write_bytes(LENT, BYTES);
        }
    };
    let step: (&[_], &[_]) = (&[Input, Output], &[Loan(NEIGHBOUR), Peer(REMOTE)]);
    assert!(run(&own, step, Moment::BeforeTheSend, reply) == (false, vec![INPUT + OUTPUT; BYTES]));
}
