//! Combines the ranks' values of a metric for one epoch. That works if it is a mean over batches.

use burn::train::metric::NumericEntry;
use serde::{Deserialize, Serialize};

/// One rank's value of a metric for one epoch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct EpochMetric {
    value: f64,
    /// Sums over its batches, each weighted as it counts for the group.
    sums: Sums,
    is_arithmetic_mean: bool,
    /// Perplexity is one.
    is_geometric_mean: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Sums {
    weights: f64,
    values: f64,
    logarithms: f64,
}

impl EpochMetric {
    /// From the entries in a metric's log, and this rank's fraction of each global batch.
    pub fn new(batches: &[NumericEntry], last: &NumericEntry, fractions: &[f64]) -> Self {
        let count = |batch: &NumericEntry| match batch {
            NumericEntry::Aggregated { count, .. } => *count,
            _ => 1,
        };
        let own = Sums::of(batches, batches.iter().map(|batch| count(batch) as f64));
        // A loss counts each batch once, whatever its size.
        let counts_batches =
            batches.len() == fractions.len() && batches.iter().all(|it| count(it) == 1);
        let value = last.current();
        let is_near = |mean: f64| {
            let is_lost = !mean.is_finite() && !value.is_finite();
            !batches.is_empty() && (is_lost || (mean - value).abs() <= 1e-6 * value.abs())
        };
        // Without a final entry Burn takes the mean of the logged entries, which is meaningless
        // here for a running count or maximum.
        let values = || batches.iter().map(NumericEntry::current);
        let is_running = values().is_sorted() || values().rev().is_sorted();
        let is_mean_of_lines = !matches!(last, NumericEntry::Final(_)) && !is_running;
        Self {
            value,
            sums: if counts_batches { Sums::of(batches, fractions.iter().copied()) } else { own },
            is_arithmetic_mean: is_mean_of_lines || is_near(own.arithmetic_mean()),
            is_geometric_mean: is_near(own.geometric_mean()),
        }
    }

    /// `None` if the metric is not a mean.
    pub fn join(figures: &[Self]) -> Option<f64> {
        let mut all = Sums::default();
        for Self { sums, .. } in figures {
            all.weights += sums.weights;
            all.values += sums.values;
            all.logarithms += sums.logarithms;
        }
        match figures {
            [only] => Some(only.value),
            _ if figures.iter().all(|it| it.is_arithmetic_mean) => Some(all.arithmetic_mean()),
            _ if figures.iter().all(|it| it.is_geometric_mean) => Some(all.geometric_mean()),
            _ => None,
        }
    }
}

impl Sums {
    fn of(batches: &[NumericEntry], weights: impl Iterator<Item = f64>) -> Self {
        let mut sums = Self::default();
        for (batch, weight) in batches.iter().zip(weights).filter(|&(_, weight)| weight > 0.0) {
            sums.weights += weight;
            sums.values += weight * batch.current();
            sums.logarithms += weight * batch.current().ln();
        }
        sums
    }

    fn arithmetic_mean(self) -> f64 {
        self.values / self.weights
    }

    fn geometric_mean(self) -> f64 {
        (self.logarithms / self.weights).exp()
    }
}

#[cfg(test)]
mod tests {
    use burn::train::metric::NumericEntry::{self, Final, Value};

    use super::EpochMetric;

    fn join(ranks: [(&[f64], NumericEntry, &[f64]); 2]) -> Option<f64> {
        EpochMetric::join(&ranks.map(|(batches, last, fractions)| {
            let batches: Vec<_> = batches.iter().copied().map(Value).collect();
            EpochMetric::new(&batches, &last, fractions)
        }))
    }

    #[test]
    fn a_loss_is_the_mean_over_the_groups_batches() {
        // The global batches have losses of 2 and 8, and rank 1 has no part in the last.
        let ranks =
            [(&[1.0, 8.0][..], Final(4.5), &[0.75, 1.0][..]), (&[5.0], Final(5.0), &[0.25])];
        assert_eq!(join(ranks), Some(5.0));
    }

    #[test]
    fn lines_are_joined_unless_they_are_a_running_figure() {
        let twice = |lines: &[f64]| join([(); 2].map(|()| (lines, Value(lines[2]), &[0.5; 3][..])));
        assert_eq!(twice(&[1.0, 6.0, 2.0]), Some(3.0));
        assert_eq!(twice(&[1.0, 2.0, 6.0]), None);
    }
}
