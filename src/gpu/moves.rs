//! A call as data that goes straight to where it is needed, for routes on which a rank can reach
//! the others' memory.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::executor::{Call, Cut};
use crate::rank::Rank;
use crate::strategies::Pattern::{self, *};

/// The bytes of one rank's input that each rank needs, and of its output that each rank fills.
#[derive(Clone, Serialize, Deserialize)]
pub struct Transfers {
    pub sent: Vec<Range<usize>>,
    pub received: Vec<Range<usize>>,
}

impl Transfers {
    pub fn of(call: &Call, rank: usize, size: usize) -> Self {
        let pair = |from: usize, to: usize, is_sender: bool| match (call.pattern, call.cut) {
            (Broadcast(root) | Scatter(root), _) if root != Rank::new(from) => 0..0,
            (Reduce(root) | Gather(root), _) if root != Rank::new(to) => 0..0,
            (_, Cut::Whole(bytes)) => 0..bytes,
            (pattern, Cut::Blocks { input, output, .. } | Cut::Ragged { input, output, .. }) => {
                let block = match pattern {
                    AllGather | Gather(_) => from,
                    AllToAll if !is_sender => from,
                    _ => to,
                };
                if is_sender { input } else { output }.get(block)
            }
        };
        Self {
            sent: (0..size).map(|to| pair(rank, to, true)).collect(),
            received: (0..size).map(|from| pair(from, rank, false)).collect(),
        }
    }
}

/// Reduces `bytes` of some ranks' inputs into some ranks' outputs. Each is a rank and an offset.
pub struct Move {
    pub sources: Vec<(usize, usize)>,
    pub destinations: Vec<(usize, usize)>,
    pub bytes: usize,
}

/// The fewest moves that make up a call, from every rank's transfers.
pub fn moves(pattern: Pattern, all: &[&Transfers]) -> Vec<Move> {
    let everyone = Vec::from_iter(std::iter::once(0..all.len()));
    let each = Vec::from_iter((0..all.len()).map(|rank| rank..rank + 1));
    let senders = if pattern.reduces() { &everyone } else { &each };
    let receivers =
        if matches!(pattern, AllReduce | Broadcast(_) | AllGather) { &everyone } else { &each };
    let between = |from: &Range<usize>, to: &Range<usize>| Move {
        sources: from.clone().map(|rank| (rank, all[rank].sent[to.start].start)).collect(),
        destinations: to.clone().map(|rank| (rank, all[rank].received[from.start].start)).collect(),
        bytes: all[from.start].sent[to.start].len(),
    };
    let moves = senders.iter().flat_map(|from| receivers.iter().map(move |to| between(from, to)));
    moves.filter(|each| each.bytes > 0).collect()
}
