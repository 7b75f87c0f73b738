//! What one caller remembers of its quotas and its pauses.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::{Counter, Metric};
use millrace_state::quotas::QuotaKey;

use super::meters::Quota;

/// What a protocol can tell its client of quotas, in the reply to one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Feedback {
    /// That a request is refused, and no more. So a read waits for its quotas.
    #[default]
    Refusal,
    /// How long the connection will pause. So a read fails at once, and a change to topics is made.
    Pause,
    /// That too, and that a change to topics is refused for its quota.
    PauseAndRefusal,
}

/// A time for which a connection must start no request.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    pub until: Duration,
    pub cause: QuotaKey,
}

/// How often one shard has held callers back, for each [`QuotaKey`].
#[derive(Default)]
pub struct ThrottleCounters([Counter; QuotaKey::ALL.len()]);

impl ThrottleCounters {
    pub(super) fn count(&self, key: QuotaKey) {
        self.0[key as usize].add(1);
    }

    #[rustfmt::skip]
    pub fn metrics(&self) -> [Metric; 4] {
        let [write, read, request, mutation] = self.0.each_ref().map(Counter::get);
        [
            Metric::counter("write_throttles", "Times that a connection was paused for a write quota", write),
            Metric::counter("read_throttles", "Times that a read was delayed, or a connection paused, for a read quota", read),
            Metric::counter("request_throttles", "Times that a connection was paused for its request_percentage", request),
            Metric::counter("mutation_throttles", "Times that a change to topics was refused, or a connection paused, for its controller_mutation_rate", mutation),
        ]
    }
}

/// One for each [`QuotaKey`]. Boxed, since most connections have none.
pub(super) type OwnQuotas = Option<Box<[Option<Quota>; QuotaKey::ALL.len()]>>;

#[derive(Default)]
pub struct Throttle {
    /// Of the last login.
    pub(super) user: RefCell<Option<Arc<str>>>,
    /// Cut to a length that no quota's has.
    pub(super) client_id: RefCell<Box<[u8]>>,
    pub(super) feedback: Cell<Feedback>,
    pub(super) own: RefCell<OwnQuotas>,
    /// The access version for which `own` is right.
    pub(super) version: Cell<Option<u64>>,
    /// Whether `own` has a quota of time.
    pub(super) is_timed: Cell<bool>,
    /// While a timed connection runs: since when it has not been charged.
    pub(super) running_since: Cell<Option<Duration>>,
    pub(super) until: Cell<Option<Duration>>,
    /// Set while the connection has yet to learn of `until`.
    pub(super) cause: Cell<Option<QuotaKey>>,
    /// The client closed its end while a quota kept its requests unread.
    pub(super) has_given_up: Cell<bool>,
}

impl Throttle {
    /// Some clients log in with every request, so the same user keeps its quotas.
    pub(super) fn note_login(&self, user: Option<&Arc<str>>) {
        if self.user.borrow().as_ref() != user {
            self.user.replace(user.cloned());
            self.version.set(None);
        }
    }

    pub(super) fn extend(&self, until: Duration, cause: QuotaKey) {
        if until > self.until.get().unwrap_or_default() {
            self.until.set(Some(until));
            self.cause.set(Some(cause));
        }
    }
}
