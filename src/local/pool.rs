//! Which of a sender's tiles are free.

use std::ops::Range;

pub struct Pool {
    /// The tile that was freed last comes first, as it is the likeliest to be in cache.
    free: Vec<usize>,
    first: usize,
    holders: Vec<u32>,
}

impl Pool {
    pub fn new(tiles: Range<usize>) -> Self {
        Self { first: tiles.start, holders: vec![0; tiles.len()], free: tiles.rev().collect() }
    }

    /// A tile without holders.
    pub fn take(&mut self) -> usize {
        self.free.pop().expect("there is a tile for every message that can be in flight")
    }

    pub fn hold(&mut self, tile: usize) {
        self.holders[tile - self.first] += 1;
    }

    pub fn let_go(&mut self, tile: usize) {
        let holders = &mut self.holders[tile - self.first];
        *holders -= 1;
        if *holders == 0 {
            self.free.push(tile);
        }
    }
}
