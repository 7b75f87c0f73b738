//! How many bytes of records one reply to a client may carry, from how it has read those before.
//!
//! A reply holds memory until it is read, so a slow reader gets small ones.

use std::cell::Cell;
use std::time::Duration;

/// About what the kernel takes of a reply at once, so that it holds none of the broker's memory.
const BYTES_MIN: usize = 256 << 10;
/// A client that takes a reply sooner than this keeps up.
const PROMPT: Duration = Duration::from_millis(20);
/// One that does not gets as much as it reads in this time.
const SLOW_REPLY_TIME: Duration = Duration::from_millis(500);

/// A large reply that has left.
#[derive(Clone, Copy, Debug)]
pub struct SentReply {
    pub bytes: usize,
    /// From when the socket first blocked.
    pub blocked: Duration,
    /// Whether there was no room for it among the blocked replies.
    pub is_crowded: bool,
}

pub(super) struct ReplyShare {
    bytes_max: Cell<usize>,
    /// Twice the largest reply that the client took promptly, since it last was slow.
    proven_bytes: Cell<usize>,
    has_fetched: Cell<bool>,
    /// Whether a request came after a fetch was answered. A client that is frozen sends none.
    has_asked_again: Cell<bool>,
    was_slow: Cell<bool>,
}

impl Default for ReplyShare {
    fn default() -> Self {
        Self {
            bytes_max: Cell::new(usize::MAX),
            proven_bytes: Cell::new(0),
            has_fetched: Cell::new(false),
            has_asked_again: Cell::new(false),
            was_slow: Cell::new(false),
        }
    }
}

impl ReplyShare {
    /// While others wait for reply memory, a client gets only what it has shown that it takes.
    pub fn bytes(&self, is_contended: bool) -> usize {
        let bytes = match is_contended {
            true => self.proven_bytes.get(),
            false => self.bytes_max.get(),
        };
        bytes.max(BYTES_MIN)
    }

    /// Whether the client has promptly taken more than the kernel would by itself.
    pub fn keeps_up(&self) -> bool {
        self.proven_bytes.get() > 2 * BYTES_MIN
    }

    /// Whether the client has been taking its replies and asking again.
    pub fn is_steady(&self) -> bool {
        self.has_asked_again.get() && !self.was_slow.get()
    }

    pub fn has_asked_again(&self) -> bool {
        self.has_asked_again.get()
    }

    pub fn note_fetched(&self) {
        self.has_fetched.set(true);
    }

    pub fn note_request(&self) {
        self.has_asked_again.set(self.has_fetched.get());
    }

    pub fn note(&self, reply: SentReply) {
        let SentReply {
            bytes,
            blocked,
            is_crowded,
        } = reply;
        self.was_slow.set(blocked >= PROMPT);
        if blocked < PROMPT {
            for share in [&self.bytes_max, &self.proven_bytes] {
                share.update(|share| share.max(2 * bytes));
            }
            return;
        }
        let readable = (bytes as f64 * SLOW_REPLY_TIME.div_duration_f64(blocked)) as usize;
        let most = if is_crowded { bytes / 2 } else { usize::MAX };
        self.bytes_max.set(readable.min(most));
        self.proven_bytes.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_falls_to_what_a_client_reads_and_doubles_while_it_keeps_up() {
        let share = ReplyShare::default();
        let send = |bytes, ms, is_crowded| {
            let blocked = Duration::from_millis(ms);
            share.note(SentReply {
                bytes,
                blocked,
                is_crowded,
            });
            (share.bytes(false), share.bytes(true))
        };
        assert_eq!(send(9000, 0, false), (usize::MAX, BYTES_MIN));
        assert_eq!(send(4 << 20, 1000, false), (2 << 20, BYTES_MIN));
        assert_eq!(send(2 << 20, 100, true), (1 << 20, BYTES_MIN));
        assert_eq!(send(1 << 20, 16_000, false), (BYTES_MIN, BYTES_MIN));
        assert!(!share.keeps_up());
        assert_eq!(send(1 << 20, 1, true), (2 << 20, 2 << 20));
        assert!(share.keeps_up() && !share.is_steady());
        share.note_fetched();
        share.note_request();
        assert!(share.is_steady());
        send(1 << 20, 100, false);
        assert!(!share.is_steady());
    }
}
