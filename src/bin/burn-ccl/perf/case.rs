//! One line of the table: what each rank passes, and what it must get.

use std::ops::Range;

use burn_ccl::ReduceOperation;

/// The benchmarks of nccl-tests, under its names.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Benchmark {
    AllReduce,
    AllGather,
    Broadcast,
    ReduceScatter,
    Reduce,
    Alltoall,
    Alltoallv,
    Scatter,
    Gather,
    Sendrecv,
}

use Benchmark::*;

impl Benchmark {
    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Broadcast | Reduce | Scatter | Gather)
    }

    pub fn has_blocks(self) -> bool {
        !matches!(self, AllReduce | Broadcast | Reduce | Sendrecv)
    }

    /// Whether JSON lines and plots give the in-place time, as the drivers in `benches/rivals` do.
    pub fn is_usually_in_place(self) -> bool {
        matches!(self, AllReduce | Broadcast)
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines them.
    pub fn bus_factor(self, size: usize) -> f64 {
        let remote = (size - 1) as f64 / size as f64;
        match self {
            AllReduce => 2.0 * remote,
            _ if self.has_blocks() => remote,
            _ => 1.0,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Case {
    pub benchmark: Benchmark,
    /// The elements in the largest buffer: a multiple of `size` where there are blocks.
    pub count: usize,
    pub op: Option<ReduceOperation>,
    pub root: Option<usize>,
    pub rank: usize,
    pub size: usize,
}

/// Part of an output: the inputs of `ranks` at `positions`, reduced if there are several ranks.
pub struct Source {
    pub ranks: Range<usize>,
    pub positions: Range<usize>,
}

impl Case {
    pub fn block(&self) -> usize {
        self.count / self.size
    }

    pub fn is_root(&self) -> bool {
        self.root.is_none_or(|root| root == self.rank)
    }

    /// What `rank` sends to each rank in an all-to-all with variable counts, and also what it
    /// receives from each. They differ, but add up to `count`.
    pub fn variable_counts(&self, rank: usize) -> Vec<usize> {
        let unit = self.block() / self.size;
        let count =
            |peer| self.block() + 2 * unit * ((rank + peer) % self.size) - unit * (self.size - 1);
        (0..self.size).map(count).collect()
    }

    pub fn input_length(&self) -> usize {
        match self.benchmark {
            AllGather | Gather => self.block(),
            Scatter if !self.is_root() => 0,
            _ => self.count,
        }
    }

    pub fn output_length(&self) -> usize {
        self.sources().iter().map(|source| source.positions.len()).sum()
    }

    /// Where a buffer of `length` lies within the one buffer of a call in place.
    pub fn in_place(&self, length: usize) -> Range<usize> {
        let is_own_block = length < self.input_length().max(self.output_length()) && length > 0;
        let start = if is_own_block { self.rank * length } else { 0 };
        start..start + length
    }

    /// The parts of this rank's output, in order. This defines the right result.
    pub fn sources(&self) -> Vec<Source> {
        let (whole, own) =
            (0..self.count, self.rank * self.block()..(self.rank + 1) * self.block());
        let from = |rank: usize, positions| Source { ranks: rank..rank + 1, positions };
        let from_each = |positions: &dyn Fn(usize) -> Range<usize>| {
            (0..self.size).map(|rank| from(rank, positions(rank))).collect()
        };
        let root = self.root.unwrap_or(0);
        match self.benchmark {
            Reduce | Gather if !self.is_root() => Vec::new(),
            AllReduce | Reduce => vec![Source { ranks: 0..self.size, positions: whole }],
            ReduceScatter => vec![Source { ranks: 0..self.size, positions: own }],
            Broadcast => vec![from(root, whole)],
            Scatter => vec![from(root, own)],
            Sendrecv => vec![from((self.rank + self.size - 1) % self.size, whole)],
            AllGather | Gather => from_each(&|_| 0..self.block()),
            Alltoall => from_each(&|_| own.clone()),
            Alltoallv => from_each(&|rank| {
                let counts = self.variable_counts(rank);
                let start = counts[..self.rank].iter().sum();
                start..start + counts[self.rank]
            }),
        }
    }
}
