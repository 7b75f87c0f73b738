//! Settled messages that were not simply acknowledged under their first lease. It is bounded: a
//! queue forgets its lowest offsets first, and records below which offset it has forgotten.

use std::ops::Range;

use millrace_model::Offset;
use serde::{Deserialize, Serialize};

use super::group::QueueId;
use crate::table::Table;

const QUEUE_RUNS_MAX: usize = 16_384;
const LANE_RUNS_MAX: usize = 65_536;
/// A queue may keep this many however full the lane is.
const QUEUE_RUNS_MIN: usize = 16;

/// One checkpoint row.
#[derive(Serialize, Deserialize)]
pub(crate) enum HistoryRow {
    Floor(Offset),
    Run {
        first: Offset,
        end: Offset,
        version: u32,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Runs {
    /// Below this, an offset that is in no run may have been in one.
    floor: Offset,
    /// The end and the lease version of each run, by its first offset.
    by_first: Table<Offset, (Offset, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct History {
    by_queue: Table<QueueId, Runs>,
    runs: usize,
}

impl History {
    pub fn bytes(&self) -> usize {
        // A queue that has any runs takes a whole node for them.
        let nodes = self.by_queue.len().min(self.runs) * 384;
        self.by_queue.bytes() + nodes + self.runs * Table::<Offset, (Offset, u32)>::ROW_BYTES
    }

    pub fn dismantle(self) -> impl Iterator<Item = ()> {
        self.by_queue.dismantle()
    }

    pub fn floor(&self, queue: QueueId) -> Offset {
        self.by_queue
            .get(&queue)
            .map_or(Offset::ZERO, |runs| runs.floor)
    }

    /// The lease version recorded for `offset`.
    pub fn version_of(&self, queue: QueueId, offset: Offset) -> Option<u32> {
        let (_, &(end, version)) = self.by_queue.get(&queue)?.by_first.get_prev(&offset)?;
        (offset < end).then_some(version)
    }

    pub fn record(&mut self, queue: QueueId, offsets: Range<Offset>, version: u32) {
        let runs = self.by_queue.get_or_insert(queue, Runs::default());
        let before = runs.by_first.len();
        let is_full =
            before >= QUEUE_RUNS_MAX || (before >= QUEUE_RUNS_MIN && self.runs >= LANE_RUNS_MAX);
        let first = match runs.by_first.get_prev(&offsets.start) {
            Some((&first, &run)) if run == (offsets.start, version) => first,
            _ => offsets.start,
        };
        if is_full && first == offsets.start {
            runs.forget_first();
        }
        runs.by_first.insert(first, (offsets.end, version));
        self.runs = self.runs + runs.by_first.len() - before;
    }

    pub fn forget_below(&mut self, queue: QueueId, offset: Offset) {
        let runs = self.by_queue.get_or_insert(queue, Runs::default());
        while (runs.by_first.first()).is_some_and(|(_, (end, _))| *end <= offset) {
            runs.forget_first();
            self.runs -= 1;
        }
    }

    /// Marks everything below `floor` as forgotten.
    pub fn raise_floor(&mut self, queue: QueueId, floor: Offset) {
        let runs = self.by_queue.get_or_insert(queue, Runs::default());
        runs.floor = runs.floor.max(floor);
    }

    pub fn remove(&mut self, queue: QueueId) {
        let removed = self.by_queue.remove(&queue);
        self.runs -= removed.map_or(0, |runs| runs.by_first.len());
    }

    pub fn into_rows(self) -> impl Iterator<Item = (QueueId, HistoryRow)> {
        self.by_queue.into_rows().flat_map(|(queue, runs)| {
            let run = |(first, (end, version))| HistoryRow::Run {
                first,
                end,
                version,
            };
            let rows = runs.by_first.into_rows().map(run);
            let rows = std::iter::once(HistoryRow::Floor(runs.floor)).chain(rows);
            rows.map(move |row| (queue, row))
        })
    }

    pub fn restore(&mut self, queue: QueueId, row: HistoryRow) {
        let runs = self.by_queue.get_or_insert(queue, Runs::default());
        match row {
            HistoryRow::Floor(floor) => runs.floor = floor,
            HistoryRow::Run {
                first,
                end,
                version,
            } => {
                runs.by_first.insert(first, (end, version));
                self.runs += 1;
            }
        }
    }
}

impl Runs {
    fn forget_first(&mut self) {
        if let Some((&first, &(end, _))) = self.by_first.first() {
            self.by_first.remove(&first);
            self.floor = self.floor.max(end);
        }
    }
}
