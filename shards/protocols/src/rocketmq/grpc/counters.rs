//! What a shard counts of its gRPC calls.

use millrace_runtime::{Counter, Metric};

use super::methods::{METHOD_COUNT, method_names};
use crate::connection::AdapterCounters;

/// Where the methods that are not served are counted.
pub(super) const UNKNOWN: usize = METHOD_COUNT;

/// The arrays follow [`method_names`].
#[derive(Default)]
pub struct Counters {
    pub(super) calls: [Counter; UNKNOWN + 1],
    pub(super) failures: [Counter; UNKNOWN + 1],
    pub(super) cancelled: [Counter; UNKNOWN + 1],
    pub(super) renewals: Counter,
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
            let used = method_names().chain(["unknown"]).zip(counters).filter(|(_, counter)| counter.get() > 0);
            samples.extend(used.map(|(method, counter)| Metric::counter(name, help, counter.get()).label("shard", shard).label("method", method)));
        }
        samples
    }
}
