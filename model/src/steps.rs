//! Long work in steps, between which a broker's core serves others.
//!
//! A batch of a few hundred bytes can expand to millions of records or headers. So whatever walks,
//! copies or compresses one is `async`, and takes a [`Steps`]. It waits for nothing else.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

/// How much is copied, checksummed or expanded in one step.
pub const STEP_BYTES: usize = 64 << 10;
/// What one record or header counts as.
const ITEM_BYTES: usize = 256;

/// Counts work, and after each step of it gives way if the task has had its time.
#[derive(Clone, Copy, Debug)]
pub struct Steps {
    is_time_up: fn() -> bool,
    bytes: usize,
}

impl Steps {
    /// A broker passes its runtime's `is_slice_spent`.
    pub fn new(is_time_up: fn() -> bool) -> Self {
        Self {
            is_time_up,
            bytes: 0,
        }
    }

    /// Counts one record or header, and `bytes` that were read or written for it.
    #[inline]
    pub async fn count(&mut self, bytes: usize) {
        if self.add(bytes) {
            self.end_step().await;
        }
    }

    /// Counts as [`Steps::count`] does, and says whether the step is over.
    #[inline]
    pub(crate) fn add(&mut self, bytes: usize) -> bool {
        self.bytes += ITEM_BYTES + bytes;
        self.bytes >= STEP_BYTES
    }

    /// Gives way if the task has had its time.
    pub async fn end_step(&mut self) {
        self.bytes = 0;
        let mut gives_way = (self.is_time_up)();
        poll_fn(|cx| match std::mem::take(&mut gives_way) {
            true => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            false => Poll::Ready(()),
        })
        .await;
    }

    /// Appends `bytes` to `out`. If `out` must grow, what it holds is moved in steps too.
    pub async fn extend(&mut self, out: &mut Vec<u8>, bytes: &[u8]) {
        self.reserve(out, bytes.len()).await;
        self.copy(out, bytes).await;
    }

    /// As [`Vec::reserve`].
    pub async fn reserve(&mut self, out: &mut Vec<u8>, bytes: usize) {
        let needed = out.len() + bytes;
        if needed > out.capacity() {
            self.reallocate(out, needed.max(2 * out.len())).await;
        }
    }

    /// Gives `out` room for exactly `capacity` bytes, which is at least what it holds.
    pub async fn reallocate(&mut self, out: &mut Vec<u8>, capacity: usize) {
        if out.len() <= STEP_BYTES {
            out.shrink_to(capacity);
            out.reserve_exact(capacity - out.len());
        } else {
            let old = std::mem::replace(out, Vec::with_capacity(capacity));
            self.copy(out, &old).await;
        }
    }

    async fn copy(&mut self, out: &mut Vec<u8>, bytes: &[u8]) {
        for part in bytes.chunks(STEP_BYTES) {
            out.extend_from_slice(part);
            self.count(part.len()).await;
        }
    }
}

/// Does all of `work` now, for a caller that has its thread to itself or knows the work to be short.
pub fn at_once<T>(work: impl AsyncFnOnce(&mut Steps) -> T) -> T {
    let mut steps = Steps::new(|| false);
    match pin!(work(&mut steps)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(done) => done,
        Poll::Pending => unreachable!("work in steps waits for nothing else"),
    }
}
