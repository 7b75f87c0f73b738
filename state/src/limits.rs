//! Limits that both the rules and their error messages name.

/// The longest name of a group, in bytes.
pub const GROUP_NAME_BYTES_MAX: usize = 1024;

/// The longest text that a client may keep beside an offset.
pub const METADATA_BYTES_MAX: usize = 4096;

/// The longest transactional id, in bytes.
pub const ID_BYTES_MAX: usize = millrace_model::PRODUCER_ID_BYTES_MAX;

/// The setting that limits the dead-letter and retry topics that are made for one user.
pub const DEAD_LETTER_TOPICS_KEY: &str = "broker.max_dead_letter_topics_per_user";
