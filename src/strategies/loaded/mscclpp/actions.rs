//! What each operation means: waits, signals and moves of single chunks.

use std::collections::HashMap;

use super::budget::Budget;
use super::flow::{BufferChunk, ChunkOperand, Flow};
use super::format::{Block, Buffer, Chunks, File, Operation, Pipeline, References};
use super::parts::Position;
use crate::strategies::loaded::builder::MOST_CHUNKS;

const MOST_OPERANDS: usize = MOST_CHUNKS / 8;

/// A counter through which thread blocks wait for each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Counter<'a> {
    /// The n-th channel of a type from one rank to another is paired with the n-th one back.
    Channel {
        from: usize,
        to: usize,
        channel_type: &'a str,
        number: usize,
    },
    Semaphore {
        rank: usize,
        id: usize,
    },
    /// A barrier has a counter for each time that it is passed.
    Barrier {
        rank: usize,
        id: usize,
        pass: usize,
    },
    /// The flag of a packet, which its reader waits for.
    Packet(BufferChunk),
}

impl Counter<'_> {
    /// How many signals it holds at the start.
    pub fn initial(self, file: &File) -> i64 {
        match self {
            Self::Semaphore { rank, id } => file.gpus[rank].semaphores[id].init_value.into(),
            _ => 0,
        }
    }
}

pub enum Action<'a> {
    Signal(Counter<'a>),
    /// Waits for a signal, and uses it up.
    Take(Counter<'a>),
    /// Waits until there have been this many signals, and uses none up.
    Await(Counter<'a>, usize),
    /// Reduces the sources, and writes the result to every destination.
    Move {
        sources: Vec<ChunkOperand>,
        destinations: Vec<ChunkOperand>,
    },
}

/// One operation.
pub struct BlockStep<'a> {
    pub name: &'a str,
    pub pipeline: Option<Pipeline>,
    pub actions: Vec<Action<'a>>,
}

/// One thread block.
pub struct Thread<'a> {
    pub rank: usize,
    pub block: usize,
    pub steps: Vec<BlockStep<'a>>,
}

impl Thread<'_> {
    pub fn describe(&self, step: usize, name: &str) -> String {
        format!("rank {}, thread block {}, step {step} ({name:?})", self.rank, self.block)
    }
}

/// What the thread blocks do at one position within the chunks.
pub fn threads<'a>(
    file: &'a File,
    flow: &Flow,
    position: Position,
    budget: &mut Budget,
) -> Result<Vec<Thread<'a>>, String> {
    let (mut threads, mut operands) = (Vec::new(), 0);
    for (rank, gpu) in file.gpus.iter().enumerate() {
        for (index, block) in gpu.threadblocks.iter().enumerate() {
            let mut thread = Thread { rank, block: index, steps: Vec::new() };
            let mut barrier_passes = HashMap::new();
            for (operation, pipeline) in block.operations() {
                let name = operation.name.as_str();
                let site = Site { file, flow, rank, block, operation, pipeline, position };
                let actions = site.actions(&mut barrier_passes, budget).map_err(|fault| {
                    format!("{}: {fault}", thread.describe(thread.steps.len(), name))
                })?;
                operands += actions.iter().map(Action::operands).sum::<usize>();
                if operands > MOST_OPERANDS {
                    return Err(format!("its operations name more than {MOST_OPERANDS} chunks"));
                }
                thread.steps.push(BlockStep { name, pipeline, actions });
            }
            threads.push(thread);
        }
    }
    let outputs: usize = file.gpus.iter().map(|gpu| gpu.output_chunks).sum();
    budget.spend((threads.len() + operands + outputs).saturating_mul(Budget::OPERAND))?;
    Ok(threads)
}

impl Action<'_> {
    fn operands(&self) -> usize {
        match self {
            Self::Move { sources, destinations } => sources.len() + destinations.len(),
            _ => 0,
        }
    }
}

/// Which operands are packets: the sources and the destinations from these indices on.
#[derive(Clone, Copy)]
struct Packets {
    sources: usize,
    destinations: usize,
    /// Whether the operation waits for the flags of the packets that it reads.
    waits: bool,
}

impl Packets {
    const NONE: Self = Self { sources: usize::MAX, destinations: usize::MAX, waits: true };
    const READ: Self = Self { sources: 0, ..Self::NONE };
    const WRITTEN: Self = Self { destinations: 0, ..Self::NONE };
    const FORWARDED: Self = Self { sources: 0, ..Self::WRITTEN };
    /// A reduction's first source and first destination are plain.
    const REDUCED: Self = Self { sources: 1, destinations: 1, ..Self::NONE };
}

/// An operation, with all that its numbers refer to.
struct Site<'a, 'f> {
    file: &'a File,
    flow: &'f Flow<'f>,
    rank: usize,
    block: &'a Block,
    operation: &'a Operation,
    pipeline: Option<Pipeline>,
    position: Position,
}

/// Maps a thread block's `id` for a channel or a remote buffer to its GPU's index.
fn resolve(references: &[References], channel_type: &str, id: usize) -> Option<usize> {
    let of_type = references.iter().filter(|it| it.channel_type == channel_type);
    of_type.flat_map(|it| &it.channel_ids).nth(id).copied()
}

impl<'a> Site<'a, '_> {
    fn actions(
        &self,
        barrier_passes: &mut HashMap<usize, usize>,
        budget: &mut Budget,
    ) -> Result<Vec<Action<'a>>, String> {
        budget.spend(Budget::OPERAND)?;
        let each =
            |counters: Vec<_>, action: fn(_) -> _| counters.into_iter().map(action).collect();
        let Operation { name, barrier_id, num_threadblocks, channel_type, src_buff, .. } =
            self.operation;
        let reads_scratch = src_buff.iter().all(|it| it.buffer == Some(Buffer::Scratch));
        Ok(match name.as_str() {
            "nop" | "flush" => Vec::new(),
            "signal" | "rlxsignal" => each(self.channels(true, budget)?, Action::Signal),
            "wait" | "rlxwait" => each(self.channels(false, budget)?, Action::Take),
            "sem_release" => each(self.semaphores()?, Action::Signal),
            "sem_acquire" => each(self.semaphores()?, Action::Take),
            "barrier" => {
                let pass = barrier_passes.entry(*barrier_id).or_default();
                *pass += 1;
                let counter = Counter::Barrier { rank: self.rank, id: *barrier_id, pass: *pass };
                vec![Action::Signal(counter), Action::Await(counter, *num_threadblocks)]
            }
            "copy" | "put" | "get" => self.copies(Packets::NONE, budget)?,
            "pws" | "pwsf" => {
                let mut actions = self.copies(Packets::NONE, budget)?;
                actions.extend(self.channels(true, budget)?.into_iter().map(Action::Signal));
                actions
            }
            // A port channel cannot add flags, so it forwards existing packets unchanged.
            "ppkt" if channel_type == "port" && reads_scratch => {
                self.copies(Packets { waits: false, ..Packets::FORWARDED }, budget)?
            }
            "ppkt" | "cpkt" => self.copies(Packets::WRITTEN, budget)?,
            "upkt" => self.copies(Packets::READ, budget)?,
            "rppkt" => self.copies(Packets::FORWARDED, budget)?,
            "re" | "res" | "rre" | "rres" => self.reduction(Packets::NONE, budget)?,
            "repkt" | "respkt" | "recpkt" | "recspkt" => {
                self.reduction(Packets::REDUCED, budget)?
            }
            "glres" | "gstore" | "gstorepkt" => {
                return Err("this operation needs an NVSwitch, and cannot be honoured".into());
            }
            _ => return Err("this operation is unknown, and cannot be honoured".into()),
        })
    }

    fn channels(&self, is_outgoing: bool, budget: &mut Budget) -> Result<Vec<Counter<'a>>, String> {
        let Operation { channel_type, channel_ids, .. } = self.operation;
        let of_type =
            self.file.gpus[self.rank].channels.iter().filter(|it| it.channel_type == *channel_type);
        let peers: Vec<_> = of_type.flat_map(|it| &it.connected_to).copied().collect();
        budget.spend((channel_ids.len() + 1).saturating_mul(peers.len()))?;
        let channel = |id: usize| {
            let at = resolve(&self.block.channels, channel_type, id)?;
            let peer = *peers.get(at)?;
            let (from, to) = if is_outgoing { (self.rank, peer) } else { (peer, self.rank) };
            let number = peers[..at].iter().filter(|&&other| other == peer).count();
            Some(Counter::Channel { from, to, channel_type, number })
        };
        channel_ids
            .iter()
            .map(|&id| channel(id).ok_or(format!("there is no channel {id}")))
            .collect()
    }

    fn semaphores(&self) -> Result<Vec<Counter<'a>>, String> {
        let semaphore = |&id: &usize| match id < self.file.gpus[self.rank].semaphores.len() {
            true => Ok(Counter::Semaphore { rank: self.rank, id }),
            false => Err(format!("there is no semaphore {id}")),
        };
        self.operation.semaphore_ids.iter().map(semaphore).collect()
    }

    fn reduction(&self, packets: Packets, budget: &mut Budget) -> Result<Vec<Action<'a>>, String> {
        let Operation { src_buff, dst_buff, .. } = self.operation;
        self.moves(&[(src_buff, dst_buff)], packets, budget)
    }

    /// A single source goes to every destination. Several sources pair up with the destinations.
    fn copies(&self, packets: Packets, budget: &mut Budget) -> Result<Vec<Action<'a>>, String> {
        let Operation { src_buff, dst_buff, .. } = self.operation;
        let groups = match src_buff.len() {
            1 => vec![(&src_buff[..], &dst_buff[..])],
            count if count == dst_buff.len() => {
                src_buff.chunks(1).zip(dst_buff.chunks(1)).collect()
            }
            _ => return Err("its sources and destinations do not pair up".into()),
        };
        self.moves(&groups, packets, budget)
    }

    /// A move for each chunk of each group of sources and destinations.
    fn moves(
        &self,
        groups: &[(&[Chunks], &[Chunks])],
        packets: Packets,
        budget: &mut Budget,
    ) -> Result<Vec<Action<'a>>, String> {
        let Operation { src_buff, dst_buff, tbg_info, .. } = self.operation;
        let named =
            src_buff.iter().chain(dst_buff).map(|it| it.size).fold(0, usize::saturating_add);
        if named > 1 << 16 {
            return Err("it names more than 65536 chunks".into());
        }
        budget.spend(named * Budget::LOOKUP)?;
        let mut actions = Vec::new();
        for &(sources, destinations) in groups {
            let size = self.size(sources, destinations)?;
            for offset in 0..size {
                let sources = self.operands(sources, offset, packets.sources)?;
                let destinations = self.operands(destinations, offset, packets.destinations)?;
                let flags = |side: &[ChunkOperand]| -> Vec<_> {
                    side.iter().filter(|it| it.is_packet).map(|it| Counter::Packet(it.at)).collect()
                };
                let raised = flags(&destinations);
                if packets.waits {
                    actions.extend(flags(&sources).into_iter().map(|flag| Action::Await(flag, 1)));
                }
                actions.push(Action::Move { sources, destinations });
                actions.extend(raised.into_iter().map(Action::Signal));
            }
        }
        check_overlap(&actions)?;
        let is_own = tbg_info.as_ref().is_none_or(|part| part.covers(self.position));
        Ok(if is_own { actions } else { Vec::new() })
    }

    /// How many chunks each operand of a group has.
    fn size(&self, sources: &[Chunks], destinations: &[Chunks]) -> Result<usize, String> {
        let size = sources.first().ok_or("it has no source")?.size;
        let parts = self.operation.tbg_info.as_ref().map_or(1, |part| part.tbg_size.get());
        let repeated = self.pipeline.map(|pipeline| u64::from(pipeline.num_chunks.get()));
        if sources.iter().chain(destinations).any(|it| it.size != size) {
            Err("its operands differ in size".into())
        } else if repeated.is_some_and(|chunks| chunks * u64::from(parts) < size as u64) {
            Err(format!("its pipeline ends before it has covered the {size} chunks"))
        } else {
            Ok(size)
        }
    }

    fn operands(
        &self,
        side: &[Chunks],
        offset: usize,
        first_packet: usize,
    ) -> Result<Vec<ChunkOperand>, String> {
        let operand = |(index, chunks)| {
            let (at, is_packet) = (self.locate(chunks, offset)?, index >= first_packet);
            match is_packet && at.buffer != Buffer::Scratch {
                true => Err(format!("{at} is used for packets, which lie in scratch buffers only")),
                false => Ok(ChunkOperand { at, is_packet }),
            }
        };
        side.iter().enumerate().map(operand).collect()
    }

    fn locate(&self, chunks: &Chunks, offset: usize) -> Result<BufferChunk, String> {
        let (rank, buffer) = match (chunks.buffer, chunks.buffer_id) {
            (Some(buffer), None) => (self.rank, buffer),
            (None, Some(id)) => {
                let at = resolve(&self.block.remote_buffer_refs, &self.operation.channel_type, id);
                let remote = at.and_then(|at| self.file.gpus[self.rank].remote_buffers.get(at));
                let remote = remote.ok_or(format!("there is no remote buffer {id}"))?;
                (remote.rank, remote.buffer)
            }
            _ => return Err("an operand names no buffer, or two".into()),
        };
        self.flow.locate(rank, buffer, chunks.index.saturating_add(offset))
    }
}

/// The moves of one operation run at the same time, so none may use what another writes.
fn check_overlap(actions: &[Action]) -> Result<(), String> {
    let moves = actions.iter().enumerate().filter_map(|(index, action)| match action {
        Action::Move { sources, destinations } => Some((index, sources, destinations)),
        _ => None,
    });
    let mut writers = HashMap::new();
    for (index, _, destinations) in moves.clone() {
        writers.extend(destinations.iter().map(|operand| (operand.at, index)));
    }
    for (index, sources, destinations) in moves {
        let is_contested = |it: &&ChunkOperand| writers.get(&it.at).is_some_and(|&by| by != index);
        if let Some(operand) = sources.iter().chain(destinations).find(is_contested) {
            return Err(format!("its operands overlap at {}", operand.at));
        }
    }
    Ok(())
}
