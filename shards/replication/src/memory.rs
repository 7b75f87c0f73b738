//! How a shard divides its memory.

/// One use of a shard's memory. What they leave is for the allocator.
#[derive(Clone, Copy, Debug)]
pub enum Share {
    /// The catalog, the lanes' tables and their index fences.
    State,
    /// The logs' recent entries, flushes, index blocks and cleaning.
    Log,
    /// Requests as they came, and the entries that are made of them.
    Frames,
    /// Requests while they run: decoded, expanded and answered.
    Work,
    /// Records on their way to readers, and replies that are not sent yet.
    Replies,
    /// Requests that wait, such as long polls.
    Waits,
    /// What a connection holds while it has no request.
    Connections,
}

impl Share {
    pub(crate) const fn percent(self) -> u64 {
        match self {
            Self::State => 26,
            Self::Log | Self::Replies => 14,
            Self::Frames => 16,
            Self::Work => 10,
            Self::Waits => 8,
            Self::Connections => 6,
        }
    }
}
