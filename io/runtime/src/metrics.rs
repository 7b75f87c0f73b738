//! Counters that one core owns, and the metrics that a scrape reads from them.

use std::cell::Cell;

/// A number that only rises.
#[derive(Default)]
pub struct Counter(Cell<u64>);

impl Counter {
    /// Returns the new total.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.set(self.get() + amount);
        self.get()
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricKind {
    Counter,
    Gauge,
}

/// One value of one series.
#[derive(Clone, Debug)]
pub struct Metric {
    /// Without the prefix `millrace_`.
    pub name: &'static str,
    pub kind: MetricKind,
    pub help: &'static str,
    pub value: u64,
    /// The encoder escapes their values.
    pub labels: Vec<(&'static str, String)>,
}

impl Metric {
    pub fn counter(name: &'static str, help: &'static str, value: u64) -> Self {
        let (kind, labels) = (MetricKind::Counter, Vec::new());
        Self {
            name,
            kind,
            help,
            value,
            labels,
        }
    }

    pub fn gauge(name: &'static str, help: &'static str, value: u64) -> Self {
        Self {
            kind: MetricKind::Gauge,
            ..Self::counter(name, help, value)
        }
    }

    pub fn label(mut self, name: &'static str, value: impl ToString) -> Self {
        self.labels.push((name, value.to_string()));
        self
    }
}
