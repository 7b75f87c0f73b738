//! Which requests are too large to be read, and from which budget the others reserve.

use std::rc::Rc;

use millrace_broker::api::limits::{DECOMPRESSED_KEY, FRAME_KEY, MEMORY_KEY};
use millrace_runtime::Budget;

use super::adapter::{Frame, FrameRejection};
use super::input::SMALL_BYTES;
use super::resources::Budgets;
use super::session::Session;

/// Stock clients' requests stay within this on their default settings.
const NORMAL_BYTES: usize = (1 << 20) + (128 << 10);

impl Session {
    /// Why a frame must not be read, if it must not. One that `may_log_in` can come from an anonymous client.
    pub(super) fn check_size(&self, frame: Frame, may_log_in: bool) -> Option<FrameRejection> {
        let options = self.resources.api.options();
        let cost = frame.bytes + frame.expanded_bytes;
        if cost > SMALL_BYTES && !may_log_in && self.must_log_in() {
            self.control.note_denial();
            return Some(FrameRejection::Anonymous);
        }
        let expanded_bytes_max = options.decompressed_bytes_max.unwrap_or(usize::MAX);
        let limits = [
            (FRAME_KEY, frame.bytes, options.frame_bytes_max),
            (DECOMPRESSED_KEY, frame.expanded_bytes, expanded_bytes_max),
            (MEMORY_KEY, cost, options.request_bytes()),
        ];
        let (key, _, bytes_max) = limits
            .into_iter()
            .find(|(_, bytes, bytes_max)| bytes > bytes_max)?;
        self.counters().oversized_requests.add(1);
        self.resources.api.limits().note(key);
        Some(FrameRejection::TooLarge(key, bytes_max))
    }
}

impl Budgets {
    /// For a frame of `bytes` that will reserve `reserved`. A client `is_proven` once it has sent a large
    /// frame to its end.
    pub fn for_frame(&self, bytes: usize, reserved: usize, is_proven: bool) -> &Rc<Budget> {
        match bytes {
            ..=SMALL_BYTES => &self.small_frames,
            ..=NORMAL_BYTES if !self.large_frames.can_reserve(reserved) => match is_proven {
                true => &self.proven_frames,
                false => &self.normal_frames,
            },
            _ => &self.large_frames,
        }
    }
}
