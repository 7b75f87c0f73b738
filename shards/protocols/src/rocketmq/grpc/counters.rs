//! What a shard counts of its gRPC calls.

use millrace_runtime::{Counter, Metric};

use crate::connection::AdapterCounters;

/// The lists follow `names`.
pub(super) struct Counters {
    /// The methods, and a last for those that are not served.
    names: Vec<&'static str>,
    pub calls: Vec<Counter>,
    pub failures: Vec<Counter>,
    pub cancelled: Vec<Counter>,
    pub renewals: Counter,
}

impl Counters {
    pub fn new(methods: impl Iterator<Item = &'static str>) -> Self {
        let names = Vec::from_iter(methods.chain(["unknown"]));
        let each = || names.iter().map(|_| Counter::default()).collect();
        Self {
            calls: each(),
            failures: each(),
            cancelled: each(),
            renewals: Counter::default(),
            names,
        }
    }
}

impl AdapterCounters for Counters {
    /// A method has a series once it has been counted.
    #[rustfmt::skip]
    fn samples(&self, shard: usize) -> Vec<Metric> {
        let help = "Leases that the broker extended for push consumers";
        let mut samples = vec![Metric::counter("rocketmq_grpc_renewals", help, self.renewals.get()).label("shard", shard)];
        for (name, help, counters) in [
            ("rocketmq_grpc_calls", "RocketMQ gRPC calls", &self.calls),
            ("rocketmq_grpc_failures", "RocketMQ gRPC calls that were refused or failed", &self.failures),
            ("rocketmq_grpc_cancelled_calls", "RocketMQ gRPC calls that were cancelled, or passed their deadline", &self.cancelled),
        ] {
            let used = self.names.iter().zip(counters).filter(|(_, counter)| counter.get() > 0);
            samples.extend(used.map(|(method, counter)| Metric::counter(name, help, counter.get()).label("shard", shard).label("method", method)));
        }
        samples
    }
}
