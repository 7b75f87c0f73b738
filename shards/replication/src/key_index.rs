//! What a lane puts in its log's key index.
//!
//! | Row | Key | Order | Value |
//! |---|---|---|---|
//! | A record of a topic with `index_keys` | [`record_key`] | offset | timestamp |
//! | An event | [`stream_key`] | version | |
//! | An event's id | [`event_id_key`] | version | digest of its content |
//! | A snapshot, in the partition's side stream | [`stream_key`] | its number | version |

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::rc::Rc;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use millrace_io::{Compaction, KeyRow, Log, RowKind, SIDE_STREAMS, StreamPosition, StreamRule};
use millrace_model::batch::Batch;
use millrace_model::compression::Codec;
use millrace_model::steps::{STEP_BYTES, Steps, at_once};
use millrace_model::{Offset, ProducerId};
use millrace_state::entry::{Change, Entry};
use millrace_state::streams::{KeyHash, PlacedEvent, Snapshot};
use millrace_state::transactions::{Decision, Visibility};
use millrace_state::{Appended, LaneState, PartitionId};
use siphasher::sip128::{Hasher128, SipHasher13};

use crate::inflate::{Inflater, steps};
use crate::options::STORED_BYTES_MAX;

/// Adding a row takes as long as copying this much.
const ROW_COST_BYTES: usize = 512;

/// A quick hash. Whoever finds a record by it compares the keys.
pub fn record_key(key: &[u8]) -> KeyHash {
    SipHasher13::new().hash(key).as_u128()
}

/// The first half of a SHA-256, so that nobody can choose two inputs that share it.
pub fn digest(parts: &[&[u8]]) -> u128 {
    at_once(async |steps| digest_in_steps(parts, steps).await)
}

pub async fn digest_in_steps(parts: &[&[u8]], steps: &mut Steps) -> u128 {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u32).to_le_bytes());
        for piece in part.chunks(STEP_BYTES) {
            context.update(piece);
            steps.count(piece.len()).await;
        }
    }
    let whole = context.finish();
    u128::from_le_bytes(*whole.as_ref().first_chunk().expect("it has 32 bytes"))
}

pub fn stream_key(key: &[u8]) -> KeyHash {
    digest(&[key])
}

pub fn event_id_key(key: &[u8], id: &[u8]) -> KeyHash {
    digest(&[key, id])
}

/// The log's stream for a partition's snapshots.
pub fn snapshot_stream(partition: PartitionId) -> u64 {
    SIDE_STREAMS | partition.0
}

/// The partition whose snapshots a stream of the log holds, if it is such a stream.
pub fn snapshot_partition(stream: u64) -> Option<PartitionId> {
    let id = stream.checked_sub(SIDE_STREAMS)?;
    (id < SIDE_STREAMS).then_some(PartitionId(id))
}

/// Compaction keeps each stream's latest snapshot, whatever the topic's retention.
pub(crate) fn snapshot_rule(partition: PartitionId) -> StreamRule {
    StreamRule {
        stream: snapshot_stream(partition),
        start_offset: 0,
        retention_ms: None,
        compaction: Some(Compaction {
            tombstone_ms: 0,
            end_offset: u64::MAX,
        }),
    }
}

pub fn snapshot_place(snapshot: &Snapshot, time_ms: i64) -> StreamPosition {
    StreamPosition {
        stream: snapshot_stream(snapshot.partition),
        last_offset: snapshot.number,
        append_ms: time_ms,
        timestamp_max: time_ms,
        stream_bytes: 0,
    }
}

fn snapshot_row(snapshot: &Snapshot) -> KeyRow {
    KeyRow {
        stream: snapshot_stream(snapshot.partition),
        key: snapshot.stream,
        order: snapshot.number,
        offset: snapshot.number,
        value: snapshot.version,
        kind: RowKind::Record,
    }
}

pub fn event_rows(placed: PlacedEvent) -> impl Iterator<Item = KeyRow> {
    let head = KeyRow {
        stream: placed.partition.0,
        key: placed.event.stream,
        order: placed.event.version,
        offset: placed.offset.0,
        value: 0,
        kind: RowKind::Head,
    };
    std::iter::once(head).chain(placed.event.identity.map(|identity| KeyRow {
        key: identity.id,
        value: identity.content,
        kind: RowKind::Record,
        ..head
    }))
}

/// Gives the rows of a batch whose records are `plain`.
async fn visit_rows(
    partition: PartitionId,
    batch: &Batch<'_>,
    plain: &[u8],
    steps: &mut Steps,
    mut visit: impl FnMut(KeyRow),
) {
    let kind = match batch.is_transactional() {
        true => RowKind::Tentative,
        false => RowKind::Record,
    };
    // The batch was checked before it was appended.
    for record in batch.records_in(plain).flatten() {
        if let Some(key) = record.key {
            // As `record_key`.
            let mut hasher = SipHasher13::new();
            for piece in key.chunks(STEP_BYTES) {
                hasher.write(piece);
                steps.count(piece.len()).await;
            }
            visit(KeyRow {
                stream: partition.0,
                key: hasher.finish128().as_u128(),
                order: record.offset,
                offset: record.offset,
                value: record.timestamp as u64,
                kind,
            });
        }
        steps.count(ROW_COST_BYTES).await;
    }
}

/// The rows of a batch, if its partition's keys are indexed.
fn record_rows(partition: PartitionId, body: &[u8], rows: &mut Vec<KeyRow>) {
    let batch = Batch::parse(body).ok().filter(|batch| !batch.is_control());
    if let Some((batch, Ok(records))) = batch.map(|batch| (batch, batch.records(STORED_BYTES_MAX)))
    {
        at_once(async |steps| {
            visit_rows(partition, &batch, records.plain(), steps, |row| {
                rows.push(row)
            })
            .await
        });
    }
}

/// The partition of an entry whose records `state` would index, if that may take more than a step.
pub(crate) fn slow_to_index(state: &LaneState, data: &[u8]) -> Option<PartitionId> {
    // An entry starts with its body.
    let batch = Batch::parse(data).ok()?;
    if batch.codec() == Codec::None
        && data.len() + batch.count() as usize * ROW_COST_BYTES <= STEP_BYTES
    {
        return None;
    }
    let Change::Records(records) = Entry::decode(data).ok()?.0.change else {
        return None;
    };
    let partition = state.partitions().get(records.partition).ok()?;
    (partition.indexed_from.is_some() && !batch.is_control()).then_some(records.partition)
}

/// Adds the rows of such an entry to `log` in steps, just before it is applied.
pub(crate) async fn index_ahead(
    log: Log,
    inflater: Rc<Inflater>,
    partition: PartitionId,
    data: Bytes,
) {
    if let Ok(batch) = Batch::parse(&data)
        && let Ok(plain) = inflater.inflate_urgently(&batch, STORED_BYTES_MAX).await
    {
        visit_rows(partition, &batch, &plain, &mut steps(), |row| {
            log.add_row(row)
        })
        .await;
    }
}

/// Adds the rows of the entry that `state` has just applied. Returns its place if it is a snapshot.
pub(crate) fn index_applied(
    state: &mut LaneState,
    (entry, body): (&Entry<'_>, &[u8]),
    appended: Option<Appended>,
    rows: &mut Vec<KeyRow>,
) -> Option<StreamPosition> {
    for placed in state.take_final_events() {
        rows.extend(event_rows(placed));
    }
    if let Some(appended) = appended.filter(|appended| appended.is_indexed) {
        record_rows(appended.partition, body, rows);
    }
    let Change::Snapshot(snapshot) = &entry.change else {
        return None;
    };
    state.partitions().get(snapshot.partition).ok()?;
    rows.push(snapshot_row(snapshot));
    Some(snapshot_place(snapshot, state.time_ms()))
}

/// Makes the key index again from a lane's live entries, which come in any order. Only a repair
/// does, and it holds the events whose transactions the state has forgotten until it has seen all.
#[derive(Default)]
pub struct Reindex {
    /// Each with its producer.
    undecided: Vec<(ProducerId, PlacedEvent)>,
    /// The forgotten aborts: from partition, producer and marker to the first offset.
    aborts: BTreeMap<(PartitionId, ProducerId, Offset), Offset>,
}

impl Reindex {
    /// Adds the rows of an entry that `state` applied at any time in the past.
    pub fn add(&mut self, state: &LaneState, data: &[u8], rows: &mut Vec<KeyRow>) {
        let Ok((entry, body)) = Entry::decode(data) else {
            return;
        };
        let records = match entry.change {
            Change::Snapshot(snapshot) => return rows.push(snapshot_row(&snapshot)),
            Change::Records(records) => records,
            _ => return,
        };
        let (partition, offset) = (records.partition, records.base_offset);
        let held = state.partitions().get(partition);
        if held.is_ok_and(|held| held.indexed_from.is_some()) {
            record_rows(partition, body, rows);
        }
        let placed = records.event.map(|event| PlacedEvent {
            partition,
            offset,
            event,
        });
        let horizon = state.participants().aborts().horizon(partition);
        match (state.visibility(&records), records.producer.transaction()) {
            (Visibility::Visible, _) => rows.extend(placed.into_iter().flat_map(event_rows)),
            (Visibility::Forgotten, Some(producer)) => {
                self.undecided
                    .extend(placed.map(|placed| (producer, placed)));
            }
            (
                Visibility::Marker {
                    decision,
                    first_offset,
                },
                Some(producer),
            ) if decision == Decision::Abort && offset <= horizon.offset => {
                self.aborts
                    .insert((partition, producer, offset), first_offset);
            }
            _ => {}
        }
    }

    /// Adds the rows of the forgotten events that no abort covers. An abort's marker stays as long
    /// as its records, while a commit's may not.
    pub fn finish(self, rows: &mut Vec<KeyRow>) {
        for (producer, placed) in self.undecided {
            let at = |offset| (placed.partition, producer, offset);
            let next = self
                .aborts
                .range(at(placed.offset)..=at(Offset::MAX))
                .next();
            if next.is_none_or(|(_, first_offset)| *first_offset > placed.offset) {
                rows.extend(event_rows(placed));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_state::TopicId;
    use millrace_state::entry::Records;
    use millrace_state::partitions::PartitionChange;
    use millrace_state::producers::Producer;
    use millrace_state::settings::Settings;
    use millrace_state::streams::Event;
    use millrace_state::transactions::ABORTS_MAX;

    use super::*;

    #[test]
    fn an_event_whose_abort_is_forgotten_is_not_indexed_again() {
        let (mut state, partition) = (LaneState::default(), PartitionId(1));
        let change = Change::PartitionChange(PartitionChange {
            sequence: 1,
            topic: TopicId(1),
            rules: Settings::default().rules(),
            partitions: vec![partition],
            retired: Vec::new(),
        });
        state.apply(&Entry { time_ms: 0, change }, 0);
        let (id, epoch, mut stored) = (7, 0, Vec::new());
        // Each transaction is one event and its marker. Only the first commits.
        for first_offset in (0..ABORTS_MAX as u64 + 2).map(|number| 2 * number) {
            let decision = if first_offset == 0 {
                Decision::Commit
            } else {
                Decision::Abort
            };
            let event = Event {
                stream: first_offset.into(),
                version: 1,
                identity: None,
            };
            let writer = Producer::Transactional {
                id: ProducerId(id),
                epoch,
                sequence: 0,
            };
            let marker = Producer::Marker {
                name: "x",
                id: ProducerId(id),
                epoch: 0,
                decision,
                first_offset: Offset(first_offset),
            };
            for (base_offset, producer, event) in [
                (first_offset, writer, Some(event)),
                (first_offset + 1, marker, None),
            ] {
                let change = Change::Records(Records {
                    partition,
                    base_offset: Offset(base_offset),
                    count: 1,
                    unpacked_bytes: None,
                    producer,
                    dead_letters: None,
                    held: None,
                    event,
                });
                let entry = Entry { time_ms: 0, change };
                state.apply(&entry, 0);
                stored.push(entry.encode(Vec::new()));
            }
        }
        assert_eq!(
            [0, 2].map(|offset| state.visibility_of(partition, ProducerId(id), Offset(offset))),
            [Visibility::Forgotten; 2]
        );

        let (mut reindex, mut rows) = (Reindex::default(), Vec::new());
        (stored.iter()).for_each(|data| reindex.add(&state, data, &mut rows));
        reindex.finish(&mut rows);
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row.offset)), [0]);
    }
}
