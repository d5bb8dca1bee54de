//! Which of a sender's tiles are free.

use std::ops::Range;

pub struct TilePool {
    /// The tile that was freed last comes first, as it is the likeliest to be in cache.
    free: Vec<usize>,
    first: usize,
    refs: Vec<u32>,
}

impl TilePool {
    pub fn new(tiles: Range<usize>) -> Self {
        Self { first: tiles.start, refs: vec![0; tiles.len()], free: tiles.rev().collect() }
    }

    /// A free tile, with a reference count of zero.
    pub fn take(&mut self) -> usize {
        self.free.pop().expect("there is a tile for every message that can be in flight")
    }

    pub fn add_ref(&mut self, tile: usize) {
        self.refs[tile - self.first] += 1;
    }

    pub fn drop_ref(&mut self, tile: usize) {
        let refs = &mut self.refs[tile - self.first];
        *refs -= 1;
        if *refs == 0 {
            self.free.push(tile);
        }
    }
}
