//! The state machines that a replica runs, and how the log saves and restores them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use millrace_io::inspect::{EntrySpan, Repairer, StreamExtent};
use millrace_io::{
    Compactable, Compaction, KeyRow, Liveness, Owner, OwnerError, StateSnapshot, StreamPosition,
    StreamRule,
};
use millrace_model::batch::Batch;
use millrace_runtime::pace;
use millrace_state::catalog::CatalogEntry;
use millrace_state::entry::Entry;
use millrace_state::held::HeldRecords;
use millrace_state::partitions::{Partition, Partitions};
use millrace_state::streams::Streams;
use millrace_state::{Catalog, LaneState, PartitionId};
use serde::{Deserialize, Serialize};

use super::group::GroupState;
use crate::inflate::Inflater;
use crate::{held_index, key_index};

/// How much of its log a state keeps alive. A leader sends it ahead of a copy.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Size {
    /// A copy takes at least this.
    pub bytes_min: u64,
    /// For comparing two copies of one log. It also counts what has no known size on disk.
    pub weight: u64,
}

/// A deterministic fold over entries, whose clones are cheap.
pub trait Machine: Clone + Default + 'static {
    /// Adds to `rows` what the entry brings to the key index, but for its records if it `is_indexed`.
    fn apply(
        &mut self,
        data: &[u8],
        is_indexed: bool,
        rows: &mut Vec<KeyRow>,
    ) -> Result<Option<StreamPosition>, OwnerError>;
    fn restore(&mut self, chunk: &[u8]) -> Result<(), OwnerError>;
    fn freeze(self) -> StateSnapshot;

    fn size(&self) -> Size {
        Size::default()
    }

    /// Only a lane has anything to compact.
    fn as_lane(&self) -> Option<&LaneState> {
        None
    }
}

impl Machine for LaneState {
    fn apply(
        &mut self,
        data: &[u8],
        is_indexed: bool,
        rows: &mut Vec<KeyRow>,
    ) -> Result<Option<StreamPosition>, OwnerError> {
        let (entry, body) = Entry::decode(data)?;
        let appended = LaneState::apply(self, &entry, body.len());
        let unindexed = appended.filter(|_| !is_indexed);
        let side_place = key_index::index_applied(self, (&entry, body), unindexed, rows);
        let Some(appended) = appended else {
            return Ok(side_place.or_else(|| held_index::place_of(&entry)));
        };
        Ok(Some(StreamPosition {
            stream: appended.partition.0,
            last_offset: appended.last_offset.0,
            append_ms: self.time_ms(),
            timestamp_max: Batch::parse(body)?.max_timestamp(),
            stream_bytes: appended.end_bytes,
        }))
    }

    fn restore(&mut self, chunk: &[u8]) -> Result<(), OwnerError> {
        Ok(LaneState::restore(self, chunk)?)
    }

    fn size(&self) -> Size {
        const HELD_RECORD_WEIGHT: u64 = 256;
        let held = self.held().timers.pending() + self.held().halves.count() as u64;
        let mut size = Size {
            bytes_min: 0,
            weight: held * HELD_RECORD_WEIGHT,
        };
        for (_, partition) in self.partitions().iter() {
            size.weight += partition.extent.bytes();
            if partition.rules.tombstone_ms.is_none() {
                size.bytes_min += partition.extent.bytes();
            }
        }
        size
    }

    fn as_lane(&self) -> Option<&LaneState> {
        Some(self)
    }

    fn freeze(self) -> StateSnapshot {
        let partitions = self.partitions().clone();
        let held = self.held().clone();
        let streams = self.streams().clone();
        let liveness = liveness_of(partitions, held, streams);
        StateSnapshot {
            chunks: Box::new(self.into_chunks()),
            liveness: Box::pin(liveness),
        }
    }
}

async fn liveness_of(partitions: Partitions, held: HeldRecords, streams: Streams) -> Liveness {
    let rule = |(id, partition): (PartitionId, &Partition)| StreamRule {
        stream: id.0,
        start_offset: partition.extent.start.0,
        retention_ms: partition.rules.retention.effective_ms(None),
        compaction: (partition.rules.tombstone_ms).map(|tombstone_ms| Compaction {
            tombstone_ms,
            end_offset: partition.extent.stable_end().0,
        }),
    };
    let mut rules = Vec::with_capacity(partitions.count() + streams.snapshotted().len());
    let snapshots = streams.snapshotted().map(key_index::snapshot_rule);
    for rule in partitions.iter().map(rule).chain(snapshots) {
        rules.push(rule);
        if rules.len().is_multiple_of(256) {
            pace().await;
        }
    }
    Liveness {
        ranges: held_index::live_ranges(&held).await,
        stream_max: partitions.id_max().0,
        streams: rules,
    }
}

impl Machine for Catalog {
    fn apply(
        &mut self,
        data: &[u8],
        _: bool,
        _: &mut Vec<KeyRow>,
    ) -> Result<Option<StreamPosition>, OwnerError> {
        Catalog::apply(self, CatalogEntry::decode(data)?)?;
        Ok(None)
    }

    fn restore(&mut self, chunk: &[u8]) -> Result<(), OwnerError> {
        Ok(Catalog::restore(self, chunk)?)
    }

    fn freeze(self) -> StateSnapshot {
        StateSnapshot {
            chunks: Box::new(self.into_chunks()),
            liveness: Box::pin(std::future::ready(Liveness::default())),
        }
    }
}

/// The kind of a log entry that changes its group's members. All others are 0.
pub const MEMBERSHIP_KIND: u8 = 1;

/// The applied state, shared by a replica and its log.
#[derive(Default)]
pub struct AppliedState<M> {
    pub machine: RefCell<M>,
    pub(super) group: Rc<RefCell<GroupState>>,
    has_group_chunk: Cell<bool>,
    /// Those of the entry applied last, until the log takes them.
    rows: RefCell<Vec<KeyRow>>,
    /// The index of the last entry whose records were indexed ahead of it.
    pub(super) indexed: Cell<u64>,
    pub(super) inflater: Rc<Inflater>,
    /// To take the place of `machine` once it is equal to it.
    pub(super) successor: RefCell<Option<Successor<M>>>,
    /// The state that the last successor replaced, until it is taken.
    pub(super) replaced: RefCell<Option<M>>,
}

/// A leader's own state, as it was after the entry that it proposed at this index and term.
pub(super) struct Successor<M> {
    pub index: u64,
    pub term: u64,
    pub machine: M,
}

impl<M: Machine> AppliedState<M> {
    fn apply(&self, entry: &millrace_io::Entry) -> Result<Option<StreamPosition>, OwnerError> {
        let mut machine = self.machine.borrow_mut();
        let is_indexed = self.indexed.get() == entry.index;
        let place = machine.apply(&entry.data, is_indexed, &mut self.rows.borrow_mut())?;
        let successor = self
            .successor
            .borrow_mut()
            .take_if(|it| it.index <= entry.index);
        if let Some(successor) =
            successor.filter(|it| (it.index, it.term) == (entry.index, entry.term))
        {
            self.replaced
                .replace(Some(std::mem::replace(&mut *machine, successor.machine)));
        }
        Ok(place)
    }
}

impl<M: Default> AppliedState<M> {
    pub(super) fn new(inflater: Rc<Inflater>) -> Self {
        Self {
            inflater,
            ..Self::default()
        }
    }
}

impl<M: Machine> Owner for AppliedState<M> {
    fn restore(&self, chunk: &[u8]) -> Result<(), OwnerError> {
        if self.has_group_chunk.replace(true) {
            return self.machine.borrow_mut().restore(chunk);
        }
        self.group.replace(postcard::from_bytes(chunk)?);
        Ok(())
    }

    fn replay(&self, entry: &millrace_io::Entry) -> Result<Option<StreamPosition>, OwnerError> {
        let mut group = self.group.borrow_mut();
        group.note(entry.index, entry.term);
        match entry.kind {
            MEMBERSHIP_KIND => group.membership = Some(postcard::from_bytes(&entry.data)?),
            // An empty entry only proves that its leader led.
            0 if entry.data.is_empty() => {}
            0 => return self.apply(entry),
            kind => return Err(format!("entry kind {kind} is from a newer Millrace").into()),
        }
        Ok(None)
    }

    fn take_rows(&self, take: &mut dyn FnMut(KeyRow)) {
        self.rows.take().into_iter().for_each(take);
    }

    fn freeze(&self) -> StateSnapshot {
        let group = postcard::to_stdvec(&*self.group.borrow()).expect("it is plain data");
        let frozen = self.machine.borrow().clone().freeze();
        StateSnapshot {
            chunks: Box::new(std::iter::once(group).chain(frozen.chunks)),
            ..frozen
        }
    }

    fn compactable(&self) -> &dyn Compactable {
        self
    }
}

impl Repairer for AppliedState<Catalog> {
    fn span(&self, _: &millrace_io::Entry) -> Option<EntrySpan> {
        None
    }

    fn extent(&self, _: u64) -> Option<StreamExtent> {
        None
    }

    fn advance_past(&self, _: &StreamPosition) {}

    /// Without a lost definition, partition ids would be given out a second time.
    fn skip_lost_entries(&self) -> Result<(), OwnerError> {
        Err("entries of the catalog are lost; restore both directories from a copy".into())
    }
}
