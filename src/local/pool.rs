//! Which of a sender's tiles are free.

use std::ops::Range;

pub struct TilePool {
    /// The tile that was freed last comes first, as it is the likeliest to be in cache.
    free: Vec<usize>,
    tiles: Range<usize>,
    /// Of the tiles that have been used so far.
    refs: Vec<u32>,
}

impl TilePool {
    pub fn new(tiles: Range<usize>) -> Self {
        Self { tiles, refs: Vec::new(), free: Vec::new() }
    }

    /// A free tile, with a reference count of zero.
    pub fn take(&mut self) -> usize {
        self.free.pop().unwrap_or_else(|| self.take_unused())
    }

    #[cold]
    fn take_unused(&mut self) -> usize {
        let tile = self.tiles.start + self.refs.len();
        assert!(tile < self.tiles.end, "there is a tile for every message that can be in flight");
        self.refs.push(0);
        self.free.reserve(self.refs.len());
        tile
    }

    pub fn add_ref(&mut self, tile: usize) {
        self.refs[tile - self.tiles.start] += 1;
    }

    pub fn drop_ref(&mut self, tile: usize) {
        let refs = &mut self.refs[tile - self.tiles.start];
        *refs -= 1;
        if *refs == 0 {
            self.free.push(tile);
        }
    }
}
