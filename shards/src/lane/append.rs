//! Appending records to a lane: back pressure, the idempotence check, and offsets.

use std::time::Duration;

use millrace_io::Room;
use millrace_state::entry::{Change, Entry, Records};
use millrace_state::producers::{Producer, Verdict};
use millrace_state::settings::Durability;
use millrace_state::{Error, LaneState, Outcome, PartitionId};
use millrace_wire::batch::{self, Batch};

use super::Lane;
use crate::inflate::STORED_BYTES_MAX;
use crate::mesh::Responder;

/// A validated record batch that has no offsets yet.
#[derive(Clone, Debug)]
pub struct NewBatch {
    pub bytes: Vec<u8>,
    pub count: u32,
    pub producer: Producer<Box<str>>,
    /// Set if the broker compressed it, to its size before that.
    pub unpacked_bytes: Option<u32>,
}

/// Batches for one partition. All are appended, in order, or none.
#[derive(Clone, Debug)]
pub struct Append {
    pub partition: PartitionId,
    pub batches: Vec<NewBatch>,
    pub durability: Durability,
}

/// Where an append's records are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    /// Of the last record. For a duplicate, where it was first stored.
    pub last_offset: u64,
    /// The partition's first retained offset.
    pub start_offset: u64,
}

/// An append that waits for the log to have room.
pub(super) struct Parked {
    append: Append,
    since: Duration,
    responder: Responder<Written>,
}

impl Lane {
    /// Appends in the order of the calls, and answers at the append's durability.
    pub fn append(&self, append: Append, responder: Responder<Written>) {
        if self.check_running().is_ok() && (self.has_parked() || self.is_busy()) {
            self.counters.parked_appends.add(1);
            self.parked.borrow_mut().push_back(Parked {
                append,
                since: self.ticked.get(),
                responder,
            });
        } else {
            self.write(append, responder);
        }
    }

    pub(super) fn has_parked(&self) -> bool {
        !self.parked.borrow().is_empty()
    }

    /// Writes parked appends while there is room, and says whether there were any.
    pub(super) fn unpark(&self) -> bool {
        let mut parked = self.parked.borrow_mut();
        let before = parked.len();
        while let Some(next) = parked.pop_front_if(|_| !self.is_busy()) {
            self.write(next.append, next.responder);
        }
        parked.len() < before
    }

    pub(super) fn refuse_parked(&self, cutoff: Duration, error: &Error) {
        let mut parked = self.parked.borrow_mut();
        while let Some(next) = parked.pop_front_if(|next| next.since < cutoff) {
            next.responder.send(Err(error.clone()));
        }
    }

    fn is_busy(&self) -> bool {
        self.replica.proposal_bytes() >= self.options.flush_bytes_max
            || matches!(self.log().room(), Room::Busy)
    }

    fn write(&self, append: Append, responder: Responder<Written>) {
        if let Err(error) = self.check_writable() {
            self.counters.refused_appends.add(1);
            return responder.send(Err(error));
        }
        let result = self.check_and_propose(append.partition, append.batches);
        if result.is_err() {
            self.counters.refused_appends.add(1);
        }
        self.reply_when(append.durability, responder, result);
    }

    fn check_and_propose(
        &self,
        partition: PartitionId,
        batches: Vec<NewBatch>,
    ) -> Result<Written, Error> {
        if batches.len() > 1 {
            rehearse(self.ahead().clone(), partition, &batches)?;
        }
        let mut written = Written {
            last_offset: 0,
            start_offset: self.ahead().partitions().get(partition)?.extent.start,
        };
        for new in batches {
            let (verdict, records) = judge(&self.ahead(), partition, &new.producer, new.count)?;
            let mut body = match verdict {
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
            batch::set_base_offset(&mut body, records.base_offset);
            batch::set_leader_epoch(&mut body, 0);
            written.last_offset = records.base_offset + u64::from(records.count) - 1;
            self.counters.appended_records.add(records.count.into());
            self.counters.appended_bytes.add(body.len() as u64);
            let records = Records {
                unpacked_bytes: new.unpacked_bytes,
                ..records
            };
            self.propose(Change::Records(records), body);
        }
        Ok(written)
    }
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
        producer,
    };
    Ok((verdict, records))
}

/// Tries `batches` on a copy of the state, so that a late refusal leaves nothing appended.
fn rehearse(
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
