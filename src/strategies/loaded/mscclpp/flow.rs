//! Follows each chunk through MSCCL++'s buffers, and writes the steps that take it the same way.
//!
//! Every place that MSCCL++ writes is a scratch slot of ours, and the output is filled at the end.
//! So the result is right in place and out of place, whichever the original was for.

use std::collections::HashMap;
use std::fmt;

use super::format::{Buffer, File};
use crate::collective::Collective;
use crate::strategies::loaded::builder::{MOST_CHUNKS, MOST_SCRATCH};
use crate::strategies::loaded::{Place, PlanBuilder, Protocol};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BufferChunk {
    pub rank: usize,
    pub buffer: Buffer,
    pub index: usize,
}

impl fmt::Display for BufferChunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "chunk {} of the {:?} buffer of rank {}", self.index, self.buffer, self.rank)
    }
}

#[derive(Clone, Copy)]
pub struct ChunkOperand {
    pub at: BufferChunk,
    /// Whether the data is stored there as packets, interleaved with flags.
    pub is_packet: bool,
}

#[derive(Clone, Copy)]
struct Value {
    place: Place,
    /// The chunk's index in the whole data.
    chunk: usize,
    /// The lowest rank that has contributed to it. MSCCL++ leaves the order of terms within one
    /// operation to its kernel, and we sort them by this.
    first_term: usize,
}

pub struct Flow<'a> {
    file: &'a File,
    collective: Collective,
    per_block: usize,
    values: HashMap<BufferChunk, Value>,
    /// Each rank's scratch slots. Terms that come from other ranks have an index past the scratch
    /// buffer's.
    slots: Vec<HashMap<(Buffer, usize), usize>>,
    plan: PlanBuilder,
}

impl<'a> Flow<'a> {
    pub fn new(file: &'a File) -> Result<Self, String> {
        let (ranks, first) = (file.gpus.len(), file.gpus.first().ok_or("it has no GPUs")?);
        let (collective, chunks, sides) =
            match (file.collective.as_str(), first.input_chunks, first.output_chunks) {
                ("allreduce", input, _) => (Collective::AllReduce, input, [1, 1]),
                ("allgather", _, output) => (Collective::AllGather, output, [ranks, 1]),
                ("reducescatter", input, _) => (Collective::ReduceScatter, input, [1, ranks]),
                ("alltoall", input, _) => (Collective::AllToAll, input, [1, 1]),
                (other, ..) => return Err(format!("its collective {other:?} cannot be honoured")),
            };
        let mut plan = PlanBuilder::new(&file.name, collective, ranks, chunks);
        plan.sizes(file.min_message_size..=file.max_message_size.unwrap_or(u64::MAX));
        plan.protocol(if file.protocol == "LL" { Protocol::Packets } else { Protocol::Bulk })
            .plans()?;
        if file
            .gpus
            .iter()
            .any(|gpu| [gpu.input_chunks, gpu.output_chunks] != sides.map(|parts| chunks / parts))
        {
            return Err(format!("its GPUs' chunk counts do not fit its collective, {collective}"));
        }
        let slots = vec![HashMap::new(); ranks];
        Ok(Self {
            file,
            collective,
            per_block: chunks / ranks,
            values: HashMap::new(),
            slots,
            plan,
        })
    }

    /// The index of a buffer's first chunk in the whole data.
    fn offset(&self, rank: usize, buffer: Buffer) -> usize {
        match (self.collective, buffer) {
            (Collective::AllGather, Buffer::Input)
            | (Collective::ReduceScatter, Buffer::Output) => rank * self.per_block,
            _ => 0,
        }
    }

    /// Turns an index in a buffer into one in the whole data. In a plan that runs in place, the
    /// output is named as the input.
    pub fn locate(&self, rank: usize, buffer: Buffer, index: usize) -> Result<BufferChunk, String> {
        let gpu = self.file.gpus.get(rank).ok_or(format!("there is no rank {rank}"))?;
        let (length, alias) = match buffer {
            Buffer::Input => (gpu.input_chunks, buffer),
            Buffer::Output => {
                (gpu.output_chunks, if self.file.inplace { Buffer::Input } else { buffer })
            }
            Buffer::Scratch => (gpu.scratch_chunks.min(MOST_CHUNKS), buffer),
        };
        match index < length {
            true => {
                Ok(BufferChunk { rank, buffer: alias, index: self.offset(rank, buffer) + index })
            }
            false => Err(format!(
                "chunk {index} of the {buffer:?} buffer of rank {rank} is out of bounds"
            )),
        }
    }

    fn value(&self, at: BufferChunk) -> Option<Value> {
        let own = at.index.wrapping_sub(self.offset(at.rank, Buffer::Input))
            < self.file.gpus[at.rank].input_chunks;
        let input = Value { place: Place::Input, chunk: at.index, first_term: at.rank };
        self.values.get(&at).copied().or((at.buffer == Buffer::Input && own).then_some(input))
    }

    fn slot(&mut self, BufferChunk { rank, buffer, index }: BufferChunk) -> Result<Place, String> {
        let next = self.slots[rank].len();
        match *self.slots[rank].entry((buffer, index)).or_insert(next) {
            slot @ ..MOST_SCRATCH => Ok(Place::Scratch(slot)),
            _ => Err(format!("rank {rank} writes more than {MOST_SCRATCH} different chunks")),
        }
    }

    /// `rank` reduces `sources` into `destinations`. The ranks that own them get their matching
    /// steps at the same time, so all ranks' steps follow one global order, and none can deadlock.
    pub fn reduce(
        &mut self,
        rank: usize,
        sources: &[ChunkOperand],
        destinations: &[ChunkOperand],
    ) -> Result<(), String> {
        let mut terms = Vec::new();
        for (source, &ChunkOperand { at, .. }) in sources.iter().enumerate() {
            let mut value =
                self.value(at).ok_or_else(|| format!("{at} is read while unwritten"))?;
            if at.rank != rank {
                let chunks = value.chunk..value.chunk + 1;
                let index = MOST_CHUNKS + source;
                let slot = self.slot(BufferChunk { rank, buffer: Buffer::Scratch, index })?;
                self.plan.step(at.rank, chunks.clone(), [value.place], [Place::Peer(rank)]);
                self.plan.step(rank, chunks, [Place::Peer(at.rank)], [slot]);
                value.place = slot;
            }
            terms.push(value);
        }
        terms.sort_by_key(|term| term.first_term);
        let result = *terms.first().ok_or("it has no source")?;
        // A step names one chunk for all its sources, so the verifier could not see this.
        if let Some(other) = terms.iter().find(|term| term.chunk != result.chunk) {
            return Err(format!(
                "it mixes the data of chunks {} and {}",
                result.chunk, other.chunk
            ));
        }
        let chunks = result.chunk..result.chunk + 1;

        let mut places = Vec::new();
        for &ChunkOperand { at, .. } in destinations {
            let place = self.slot(at)?;
            let target = if at.rank == rank { place } else { Place::Peer(at.rank) };
            self.values.insert(at, Value { place, ..result });
            if !places.contains(&target) {
                places.push(target);
            }
        }
        self.plan.step(
            rank,
            chunks.clone(),
            terms.iter().map(|term| term.place),
            places.iter().copied(),
        );
        for place in places {
            let Place::Peer(peer) = place else { continue };
            let theirs = destinations.iter().filter(|operand| operand.at.rank == peer);
            let slots = theirs.map(|operand| self.values[&operand.at].place);
            self.plan.step(peer, chunks.clone(), [Place::Peer(rank)], slots);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<PlanBuilder, String> {
        for (rank, gpu) in self.file.gpus.iter().enumerate() {
            for index in 0..gpu.output_chunks {
                let at = self.locate(rank, Buffer::Output, index)?;
                let value = self.value(at).ok_or(format!(
                    "rank {rank}: chunk {index} of its output is lost: nothing writes it"
                ))?;
                self.plan.step(rank, at.index..at.index + 1, [value.place], [Place::Output]);
            }
        }
        Ok(self.plan)
    }
}
