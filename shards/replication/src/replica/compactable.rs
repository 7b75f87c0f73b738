//! A lane's entries, as the log's cleaner sees them when it compacts.

use millrace_io::{Abort, Aborts, Bounds, Compactable, OwnerError, RecordKey, Retained, Role};
use millrace_model::batch::{self, Batch, Record};
use millrace_state::entry::{Change, Entry};
use millrace_state::producers::Producer;
use millrace_state::transactions::Decision;
use millrace_state::{LaneState, PartitionId};

use super::machine::{AppliedState, Machine};
use crate::key_index;
use crate::options::STORED_BYTES_MAX;

fn bounds(state: &LaneState) -> Vec<Bounds> {
    let partitions = state.compactions().iter().map(|(id, compacted)| Bounds {
        stream: id.0,
        end_offset: compacted.end.offset.0,
        tombstone_end: compacted.tombstone_end.0,
    });
    // No reader sees a snapshot that has been replaced, so each replica removes it when it likes.

    let snapshots = state.streams().snapshotted().map(|partition| Bounds {
        stream: key_index::snapshot_stream(partition),
        end_offset: u64::MAX,
        tombstone_end: 0,
    });
    partitions.chain(snapshots).collect()
}

fn aborts(state: &LaneState, partition: PartitionId) -> Aborts {
    let table = state.participants().aborts();
    let known = table.of(partition).map(|(producer, offsets)| Abort {
        producer: producer.0,
        first_offset: offsets.start().0,
        marker_offset: offsets.end().0,
    });
    Aborts {
        known: known.collect(),
        forgotten_through: Some(table.horizon(partition).offset.0).filter(|offset| *offset > 0),
    }
}

impl<M: Machine> Compactable for AppliedState<M> {
    fn bounds(&self) -> Vec<Bounds> {
        self.machine.borrow().as_lane().map_or(Vec::new(), bounds)
    }

    fn aborts(&self, stream: u64) -> Aborts {
        let of_stream = |state| aborts(state, PartitionId(stream));
        (self.machine.borrow().as_lane()).map_or(Aborts::default(), of_stream)
    }

    fn role(&self, data: &[u8]) -> Role {
        let Ok(Change::Records(records)) = Entry::decode(data).map(|(entry, _)| entry.change)
        else {
            return Role::Plain;
        };
        match records.producer {
            Producer::Marker {
                id,
                decision,
                first_offset,
                ..
            } => Role::Marker {
                producer: id.0,
                first_offset: first_offset.0,
                is_abort: decision == Decision::Abort,
            },
            producer => {
                (producer.transaction()).map_or(Role::Plain, |producer| Role::Transactional {
                    producer: producer.0,
                })
            }
        }
    }

    fn keys(&self, data: &[u8], visit: &mut dyn FnMut(RecordKey<'_>)) -> Result<(), OwnerError> {
        let (_, body) = Entry::decode(data)?;
        for record in Batch::parse(body)?.records(STORED_BYTES_MAX)?.iter() {
            visit(key_of(&record?));
        }
        Ok(())
    }

    fn retain(
        &self,
        data: &[u8],
        keep: &mut dyn FnMut(RecordKey<'_>) -> bool,
    ) -> Result<Retained, OwnerError> {
        let (entry, body) = Entry::decode(data)?;
        if !matches!(entry.change, Change::Records(_) | Change::Snapshot(_)) {
            return Ok(Retained::All);
        }
        let retained = Batch::parse(body)?.retain(STORED_BYTES_MAX, |it| keep(key_of(it)))?;
        Ok(match retained {
            batch::Retained::All => Retained::All,
            batch::Retained::Nothing => Retained::Nothing,
            batch::Retained::Some(body) => Retained::Part(entry.encode(body).into()),
        })
    }
}

fn key_of<'a>(record: &Record<'a>) -> RecordKey<'a> {
    RecordKey {
        offset: record.offset,
        key: record.key,
        is_tombstone: record.value.is_none(),
    }
}
