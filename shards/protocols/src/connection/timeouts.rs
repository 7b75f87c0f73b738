//! Since when a connection has been waiting for its client. The shard's sweep closes it if that is
//! too long, so that requests set no timers.

use std::cell::Cell;
use std::time::Duration;

use millrace_broker::api::limits::{HANDSHAKE_KEY, IDLE_KEY, REQUEST_KEY};
use millrace_runtime::Signal;

#[derive(Default)]
pub(super) struct Timeouts {
    /// Raised to close the connection at once.
    pub expired: Signal,
    /// Since when the client has owed a handshake or a login.
    pub handshake_since: Cell<Option<Duration>>,
    /// When the last request or reply was done with, unless one is under way.
    pub idle_since: Cell<Option<Duration>>,
    /// When the frame that is arriving began.
    pub frame_since: Cell<Option<Duration>>,
    /// When bytes last came of a frame that holds budget.
    pub body_since: Cell<Option<Duration>>,
    /// When bytes last left of a reply that is blocked.
    pub write_since: Cell<Option<Duration>>,
    /// Whether that reply holds budget that others need, for want of room on disk.
    pub is_in_the_way: Cell<bool>,
    /// Since when a request that waits behind earlier ones has held budget that others need.
    pub queued_since: Cell<Option<Duration>>,
}

/// How long each wait of [`Timeouts`] may last.
pub(super) struct TimeLimits {
    pub handshake: Duration,
    pub idle: Duration,
    pub frame: Duration,
    pub body: Duration,
    pub write: Duration,
    pub write_in_the_way: Duration,
}

pub(super) struct Overdue {
    /// The configuration key of the limit.
    pub key: &'static str,
    pub cause: &'static str,
}

impl Timeouts {
    /// Since when the client has kept its connection's own buffers from emptying.
    pub fn stalled_since(&self) -> Option<Duration> {
        let frame_since = (self.frame_since.get()).filter(|_| self.body_since.get().is_none());
        frame_since.into_iter().chain(self.write_since.get()).min()
    }

    pub fn overdue(&self, now: Duration, limits: &TimeLimits) -> Option<Overdue> {
        // A connection that is sending a pushed frame has no request, but is not idle.
        let idle_since = (self.idle_since.get()).filter(|_| self.write_since.get().is_none());
        let write = if self.is_in_the_way.get() {
            limits.write_in_the_way
        } else {
            limits.write
        };
        #[rustfmt::skip]
        let waits = [
            (self.handshake_since.get(), limits.handshake, HANDSHAKE_KEY, "it did not shake hands and log in"),
            (idle_since, limits.idle, IDLE_KEY, "it was idle"),
            (self.frame_since.get(), limits.frame, REQUEST_KEY, "a frame came too slowly"),
            (self.body_since.get(), limits.body, REQUEST_KEY, "a frame stalled"),
            (self.queued_since.get(), limits.frame, REQUEST_KEY, "a large request waited too long behind its others"),
            (self.write_since.get(), write, REQUEST_KEY, "it did not read its replies"),
        ];
        waits.into_iter().find_map(|(since, limit, key, cause)| {
            (now.saturating_sub(since?) > limit).then_some(Overdue { key, cause })
        })
    }
}
