//! Finding a partition's timers by key. No index has their keys, so it reads them all.

use millrace_model::batch::Batch;
use millrace_model::find::{FindPosition, HeldMatch};
use millrace_model::timer::TimerHandle;
use millrace_replication::held_index;
use millrace_runtime::pace;
use millrace_state::Error;
use millrace_state::held::TimerKey;

use super::feature::Timers;
use crate::services::key_search::{ENTRY_EFFORT_BYTES, KeySearch};
use crate::services::pending::body_of;

const SLICE_BYTES: usize = 256 << 10;

/// Searches the timers from that due time and id on, soonest first. Returns where to go on,
/// which is never between a timer and its recall.
pub async fn search(
    timers: &Timers,
    search: &mut KeySearch,
    first_due_ms: i64,
    first_id: u64,
) -> Result<FindPosition, Error> {
    let partition = search.partition;
    let schedule = timers
        .lane
        .state()
        .held()
        .timers
        .schedule(partition)
        .cloned();
    let Some(schedule) = schedule.filter(|schedule| schedule.has_more()) else {
        return Ok(FindPosition::Log(0));
    };
    let start = TimerKey::of_recall(first_due_ms, first_id).max(schedule.fired.next());
    let last = held_index::of_timer(partition, schedule.last);
    let mut next = (start <= schedule.last).then(|| held_index::of_timer(partition, start));
    let mut recalls = Vec::new();
    while let Some(from) = next {
        let turn = timers.reader.disk_turn().await;
        let scanned = timers.lane.log().scan(from..=last, last, SLICE_BYTES).await;
        drop(turn);
        let scanned = scanned.map_err(Error::damaged)?;
        for (at, data) in &scanned.entries {
            let (key, body) = (held_index::timer_at(*at), body_of(data)?);
            search.budget.spend(data.len() + ENTRY_EFFORT_BYTES);
            if key.is_recall() {
                recalls.push(key);
                continue;
            }
            let (batch, due_ms) = (Batch::parse(&body).map_err(Error::damaged)?, key.due_ms());
            let (records, ids) = (batch.records_in(batch.body()), key.ids(batch.count()));
            for (record, id) in records.flatten().zip(ids.clone()) {
                if (due_ms, id) >= (first_due_ms, first_id)
                    && search.query.matches(&record)
                    && schedule.is_accepted(id)
                    && recalls
                        .binary_search(&TimerKey::of_recall(due_ms, id))
                        .is_err()
                {
                    if search.budget.is_full() {
                        return Ok(FindPosition::Timer(due_ms, id));
                    }
                    let (topic, partition) = (search.topic.clone(), search.cursor.partition);
                    let handle = TimerHandle {
                        topic,
                        partition,
                        due_ms,
                        id,
                    };
                    let pending = HeldMatch {
                        state: "scheduled".into(),
                        due_ms: Some(due_ms),
                        handle: handle.to_string(),
                    };
                    search.add(&record, Some(pending)).await;
                }
            }
            recalls.clear();
            pace().await;
            if search.budget.is_spent() {
                return Ok(FindPosition::Timer(due_ms, ids.end));
            }
        }
        next = scanned.next;
        pace().await;
    }
    Ok(FindPosition::Log(0))
}
