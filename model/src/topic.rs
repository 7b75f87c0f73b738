//! Topic names and settings, and the partition that a key belongs to.

/// The longest topic name.
pub const TOPIC_NAME_BYTES_MAX: usize = 249;

/// Whether `name` is 1 to 249 of `A-Z a-z 0-9 . _ - =`, and not `.` or `..`.
pub fn is_valid_topic_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-=".contains(&byte);
    !matches!(name, "" | "." | "..")
        && name.len() <= TOPIC_NAME_BYTES_MAX
        && name.bytes().all(allowed)
}

/// The 64-bit FNV-1a hash.
pub fn fnv1a_64(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

/// Where the server, and Millrace's client, put `key` among `partitions`.
pub fn partition_for_key(key: &[u8], partitions: u32) -> u32 {
    (fnv1a_64(key) % u64::from(partitions.max(1))) as u32
}

/// The value that returns a setting to its default.
pub const DEFAULT_SETTING: &str = "default";
