//! Which flush made an entry durable, and when: the lane's part of a write's timeline.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

/// A write that waits for its followers for more flushes than this is charged to the oldest.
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
    pub fn span_of(&self, index: u64) -> Option<Range<Duration>> {
        let covering = self.0.iter().rev().take_while(|flush| flush.0 >= index);
        covering.last().map(|flush| flush.1.clone())
    }
}
