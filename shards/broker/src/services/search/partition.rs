//! Searching one partition for a key, on its lane's leader.

use std::rc::Rc;

use bytes::Bytes;
use millrace_io::{Find, KeyRow};
use millrace_model::Offset;
use millrace_model::batch::Batch;
use millrace_model::find::FindPosition;
use millrace_replication::cluster::Op;
use millrace_replication::inflate::steps;
use millrace_replication::{Responder, STORED_BYTES_MAX, key_index};
use millrace_runtime::pace;
use millrace_state::entry::Entry;
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::group_states::add_queue_groups;
use crate::lane::{Feature, answer_confirmed};
use crate::routing::{Call, Router};
use crate::services::halves::{HalfAccess, HalfStore};
use crate::services::key_search::KeySearch;
use crate::services::records::Reader;
use crate::services::timers::{self, Timers};

/// How much is read at once.
const STEP_BYTES: usize = 256 << 10;
const STEP_ROWS: usize = 128;
/// A row counts as reading this much.
const ROW_EFFORT_BYTES: usize = 128;

/// Moves a search on, through everybody's half messages.
#[derive(Clone, Serialize, Deserialize)]
pub struct SearchPartition(pub KeySearch);

impl Call for SearchPartition {
    const OP: Op = Op(31);
    type Reply = KeySearch;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<KeySearch>) {
        let (search, access) = (self.0, HalfAccess::All);
        SearchPartitionAs { search, access }.serve(router, lane, responder);
    }
}

/// [`SearchPartition`], through only the half messages that are open to `access`.
#[derive(Clone, Serialize, Deserialize)]
pub struct SearchPartitionAs {
    pub search: KeySearch,
    pub access: HalfAccess,
}

impl Call for SearchPartitionAs {
    const OP: Op = Op(105);
    type Reply = KeySearch;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<KeySearch>) {
        let features = || {
            Ok((
                router.leader::<HalfStore>(lane)?,
                router.leader::<Timers>(lane)?,
                router.leader::<Reader>(lane)?,
            ))
        };
        let (halves, timers, reader) = match features() {
            Ok(features) => features,
            Err(error) => return responder.send(Err(error)),
        };
        let (catalog, Self { mut search, access }) = (router.catalog(), self);
        answer_confirmed(&reader, responder, async move |reader| {
            let lane = reader.lane();
            lane.counters.key_searches.add(1);
            if let FindPosition::Half(id) = search.cursor.position {
                search.cursor.position = halves.search(&mut search, id, &access).await?;
            }
            if let FindPosition::Timer(due_ms, id) = search.cursor.position {
                search.cursor.position = timers::search(&timers, &mut search, due_ms, id).await?;
            }
            if let FindPosition::Log(offset) = search.cursor.position {
                let (search, offset) = (&mut search, Offset(offset));
                LogSearch {
                    reader,
                    search,
                    offset,
                }
                .run()
                .await?;
            }
            if let Ok(topic) = catalog.topic(&search.topic) {
                add_queue_groups(lane, &catalog, topic, search.partition, &mut search.found).await;
            }
            Ok(search)
        });
    }
}

/// What became of one batch's matches.
#[derive(PartialEq, Eq)]
enum Matches {
    Taken,
    NoRoom,
    /// It has one, and it is not known whether its transaction committed.
    Undecided,
}

/// The part of a search that goes through the partition's own records.
struct LogSearch<'a> {
    reader: &'a Reader,
    search: &'a mut KeySearch,
    /// The first that has not been searched.
    offset: Offset,
}

impl LogSearch<'_> {
    /// Leaves the cursor at the next partition, or where the budget ran out.
    async fn run(mut self) -> Result<(), Error> {
        let lane = self.reader.lane();
        let end = lane.extent(self.search.partition)?.end;
        loop {
            let partition = *lane.state().partitions().get(self.search.partition)?;
            self.pass(partition.extent.start);
            let cursor = &mut self.search.cursor;
            if self.offset >= end {
                (cursor.partition, cursor.position) =
                    (cursor.partition.saturating_add(1), FindPosition::default());
                return Ok(());
            } else if self.search.budget.is_spent() {
                cursor.position = FindPosition::Log(self.offset.0);
                return Ok(());
            }
            let indexed_from = partition.indexed_from.unwrap_or(Offset::MAX);
            let (entries, covered) = match self.offset >= indexed_from {
                true => self.look_up(end).await?,
                false => self.scan(end).await?,
            };
            let mut has_room = true;
            for data in entries {
                // A step's worth of compressed entries can be far more than the budget.
                has_room =
                    has_room && self.visit(data).await? && self.search.budget.effort_bytes > 0;
                pace().await;
            }
            if has_room {
                self.pass(covered);
            }
            pace().await;
        }
    }

    fn pass(&mut self, offset: Offset) {
        self.offset = self.offset.max(offset);
    }

    /// The next entries that the index names, and the offset up to which no other has a match.
    async fn look_up(&mut self, end: Offset) -> Result<(Vec<Bytes>, Offset), Error> {
        let lane = self.reader.lane();
        let (log_id, key) = (
            self.search.partition.0,
            key_index::record_key(&self.search.query.key),
        );
        let rows = lane
            .log()
            .key_rows(log_id, key, self.offset.0..=end.previous().0, STEP_ROWS);
        let rows = rows.await.map_err(Error::damaged)?;
        self.search.budget.spend(rows.len() * ROW_EFFORT_BYTES);
        let in_range = rows
            .iter()
            .filter(|row| self.search.query.covers(row.value as i64));
        let offsets: Vec<u64> = in_range.map(|row| row.offset).collect();
        let wanted = &offsets[..offsets.len().min(self.search.budget.matches)];
        let (entries, done) = self.reader.load_each(log_id, wanted, STEP_BYTES).await?;
        let after = |row: &KeyRow| Offset(row.offset).next();
        let after_rows = rows.get(STEP_ROWS - 1).map_or(end, after);
        Ok((
            entries,
            offsets.get(done).copied().map_or(after_rows, Offset),
        ))
    }

    /// The same, by reading on from the first entry that is late enough.
    async fn scan(&mut self, end: Offset) -> Result<(Vec<Bytes>, Offset), Error> {
        let lane = self.reader.lane();
        let (log_id, mut from) = (self.search.partition.0, self.offset);
        if self.search.query.from_ms > i64::MIN {
            let found = lane
                .log()
                .find(log_id, from.0, Find::Timestamp(self.search.query.from_ms));
            let before = found.await.map_err(Error::damaged)?.before;
            from = before.map_or(from, |place| Offset(place.last_offset).next());
        }
        let entries = self.reader.load_from(log_id, from.0, STEP_BYTES).await?;
        let bytes: usize = entries.iter().map(Bytes::len).sum();
        lane.counters.key_scanned_bytes.add(bytes as u64);
        let covered = if entries.is_empty() { end } else { from };
        Ok((entries, covered))
    }

    async fn take_matches(
        &mut self,
        batch: &Batch<'_>,
        is_committed: bool,
    ) -> Result<Matches, Error> {
        let (inflater, mut steps) = (&self.reader.lane().context.inflater, steps());
        let plain = inflater
            .inflate_batch(batch, STORED_BYTES_MAX)
            .await
            .map_err(Error::damaged)?;
        self.search.budget.spend(plain.len());
        for record in batch.records_in(&plain) {
            let record = record.map_err(Error::damaged)?;
            if record.offset >= self.offset.0 && self.search.query.matches(&record) {
                if !is_committed {
                    return Ok(Matches::Undecided);
                } else if self.search.budget.is_full() {
                    return Ok(Matches::NoRoom);
                }
                self.search.add(&record, None).await;
                self.pass(Offset(record.offset).next());
            }
            steps.count(record.key.map_or(0, <[u8]>::len)).await;
        }
        Ok(Matches::Taken)
    }

    /// Takes an entry's matches, and moves past it. Returns false if the reply filled up first.
    async fn visit(&mut self, data: Bytes) -> Result<bool, Error> {
        let (_, body) = Entry::decode(&data).map_err(Error::damaged)?;
        let batch = Batch::parse(body).map_err(Error::damaged)?;
        if !batch.is_control() {
            let mut found = self.take_matches(&batch, !batch.is_transactional()).await?;
            if found == Matches::Undecided
                && self
                    .reader
                    .is_committed(self.search.partition, data.clone())
                    .await?
            {
                found = self.take_matches(&batch, true).await?;
            }
            if found == Matches::NoRoom {
                return Ok(false);
            }
        }
        self.search.budget.spend(ROW_EFFORT_BYTES);
        self.pass(Offset(batch.next_offset()));
        Ok(true)
    }
}
