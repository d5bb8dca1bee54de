//! A metric logger that combines the ranks' training metrics, for outputs that cannot be gathered.
//!
//! Checkpointing, early stopping and the summary all read a metric's final value for the epoch.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use burn::train::logger::MetricLogger;
use burn::train::metric::store::{Aggregate, EpochSummary, EventStoreClient, MetricsUpdate, Split};
use burn::train::metric::{MetricDefinition, MetricEntry, MetricId, NumericEntry};
use parking_lot::Mutex;

use super::epoch_metric::EpochMetric;
use crate::communicator::Communicator;
use crate::error::Result;

#[derive(Clone)]
pub struct GroupMetrics(Arc<Mutex<LoggerState>>);

struct LoggerState {
    logger: Box<dyn MetricLogger>,
    names: HashMap<MetricId, String>,
    /// Each update is held until the next, since the last one of a split has the final values.
    update: Option<(MetricsUpdate, usize, Split)>,
    summary: Option<EpochSummary>,
    /// Each metric's entries in the split so far.
    batches: HashMap<MetricId, Vec<NumericEntry>>,
    /// How often a metric has been read.
    reads: usize,
    /// The training metrics that cannot be combined.
    withheld: HashSet<String>,
    /// A withheld metric that something has tried to read.
    misread: Option<String>,
}

impl GroupMetrics {
    pub fn new(logger: impl MetricLogger + 'static) -> Self {
        Self(Arc::new(Mutex::new(LoggerState {
            logger: Box::new(logger),
            names: HashMap::new(),
            update: None,
            summary: None,
            batches: HashMap::new(),
            reads: 0,
            withheld: HashSet::new(),
            misread: None,
        })))
    }

    /// Whether `store` reads its metrics from this logger, and not from one of the user's.
    pub fn is_first(&self, store: &EventStoreClient) -> bool {
        let before = self.0.lock().reads;
        query(store);
        self.0.lock().reads > before
    }

    /// Replaces the final values by the group's, once all of the split's events have been logged.
    /// `fractions` has this rank's fraction of each global batch.
    pub fn join(&self, comm: &Communicator, fractions: &[f64]) -> Result<()> {
        let LoggerState { names, update, batches, withheld, .. } = &mut *self.0.lock();
        let finals = update.iter_mut().flat_map(|held| &mut held.0.entries_numeric);
        let mut own = BTreeMap::new();
        let mut entries = Vec::new();
        for entry in finals.map(|update| &mut update.entry) {
            // Burn's system metrics are not about the data.
            let name = names.get(&entry.metric_id).filter(|name| !name.starts_with("CPU "));
            if let Some((name, last)) = name.zip(parse(entry)) {
                let batches = batches.get(&entry.metric_id).map_or(&[][..], Vec::as_slice);
                own.insert(name.clone(), EpochMetric::new(batches, &last, fractions));
                entries.push((name, entry));
            }
        }
        let all = comm.all_gather_value(&own)?;
        for (name, entry) in entries {
            let figures: Vec<_> = all.iter().filter_map(|rank| rank.get(name).copied()).collect();
            let joined = EpochMetric::join(&figures).unwrap_or_else(|| {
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
        state.batches.clear();
    }

    /// Fails if checkpointing or early stopping has read a withheld metric.
    pub fn check_reads(&self, comm: &Communicator) -> Result<()> {
        let misread = self.0.lock().misread.take();
        misread.map_or(Ok(()), |name| Err(comm.endpoint.invalid(refusal(&name))))
    }
}

/// Asks for a metric that does not exist. The store answers once it has logged all earlier events.
pub fn query(store: &EventStoreClient) {
    store.find_metric("", 0, Aggregate::Mean, &Split::Train);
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

impl MetricLogger for GroupMetrics {
    fn log(&mut self, update: MetricsUpdate, epoch: usize, split: &Split) {
        let state = &mut *self.0.lock();
        let Some((batch, epoch, split)) = state.update.replace((update, epoch, split.clone()))
        else {
            return;
        };
        for entry in batch.entries_numeric.iter().map(|update| &update.entry) {
            if let Some(value) = parse(entry) {
                state.batches.entry(entry.metric_id.clone()).or_default().push(value);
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
        state.reads += 1;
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
