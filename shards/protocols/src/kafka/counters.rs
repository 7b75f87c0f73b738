//! What a shard counts of its Kafka requests.

use millrace_runtime::{Counter, Metric};
use millrace_wire::kafka::APIS;

use crate::connection::AdapterCounters;

/// The arrays follow [`APIS`].
pub struct Counters {
    pub(super) requests: [Counter; APIS.len()],
    pub(super) refused_versions: [Counter; APIS.len()],
    pub(super) errors: Counter,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            requests: std::array::from_fn(|_| Counter::default()),
            refused_versions: std::array::from_fn(|_| Counter::default()),
            errors: Counter::default(),
        }
    }
}

impl AdapterCounters for Counters {
    /// An API has a series once it has been used.
    #[rustfmt::skip]
    fn samples(&self, shard: usize) -> Vec<Metric> {
        let help = "Topics and partitions of Kafka requests that got an error";
        let mut samples = vec![Metric::counter("kafka_errors", help, self.errors.get()).label("shard", shard)];
        for (name, help, counters) in [
            ("kafka_requests", "Kafka requests", &self.requests),
            ("kafka_refused_versions", "Kafka requests answered with UNSUPPORTED_VERSION", &self.refused_versions),
        ] {
            let used = APIS.iter().zip(counters).filter(|(_, counter)| counter.get() > 0);
            samples.extend(used.map(|(api, counter)| Metric::counter(name, help, counter.get()).label("shard", shard).label("api", api.name)));
        }
        samples
    }
}
