//! A metric logger whose final figure for each epoch is that of the whole group.
//!
//! Checkpointing, early stopping and the summary all read that figure.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn::train::logger::MetricLogger;
use burn::train::metric::store::{EpochSummary, MetricsUpdate, Split};
use burn::train::metric::{MetricDefinition, MetricId, NumericEntry};
use parking_lot::Mutex;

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
}

impl GroupMetrics {
    pub fn new(logger: impl MetricLogger + 'static) -> Self {
        let state =
            State { logger: Box::new(logger), names: HashMap::new(), update: None, summary: None };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Ends a split in which this rank has seen `samples`, once all its events have been logged.
    pub fn conclude(&self, comm: &Communicator, samples: usize) -> Result<()> {
        let State { logger, names, update, summary } = &mut *self.0.lock();
        let mut figures =
            Vec::from_iter(update.iter_mut().flat_map(|held| &mut held.0.entries_numeric));
        let own = figures.iter().filter_map(|figure| {
            let value =
                NumericEntry::deserialize(&figure.entry.serialized_entry.serialized).ok()?;
            Some((names.get(&figure.entry.metric_id)?.clone(), value.current()))
        });
        let all =
            comm.all_gather_value(&(samples, BTreeMap::from_iter(own.filter(|_| samples > 0))))?;
        for figure in &mut figures {
            let name = names.get(&figure.entry.metric_id);
            let terms = all
                .iter()
                .filter_map(|(samples, values)| Some((*samples as f64, values.get(name?)?)));
            let (weight, sum) = terms.fold((0.0, 0.0), |(weight, sum), (samples, value)| {
                (weight + samples, sum + samples * value)
            });
            if weight > 0.0 {
                figure.entry.serialized_entry.serialized =
                    NumericEntry::Final(sum / weight).serialize();
            }
        }
        update
            .take()
            .into_iter()
            .for_each(|(update, epoch, split)| logger.log(update, epoch, &split));
        summary.take().into_iter().for_each(|summary| logger.log_epoch_summary(summary));
        Ok(())
    }
}

impl MetricLogger for GroupMetrics {
    fn log(&mut self, update: MetricsUpdate, epoch: usize, split: &Split) {
        let state = &mut *self.0.lock();
        if let Some((update, epoch, split)) = state.update.replace((update, epoch, split.clone())) {
            state.logger.log(update, epoch, &split);
        }
    }

    fn read_numeric(
        &mut self,
        name: &str,
        epoch: usize,
        split: &Split,
    ) -> Result<Vec<NumericEntry>, String> {
        self.0.lock().logger.read_numeric(name, epoch, split)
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
