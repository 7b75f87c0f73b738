//! A producer's settings.

use std::time::Duration;

use millrace_wire::v2::Acks;

/// How a [`Producer`](crate::Producer) batches, waits and retries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProducerConfig {
    /// What an acknowledgement means. Default: [`Acks::All`].
    pub acks: Acks,
    /// Whether the broker drops repeats, which makes every retry safe and
    /// keeps each partition in order. Needs [`Acks::All`]. Default: true.
    pub idempotent: bool,
    /// The size at which a batch is full. A larger record travels alone.
    /// Default: 512 KiB.
    pub batch_bytes_max: usize,
    /// The size of all unanswered records at which `send` waits. Default: 32 MiB.
    pub buffer_bytes_max: usize,
    /// How long a record is retried for. Default: 120 s.
    pub delivery_timeout: Duration,
}

impl Default for ProducerConfig {
    fn default() -> Self {
        Self {
            acks: Acks::All,
            idempotent: true,
            batch_bytes_max: 512 * 1024,
            buffer_bytes_max: 32 * 1024 * 1024,
            delivery_timeout: Duration::from_secs(120),
        }
    }
}
