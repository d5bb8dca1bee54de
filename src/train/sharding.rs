//! Each rank's part of the data.

use std::sync::Arc;

use burn::data::dataloader::DataLoader;
use burn::data::dataset::Dataset;
use burn::data::dataset::transform::SelectionDataset;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64Mcg;

use super::loader;
use crate::communicator::Communicator;
use crate::element::DataType;
use crate::error::Result;
use crate::group::control;
use crate::signature::{Purpose, Signature, digest};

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
    /// For a data set of `samples` items. It is an error if the ranks pass different numbers. Rank
    /// 0's seed is used.
    pub fn new(comm: &Communicator, samples: usize, seed: u64) -> Result<Self> {
        let signature = Signature::new(Purpose::Sharding).on(DataType::U8, &[samples]);
        control::barrier(&comm.endpoint, signature)?;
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

    /// A loader over this rank's samples of `dataset`, which are new [`indices`](Self::indices) in
    /// each pass over it. So all ranks make the same passes, one at a time. `build` makes the loader,
    /// and need not shuffle.
    ///
    /// This is the fastest way to load, and suits every model, the `Learner`, and workers.
    ///
    /// ```
    /// # use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
    /// # use burn::data::dataset::{Dataset, InMemDataset};
    /// # use burn_ccl::train::Sharding;
    /// # struct Stack;
    /// # impl Batcher<u8, Vec<u8>> for Stack {
    /// #     fn batch(&self, items: Vec<u8>, _: &burn::tensor::Device) -> Vec<u8> { items }
    /// # }
    /// # let (comm, data) = (burn_ccl::Communicator::from_env()?, InMemDataset::new(vec![0; 99]));
    /// let builder = DataLoaderBuilder::new(Stack).batch_size(64).num_workers(4);
    /// let loader = Sharding::new(&comm, data.len(), 42)?.build_loader(data, |own| builder.build(own));
    /// # assert_eq!(loader.iter().count(), 2);
    /// # Ok::<(), burn_ccl::CollectiveError>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `dataset` does not have the number of samples that this was made for.
    pub fn build_loader<I: 'static, O: 'static>(
        &self,
        dataset: impl Dataset<I> + 'static,
        build: impl FnOnce(Arc<dyn Dataset<I>>) -> Arc<dyn DataLoader<O>>,
    ) -> Arc<dyn DataLoader<O>> {
        assert_eq!(dataset.len(), self.samples, "the data set is not the one that was sharded");
        let sharding = *self;
        loader::draw(dataset, move |epoch| sharding.indices(epoch), build)
    }

    /// This rank's part of a loader over the whole set. A loader can only be cut, so the part is
    /// one range of the set in every epoch, and the loader's own shuffle reorders it.
    ///
    /// [`DataParallel`](super::DataParallel) refuses to train running statistics on such batches,
    /// which [`build_loader`](Self::build_loader) draws from the whole set.
    ///
    /// # Panics
    ///
    /// If `loader` does not have the number of samples that this was made for.
    pub fn loader<O: 'static>(&self, loader: &dyn DataLoader<O>) -> Arc<dyn DataLoader<O>> {
        assert_eq!(loader.num_items(), self.samples, "the loader is not the one that was sharded");
        loader::cut(loader, self.rank, self.size)
    }
}
