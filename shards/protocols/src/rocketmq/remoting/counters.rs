//! What a shard counts of its remoting requests.

use millrace_runtime::{Counter, Metric};

use super::requests::REQUESTS;
use crate::connection::AdapterCounters;

/// The arrays follow [`REQUESTS`], and end with one for the unknown ones.
pub struct Counters {
    pub(super) requests: [Counter; REQUESTS.len() + 1],
    pub(super) refusals: [Counter; REQUESTS.len() + 1],
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            requests: std::array::from_fn(|_| Counter::default()),
            refusals: std::array::from_fn(|_| Counter::default()),
        }
    }
}

impl AdapterCounters for Counters {
    /// A request has a series once it has been counted.
    #[rustfmt::skip]
    fn samples(&self, shard: usize) -> Vec<Metric> {
        let mut samples = Vec::new();
        for (name, help, counters) in [
            ("rocketmq_requests", "RocketMQ remoting requests", &self.requests),
            ("rocketmq_refusals", "RocketMQ remoting requests that were refused or failed", &self.refusals),
        ] {
            let names = REQUESTS.iter().map(|(_, name)| *name).chain(["unknown"]);
            let used = names.zip(counters).filter(|(_, counter)| counter.get() > 0);
            samples.extend(used.map(|(request, counter)| Metric::counter(name, help, counter.get()).label("shard", shard).label("request", request)));
        }
        samples
    }
}
