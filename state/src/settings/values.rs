//! The settings that a topic has, their defaults, and their canonical text.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_model::compression::{Codec, Levels};
use serde::{Deserialize, Serialize};

use crate::access::Quotas;
use crate::error::Error;

/// The settings that were given for a topic, by name.
pub type Given = BTreeMap<String, String>;

/// Every setting, in the order in which they are shown.
pub const NAMES: [&str; 19] = [
    "durability",
    "retention",
    "retention_bytes",
    "cleanup_policy",
    "tombstone_retention",
    "compression",
    "partitioner",
    "idempotent",
    "replication_factor",
    "min_in_sync_replicas",
    "auth_policy",
    "read_acl",
    "write_acl",
    "event_sourcing",
    "aggregate_replay",
    "index_keys",
    "delayed_delivery",
    "write_quota",
    "read_quota",
];

const HOUR_MS: u64 = 3_600_000;

/// Declares an enum whose values are written as the given words.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum $name { $($(#[$meta])* $variant,)+ }

        impl $name {
            /// The word for this value.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }

            pub(super) fn parse(text: &str) -> Result<Self, String> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(format!("expected one of: {}", [$($word),+].join(" | "))),
                }
            }
        }
    };
}

choice! {
    /// What an acknowledgement waits for.
    Durability {
        /// In the leader's memory, with its flush under way.
        Accepted = "accepted",
        /// On the leader's disk.
        Persisted = "persisted",
        /// On the disks of a majority.
        Replicated = "replicated",
    }
}

choice! {
    /// How old records are removed.
    CleanupPolicy {
        Delete = "delete",
        Compact = "compact",
        Both = "delete,compact",
        /// They stay, whatever the retention.
        None = "none",
    }
}

impl CleanupPolicy {
    pub fn compacts(self) -> bool {
        matches!(self, Self::Compact | Self::Both)
    }

    pub fn deletes(self) -> bool {
        matches!(self, Self::Delete | Self::Both)
    }
}

choice! {
    /// How the broker stores batches that readers get uncompressed.
    Compression {
        None = "none",
        Zstd = "zstd",
    }
}

choice! {
    /// How the broker picks a partition when the producer names none.
    Partitioner {
        HashKey = "hash_key",
        RoundRobin = "round_robin",
    }
}

choice! {
    /// Who may read and write.
    AuthPolicy {
        Open = "open",
        DenyWrite = "deny_write",
        DenyRead = "deny_read",
        Acl = "acl",
    }
}

/// How long records are kept, by the time of their append.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Retention {
    /// As long as the broker's configuration says.
    Inherited,
    Forever,
    Millis(u64),
}

impl Retention {
    /// The retention in force, or `None` for ever.
    pub fn effective_ms(self, inherited: Option<Duration>) -> Option<u64> {
        match self {
            Self::Inherited => inherited.map(millis),
            Self::Forever => None,
            Self::Millis(retention_ms) => Some(retention_ms),
        }
    }
}

/// What a lane needs to know of a topic's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    pub retention: Retention,
    pub retention_bytes: Option<u64>,
    /// Set for a compacted topic, to how long it keeps a tombstone.
    pub tombstone_ms: Option<u64>,
    pub index_keys: bool,
}

/// When records may be compacted, from Kafka's configs of these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compaction {
    /// `segment.ms`
    pub segment_ms: u64,
    /// `segment.bytes`
    pub segment_bytes: u64,
    /// `min.cleanable.dirty.ratio`
    pub dirty_ratio_millionths: u32,
    /// `min.compaction.lag.ms`
    pub lag_min_ms: u64,
    /// `max.compaction.lag.ms`
    pub lag_max_ms: u64,
}

impl Default for Compaction {
    fn default() -> Self {
        Self {
            segment_ms: 7 * 24 * HOUR_MS,
            segment_bytes: 1 << 30,
            dirty_ratio_millionths: 500_000,
            lag_min_ms: 0,
            lag_max_ms: i64::MAX as u64,
        }
    }
}

/// How far a record's own time may be from the broker's. `None` is any distance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeBounds {
    pub before_ms: Option<i64>,
    pub after_ms: Option<i64>,
}

/// A topic's settings, with defaults for those that were not given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub durability: Durability,
    pub retention: Retention,
    /// For each partition.
    pub retention_bytes: Option<u64>,
    pub cleanup_policy: CleanupPolicy,
    pub tombstone_retention_ms: u64,
    pub compaction: Compaction,
    pub compression: Compression,
    /// The codec in which readers get every batch. `None` leaves it to the producer.
    pub codec: Option<Codec>,
    pub levels: Levels,
    pub partitioner: Partitioner,
    pub idempotent: bool,
    /// As it was asked for. Every topic has the cluster's: see [`Catalog::show`](crate::Catalog::show).
    pub replication_factor: u16,
    /// A write that waits for replication needs this many copies, or all if there are fewer, and a
    /// majority in any case.
    pub min_in_sync_replicas: u16,
    pub auth_policy: AuthPolicy,
    pub read_acl: Vec<String>,
    pub write_acl: Vec<String>,
    pub quotas: Quotas,
    /// Whether a record's headers can delay it, whatever client sent it.
    pub delayed_delivery: bool,
    pub event_sourcing: bool,
    pub aggregate_replay: bool,
    pub index_keys: bool,
    /// Whether records get the time of their arrival in place of their producer's.
    pub stamps_records: bool,
    pub time_bounds: TimeBounds,
    /// Kafka's `max.message.bytes`.
    pub batch_bytes_max: Option<usize>,
    /// For one record of a compressed batch.
    pub expanded_record_bytes_max: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            durability: Durability::Replicated,
            retention: Retention::Inherited,
            retention_bytes: None,
            cleanup_policy: CleanupPolicy::Delete,
            tombstone_retention_ms: 24 * HOUR_MS,
            compaction: Compaction::default(),
            compression: Compression::None,
            codec: None,
            levels: Levels::default(),
            partitioner: Partitioner::HashKey,
            idempotent: false,
            replication_factor: 3,
            min_in_sync_replicas: 1,
            auth_policy: AuthPolicy::Open,
            read_acl: Vec::new(),
            write_acl: Vec::new(),
            quotas: Quotas::default(),
            delayed_delivery: false,
            event_sourcing: false,
            aggregate_replay: false,
            index_keys: false,
            stamps_records: false,
            time_bounds: TimeBounds::default(),
            batch_bytes_max: None,
            expanded_record_bytes_max: None,
        }
    }
}

impl Settings {
    /// The part that lanes act on.
    pub fn rules(&self) -> Rules {
        let deletes = self.cleanup_policy.deletes();
        let compacts = self.cleanup_policy.compacts();
        Rules {
            retention: if deletes {
                self.retention
            } else {
                Retention::Forever
            },
            retention_bytes: self.retention_bytes.filter(|_| deletes),
            tombstone_ms: compacts.then_some(self.tombstone_retention_ms),
            index_keys: self.index_keys,
        }
    }

    /// The canonical text of one of [`NAMES`]. `inherited` is the broker's retention.
    pub fn show(&self, name: &str, inherited: Option<Duration>) -> String {
        match name {
            "durability" => self.durability.as_str().into(),
            "retention" => {
                let retention_ms = self.retention.effective_ms(inherited);
                retention_ms.map_or("forever".into(), show_duration)
            }
            "retention_bytes" => show_size(self.retention_bytes),
            "write_quota" => show_size(self.quotas.write),
            "read_quota" => show_size(self.quotas.read),
            "cleanup_policy" => self.cleanup_policy.as_str().into(),
            "tombstone_retention" => show_duration(self.tombstone_retention_ms),
            "compression" => self.compression.as_str().into(),
            "partitioner" => self.partitioner.as_str().into(),
            "idempotent" => self.idempotent.to_string(),
            "delayed_delivery" => self.delayed_delivery.to_string(),
            "replication_factor" => self.replication_factor.to_string(),
            "min_in_sync_replicas" => self.min_in_sync_replicas.to_string(),
            "auth_policy" => self.auth_policy.as_str().into(),
            "read_acl" => self.read_acl.join(","),
            "write_acl" => self.write_acl.join(","),
            "event_sourcing" => self.event_sourcing.to_string(),
            "aggregate_replay" => self.aggregate_replay.to_string(),
            "index_keys" => self.index_keys.to_string(),
            _ => "false".into(),
        }
    }
}

pub(crate) fn invalid(name: &str, reason: String) -> Error {
    Error::InvalidSetting {
        setting: name.chars().take(64).collect(),
        reason,
    }
}

pub(crate) fn unknown(name: &str, names: impl IntoIterator<Item = &'static str>) -> String {
    let name: String = name.chars().take(64).collect();
    let distance = |known: &&str| strsim::damerau_levenshtein(&name, known);
    let nearest = names.into_iter().min_by_key(distance).unwrap_or_default();
    format!("unknown setting; the nearest is {nearest}")
}

pub(super) fn millis(duration: Duration) -> u64 {
    duration.as_millis().min(i64::MAX as u128) as u64
}

/// In the largest unit that is exact.
fn show_duration(duration_ms: u64) -> String {
    let units = [
        (24 * HOUR_MS, "d"),
        (HOUR_MS, "h"),
        (60_000, "m"),
        (1000, "s"),
    ];
    let exact =
        |(unit_ms, _): &(u64, &str)| duration_ms > 0 && duration_ms.is_multiple_of(*unit_ms);
    let (unit_ms, unit) = units.into_iter().find(exact).unwrap_or((1, "ms"));
    format!("{}{unit}", duration_ms / unit_ms)
}

fn show_size(bytes: Option<u64>) -> String {
    bytes.map_or("unlimited".into(), |bytes| bytes.to_string())
}
