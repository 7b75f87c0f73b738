//! Appending records to a lane: the checks of room, copies and idempotence, and offsets.

use std::collections::VecDeque;
use std::time::Duration;

use millrace_state::entry::{Change, Entry, Records};
use millrace_state::producers::{Producer, Verdict};
use millrace_state::settings::Durability;
use millrace_state::streams::Event;
use millrace_state::{Error, LaneState, Outcome, PartitionId};
use millrace_wire::batch::{self, Batch};
use serde::{Deserialize, Serialize};

use super::{Holding, Lane};
use crate::inflate::STORED_BYTES_MAX;
use crate::mesh::Responder;
use crate::replica::Stage;
use crate::{Caller, LaneTimes};

/// For one append to a partition whose keys are indexed, and for those in flight before it.
/// Their rows are built in one go, and compressed bytes say little of how many there are.
pub(crate) const INDEXED_RECORDS_MAX: u64 = 131_072;

/// The indexed records that have been proposed and not applied.
#[derive(Default)]
pub(super) struct Indexing {
    /// Each entry's index and count of records.
    entries: VecDeque<(u64, u32)>,
    records: u64,
}

impl Indexing {
    pub fn add(&mut self, index: u64, count: u32) {
        self.entries.push_back((index, count));
        self.records += u64::from(count);
    }

    /// Forgets the entries up to `applied`, and counts the records of the rest.
    pub fn after(&mut self, applied: u64) -> u64 {
        while let Some((_, count)) = self.entries.pop_front_if(|entry| entry.0 <= applied) {
            self.records -= u64::from(count);
        }
        self.records
    }
}

/// A validated record batch that has no offsets yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewBatch {
    /// Between nodes these travel behind the other fields.
    #[serde(skip)]
    pub bytes: Vec<u8>,
    pub count: u32,
    pub producer: Producer<Box<str>>,
    /// Set if the broker compressed it, to its size before that.
    pub unpacked_bytes: Option<u32>,
    /// Set if it has timers. It is then alone in its append.
    pub holding: Option<Holding>,
    /// Set if it is one event of a stream. Its append then has no other batch.
    pub event: Option<Event>,
    /// Set if its producer's first batch for the partition was sent and is not known to be stored.
    /// Only for Kafka's batches, which are never forwarded.
    #[serde(skip)]
    pub follows_first: bool,
}

/// Batches for one partition. All are appended, in order, or none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Append {
    pub partition: PartitionId,
    pub batches: Vec<NewBatch>,
    pub durability: Durability,
    /// The topic's `min_in_sync_replicas`.
    pub copies_min: u16,
    pub caller: Caller,
    /// The topic's `event_sourcing`, until the event store has checked the append.
    pub is_event_sourced: bool,
    /// When it reached its lane's shard, if its stages are timed.
    #[serde(skip)]
    pub queued_at: Option<Duration>,
}

/// Where an append's records are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Written {
    /// Of the last record. For a duplicate, where it was first stored.
    pub last_offset: u64,
    /// The partition's first retained offset.
    pub start_offset: u64,
    /// `None` if it was not timed, or another node stored it.
    #[serde(skip)]
    pub times: Option<LaneTimes>,
}

impl Append {
    /// An anonymous append that needs no more copies than a majority.
    pub fn new(partition: PartitionId, batches: Vec<NewBatch>, durability: Durability) -> Self {
        Self {
            is_event_sourced: batches.iter().any(|batch| batch.event.is_some()),
            partition,
            batches,
            durability,
            copies_min: 1,
            caller: Caller::default(),
            queued_at: None,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.batches.iter().map(|batch| batch.bytes.len()).sum()
    }
}

impl Lane {
    /// Whether [`Lane::write`] should be called now, if only to refuse.
    pub(crate) fn takes_append(&self) -> bool {
        let replica = &self.replica;
        let indexing = self.indexing.borrow_mut().after(self.applied());
        let is_busy = replica.is_busy() || indexing >= INDEXED_RECORDS_MAX;
        replica.is_stopped() || (replica.check_running().is_ok() && (!is_busy || replica.is_full()))
    }

    /// Appends, and answers at the append's durability.
    pub(crate) fn write(&self, append: Append, responder: Responder<Written>) {
        if append.is_event_sourced {
            return self.write_event_sourced(append, responder);
        }
        let is_replicated = append.durability == Durability::Replicated;
        let copies = usize::from(if is_replicated { append.copies_min } else { 1 });
        if let Err(error) = self
            .check_writable()
            .and_then(|()| self.check_in_sync(copies))
        {
            self.counters.refused_appends.add(1);
            return responder.send(Err(error));
        }
        let result = self.check_and_propose(append.partition, append.batches);
        if result.is_err() {
            self.counters.refused_appends.add(1);
        }
        let responder = match append.queued_at {
            Some(queued_at) => self.replica.timed(queued_at, responder),
            None => responder,
        };
        match copies {
            2.. => self
                .replica
                .reply_when(Stage::Copied(copies), responder, result),
            _ => self.reply_when(append.durability, responder, result),
        }
    }

    /// Whether records can be appended.
    pub(crate) fn check_writable(&self) -> Result<(), Error> {
        self.check_running()?;
        match self.replica.is_full() {
            true => Err(Error::StorageFull),
            false => Ok(()),
        }
    }

    pub(super) fn check_in_sync(&self, needed: usize) -> Result<(), Error> {
        let in_sync = if needed > 1 {
            self.replica.in_sync().len()
        } else {
            1
        };
        match in_sync < needed {
            true => Err(Error::TooFewInSync { in_sync, needed }),
            false => Ok(()),
        }
    }

    pub(crate) fn check_and_propose(
        &self,
        partition: PartitionId,
        batches: Vec<NewBatch>,
    ) -> Result<Written, Error> {
        let is_indexed = self
            .proposed_state()
            .partitions()
            .get(partition)?
            .indexed_from
            .is_some();
        if is_indexed && count_records(&batches) > INDEXED_RECORDS_MAX {
            return Err(Error::LimitExceeded {
                limit: "the records of one append to a topic with index_keys".into(),
                maximum: INDEXED_RECORDS_MAX,
            });
        }
        self.admit_producers(partition, &batches)?;
        if batches.len() > 1 {
            dry_run(self.proposed_state().clone(), partition, &batches)?;
        }
        let mut written = Written {
            last_offset: 0,
            times: None,
            start_offset: self
                .proposed_state()
                .partitions()
                .get(partition)?
                .extent
                .start,
        };
        for new in batches {
            let (verdict, records) =
                judge(&self.proposed_state(), partition, &new.producer, new.count)?;
            let body = match verdict {
                Verdict::Duplicate { last_offset } => {
                    self.counters.duplicate_batches.add(1);
                    written.last_offset = last_offset;
                    continue;
                }
                Verdict::Append { duplicates: 0 } => new.bytes,
                Verdict::Append { duplicates } => Batch::parse(&new.bytes)
                    .and_then(|batch| batch.drop_first(duplicates, STORED_BYTES_MAX))
                    .map_err(|error| Error::StorageFailed {
                        reason: error.to_string(),
                        outcome: Outcome::Unknown,
                    })?,
            };
            if let Some(holding) = new.holding {
                written.last_offset = self.hold(holding, records, body)?;
                continue;
            }
            written.last_offset = records.base_offset + u64::from(records.count) - 1;
            let records = Records {
                unpacked_bytes: new.unpacked_bytes,
                event: new.event,
                ..records
            };
            self.propose_records(records, body);
        }
        Ok(written)
    }

    /// As [`Lane::propose`], for a batch. It gets its offsets and leader epoch, and is counted.
    pub(crate) fn propose_records(&self, records: Records<'_>, mut body: Vec<u8>) {
        batch::set_base_offset(&mut body, records.base_offset);
        batch::set_leader_epoch(&mut body, self.leader_epoch(records.partition));
        self.counters.appended_records.add(records.count.into());
        self.counters.appended_bytes.add(body.len() as u64);
        self.propose(Change::Records(records), body);
    }
}

pub(crate) fn count_records(batches: &[NewBatch]) -> u64 {
    batches.iter().map(|batch| u64::from(batch.count)).sum()
}

/// The verdict on a batch, and the entry for the part of it that is new.
fn judge<'a>(
    state: &LaneState,
    partition: PartitionId,
    producer: &'a Producer<Box<str>>,
    mut count: u32,
) -> Result<(Verdict, Records<'a>), Error> {
    let mut producer = producer.map(|name| name);
    let verdict = state.check_append(partition, &producer, count)?;
    if let Verdict::Append { duplicates } = verdict
        && let Producer::Named { sequence, .. } = &mut producer
    {
        *sequence += u64::from(duplicates);
        count -= duplicates;
    }
    let records = Records {
        partition,
        base_offset: state.partitions().get(partition)?.extent.end,
        count,
        unpacked_bytes: None,
        held: None,
        event: None,
        producer,
        dead_letters: None,
    };
    Ok((verdict, records))
}

/// Tries `batches` on a copy of the state, so that a late refusal leaves nothing appended.
fn dry_run(
    mut state: LaneState,
    partition: PartitionId,
    batches: &[NewBatch],
) -> Result<(), Error> {
    for new in batches {
        let (verdict, records) = judge(&state, partition, &new.producer, new.count)?;
        if matches!(verdict, Verdict::Append { .. }) {
            let entry = Entry {
                time_ms: state.time_ms(),
                change: Change::Records(records),
            };
            state.apply(&entry, 0);
        }
    }
    Ok(())
}
