//! The limits that have a configuration key, and how often a shard has met each.

use millrace_runtime::{Counter, Metric};
use millrace_state::Error;
use millrace_state::queue_plan::DEAD_LETTER_TOPICS_KEY;

pub const ADDRESS_CONNECTIONS_KEY: &str = "broker.max_connections_per_address";
pub const CONNECTIONS_KEY: &str = "broker.max_connections";
pub const DECOMPRESSED_KEY: &str = "broker.max_decompressed_size";
pub const FRAME_KEY: &str = "broker.max_frame_size";
pub const GROUPS_KEY: &str = "broker.max_groups";
pub const HANDSHAKE_KEY: &str = "broker.handshake_timeout";
pub const IDLE_KEY: &str = "broker.idle_timeout";
pub const MEMORY_KEY: &str = "broker.memory";
pub const PRODUCERS_KEY: &str = "broker.max_producers";
pub const RECORD_KEY: &str = "broker.max_record_size";
pub const REQUEST_KEY: &str = "broker.request_timeout";
pub const RESERVE_KEY: &str = "broker.reserve_percent";
pub const TOPICS_KEY: &str = "broker.max_topics";
pub const TRANSACTIONS_KEY: &str = "broker.max_transactions";

const KEYS: [&str; 18] = [
    ADDRESS_CONNECTIONS_KEY,
    CONNECTIONS_KEY,
    DEAD_LETTER_TOPICS_KEY,
    DECOMPRESSED_KEY,
    FRAME_KEY,
    GROUPS_KEY,
    HANDSHAKE_KEY,
    IDLE_KEY,
    MEMORY_KEY,
    PRODUCERS_KEY,
    RECORD_KEY,
    REQUEST_KEY,
    RESERVE_KEY,
    TOPICS_KEY,
    TRANSACTIONS_KEY,
    "broker.max_partitions",
    "broker.max_queue_leases",
    "broker.max_queue_waiters",
];

/// Counts a refusal at a limit, and logs ever fewer: some Kafka replies have no field to name it.
pub fn log_refusal(refusals: &Counter, subject: &str, error: &Error) {
    let count = refusals.add(1);
    if count.is_power_of_two() {
        tracing::warn!(count, "refusing {subject}: {error}");
    }
}

/// A counter for each of [`KEYS`].
#[derive(Default)]
pub struct Limits([Counter; KEYS.len()]);

impl Limits {
    /// Counts that the limit was met, and returns how often it has been.
    pub fn note(&self, key: &str) -> u64 {
        let position = KEYS.iter().position(|known| *known == key);
        position.map_or(0, |position| self.0[position].add(1))
    }

    /// Counts `error` if it is about one of these limits.
    pub fn note_error(&self, error: &Error) {
        if let Error::LimitExceeded { limit, .. } = error {
            // A refusal for the reserve also says what it is a reserve of.
            self.note(if limit.ends_with(RESERVE_KEY) {
                RESERVE_KEY
            } else {
                limit
            });
        }
    }

    /// Refuses one more if there are `count` already.
    pub fn check(&self, key: &'static str, count: usize, maximum: usize) -> Result<(), Error> {
        if count < maximum {
            return Ok(());
        }
        self.note(key);
        let (limit, maximum) = (key.into(), maximum as u64);
        Err(Error::LimitExceeded { limit, maximum })
    }

    pub fn samples(&self, shard: usize) -> impl Iterator<Item = Metric> {
        let help = "Times that the limit with this configuration key was enforced";
        KEYS.iter().zip(&self.0).map(move |(key, counter)| {
            Metric::counter("limit_reached", help, counter.get())
                .label("shard", shard)
                .label("limit", key)
        })
    }
}
