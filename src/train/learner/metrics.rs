//! A metric logger that joins the ranks' training figures, where their outputs cannot be joined.
//!
//! Checkpointing, early stopping and the summary all read an epoch's final figure. That can be
//! worked out from the ranks' own only if it is a mean over the batches.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use burn::train::logger::MetricLogger;
use burn::train::metric::store::{EpochSummary, MetricsUpdate, Split};
use burn::train::metric::{MetricDefinition, MetricEntry, MetricId, NumericEntry};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::communicator::Communicator;
use crate::error::Result;

#[derive(Clone)]
pub struct GroupMetrics(Arc<Mutex<State>>);

struct State {
    logger: Box<dyn MetricLogger>,
    names: HashMap<MetricId, String>,
    /// Each update is held until the next, since the last one of a split has the final figures.
    update: Option<(MetricsUpdate, usize, Split)>,
    summary: Option<EpochSummary>,
    /// Over the batches of the split so far.
    sums: HashMap<MetricId, Sums>,
    /// The training metrics that have no figure.
    withheld: HashSet<String>,
    /// One of those, once something has tried to go by it.
    misread: Option<String>,
}

#[derive(Clone, Copy, Default)]
struct Sums {
    batches: usize,
    count: usize,
    values: f64,
    logarithms: f64,
}

/// One rank's figure for an epoch.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Figure {
    value: f64,
    weight: f64,
    is_arithmetic_mean: bool,
    /// As perplexity is.
    is_geometric_mean: bool,
}

impl GroupMetrics {
    pub fn new(logger: impl MetricLogger + 'static) -> Self {
        Self(Arc::new(Mutex::new(State {
            logger: Box::new(logger),
            names: HashMap::new(),
            update: None,
            summary: None,
            sums: HashMap::new(),
            withheld: HashSet::new(),
            misread: None,
        })))
    }

    /// Replaces the final figures by the group's, once all of the split's events have been logged.
    /// This rank has seen `samples` in it.
    pub fn join(&self, comm: &Communicator, samples: usize) -> Result<()> {
        let State { names, update, sums, withheld, .. } = &mut *self.0.lock();
        let finals = update.iter_mut().flat_map(|held| &mut held.0.entries_numeric);
        let mut own = BTreeMap::new();
        let mut entries = Vec::new();
        for entry in finals.map(|update| &mut update.entry) {
            if let Some((name, last)) = names.get(&entry.metric_id).zip(parse(entry)) {
                let sums = sums.get(&entry.metric_id).copied().unwrap_or_default();
                own.insert(name.clone(), sums.figure(&last, samples));
                entries.push((name, entry));
            }
        }
        let all = comm.all_gather_value(&own)?;
        for (name, entry) in entries {
            let figures: Vec<_> = all.iter().filter_map(|rank| rank.get(name).copied()).collect();
            let joined = join_figures(&figures).unwrap_or_else(|| {
                if withheld.insert(name.clone()) {
                    tracing::warn!("{}; it is logged as NaN", refusal(name));
                }
                f64::NAN
            });
            entry.serialized_entry.serialized = NumericEntry::Final(joined).serialize();
        }
        Ok(())
    }

    /// Ends a split, once all its events have been logged.
    pub fn release(&self) {
        let state = &mut *self.0.lock();
        if let Some((update, epoch, split)) = state.update.take() {
            state.logger.log(update, epoch, &split);
        }
        if let Some(summary) = state.summary.take() {
            state.logger.log_epoch_summary(summary);
        }
        state.sums.clear();
    }

    /// Fails if checkpointing or early stopping has asked for a figure that there is not.
    pub fn check_reads(&self, comm: &Communicator) -> Result<()> {
        let misread = self.0.lock().misread.take();
        misread.map_or(Ok(()), |name| Err(comm.invalid(refusal(&name))))
    }
}

fn refusal(name: &str) -> String {
    format!(
        "the training metric `{name}` is no mean over batches, and the ranks' outputs are too large \
         to share or of a type that is not Burn's: use it as a validation metric"
    )
}

fn parse(entry: &MetricEntry) -> Option<NumericEntry> {
    NumericEntry::deserialize(&entry.serialized_entry.serialized).ok()
}

impl Sums {
    fn add(&mut self, batch: &NumericEntry) {
        let count = match batch {
            NumericEntry::Aggregated { count: 0, .. } => return,
            NumericEntry::Aggregated { count, .. } => *count,
            _ => 1,
        };
        self.batches += 1;
        self.count += count;
        self.values += batch.current() * count as f64;
        self.logarithms += batch.current().ln() * count as f64;
    }

    fn figure(mut self, last: &NumericEntry, samples: usize) -> Figure {
        let has_batches = self.batches > 0;
        // Without a final entry, Burn takes the mean of all lines.
        let value = match last {
            NumericEntry::Final(value) => *value,
            _ => {
                self.add(last);
                self.values / self.count as f64
            }
        };
        let is_near = |mean: f64| {
            let is_lost = !mean.is_finite() && !value.is_finite();
            has_batches && (is_lost || (mean - value).abs() <= 1e-6 * value.abs())
        };
        Figure {
            value,
            // A loss counts each batch once, whatever its size.
            weight: if self.count == self.batches { samples } else { self.count } as f64,
            is_arithmetic_mean: is_near(self.values / self.count as f64),
            is_geometric_mean: is_near((self.logarithms / self.count as f64).exp()),
        }
    }
}

fn join_figures(figures: &[Figure]) -> Option<f64> {
    let total: f64 = figures.iter().map(|figure| figure.weight).sum();
    let mean_of = |map: fn(f64) -> f64| {
        figures.iter().map(|figure| map(figure.value) * figure.weight / total).sum::<f64>()
    };
    match figures {
        [only] => Some(only.value),
        _ if figures.iter().all(|figure| figure.is_arithmetic_mean) => Some(mean_of(|it| it)),
        _ if figures.iter().all(|figure| figure.is_geometric_mean) => Some(mean_of(f64::ln).exp()),
        _ => None,
    }
}

impl MetricLogger for GroupMetrics {
    fn log(&mut self, update: MetricsUpdate, epoch: usize, split: &Split) {
        let state = &mut *self.0.lock();
        let Some((batch, epoch, split)) = state.update.replace((update, epoch, split.clone()))
        else {
            return;
        };
        for entry in batch.entries_numeric.iter().map(|update| &update.entry) {
            if let Some(value) = parse(entry) {
                state.sums.entry(entry.metric_id.clone()).or_default().add(&value);
            }
        }
        state.logger.log(batch, epoch, &split);
    }

    fn read_numeric(
        &mut self,
        name: &str,
        epoch: usize,
        split: &Split,
    ) -> Result<Vec<NumericEntry>, String> {
        let state = &mut *self.0.lock();
        if *split == Split::Train && state.withheld.contains(name) {
            state.misread = Some(name.into());
        }
        state.logger.read_numeric(name, epoch, split)
    }

    fn log_metric_definition(&mut self, definition: MetricDefinition) {
        let state = &mut *self.0.lock();
        state.names.insert(definition.metric_id.clone(), definition.name.to_string());
        state.logger.log_metric_definition(definition);
    }

    fn log_epoch_summary(&mut self, summary: EpochSummary) {
        self.0.lock().summary = Some(summary);
    }
}
