//! How long work gives the core back.
//!
//! A task gets a slice each time it is polled. Work whose length a client can choose calls [`pace`]
//! between its steps, and so is cut by the time that it really takes.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;

/// What is left of the running task's slice.
#[derive(Clone, Copy)]
pub(crate) enum Slice {
    /// Outside any task.
    Endless,
    Until(Instant),
    /// The simulator counts checks, so that a seed repeats.
    Checks(u32),
}

thread_local! {
    static SLICE: Cell<Slice> = const { Cell::new(Slice::Endless) };
/// When the running task began its slice, or last checked it.
    static CHECKED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

pub(crate) fn set_slice(slice: Slice) {
    SLICE.set(slice);
    CHECKED_AT.set(None);
}

pub(crate) fn begin_slice(now: Instant, length: Duration) {
    SLICE.set(Slice::Until(now + length));
    CHECKED_AT.set(Some(now));
}

pub(crate) fn checked_at() -> Option<Instant> {
    CHECKED_AT.get()
}

/// Whether the running task should give way. For loops that cannot await, and return "more to do".
pub fn is_slice_spent() -> bool {
    match SLICE.get() {
        Slice::Endless => false,
        Slice::Until(end) => {
            let now = Instant::now();
            CHECKED_AT.set(Some(now));
            now >= end
        }
        Slice::Checks(left) => {
            SLICE.set(Slice::Checks(left.saturating_sub(1)));
            left == 0
        }
    }
}

/// Gives way if the task's slice is spent. Any other task may run meanwhile.
///
/// It reads the clock, so steps of under a microsecond are better taken some dozens at a time.
pub async fn pace() {
    if is_slice_spent() {
        yield_now().await;
    }
}

/// Collects `items`, and calls [`pace`] between every few. Each should take a microsecond at most.
pub async fn collect_paced<T, C: Default + Extend<T>>(items: impl IntoIterator<Item = T>) -> C {
    const STEP: usize = 32;
    let (mut items, mut all) = (items.into_iter().peekable(), C::default());
    loop {
        all.extend(items.by_ref().take(STEP));
        if items.peek().is_none() {
            return all;
        }
        pace().await;
    }
}

/// [`pace`] for a loop of short steps, of which this is number `step`.
pub async fn pace_nth(step: usize) {
    if step % 64 == 63 {
        pace().await;
    }
}
