//! The codecs by name and id, and what their decoders share.

/// A step size that takes well under a millisecond with the common codecs.
pub const SLICE_BYTES: usize = 256 * 1024;

/// A compression format. Wire v2 and Kafka number them alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Codec {
    /// The bytes as they are.
    #[default]
    None = 0,
    /// RFC 1952.
    Gzip = 1,
    /// Written as a raw block; read as that or with xerial framing.
    Snappy = 2,
    /// The LZ4 frame format.
    Lz4 = 3,
    /// Zstandard. In Wire v2 only Millrace's own client offers it.
    Zstd = 4,
}

impl Codec {
    /// Every codec, in the order of their ids.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The codec with this id, if there is one.
    pub fn from_id(id: u8) -> Option<Self> {
        Self::ALL.get(usize::from(id)).copied()
    }

    /// The number that stands for it on the wire.
    pub fn id(self) -> u8 {
        self as u8
    }

    /// The name that users type.
    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    /// The inverse of [`Codec::name`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|codec| codec.name() == name)
    }
}

impl std::fmt::Display for Codec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

/// Why compressed input was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecompressError {
    /// The input expands beyond the limit.
    #[error("decompressed data exceeds {bytes_max} bytes")]
    TooLarge { bytes_max: usize },
    /// The input ended before the size that was declared for it.
    #[error("decompressed to {actual} bytes, but {declared} were declared")]
    WrongSize { declared: usize, actual: usize },
    /// The input is not in the codec's format.
    #[error("invalid {codec} data: {reason}")]
    Invalid { codec: Codec, reason: String },
}

pub(super) fn invalid(codec: Codec, reason: impl ToString) -> DecompressError {
    let reason = reason.to_string();
    DecompressError::Invalid { codec, reason }
}

/// Makes room for `bytes` more by doubling, but not past the limit.
pub(super) fn grow(out: &mut Vec<u8>, bytes: usize, bytes_max: usize) {
    let needed = out.len() + bytes;
    if needed > out.capacity() {
        let doubled = (out.capacity() * 2).min(bytes_max.saturating_add(1));
        out.reserve_exact(doubled.max(needed) - out.len());
    }
}

/// Appends `bytes` from `distance` back. They may overlap what is appended, which repeats the pattern.
pub(super) fn repeat(out: &mut Vec<u8>, distance: usize, mut bytes: usize, bytes_max: usize) {
    grow(out, bytes, bytes_max);
    let from = out.len() - distance;
    while bytes > 0 {
        let run = bytes.min(out.len() - from);
        out.extend_from_within(from..from + run);
        bytes -= run;
    }
}
