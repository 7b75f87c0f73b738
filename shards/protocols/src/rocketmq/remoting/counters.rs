//! What a shard counts of its remoting requests.

use millrace_runtime::{Counter, Metric};

use crate::connection::AdapterCounters;

/// The lists follow `names`.
pub(super) struct Counters {
    /// The requests, and a last for the unknown ones.
    names: Vec<&'static str>,
    pub requests: Vec<Counter>,
    pub refusals: Vec<Counter>,
}

impl Counters {
    pub fn new(requests: impl Iterator<Item = &'static str>) -> Self {
        let names = Vec::from_iter(requests.chain(["unknown"]));
        let each = || names.iter().map(|_| Counter::default()).collect();
        Self {
            requests: each(),
            refusals: each(),
            names,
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
            let used = self.names.iter().zip(counters).filter(|(_, counter)| counter.get() > 0);
            samples.extend(used.map(|(request, counter)| Metric::counter(name, help, counter.get()).label("shard", shard).label("request", request)));
        }
        samples
    }
}
