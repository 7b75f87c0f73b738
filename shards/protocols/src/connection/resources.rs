//! What the connections of one shard share.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::{Api, Share};
use millrace_runtime::Budget;

use super::buffers::ShardBuffers;
use super::counters::Counters;
use super::input::SpareBuffers;
use super::spill::SpillFile;
use crate::security::Logins;

const SMALL_FRAMES_BYTES: usize = 2 << 20;
const REPLIES_BYTES: usize = 4 << 20;
/// RocketMQ's largest message by default is 4 MiB.
const UNPROVEN_FRAMES_BYTES: usize = 6 << 20;

pub(super) struct Resources {
    pub api: Rc<Api>,
    pub budgets: Budgets,
    pub spares: SpareBuffers,
    pub buffers: Rc<ShardBuffers>,
    pub spill: SpillFile,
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
    /// The same, for clients that have sent such a frame to its end before.
    pub proven_frames: Rc<Budget>,
    /// Small frames that have fully arrived. Partial frames cannot take from it.
    pub small_frames: Rc<Budget>,
    /// Large frames that are yet to prove, by their signatures, that a user sent them.
    pub unproven_frames: Rc<Budget>,
    /// Large replies whose clients are not reading fast enough.
    pub blocked: Rc<Budget>,
    /// Unordered replies and pushed frames that bring no permit of their own.
    pub replies: Rc<Budget>,
}

impl Budgets {
    pub fn new(api: &Api) -> Self {
        let (options, memory) = (api.options(), api.memory());
        let frames = options
            .share_bytes(Share::Frames)
            .saturating_sub(SMALL_FRAMES_BYTES);
        Self {
            large_frames: memory.budget(frames / 4 * 3),
            normal_frames: memory.budget(frames / 8),
            proven_frames: memory.budget(frames / 8),
            blocked: memory.budget(options.share_bytes(Share::Replies) - 2 * options.reply_bytes()),
            small_frames: Budget::new(SMALL_FRAMES_BYTES),
            unproven_frames: Budget::new(UNPROVEN_FRAMES_BYTES),
            replies: Budget::new(REPLIES_BYTES),
        }
    }

    /// Request bytes that are admitted and not yet done with.
    pub fn admitted_bytes(&self) -> usize {
        self.small_frames.used() + self.of_large_frames().map(Budget::used).sum::<usize>()
    }

    /// Whether a frame that is not small waits for its turn to be read.
    pub fn are_frames_contended(&self) -> bool {
        self.of_large_frames().any(Budget::is_contended)
    }

    fn of_large_frames(&self) -> impl Iterator<Item = &Budget> {
        [
            &*self.large_frames,
            &self.normal_frames,
            &self.proven_frames,
        ]
        .into_iter()
    }

    /// Whether a query should wait before it makes one more reply.
    pub fn has_too_many_replies(&self) -> bool {
        self.replies.used() > self.replies.limit()
    }
}
