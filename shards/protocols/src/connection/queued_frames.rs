//! The large requests that wait behind earlier ones of their connection.
//!
//! A client decides how long those take, by a long poll or by not reading. So once other clients wait
//! for the budget of frames, these move to the connection's own buffers.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::Permit;

use super::buffers::Held;

struct Queued {
    permit: Rc<Permit>,
    moved: Held,
    since: Duration,
}

#[derive(Default)]
pub(super) struct QueuedFrames(RefCell<VecDeque<Queued>>);

impl QueuedFrames {
    /// `moved` is empty.
    pub fn push(&self, permit: Rc<Permit>, moved: Held, since: Duration) {
        self.0.borrow_mut().push_back(Queued {
            permit,
            moved,
            since,
        });
    }

    /// The oldest has its turn. Keep the result while it runs.
    pub fn pop(&self) -> Option<Held> {
        let mut queue = self.0.borrow_mut();
        let oldest = queue.pop_front();
        if queue.is_empty() {
            queue.shrink_to_fit();
        }
        oldest.map(|it| it.moved)
    }

    /// Moves those that were queued `before` then and are in others' way, within `room`. Returns when
    /// the oldest that had to stay was queued.
    pub fn make_way(&self, before: Duration, room: &mut usize) -> Option<Duration> {
        let mut queue = self.0.borrow_mut();
        let is_in_the_way = |it: &&mut Queued| it.since < before && it.permit.is_contended();
        for queued in queue.iter_mut().filter(is_in_the_way) {
            let bytes = queued.permit.bytes();
            let Some(left) = room.checked_sub(bytes) else {
                return Some(queued.since);
            };
            *room = left;
            queued.moved.resize(queued.moved.bytes() + bytes);
            queued.permit.resize(0);
        }
        None
    }
}
