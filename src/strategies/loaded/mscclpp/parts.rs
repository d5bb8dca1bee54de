//! Operations that several thread blocks share. Each block takes an equal part of every chunk.
//!
//! MSCCL++'s kernel cuts an operand of several chunks as a whole, which moves the same data if all
//! parts are there. But its own plans pass the checks only if each chunk is cut, as is done here.

use std::collections::BTreeMap;

use super::format::{Block, Chunks, File, Part};

/// A place within every chunk, as a fraction of its length.
#[derive(Clone, Copy)]
pub struct Position {
    numerator: u64,
    denominator: u64,
}

impl Position {
    pub const START: Self = Self { numerator: 0, denominator: 1 };

    fn compare(&self, other: &Self) -> std::cmp::Ordering {
        (self.numerator * other.denominator).cmp(&(other.numerator * self.denominator))
    }
}

impl Part {
    fn start(&self) -> Position {
        Position { numerator: self.tb_id.into(), denominator: self.tbg_size.get().into() }
    }

    pub fn covers(&self, position: Position) -> bool {
        let part = position.numerator * u64::from(self.tbg_size.get()) / position.denominator;
        part == u64::from(self.tb_id)
    }
}

/// Where within a chunk, past its start, some part begins.
pub fn later_positions(file: &File) -> Vec<Position> {
    let parts = file.operations().filter_map(|operation| operation.tbg_info.as_ref());
    let mut positions: Vec<_> = parts.filter(|part| part.tb_id > 0).map(Part::start).collect();
    positions.sort_by(Position::compare);
    positions.dedup_by(|a, b| a.compare(b).is_eq());
    positions
}

/// Every shared operation must have each of its parts, on the same chunks.
pub fn check_complete(file: &File) -> Result<(), String> {
    let spans = |side: &[Chunks]| -> Vec<_> { side.iter().map(|it| (it.index, it.size)).collect() };
    for (rank, gpu) in file.gpus.iter().enumerate() {
        // How often each part of each operation occurs.
        let mut shared: BTreeMap<_, BTreeMap<u32, usize>> = BTreeMap::new();
        for (operation, _) in gpu.threadblocks.iter().flat_map(Block::operations) {
            if let Some(part) = &operation.tbg_info {
                let operands = [spans(&operation.src_buff), spans(&operation.dst_buff)];
                let counts = shared.entry((part.tbg_size.get(), operands)).or_default();
                *counts.entry(part.tb_id).or_default() += 1;
            }
        }
        for ((parts, [sources, _]), counts) in shared {
            let is_complete = counts.keys().copied().eq(0..parts)
                && counts.values().all(|count| *count == counts[&0]);
            if !is_complete {
                let (chunk, found) = (sources.first().map_or(0, |it| it.0), counts.keys());
                return Err(format!(
                    "rank {rank}: an operation on chunk {chunk} needs each of {parts} parts \
                     equally often, and has parts {found:?}"
                ));
            }
        }
    }
    Ok(())
}
