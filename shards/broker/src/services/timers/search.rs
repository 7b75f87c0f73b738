//! Finding a partition's held records by key.

use futures_lite::future::yield_now;
use millrace_model::batch::{Batch, BatchBuilder, Record};
use millrace_model::find::FindPosition;
use millrace_replication::replica::damaged;
use millrace_replication::{STORED_BYTES_MAX, held_index};
use millrace_state::held::TimerKey;
use millrace_state::{Error, PartitionId};
use serde::{Deserialize, Serialize};

use super::{Timers, body_of};
use crate::services::search::{Query, Room};

/// What reading an entry costs however small it is, since timers lie scattered.
const ENTRY_COST_BYTES: usize = 1024;
const SLICE_BYTES: usize = 256 << 10;

/// Why a record has no offset yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HeldState {
    Scheduled { due_ms: i64 },
    Half { is_parked: bool },
}

/// A held record that has the key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FoundHeld {
    /// As in its handle.
    pub id: u64,
    pub state: HeldState,
    /// A batch of this one record.
    pub batch: Vec<u8>,
}

struct Search<'a> {
    partition: PartitionId,
    query: &'a Query,
    room: &'a mut Room,
    found: Vec<FoundHeld>,
}

impl Search<'_> {
    fn take(&mut self, record: Record<'_>, id: u64, state: HeldState) {
        let mut batch = BatchBuilder::new();
        batch.push_with(record.timestamp, record.key, record.value, record.headers);
        let batch = batch.finish();
        self.room.take(batch.len());
        self.found.push(FoundHeld { id, state, batch });
    }
}

impl Timers {
    /// The matches among a partition's half messages, and then its timers, soonest first. It moves
    /// `position` on until `room` is spent or the log is reached.
    pub async fn find_held(
        &self,
        partition: PartitionId,
        query: &Query,
        position: &mut FindPosition,
        room: &mut Room,
    ) -> Result<Vec<FoundHeld>, Error> {
        let mut search = Search {
            partition,
            query,
            room,
            found: Vec::new(),
        };
        if let FindPosition::Half(id) = *position {
            *position = self.search_halves(&mut search, id).await?;
        }
        if let FindPosition::Timer(due_ms, id) = *position {
            *position = self.search_timers(&mut search, (due_ms, id)).await?;
        }
        Ok(search.found)
    }

    /// Returns where to go on.
    async fn search_halves(
        &self,
        search: &mut Search<'_>,
        first: u64,
    ) -> Result<FindPosition, Error> {
        let (halves, now_ms) = (
            self.lane.state().held().halves.clone(),
            self.lane.clock.stamp_ms(),
        );
        let partition = search.partition;
        let own = halves.starting_at((partition, first));
        for (id, half) in own.take_while(|(id, _)| id.0 == partition) {
            if search.room.is_spent() {
                return Ok(FindPosition::Half(id.1));
            }
            search.room.spend(ENTRY_COST_BYTES);
            let Some(body) = self.half_body(id).await? else {
                continue;
            };
            let records = Batch::parse(&body).and_then(|batch| batch.records(STORED_BYTES_MAX));
            let records = records.map_err(damaged)?;
            search.room.spend(records.plain().len());
            if let Some(record) = records.iter().flatten().find(|it| search.query.matches(it)) {
                let is_parked = half.is_parked(now_ms);
                search.take(record, id.1, HeldState::Half { is_parked });
            }
        }
        Ok(FindPosition::Timer(0, 0))
    }

    /// Returns where to go on, which is never between a timer and its recall.
    async fn search_timers(
        &self,
        search: &mut Search<'_>,
        first: (i64, u64),
    ) -> Result<FindPosition, Error> {
        let partition = search.partition;
        let schedule = self.lane.state().held().timers.schedule(partition).cloned();
        let Some(schedule) = schedule.filter(|schedule| schedule.has_more()) else {
            return Ok(FindPosition::Log(0));
        };
        let start = TimerKey::of_recall(first.0, first.1).max(schedule.fired.next());
        let last = held_index::of_slot(partition, schedule.last);
        let mut next = (start <= schedule.last).then(|| held_index::of_slot(partition, start));
        let mut recalls = Vec::new();
        while let Some(from) = next {
            let turn = self.reader.disk_turn().await;
            let scanned = self.lane.log().scan(from..=last, last, SLICE_BYTES).await;
            drop(turn);
            let scanned = scanned.map_err(damaged)?;
            for (key, data) in &scanned.entries {
                let (slot, body) = (held_index::slot_at(*key), body_of(data)?);
                search.room.spend(data.len() + ENTRY_COST_BYTES);
                if slot.is_recall() {
                    recalls.push(slot);
                    continue;
                }
                let (batch, due_ms) = (Batch::parse(&body).map_err(damaged)?, slot.due_ms());
                let (records, ids) = (batch.records_in(batch.body()), slot.ids(batch.count()));
                for (record, id) in records.flatten().zip(ids.clone()) {
                    if (due_ms, id) >= first
                        && search.query.matches(&record)
                        && schedule.is_accepted(id)
                        && recalls
                            .binary_search(&TimerKey::of_recall(due_ms, id))
                            .is_err()
                    {
                        if search.room.is_full() {
                            return Ok(FindPosition::Timer(due_ms, id));
                        }
                        search.take(record, id, HeldState::Scheduled { due_ms });
                    }
                }
                recalls.clear();
                if search.room.is_spent() {
                    return Ok(FindPosition::Timer(due_ms, ids.end));
                }
            }
            next = scanned.next;
            yield_now().await;
        }
        Ok(FindPosition::Log(0))
    }
}
