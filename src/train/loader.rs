//! One rank's part of a data loader.
//!
//! A batch must be drawn from the whole data set, or batch normalisation on sorted data learns one
//! class on each rank. That needs the data set, since Burn's loaders can only be cut into ranges.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::{Dataset, DatasetError};
use burn::tensor::Device;
use parking_lot::RwLock;

pub type Loader<O> = Arc<dyn DataLoader<O>>;

/// The prefix of the unit in a [`RankLoader`]'s progress, which identifies one behind
/// `dyn DataLoader`.
const UNIT: &str = "items of this rank in pass";

thread_local! {
    /// How many passes this thread has under way over loaders that are one range of the data.
    static CUT_PASSES: Cell<usize> = const { Cell::new(0) };
}

/// Whether this thread's batches come from one range of the data.
pub fn is_reading_a_cut() -> bool {
    CUT_PASSES.get() > 0
}

/// If `loader` is a rank's part, a text that names its next pass.
#[cfg(feature = "train")]
pub fn next_pass_of_part<O>(loader: &dyn DataLoader<O>) -> Option<String> {
    loader.slice(0, 0).iter().progress().unit.filter(|unit| unit.starts_with(UNIT))
}

/// This rank's range of `whole`.
pub fn cut<O: 'static>(whole: &dyn DataLoader<O>, rank: usize, size: usize) -> Loader<O> {
    let total = whole.num_items();
    let start = |rank: usize| total / size * rank + rank.min(total % size);
    let inner = whole.slice(start(rank), start(rank + 1));
    if size == 1 { inner } else { Arc::new(RankLoader { inner, shuffle: None, passes: 0.into() }) }
}

/// A loader that `build` makes over the samples `indices(epoch)` of `dataset`.
pub fn draw<I: 'static, O: 'static>(
    dataset: impl Dataset<I> + 'static,
    indices: impl Fn(usize) -> Vec<usize> + Send + Sync + 'static,
    build: impl FnOnce(Arc<dyn Dataset<I>>) -> Loader<O>,
) -> Loader<O> {
    let current = RwLock::new((0, indices(0)));
    let shuffle = Arc::new(Shuffle { indices: Box::new(indices), current });
    let inner = build(Arc::new(Selection { dataset, shuffle: shuffle.clone() }));
    Arc::new(RankLoader { inner, shuffle: Some(shuffle), passes: 0.into() })
}

/// This rank's samples, which change from epoch to epoch so that one loader and its workers serve
/// them all.
struct Shuffle {
    indices: Box<dyn Fn(usize) -> Vec<usize> + Send + Sync>,
    /// An epoch, and its indices.
    current: RwLock<(usize, Vec<usize>)>,
}

impl Shuffle {
    fn epoch(&self) -> usize {
        self.current.read().0
    }

    fn set_epoch(&self, epoch: usize) {
        if epoch != self.epoch() {
            *self.current.write() = (epoch, (self.indices)(epoch));
        }
    }
}

struct Selection<D> {
    dataset: D,
    shuffle: Arc<Shuffle>,
}

impl<D: Dataset<I>, I> Dataset<I> for Selection<D> {
    fn get(&self, index: usize) -> Result<I, DatasetError> {
        let index = self.shuffle.current.read().1[index];
        self.dataset.get(index)
    }

    fn get_many(&self, mut indices: Vec<usize>) -> Result<Vec<I>, DatasetError> {
        let current = self.shuffle.current.read();
        indices.iter_mut().for_each(|index| *index = current.1[*index]);
        drop(current);
        self.dataset.get_many(indices)
    }

    fn len(&self) -> usize {
        self.shuffle.current.read().1.len()
    }
}

struct RankLoader<O> {
    inner: Loader<O>,
    /// `None` if the inner loader is a range of the whole one.
    shuffle: Option<Arc<Shuffle>>,
    passes: AtomicUsize,
}

impl<O: 'static> RankLoader<O> {
    fn with(&self, inner: Loader<O>) -> Loader<O> {
        let passes = self.passes.load(Ordering::Relaxed).into();
        Arc::new(Self { inner, shuffle: self.shuffle.clone(), passes })
    }
}

impl<O: 'static> DataLoader<O> for RankLoader<O> {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<O> + 'a> {
        let shuffle = self.shuffle.as_deref();
        let epoch = self.passes.fetch_add(1, Ordering::Relaxed);
        match shuffle {
            Some(shuffle) => shuffle.set_epoch(epoch),
            None => CUT_PASSES.set(CUT_PASSES.get() + 1),
        }
        Box::new(Pass { inner: self.inner.iter(), shuffle, epoch })
    }

    fn num_items(&self) -> usize {
        self.inner.num_items()
    }

    fn to_device(&self, device: &Device) -> Loader<O> {
        self.with(self.inner.to_device(device))
    }

    fn slice(&self, start: usize, end: usize) -> Loader<O> {
        self.with(self.inner.slice(start, end))
    }
}

struct Pass<'a, O> {
    inner: Box<dyn DataLoaderIterator<O> + 'a>,
    shuffle: Option<&'a Shuffle>,
    epoch: usize,
}

impl<O> Iterator for Pass<'_, O> {
    type Item = Result<O, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        let batch = self.inner.next()?;
        if self.shuffle.is_some_and(|shuffle| shuffle.epoch() != self.epoch) {
            let cause = "another pass over this loader has begun, with the next epoch's samples";
            return Some(Err(DatasetError::new(std::io::Error::other(cause))));
        }
        Some(batch)
    }
}

impl<O> DataLoaderIterator<O> for Pass<'_, O> {
    fn progress(&self) -> Progress {
        Progress { unit: Some(format!("{UNIT} {}", self.epoch + 1)), ..self.inner.progress() }
    }
}

impl<O> Drop for Pass<'_, O> {
    fn drop(&mut self) {
        if self.shuffle.is_none() {
            CUT_PASSES.set(CUT_PASSES.get() - 1);
        }
    }
}
