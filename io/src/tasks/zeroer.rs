//! The task that writes zeros ahead of the log, because a durable write to a block that was
//! written before changes no file metadata and takes half as long.
//!
//! It keeps ahead of the head and pauses under heavy load. The writer never issues a flush to
//! blocks with zeros in flight, so the two cannot land in the wrong order.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use crate::error::JobError;
use crate::format::{BLOCK, Position};
use crate::open_segment::OpenSegment;
use crate::shared::Shared;

/// Each step delays an acknowledgement, whatever its size. With this one, that is one small flush in 256.
const STEP_BYTES: u64 = 1 << 20;
/// A lane in use takes a step only as it uses one up, and leaves getting further ahead until it is idle.
const ACTIVE_HORIZON_BYTES: u64 = 4 * STEP_BYTES;
const IDLE_HORIZON_BYTES: u64 = 16 * STEP_BYTES;
/// Above this rate, flushes are large enough that zeroing would only take their bandwidth.
const LIGHT_BYTES_PER_MS: u64 = 128 << 10;
const LOAD_WINDOW: Duration = Duration::from_millis(20);

fn next_step(shared: &Shared) -> Option<(OpenSegment, Range<u64>)> {
    let writer = shared.writer.borrow();
    let (margin, mut horizon) = match shared.is_active() {
        true => (STEP_BYTES, ACTIVE_HORIZON_BYTES),
        false => (0, IDLE_HORIZON_BYTES),
    };
    let (mut from, mut floor) = (
        writer.head.position.offset,
        writer.head.position.offset + margin,
    );
    for open in [&writer.active].into_iter().chain(&writer.spares) {
        let bytes = open.segment.bytes.get();
        let start = open.segment.initialized_bytes.get().max(floor);
        if start < bytes.min(from + horizon) {
            return Some((open.clone(), start..bytes.min(start + STEP_BYTES)));
        }
        horizon = horizon.checked_sub(bytes.saturating_sub(from))?;
        (from, floor) = (BLOCK, BLOCK);
    }
    None
}

async fn zero(shared: &Shared, open: OpenSegment, range: Range<u64>) -> Result<(), JobError> {
    let at = |offset| Position {
        segment: open.segment.id,
        offset,
    };
    let bytes = range.end - range.start;
    shared.writer.borrow_mut().zeroing = Some(at(range.start)..at(range.end));
    let started = shared.host.now();
    match open.handle.zero(range.start, bytes as usize).await {
        // The write was also a sync of the segment, so its failure may have covered a flush.
        Err(error) if !error.is_full() => return Err(JobError::Sync(error)),
        _ => shared.writer.borrow_mut().zeroing = None,
    }
    shared.signals.writer.raise();
    open.segment
        .initialized_bytes
        .set(open.segment.initialized_bytes.get().max(range.end));
    shared.count(|stats| stats.zeroed_bytes += bytes);
    // Other lanes share the disk, so even an idle lane zeroes for only half of the time.
    let rest = (shared.host.now() - started) * if shared.is_active() { 6 } else { 1 };
    shared.host.sleep(rest.min(Duration::from_millis(12))).await;
    Ok(())
}

pub(crate) async fn run(shared: Rc<Shared>) {
    let written = || shared.writer.borrow().written_bytes;
    let (mut window_start, mut window_bytes) = (shared.host.now(), 0);
    while !shared.is_halted() {
        let now = shared.host.now();
        let elapsed = (now - window_start).max(LOAD_WINDOW);
        let is_heavy = written() - window_bytes > LIGHT_BYTES_PER_MS * elapsed.as_millis() as u64;
        if is_heavy || elapsed > LOAD_WINDOW {
            (window_start, window_bytes) = (now, written());
        }
        if is_heavy {
            shared.host.sleep(5 * LOAD_WINDOW).await;
        } else if let Some((open, range)) = next_step(&shared) {
            if let Err(error) = zero(&shared, open, range).await {
                shared.back_off("zero a segment", error).await;
            }
        } else {
            shared.signals.zeroer.take().await;
        }
    }
}
