//! Counts what connections hold outside every budget: a frame that has partly come, small requests
//! that wait behind another, and small replies that the client has yet to take.

use std::cell::Cell;
use std::rc::Rc;

use millrace_runtime::Signal;

/// Of all the connections of a shard.
#[derive(Default)]
pub(super) struct ShardBuffers {
    pub bytes: Cell<usize>,
    /// `grown` is raised when they hold more than this.
    pub review_at: Cell<usize>,
    pub grown: Signal,
}

/// Of one connection.
pub(super) struct Buffers {
    shard: Rc<ShardBuffers>,
    bytes: Cell<usize>,
}

/// Bytes that count until this is dropped.
pub struct Held {
    buffers: Rc<Buffers>,
    bytes: usize,
}

impl Buffers {
    pub fn new(shard: Rc<ShardBuffers>) -> Rc<Self> {
        let bytes = Cell::new(0);
        Rc::new(Self { shard, bytes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    pub fn hold(self: &Rc<Self>, bytes: usize) -> Held {
        let buffers = self.clone();
        let mut held = Held { buffers, bytes: 0 };
        held.resize(bytes);
        held
    }
}

impl Held {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn resize(&mut self, bytes: usize) {
        let (before, shard) = (
            std::mem::replace(&mut self.bytes, bytes),
            &self.buffers.shard,
        );
        for total in [&self.buffers.bytes, &shard.bytes] {
            total.update(|total| total - before + bytes);
        }
        if bytes > before && shard.bytes.get() > shard.review_at.get() {
            shard.grown.raise();
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.resize(0);
    }
}
