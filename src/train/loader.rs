//! One rank's part of a data loader.
//!
//! A batch must be drawn from the whole data set, or batch normalisation on sorted data learns one
//! class on each rank. But all that Burn's loaders offer is to be cut into ranges. So:
//!
//! | Given | A rank |
//! |---|---|
//! | The data set | Loads its share of each epoch's shuffle |
//! | A loader whose order is the same on every rank | Runs it all, and keeps every n-th batch |
//! | Any other loader | Cuts it, which a model with running statistics refuses |

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::data::dataloader::{BatchDataLoader, DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::{Dataset, DatasetError};
use burn::tensor::Device;
use parking_lot::RwLock;

pub type Loader<O> = Arc<dyn DataLoader<O>>;

/// What a part counts its progress in. That is also how it is known behind `dyn DataLoader`.
const UNIT: &str = "items of this rank";

thread_local! {
    /// How many passes over cut loaders this thread has under way.
    static CUT_PASSES: Cell<usize> = const { Cell::new(0) };
}

/// Whether this thread's batches come from one range of the data.
pub fn is_reading_a_cut() -> bool {
    CUT_PASSES.get() > 0
}

/// Whether `loader` is a rank's part already.
#[cfg(feature = "train")]
pub fn is_part<O>(loader: &dyn DataLoader<O>) -> bool {
    loader.slice(0, 0).iter().progress().unit.as_deref() == Some(UNIT)
}

/// `copy` gives a copy of `whole`, to load a batch from without changing its next shuffle.
pub fn divide<O: 'static>(
    whole: Loader<O>,
    rank: usize,
    size: usize,
    copy: impl FnOnce() -> Loader<O>,
) -> Loader<O> {
    if size == 1 {
        return whole;
    }
    // Where each rank's part would start, if they were laid end to end.
    let total = whole.num_items();
    let start = |rank: usize, batch: usize| {
        let (rounds, rest) = (total / (batch * size), total % (batch * size));
        rounds * batch * rank + rest.min(batch * rank)
    };
    if !has_fixed_order(&*whole) {
        return Part::new(whole.slice(start(rank, 1), start(rank + 1, 1)), Division::Cut);
    }
    let batch = first_batch_size(&*copy()).max(1);
    let (start, end) = (start(rank, batch), start(rank + 1, batch));
    Part::new(whole, Division::Dealt { rank, size, start, length: end - start })
}

/// Workers hand in their batches in whatever order they finish them. Of a loader behind `dyn`,
/// only its size tells Burn's loader without workers from the rest.
fn has_fixed_order<O>(loader: &dyn DataLoader<O>) -> bool {
    size_of_val(loader) == size_of::<BatchDataLoader<(), O>>()
}

fn first_batch_size<O>(loader: &dyn DataLoader<O>) -> usize {
    let mut batches = loader.iter();
    batches.next();
    batches.progress().items_processed
}

/// A loader that `build` makes over the samples `indices(epoch)` of `dataset`.
pub fn draw<I: 'static, O: 'static>(
    dataset: impl Dataset<I> + 'static,
    indices: impl Fn(usize) -> Vec<usize> + Send + Sync + 'static,
    build: impl FnOnce(Arc<dyn Dataset<I>>) -> Loader<O>,
) -> Loader<O> {
    let current = Arc::new(RwLock::new(indices(0)));
    let inner = build(Arc::new(Selection { dataset, indices: current.clone() }));
    let start_epoch = move |epoch| *current.write() = indices(epoch);
    Part::new(inner, Division::Drawn(Arc::new(start_epoch)))
}

/// Its samples change from epoch to epoch, so that one loader and its workers serve them all.
struct Selection<D> {
    dataset: D,
    indices: Arc<RwLock<Vec<usize>>>,
}

impl<D: Dataset<I>, I> Dataset<I> for Selection<D> {
    fn get(&self, index: usize) -> Result<I, DatasetError> {
        let index = self.indices.read()[index];
        self.dataset.get(index)
    }

    fn get_many(&self, mut indices: Vec<usize>) -> Result<Vec<I>, DatasetError> {
        let current = self.indices.read();
        indices.iter_mut().for_each(|index| *index = current[*index]);
        drop(current);
        self.dataset.get_many(indices)
    }

    fn len(&self) -> usize {
        self.indices.read().len()
    }
}

#[derive(Clone)]
enum Division {
    /// The inner loader has this rank's samples, once this has been told the epoch.
    Drawn(Arc<dyn Fn(usize) + Send + Sync>),
    /// The inner loader is the whole one. This rank gets `length` samples, and those before it
    /// `start`.
    Dealt { rank: usize, size: usize, start: usize, length: usize },
    /// The inner loader is a range of the whole one.
    Cut,
}

struct Part<O> {
    inner: Loader<O>,
    division: Division,
    epoch: AtomicUsize,
}

impl<O: 'static> Part<O> {
    #[expect(clippy::new_ret_no_self, reason = "a part is only ever used as a loader")]
    fn new(inner: Loader<O>, division: Division) -> Loader<O> {
        Arc::new(Self { inner, division, epoch: AtomicUsize::new(0) })
    }

    fn with(&self, inner: Loader<O>, division: Division) -> Loader<O> {
        Arc::new(Self { inner, division, epoch: self.epoch.load(Ordering::Relaxed).into() })
    }
}

impl<O: 'static> DataLoader<O> for Part<O> {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<O> + 'a> {
        match &self.division {
            Division::Drawn(start_epoch) => start_epoch(self.epoch.fetch_add(1, Ordering::Relaxed)),
            Division::Dealt { .. } => {}
            Division::Cut => CUT_PASSES.set(CUT_PASSES.get() + 1),
        }
        Box::new(Pass { part: self, inner: self.inner.iter(), batches: 0, samples: 0 })
    }

    fn num_items(&self) -> usize {
        match self.division {
            Division::Dealt { length, .. } => length,
            _ => self.inner.num_items(),
        }
    }

    fn to_device(&self, device: &Device) -> Loader<O> {
        self.with(self.inner.to_device(device), self.division.clone())
    }

    fn slice(&self, from: usize, to: usize) -> Loader<O> {
        match self.division {
            Division::Dealt { start, .. } => {
                self.with(self.inner.slice(start + from, start + to), Division::Cut)
            }
            _ => self.with(self.inner.slice(from, to), self.division.clone()),
        }
    }
}

/// One epoch of a part.
struct Pass<'a, O: 'static> {
    part: &'a Part<O>,
    inner: Box<dyn DataLoaderIterator<O> + 'a>,
    /// Of the inner loader.
    batches: usize,
    /// Of this rank.
    samples: usize,
}

impl<O> Iterator for Pass<'_, O> {
    type Item = Result<O, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let before = self.inner.progress().items_processed;
            let batch = self.inner.next()?;
            let is_own = match self.part.division {
                Division::Dealt { rank, size, .. } => self.batches % size == rank,
                _ => true,
            };
            self.batches += usize::from(batch.is_ok());
            if is_own || batch.is_err() {
                self.samples += self.inner.progress().items_processed.saturating_sub(before);
                return Some(batch);
            }
        }
    }
}

impl<O> DataLoaderIterator<O> for Pass<'_, O> {
    fn progress(&self) -> Progress {
        Progress::new(self.samples, self.part.num_items(), Some(UNIT.into()))
    }
}

impl<O> Drop for Pass<'_, O> {
    fn drop(&mut self) {
        if let Division::Cut = self.part.division {
            CUT_PASSES.set(CUT_PASSES.get() - 1);
        }
    }
}
