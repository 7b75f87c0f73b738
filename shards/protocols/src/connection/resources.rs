//! What the connections of one shard share.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::{Api, Options};
use millrace_runtime::Budget;

use super::counters::Counters;
use super::input::SpareBuffers;
use crate::security::Logins;

const SMALL_FRAMES_BYTES: usize = 2 << 20;
const REPLIES_BYTES: usize = 4 << 20;

pub(super) struct Resources {
    pub api: Rc<Api>,
    pub budgets: Budgets,
    pub spares: SpareBuffers,
    pub logins: Logins,
    pub counters: Counters,
    /// The time of the last sweep, which is precise enough for timeouts.
    pub coarse_now: Cell<Duration>,
}

pub(super) struct Budgets {
    /// Frames that are large, or expand. Each reserves its whole size before its body is read.
    pub large_frames: Rc<Budget>,
    /// Reserved for normal-sized frames, so that a stalled large frame cannot block them.
    pub normal_frames: Rc<Budget>,
    /// Small frames that have fully arrived. Partial frames cannot take from it.
    pub small_frames: Rc<Budget>,
    /// Unsent replies that bring no permit of their own, as those with records do.
    pub replies: Rc<Budget>,
}

impl Budgets {
    pub fn new(options: &Options) -> Self {
        Self {
            large_frames: Budget::new(options.request_bytes()),
            normal_frames: Budget::new(options.normal_request_bytes()),
            small_frames: Budget::new(SMALL_FRAMES_BYTES),
            replies: Budget::new(REPLIES_BYTES),
        }
    }

    /// Request bytes that are admitted and not yet done with.
    pub fn admitted_bytes(&self) -> usize {
        self.large_frames.used() + self.normal_frames.used() + self.small_frames.used()
    }

    /// Whether a query should wait before it makes one more reply.
    pub fn has_too_many_replies(&self) -> bool {
        self.replies.used() > self.replies.limit()
    }
}
