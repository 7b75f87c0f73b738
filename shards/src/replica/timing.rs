//! Which flush made an entry durable, and when: the lane's part of a write's timeline.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use super::{Machine, Replica};
use crate::mesh::Responder;
use crate::{LaneTimes, Written};

/// A write that waits for its followers for more flushes than this is put down to the oldest.
const FLUSHES_MAX: usize = 64;

/// For each recent flush, the last index that was durable after it, and its time with the disk.
#[derive(Default)]
pub(super) struct Flushes(VecDeque<(u64, Range<Duration>)>);

impl Flushes {
    pub fn note(&mut self, index: u64, span: Range<Duration>) {
        if self.0.len() == FLUSHES_MAX {
            self.0.pop_front();
        }
        self.0.push_back((index, span));
    }

    /// It searches from the newest, which is nearly always the one.
    fn span_of(&self, index: u64) -> Option<Range<Duration>> {
        let covering = self.0.iter().rev().take_while(|flush| flush.0 >= index);
        covering.last().map(|flush| flush.1.clone())
    }
}

impl<M: Machine> Replica<M> {
    /// Has the answer to what was just proposed carry its times.
    pub fn timed(
        self: &Rc<Self>,
        queued_at: Duration,
        responder: Responder<Written>,
    ) -> Responder<Written> {
        let (replica, index) = (self.clone(), self.proposed.get());
        Responder::calling(move |mut result: Result<Written, _>| {
            if let Ok(written) = &mut result {
                let settled = replica.context.host.now();
                // Without a flush, the answer did not wait for this node's disk.
                let span = replica.flushes.borrow().span_of(index);
                let Range {
                    start: issued,
                    end: durable,
                } = span.unwrap_or(queued_at..queued_at);
                written.times = Some(LaneTimes {
                    queued_at,
                    issued,
                    durable,
                    settled,
                });
            }
            responder.send(result);
        })
    }
}
