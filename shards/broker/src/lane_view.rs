//! A replica as checks from outside see it.

use std::cell::Ref;
use std::rc::Rc;

use millrace_io::Log;
use millrace_state::{LaneId, LaneState};

use crate::lane::Lane;

/// This node's replica of a lane, leading or not. Requests do not go this way.
pub struct LaneView {
    pub id: LaneId,
    lane: Rc<Lane>,
}

impl LaneView {
    pub(crate) fn new(lane: Rc<Lane>) -> Self {
        Self { id: lane.id, lane }
    }

    pub fn log(&self) -> &Log {
        self.lane.log()
    }

    /// Every entry in it is replicated.
    pub fn state(&self) -> Ref<'_, LaneState> {
        self.lane.state()
    }

    /// The index of the last entry in [`LaneView::state`].
    pub fn applied(&self) -> u64 {
        self.lane.applied()
    }

    /// Whether it would serve a read now.
    pub fn is_leading(&self) -> bool {
        self.lane.replica.check_leading().is_ok()
    }
}
