//! Each rank's part of the data.

use std::sync::Arc;

use burn::data::dataloader::DataLoader;
use burn::data::dataset::Dataset;
use burn::data::dataset::transform::SelectionDataset;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64Mcg;

use crate::communicator::Communicator;
use crate::error::Result;
use crate::signature::{Collective, Signature, digest};

/// Divides a data set among the ranks, with no sample dropped or repeated. The parts differ in
/// length by one at most.
///
/// ```
/// # let comm = burn_ccl::Communicator::from_env()?;
/// let sharding = burn_ccl::train::Sharding::new(&comm, 1000, 42)?;
/// for epoch in 0..3 {
///     for batch in sharding.indices(epoch).chunks(64) {
///         // Load these samples, and take a step.
///     }
/// }
/// # Ok::<(), burn_ccl::CollectiveError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Sharding {
    rank: usize,
    size: usize,
    samples: usize,
    seed: u64,
}

impl Sharding {
    /// For a data set of `samples`, which is an error unless all ranks agree. Rank 0's seed counts.
    pub fn new(comm: &Communicator, samples: usize, seed: u64) -> Result<Self> {
        comm.synchronize(
            Signature::new(Collective::Sharding).on(crate::element::DataType::U8, &[samples]),
        )?;
        Ok(Self {
            rank: comm.rank(),
            size: comm.size(),
            samples,
            seed: comm.broadcast_value(Some(&seed), 0)?,
        })
    }

    /// This rank's samples, from a shuffle of the whole set that is new in each epoch.
    pub fn indices(&self, epoch: usize) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.samples);
        order.shuffle(&mut Pcg64Mcg::seed_from_u64(digest([self.seed, epoch as u64])));
        order.into_iter().skip(self.rank).step_by(self.size).collect()
    }

    /// The [`indices`](Self::indices) of `dataset`, as a data set for one epoch's loader.
    ///
    /// # Panics
    ///
    /// If `dataset` does not have the number of samples that this was made for.
    pub fn dataset<D: Dataset<I>, I: Clone + Send + Sync>(
        &self,
        dataset: &Arc<D>,
        epoch: usize,
    ) -> SelectionDataset<D, I> {
        assert_eq!(dataset.len(), self.samples, "the data set is not the one that was sharded");
        SelectionDataset::from_indices_unchecked(dataset.clone(), self.indices(epoch))
    }

    /// This rank's part of a loader over the whole set. A loader can only be cut, so the part is
    /// the same in every epoch, and the loader's own shuffle reorders it.
    ///
    /// # Panics
    ///
    /// If `loader` does not have the number of samples that this was made for.
    pub fn loader<O>(&self, loader: &dyn DataLoader<O>) -> Arc<dyn DataLoader<O>> {
        assert_eq!(loader.num_items(), self.samples, "the loader is not the one that was sharded");
        let start =
            |rank: usize| self.samples / self.size * rank + rank.min(self.samples % self.size);
        loader.slice(start(self.rank), start(self.rank + 1))
    }
}
