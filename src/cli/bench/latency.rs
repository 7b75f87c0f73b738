//! Latency histograms, and the percentiles that are reported from them.

use hdrhistogram::Histogram;
use serde::Serialize;

const LATENCY_MAX_NS: u64 = 3600 * 1_000_000_000;
/// The percentiles that plots are drawn through.
pub const CURVE: [f64; 9] = [10.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.5, 99.9, 99.99];

/// Times in nanoseconds, to three significant digits.
#[derive(Clone)]
pub struct Latencies(Histogram<u64>);

/// In microseconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub p99_9: f64,
    pub max: f64,
    samples: u64,
    /// At each of [`CURVE`].
    pub curve: [f64; CURVE.len()],
}

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(LATENCY_MAX_NS, 3).expect("the bounds are valid"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency_ns: u64) {
        self.0.saturating_record(latency_ns);
    }

    pub fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all have the same bounds");
    }

    /// `None` without samples.
    pub fn percentiles(&self) -> Option<Percentiles> {
        let at = |quantile| (self.0.value_at_quantile(quantile) as f64 / 100.0).round() / 10.0;
        (!self.0.is_empty()).then(|| Percentiles {
            p50: at(0.5),
            p99: at(0.99),
            p99_9: at(0.999),
            max: at(1.0),
            samples: self.0.len(),
            curve: CURVE.map(|percent| at(percent / 100.0)),
        })
    }
}
