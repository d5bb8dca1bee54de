//! Plans of MSCCL++.
//!
//! Its operations are one-sided, and ordered by signals between thread blocks. So they are not
//! translated one by one: the plan is run once here, and [`Flow`] records where its data goes.

mod flow;
mod format;

use std::collections::HashMap;

use self::flow::{Flow, Location};
use self::format::{Block, Buffer, Chunks, File, Operation, References};
use super::PlanBuilder;

/// Bounds the time that finding an order takes.
const MOST_ATTEMPTS: usize = 20_000_000;

/// What thread blocks count on, in order to wait for each other.
#[derive(PartialEq, Eq, Hash)]
enum Counter<'a> {
    /// From a rank, to a rank, and which of their channels of this type.
    Channel(usize, usize, usize, &'a str),
    Semaphore(usize, usize),
    Barrier(usize, usize),
}

struct Thread<'a> {
    rank: usize,
    index: usize,
    block: &'a Block,
    operations: Vec<&'a Operation>,
    next: usize,
    /// The count at which the barrier that it stands at opens.
    opens_at: Option<i64>,
}

struct Simulation<'a> {
    file: &'a File,
    flow: Flow<'a>,
    counters: HashMap<Counter<'a>, i64>,
}

pub fn translate(file: File) -> Result<PlanBuilder, String> {
    let mut simulation =
        Simulation { file: &file, flow: Flow::new(&file)?, counters: HashMap::new() };
    let mut threads = Vec::new();
    for (rank, gpu) in file.gpus.iter().enumerate() {
        let semaphores = gpu.semaphores.iter().enumerate();
        simulation.counters.extend(
            semaphores.map(|(id, it)| (Counter::Semaphore(rank, id), it.init_value.into())),
        );
        for (index, block) in gpu.threadblocks.iter().enumerate() {
            // A pipeline repeats its body on piece after piece, as our rounds do.
            let bodies = block.ops.iter().flat_map(|it| {
                if it.name == "pipeline" { &it.ops[..] } else { std::slice::from_ref(it) }
            });
            threads.push(Thread {
                rank,
                index,
                block,
                operations: bodies.collect(),
                next: 0,
                opens_at: None,
            });
        }
    }

    let mut attempts = 0;
    loop {
        threads.retain(|thread| thread.next < thread.operations.len());
        let Some(first) = threads.first().map(Thread::position) else {
            return simulation.flow.finish();
        };
        let mut has_moved = false;
        for thread in &mut threads {
            let was_waiting = thread.opens_at.is_some();
            let has_run = simulation
                .attempt(thread)
                .map_err(|fault| format!("{}: {fault}", thread.position()))?;
            thread.next += usize::from(has_run);
            has_moved |= has_run || was_waiting != thread.opens_at.is_some();
        }
        attempts += threads.len();
        if !has_moved {
            return Err(format!("{first}: deadlock"));
        } else if attempts > MOST_ATTEMPTS {
            return Err("it has too many thread blocks that wait for each other".into());
        }
    }
}

impl Thread<'_> {
    fn position(&self) -> String {
        format!(
            "rank {}, thread block {}, step {} ({:?})",
            self.rank, self.index, self.next, self.operations[self.next].name
        )
    }
}

/// The GPU's number for what a thread block calls `id`.
fn resolve(references: &[References], channel_type: &str, id: usize) -> Option<usize> {
    references.iter().find(|it| it.channel_type == channel_type)?.channel_ids.get(id).copied()
}

impl<'a> Simulation<'a> {
    /// Runs the thread's next operation, unless that must wait.
    fn attempt(&mut self, thread: &mut Thread<'a>) -> Result<bool, String> {
        let (operation, rank) = (thread.operations[thread.next], thread.rank);
        let semaphores =
            || operation.semaphore_ids.iter().map(|&id| Counter::Semaphore(rank, id)).collect();
        match operation.name.as_str() {
            "nop" | "flush" => Ok(true),
            "signal" | "rlxsignal" => Ok(self.count(self.channels(thread, true)?, 1)),
            "wait" | "rlxwait" => Ok(self.count(self.channels(thread, false)?, -1)),
            "sem_release" => Ok(self.count(semaphores(), 1)),
            "sem_acquire" => Ok(self.count(semaphores(), -1)),
            "barrier" => {
                let arrivals =
                    self.counters.entry(Counter::Barrier(rank, operation.barrier_id)).or_default();
                let parties = operation.num_threadblocks.clamp(1, 1 << 20) as i64;
                let opens_at = *thread.opens_at.get_or_insert_with(|| {
                    *arrivals += 1;
                    (*arrivals + parties - 1) / parties * parties
                });
                Ok(thread.opens_at.take_if(|_| *arrivals >= opens_at).is_some())
            }
            "copy" | "put" | "get" | "ppkt" | "rppkt" | "cpkt" | "upkt" => {
                self.transfer(thread, false)
            }
            "pws" | "pwsf" => {
                Ok(self.transfer(thread, false)? && self.count(self.channels(thread, true)?, 1))
            }
            "re" | "res" | "rre" | "rres" | "repkt" | "respkt" | "recpkt" | "recspkt" => {
                self.transfer(thread, true)
            }
            "glres" | "gstore" | "gstorepkt" => {
                Err("this operation needs an NVSwitch, and cannot be honoured".into())
            }
            _ => Err("this operation is unknown, and cannot be honoured".into()),
        }
    }

    /// Changes every counter, unless one would go below zero.
    fn count(&mut self, counters: Vec<Counter<'a>>, change: i64) -> bool {
        let is_possible =
            counters.iter().all(|it| self.counters.get(it).unwrap_or(&0) + change >= 0);
        counters
            .into_iter()
            .filter(|_| is_possible)
            .for_each(|it| *self.counters.entry(it).or_default() += change);
        is_possible
    }

    /// The n-th channel from one rank to another is paired with the n-th one back.
    fn channels(&self, thread: &Thread<'a>, is_outgoing: bool) -> Result<Vec<Counter<'a>>, String> {
        let Operation { channel_type, channel_ids, .. } = thread.operations[thread.next];
        let channel = |&id: &usize| {
            let peers = &self.file.gpus[thread.rank]
                .channels
                .iter()
                .find(|it| it.channel_type == *channel_type)?
                .connected_to;
            let at = resolve(&thread.block.channels, channel_type, id)?;
            let peer = *peers.get(at)?;
            let (from, to) = if is_outgoing { (thread.rank, peer) } else { (peer, thread.rank) };
            Some(Counter::Channel(
                from,
                to,
                peers[..at].iter().filter(|&&other| other == peer).count(),
                channel_type,
            ))
        };
        channel_ids
            .iter()
            .map(|id| channel(id).ok_or(format!("there is no channel {id}")))
            .collect()
    }

    fn locate(&self, thread: &Thread, chunks: &Chunks, offset: usize) -> Result<Location, String> {
        let remote = || {
            let at = resolve(
                &thread.block.remote_buffer_refs,
                &thread.operations[thread.next].channel_type,
                chunks.buffer_id?,
            )?;
            self.file.gpus[thread.rank]
                .remote_buffers
                .get(at)
                .map(|remote| (remote.rank, remote.buffer))
        };
        let (rank, buffer) = chunks
            .buffer
            .map(|buffer| (thread.rank, buffer))
            .or_else(remote)
            .ok_or("an operand names no buffer")?;
        self.flow.locate(rank, buffer, chunks.index.saturating_add(offset))
    }

    /// A reduction has all sources and destinations at once. Otherwise they go in pairs.
    fn transfer(&mut self, thread: &Thread, reduces: bool) -> Result<bool, String> {
        let Operation { name, src_buff, dst_buff, tbg_info, .. } = thread.operations[thread.next];
        // Thread blocks that share an operation do the same to different parts of each chunk.
        if tbg_info.as_ref().is_some_and(|part| part.tb_id > 0) {
            return Ok(true);
        }
        let groups = match reduces || src_buff.len() == 1 {
            true => vec![(&src_buff[..], &dst_buff[..])],
            false if src_buff.len() == dst_buff.len() => {
                src_buff.chunks(1).zip(dst_buff.chunks(1)).collect()
            }
            false => return Err("its sources and destinations do not pair up".into()),
        };
        let mut moves = Vec::new();
        for (sources, destinations) in groups {
            let size = sources.first().map_or(0, |first| first.size);
            if sources.iter().chain(destinations).any(|it| it.size != size) {
                return Err("its operands differ in size".into());
            }
            if (moves.len() + size.min(1 << 20)) * (sources.len() + destinations.len()) > 1 << 16 {
                return Err("it names more than 65536 chunks".into());
            }
            for offset in 0..size {
                let side = |side: &[Chunks]| {
                    side.iter()
                        .map(|it| self.locate(thread, it, offset))
                        .collect::<Result<Vec<_>, _>>()
                };
                moves.push((side(sources)?, side(destinations)?));
            }
        }
        // Whoever reads a packet waits until it has been written.
        let is_awaited = |at: &Location| at.buffer == Buffer::Scratch && !self.flow.is_written(*at);
        if name.ends_with("pkt") && moves.iter().flat_map(|each| &each.0).any(is_awaited) {
            return Ok(false);
        }
        moves
            .iter()
            .try_for_each(|(from, to)| self.flow.reduce(thread.rank, from, to))
            .map(|()| true)
    }
}
