//! A lane's state during a repair, which can go on past lost entries.

use std::cell::RefCell;

use millrace_io::inspect::{EntrySpan, Repairer, StreamExtent};
use millrace_io::{Compactable, KeyRow, Owner, OwnerError, StateSnapshot, StreamPosition};
use millrace_model::Offset;
use millrace_model::batch::Batch;
use millrace_replication::replica::AppliedState;
use millrace_replication::{held_index, key_index};
use millrace_state::entry::{Change, Entry};
use millrace_state::{Catalog, LaneId, LaneState, PartitionId};

pub(crate) struct LaneRepairer<'a> {
    pub state: AppliedState<LaneState>,
    pub lane: LaneId,
    pub catalog: &'a Catalog,
    pub reindex: RefCell<key_index::Reindex>,
}

impl Owner for LaneRepairer<'_> {
    fn restore(&self, chunk: &[u8]) -> Result<(), OwnerError> {
        self.state.restore(chunk)
    }

    fn replay(&self, entry: &millrace_io::Entry) -> Result<Option<StreamPosition>, OwnerError> {
        self.state.replay(entry)
    }

    fn take_rows(&self, take: &mut dyn FnMut(KeyRow)) {
        self.state.take_rows(take);
    }

    fn freeze(&self) -> StateSnapshot {
        self.state.freeze()
    }

    fn compactable(&self) -> &dyn Compactable {
        &self.state
    }
}

/// The entry and its batch each give the offsets. Where they differ, one of them is damaged.
pub(crate) fn span_of(data: &[u8]) -> Option<EntrySpan> {
    let (entry, body) = Entry::decode(data).ok()?;
    if let Change::Snapshot(snapshot) = &entry.change {
        return Some(EntrySpan {
            first_offset: snapshot.number,
            place: key_index::snapshot_place(snapshot, entry.time_ms),
        });
    }
    let Change::Records(records) = entry.change else {
        return None;
    };
    let batch = Batch::parse(body).ok()?;
    let last_offset = records
        .base_offset
        .checked_add(records.count.checked_sub(1)?.into())?;
    let place = StreamPosition {
        stream: records.partition.0,
        last_offset: last_offset.0,
        append_ms: entry.time_ms,
        timestamp_max: batch.max_timestamp(),
        stream_bytes: body.len() as u64,
    };
    (batch.last_offset() == last_offset.0).then_some(EntrySpan {
        first_offset: records.base_offset.0,
        place,
    })
}

impl Repairer for LaneRepairer<'_> {
    fn span(&self, entry: &millrace_io::Entry) -> Option<EntrySpan> {
        span_of(&entry.data).or_else(|| {
            let place = held_index::place_of(&Entry::decode(&entry.data).ok()?.0)?;
            let first_offset = place.last_offset;
            Some(EntrySpan {
                first_offset,
                place,
            })
        })
    }

    fn rows(&self, entry: &millrace_io::Entry, rows: &mut Vec<KeyRow>) {
        let state = self.state.machine.borrow();
        self.reindex.borrow_mut().add(&state, &entry.data, rows);
    }

    fn last_rows(&self, rows: &mut Vec<KeyRow>) {
        self.reindex.take().finish(rows);
    }

    fn extent(&self, stream: u64) -> Option<StreamExtent> {
        let extent = self
            .state
            .machine
            .borrow()
            .partitions()
            .get(PartitionId(stream))
            .ok()?
            .extent;
        Some(StreamExtent {
            start_bytes: extent.start_bytes,
            end_bytes: extent.end_bytes,
            next_offset: extent.end.0,
        })
    }

    fn advance_past(&self, place: &StreamPosition) {
        let mut state = self.state.machine.borrow_mut();
        state.repair_time(place.append_ms, self.catalog.cluster().protocol() >= 3);
        if let Some(partition) = key_index::snapshot_partition(place.stream) {
            return (state.repair_streams()).pass_snapshot(partition, place.last_offset);
        }
        let (id, end) = (PartitionId(place.stream), place.last_offset + 1);
        state
            .repair_partitions()
            .extend(id, Offset(end), place.stream_bytes);
    }

    /// The lost entries may have made or altered partitions, which the catalog knows too.
    fn skip_lost_entries(&self) -> Result<(), OwnerError> {
        let mut state = self.state.machine.borrow_mut();
        for topic in self.catalog.topics() {
            for place in topic
                .partitions
                .iter()
                .filter(|place| place.lane == self.lane)
            {
                state
                    .repair_partitions()
                    .define(place.id, topic.id, topic.settings.rules());
            }
        }
        Ok(())
    }
}
