//! Where held records lie in the log's index. Its unordered streams serve as one sorted table.
//!
//! | Entry | Stream and offset, as one number |
//! |---|---|
//! | Half message | [`HALVES`], its number |
//! | Timers, or a recall | [`TIMERS`], partition, [`TimerKey`] |

use millrace_io::{StreamPosition, UNORDERED_STREAMS};
use millrace_runtime::pace;
use millrace_state::PartitionId;
use millrace_state::entry::{Change, Entry};
use millrace_state::held::{HeldChange, HeldId, HeldRecords, TimerKey};

/// A stream and an offset.
pub type Key = (u64, u64);

const HALVES: u64 = UNORDERED_STREAMS;
const TIMERS: u64 = 2 * UNORDERED_STREAMS;
const OFFSET_BITS: u32 = 63;

pub fn of_half(number: u64) -> Key {
    (HALVES, number)
}

pub fn of_timer(partition: PartitionId, slot: TimerKey) -> Key {
    let whole = u128::from(partition.0) << TimerKey::BITS | slot.0;
    let offset = whole as u64 & ((1 << OFFSET_BITS) - 1);
    (TIMERS | (whole >> OFFSET_BITS) as u64, offset)
}

pub fn timer_at((stream, offset): Key) -> TimerKey {
    TimerKey((u128::from(stream) << OFFSET_BITS | u128::from(offset)) & TimerKey::END.0)
}

/// The place of an entry that stays in the log until a held record is settled.
pub fn place_of(entry: &Entry<'_>) -> Option<StreamPosition> {
    let Change::Held(change) = &entry.change else {
        return None;
    };
    let (stream, last_offset) = match *change {
        HeldChange::Hold {
            partition,
            due_ms,
            first_id,
            count,
            ..
        } => {
            let last_id = first_id.checked_add(count.checked_sub(1)?.into())?;
            of_timer(partition, TimerKey::of_timers(due_ms, last_id))
        }
        HeldChange::Recall { timer, due_ms } => {
            of_timer(timer.0, TimerKey::of_recall(due_ms, timer.1))
        }
        HeldChange::Prepare { ref half, .. } => of_half(half.number),
        _ => return None,
    };
    Some(StreamPosition {
        stream,
        last_offset,
        ..StreamPosition::default()
    })
}

/// The keys that the cleaner must keep, as sorted ranges.
pub(crate) async fn live_ranges(held: &HeldRecords) -> Vec<(Key, Key)> {
    let mut numbers = Vec::new();
    for (_, half) in held.halves.starting_at(HeldId::default()) {
        numbers.push(half.number);
        pace().await;
    }
    numbers.sort_unstable();
    let runs = numbers.chunk_by(|one, next| next - one == 1);
    let mut ranges = Vec::from_iter(runs.map(|run| (of_half(run[0]), of_half(run[run.len() - 1]))));
    for (id, own) in held.timers.schedules() {
        ranges.extend(
            own.has_more()
                .then(|| (of_timer(id, own.fired.next()), of_timer(id, own.last))),
        );
        pace().await;
    }
    ranges
}
