//! Proves that what a plan reads does not depend on which thread block is quicker.

use std::collections::HashMap;
use std::ops::Range;

use super::actions::{Action, Thread};
use super::budget::Budget;
use super::flow::{BufferChunk, ChunkOperand};
use super::format::{Buffer, File};
use super::ordering::{HappensBefore, Timestamp, VectorClock};
use super::schedule::BlockEvent;

#[derive(Clone, Copy)]
struct Access<'a> {
    event: BlockEvent<'a>,
    timestamp: Timestamp,
    operand: ChunkOperand,
}

/// The last write to a chunk, and the reads since.
#[derive(Default)]
struct Accesses<'a> {
    write: Option<Access<'a>>,
    reads: Vec<Access<'a>>,
}

impl<'a> Accesses<'a> {
    fn read(&mut self, access: Access<'a>, clock: &VectorClock) -> Result<(), String> {
        if let Some(write) = self.write {
            access.check_follows(&write, clock)?;
            if write.operand.is_packet != access.operand.is_packet {
                let (at, writer) = (access.operand.at, write.event);
                return Err(format!("only one of it and {writer} takes {at} for packets"));
            }
        }
        self.reads.push(access);
        Ok(())
    }

    fn write(&mut self, access: Access<'a>, clock: &VectorClock) -> Result<(), String> {
        let mut earlier = self.write.replace(access).into_iter().chain(self.reads.drain(..));
        earlier.try_for_each(|earlier| access.check_follows(&earlier, clock))
    }
}

impl Access<'_> {
    fn check_follows(&self, earlier: &Self, clock: &VectorClock) -> Result<(), String> {
        match clock.follows(earlier.timestamp) {
            true => Ok(()),
            false => Err(format!("it races with {} over {}", earlier.event, self.operand.at)),
        }
    }
}

pub fn check<'a>(
    file: &'a File,
    threads: &[Thread],
    events: &[BlockEvent<'a>],
    budget: &mut Budget,
) -> Result<(), String> {
    let mut ordering = HappensBefore::new(file, threads.len(), events)?;
    loop {
        // A later pass assumes less ordering, so a race found now would be found then too.
        check_pass(threads, events, &mut ordering, budget)?;
        if !ordering.restart() {
            return Ok(());
        }
    }
}

fn check_pass<'a>(
    threads: &[Thread],
    events: &[BlockEvent<'a>],
    ordering: &mut HappensBefore<'a>,
    budget: &mut Budget,
) -> Result<(), String> {
    let threads_of = |rank: usize| -> Range<usize> {
        threads.partition_point(|it| it.rank < rank)..threads.partition_point(|it| it.rank <= rank)
    };
    let mut chunks: HashMap<BufferChunk, Accesses> = HashMap::new();
    // Accesses to another rank's input or output. Those buffers belong to that rank's caller before
    // and after it runs the plan.
    let mut visits = Vec::new();
    for &event in events {
        let timestamp = ordering.advance(&event, budget)?;
        let Action::Move { sources, destinations } = event.action else { continue };
        let clock = ordering.clock(event.thread_id);
        for (index, &operand) in sources.iter().chain(destinations).enumerate() {
            let (access, at) = (Access { event, timestamp, operand }, operand.at);
            budget.spend(Budget::LOOKUP + threads_of(at.rank).len())?;
            let accesses = chunks.entry(at).or_default();
            let outcome = match index < sources.len() {
                true => accesses.read(access, clock),
                false => accesses.write(access, clock),
            };
            outcome.map_err(|fault| format!("{event}: {fault}"))?;
            if at.rank != event.thread.rank && at.buffer != Buffer::Scratch {
                if !threads_of(at.rank).any(|owner| clock.has_heard_from(owner)) {
                    return Err(format!("{event}: it may use {at} before that rank has begun"));
                }
                visits.push(access);
            }
        }
    }
    for Access { event, timestamp, operand: ChunkOperand { at, .. } } in visits {
        if !threads_of(at.rank).any(|owner| ordering.clock(owner).follows(timestamp)) {
            return Err(format!("{event}: it may use {at} after that rank has finished"));
        }
    }
    Ok(())
}
