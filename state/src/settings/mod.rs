//! Topic settings: their names, their values and their defaults.
//!
//! A topic stores only the settings that were given, as canonical text. [`Settings`] is what that
//! text means. Some are stored under Kafka's names: see [`crate::kafka_configs`].

pub(crate) mod kafka;
mod parse;
mod policy;
mod values;

pub use parse::{VALUE_BYTES_MAX, patch, rate};
pub(crate) use policy::{ANY_USER, check_access_lists, list_name};
pub use values::{
    AuthPolicy, CleanupPolicy, Compaction, Compression, Durability, Given, NAMES, Partitioner,
    Retention, Rules, Settings, TimeBounds,
};
pub(crate) use values::{invalid, unknown};
