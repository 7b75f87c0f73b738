//! A lane's entries, as the log's cleaner sees them when it compacts.

use millrace_io::{Abort, Aborts, Bounds, Compactable, Paced, RecordKey, Retained, Role};
use millrace_model::batch::{self, Batch, Record};
use millrace_model::steps::{STEP_BYTES, Steps};
use millrace_state::entry::{Change, Entry};
use millrace_state::producers::Producer;
use millrace_state::transactions::Decision;
use millrace_state::{LaneState, PartitionId};

use super::machine::{AppliedState, Machine};
use crate::inflate::steps;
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

    fn keys<'a>(
        &'a self,
        data: &'a [u8],
        visit: &'a mut dyn FnMut(RecordKey<'_>),
    ) -> Paced<'a, ()> {
        Box::pin(async move {
            let batch = Batch::parse(Entry::decode(data)?.1)?;
            let (plain, steps) = (
                self.inflater
                    .inflate_batch(&batch, STORED_BYTES_MAX)
                    .await?,
                &mut steps(),
            );
            for record in batch.records_in(&plain) {
                with_key(&record?, steps, &mut *visit).await;
            }
            Ok(())
        })
    }

    fn retain<'a>(
        &'a self,
        data: &'a [u8],
        keep: &'a mut dyn FnMut(RecordKey<'_>) -> bool,
    ) -> Paced<'a, Retained> {
        Box::pin(async move {
            let (entry, body) = Entry::decode(data)?;
            if !matches!(entry.change, Change::Records(_) | Change::Snapshot(_)) {
                return Ok(Retained::All);
            }
            let batch = Batch::parse(body)?;
            let plain = self
                .inflater
                .inflate_batch(&batch, STORED_BYTES_MAX)
                .await?;
            let keep = async |record: &Record<'_>, steps: &mut Steps| {
                with_key(record, steps, &mut *keep).await
            };
            Ok(
                match batch
                    .retain_in(&plain, batch.codec(), keep, &mut steps())
                    .await?
                {
                    batch::Retained::All => Retained::All,
                    batch::Retained::Nothing => Retained::Nothing,
                    batch::Retained::Some(body) => Retained::Part(entry.encode(body).into()),
                },
            )
        })
    }
}

/// The cleaner hashes a key in one step. So a longer one is shown as its start and its digest, which
/// together are longer than any key that is shown as it is.
async fn with_key<T>(
    record: &Record<'_>,
    steps: &mut Steps,
    show: impl FnOnce(RecordKey<'_>) -> T,
) -> T {
    let mut stand_in = None;
    if let Some(key) = record.key.filter(|key| key.len() > STEP_BYTES) {
        let digest = Box::pin(key_index::digest_in_steps(&[key], steps)).await;
        stand_in = Some([&key[..STEP_BYTES], &digest.to_le_bytes()].concat());
    }
    let key = stand_in.as_deref().or(record.key);
    // A look-up in the cleaner's map misses the CPU's cache.
    steps.count(256 + key.map_or(0, <[u8]>::len)).await;
    show(RecordKey {
        offset: record.offset,
        key,
        is_tombstone: record.value.is_none(),
    })
}
