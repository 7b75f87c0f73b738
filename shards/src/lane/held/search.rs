//! Finding a partition's held records by key.

use futures_lite::future::yield_now;
use millrace_state::held::Slot;
use millrace_state::{Error, PartitionId};
use millrace_wire::batch::{Batch, BatchBuilder, Record};
use serde::{Deserialize, Serialize};

use super::{body_of, keys};
use crate::inflate::STORED_BYTES_MAX;
use crate::lane::{Lane, damaged};

/// One search reads about this much.
const SCAN_BYTES_MAX: usize = 64 << 20;
/// What reading an entry costs however small it is, since timers lie scattered.
const ENTRY_COST_BYTES: usize = 1024;
const SLICE_BYTES: usize = 256 << 10;
const FOUND_BYTES_MAX: usize = 1 << 20;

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
    key: &'a [u8],
    count_max: usize,
    found: Vec<FoundHeld>,
    read_bytes: usize,
    found_bytes: usize,
    is_cut_short: bool,
}

impl Search<'_> {
    /// Whether it may read more. Asking says that there is more to read.
    fn goes_on(&mut self) -> bool {
        self.is_cut_short |= self.read_bytes >= SCAN_BYTES_MAX;
        !self.is_cut_short
    }

    fn offer(&mut self, record: Record<'_>, id: u64, state: HeldState) {
        if record.key != Some(self.key) {
            return;
        }
        self.is_cut_short |=
            self.found.len() >= self.count_max || self.found_bytes >= FOUND_BYTES_MAX;
        if !self.is_cut_short {
            let mut batch = BatchBuilder::new();
            batch.push_with(record.timestamp, record.key, record.value, record.headers);
            let batch = batch.finish();
            self.found_bytes += batch.len();
            self.found.push(FoundHeld { id, state, batch });
        }
    }
}

impl Lane {
    /// Up to `count_max` of a partition's held records that have `key`: its half messages, then
    /// its timers, soonest first. Also returns whether that is all of them.
    pub async fn find_held(
        &self,
        partition: PartitionId,
        key: &[u8],
        count_max: usize,
    ) -> Result<(Vec<FoundHeld>, bool), Error> {
        let mut search = Search {
            key,
            count_max,
            found: Vec::new(),
            read_bytes: 0,
            found_bytes: 0,
            is_cut_short: false,
        };
        self.search_halves(partition, &mut search).await?;
        self.search_timers(partition, &mut search).await?;
        Ok((search.found, !search.is_cut_short))
    }

    async fn search_halves(
        &self,
        partition: PartitionId,
        search: &mut Search<'_>,
    ) -> Result<(), Error> {
        let (halves, now_ms) = (self.state().held().halves.clone(), self.host.wall_ms());
        let own = halves.starting_at((partition, 0));
        for (id, half) in own.take_while(|(id, _)| id.0 == partition) {
            if !search.goes_on() {
                break;
            }
            let Some(body) = self.half_body(id).await? else {
                continue;
            };
            let records = Batch::parse(&body).and_then(|batch| batch.records(STORED_BYTES_MAX));
            let records = records.map_err(damaged)?;
            search.read_bytes += records.plain().len() + ENTRY_COST_BYTES;
            for record in records.iter().flatten() {
                let is_parked = half.is_parked(now_ms);
                search.offer(record, id.1, HeldState::Half { is_parked });
            }
        }
        Ok(())
    }

    async fn search_timers(
        &self,
        partition: PartitionId,
        search: &mut Search<'_>,
    ) -> Result<(), Error> {
        let schedule = self.state().held().timers.schedule(partition).cloned();
        let Some(schedule) = schedule.filter(|schedule| schedule.has_more()) else {
            return Ok(());
        };
        let last = keys::of_slot(partition, schedule.last);
        let mut next = Some(keys::of_slot(partition, schedule.fired.next()));
        let mut recalls = Vec::new();
        while let Some(from) = next.filter(|_| search.goes_on()) {
            let turn = self.disk_reads.reserve(1).await;
            let scanned = self.log().scan(from..=last, last, SLICE_BYTES).await;
            drop(turn);
            let scanned = scanned.map_err(damaged)?;
            for (key, data) in &scanned.entries {
                let (slot, body) = (keys::slot_at(*key), body_of(data)?);
                search.read_bytes += data.len() + ENTRY_COST_BYTES;
                if slot.is_recall() {
                    recalls.push(slot);
                    continue;
                }
                let (batch, due_ms) = (Batch::parse(&body).map_err(damaged)?, slot.due_ms());
                let records = batch.records_in(batch.body()).flatten();
                for (record, id) in records.zip(slot.ids(batch.count())) {
                    let recall = Slot::of_recall(due_ms, id);
                    if schedule.is_accepted(id) && recalls.binary_search(&recall).is_err() {
                        search.offer(record, id, HeldState::Scheduled { due_ms });
                    }
                }
                recalls.clear();
            }
            next = scanned.next;
            yield_now().await;
        }
        Ok(())
    }
}
