//! Searching one partition for a key, on its lane's leader.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_lite::future::yield_now;
use millrace_io::{Find, KeyRow};
use millrace_model::batch::{self, Batch, BatchBuilder, Record};
use millrace_model::find::{FindCursor, FindMatch, FindPosition};
use millrace_replication::cluster::Op;
use millrace_replication::replica::damaged;
use millrace_replication::{Responder, STORED_BYTES_MAX, key_index};
use millrace_state::entry::Entry;
use millrace_state::{Error, LaneId, PartitionId};
use serde::{Deserialize, Serialize};

use super::standing::add_queue_groups;
use super::{Hit, Query, Room};
use crate::lane::{Feature, answer_confirmed};
use crate::routing::{Call, Router};
use crate::services::records::Reader;
use crate::services::timers::Timers;

/// How much is read, and then gone through without a pause.
const STEP_BYTES: usize = 256 << 10;
const STEP_ROWS: usize = 128;
/// A row counts as reading this much.
const ROW_EFFORT_BYTES: usize = 128;

/// A search that moves on from `cursor` until the partition or its room is at an end.
#[derive(Clone, Serialize, Deserialize)]
pub struct SearchPartition {
    pub topic: Arc<str>,
    pub partition: PartitionId,
    pub query: Query,
    pub cursor: FindCursor,
    pub room: Room,
    pub hits: Vec<Hit>,
}

impl Call for SearchPartition {
    const OP: Op = Op(31);
    type Reply = Self;

    fn serve(mut self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Self>) {
        let catalog = shard.catalog();
        let (timers, reader) = match shard
            .leader::<Timers>(lane)
            .and_then(|it| Ok((it, shard.leader::<Reader>(lane)?)))
        {
            Ok(found) => found,
            Err(error) => return responder.send(Err(error)),
        };
        answer_confirmed(&reader, responder, async move |reader| {
            let lane = reader.lane();
            lane.counters.key_searches.add(1);
            if self.search_held(&timers).await? && self.search_log(reader).await? {
                self.cursor = FindCursor {
                    partition: self.cursor.partition.saturating_add(1),
                    ..FindCursor::default()
                };
            }
            if let Ok(topic) = catalog.topic(&self.topic) {
                add_queue_groups(lane, &catalog, (topic, self.partition), &mut self.hits);
            }
            Ok(self)
        });
    }
}

impl Query {
    fn covers(&self, timestamp_ms: i64) -> bool {
        (self.from_ms..=self.to_ms).contains(&timestamp_ms)
    }

    pub fn matches(&self, record: &Record<'_>) -> bool {
        record.key == Some(&self.key) && self.covers(record.timestamp)
    }
}

impl SearchPartition {
    /// Returns whether it got to the end.
    async fn search_log(&mut self, reader: &Reader) -> Result<bool, Error> {
        let lane = reader.lane();
        let end = lane.extent(self.partition)?.end;
        loop {
            let partition = *lane.state().partitions().get(self.partition)?;
            self.pass(partition.extent.start);
            if self.offset() >= end || self.room.is_spent() {
                return Ok(self.offset() >= end);
            }
            let indexed_from = partition.indexed_from.unwrap_or(u64::MAX);
            let (entries, covered) = match self.offset() >= indexed_from {
                true => self.look_up(reader, end).await?,
                false => self.scan(reader, end).await?,
            };
            let mut has_room = true;
            for data in entries {
                has_room = has_room && self.visit(reader, data).await?;
            }
            if has_room {
                self.pass(covered);
            }
            yield_now().await;
        }
    }

    /// The first offset that has not been searched.
    fn offset(&self) -> u64 {
        match self.cursor.position {
            FindPosition::Log(offset) => offset,
            _ => 0,
        }
    }

    fn pass(&mut self, offset: u64) {
        self.cursor.position = FindPosition::Log(self.offset().max(offset));
    }

    /// The next entries that the index names, and the offset up to which no other has a match.
    async fn look_up(&mut self, reader: &Reader, end: u64) -> Result<(Vec<Bytes>, u64), Error> {
        let lane = reader.lane();
        let (stream, key) = (self.partition.0, key_index::record_key(&self.query.key));
        let rows = lane
            .log()
            .key_rows(stream, key, self.offset()..=end - 1, STEP_ROWS);
        let rows = rows.await.map_err(damaged)?;
        self.room.spend(rows.len() * ROW_EFFORT_BYTES);
        let in_range = rows
            .iter()
            .filter(|row| self.query.covers(row.value as i64));
        let offsets: Vec<u64> = in_range.map(|row| row.offset).collect();
        let wanted = &offsets[..offsets.len().min(self.room.matches)];
        let (entries, done) = reader.load_each(stream, wanted, STEP_BYTES).await?;
        let after = |row: &KeyRow| row.offset + 1;
        let after_rows = rows.get(STEP_ROWS - 1).map_or(end, after);
        Ok((entries, offsets.get(done).copied().unwrap_or(after_rows)))
    }

    /// The same, by reading on from the first entry that is late enough.
    async fn scan(&mut self, reader: &Reader, end: u64) -> Result<(Vec<Bytes>, u64), Error> {
        let lane = reader.lane();
        let (stream, mut from) = (self.partition.0, self.offset());
        if self.query.from_ms > i64::MIN {
            let found = lane
                .log()
                .find(stream, from, Find::Timestamp(self.query.from_ms));
            let before = found.await.map_err(damaged)?.before;
            from = before.map_or(from, |place| place.last_offset + 1);
        }
        let entries = reader.load_from(stream, from, STEP_BYTES).await?;
        let bytes: usize = entries.iter().map(Bytes::len).sum();
        lane.counters.key_scanned_bytes.add(bytes as u64);
        let covered = if entries.is_empty() { end } else { from };
        Ok((entries, covered))
    }

    /// Takes an entry's matches, and moves past it. Returns false if the page filled up first.
    async fn visit(&mut self, reader: &Reader, data: Bytes) -> Result<bool, Error> {
        let (_, body) = Entry::decode(&data).map_err(damaged)?;
        let batch = Batch::parse(body).map_err(damaged)?;
        if !batch.is_control() {
            let records = batch.records(STORED_BYTES_MAX).map_err(damaged)?;
            let mut is_committed = !batch.is_transactional();
            for record in records.iter() {
                let record = record.map_err(damaged)?;
                if record.offset >= self.offset() && self.query.matches(&record) {
                    is_committed =
                        is_committed || reader.is_committed(self.partition, data.clone()).await?;
                    if !is_committed {
                        break;
                    } else if self.room.is_full() {
                        return Ok(false);
                    }
                    self.take(&record);
                    self.pass(record.offset + 1);
                }
            }
            self.room.spend(records.plain().len());
        }
        self.room.spend(ROW_EFFORT_BYTES);
        self.pass(batch.next_offset());
        Ok(true)
    }

    fn take(&mut self, record: &Record<'_>) {
        let mut builder = BatchBuilder::with_capacity(record.size() + 64);
        builder.push_with(
            record.timestamp,
            record.key,
            record.value,
            record.headers.clone(),
        );
        let mut batch = builder.finish();
        batch::set_base_offset(&mut batch, record.offset);
        self.room.take(batch.len());
        self.hits.push(Hit {
            description: FindMatch {
                partition: self.cursor.partition,
                ..FindMatch::default()
            },
            offset: record.offset,
            batch,
        });
    }
}
