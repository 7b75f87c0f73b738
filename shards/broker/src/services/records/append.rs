//! Appending records to a lane: the checks of room, copies and idempotence, and offsets.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::Offset;
use millrace_model::batch::Batch;
use millrace_replication::replica::{Replica, Stage};
use millrace_replication::{Responder, STORED_BYTES_MAX};
use millrace_runtime::Host;
use millrace_state::entry::{Change, Entry, Records};
use millrace_state::producers::{Producer, Verdict};
use millrace_state::settings::Durability;
use millrace_state::{Error, LaneState, Outcome, PartitionId};

use super::producers::admit_producers;
use crate::lane::{
    Append, Holding, INDEXED_RECORDS_MAX, Lane, LaneTimes, NewBatch, Written, count_records,
};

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

/// Stores the records of a batch that are to be delivered later.
pub trait Scheduler {
    /// Proposes a batch that has passed its producer's checks, as `records` says but for its timers.
    /// Returns its last offset, or with [`Holding::All`] its last id.
    fn hold(&self, holding: Holding, records: Records<'_>, body: Vec<u8>) -> Result<Offset, Error>;
}

pub struct Appender {
    lane: Rc<Lane>,
    scheduler: Rc<dyn Scheduler>,
}

impl Appender {
    pub fn new(lane: Rc<Lane>, scheduler: Rc<dyn Scheduler>) -> Self {
        Self { lane, scheduler }
    }

    /// Appends, and answers at the append's durability.
    pub fn write(&self, append: Append, responder: Responder<Written>) {
        let lane = &self.lane;
        let is_replicated = append.durability == Durability::Replicated;
        let copies = usize::from(if is_replicated { append.copies_min } else { 1 });
        if let Err(error) = lane
            .check_writable()
            .and_then(|()| lane.check_in_sync(copies))
        {
            lane.counters.refused_appends.add(1);
            return responder.send(Err(error));
        }
        let result = check_and_propose(
            lane,
            append.partition,
            append.batches,
            Some(&*self.scheduler),
        );
        if result.is_err() {
            lane.counters.refused_appends.add(1);
        }
        let responder = match append.queued_at {
            Some(queued_at) => timed(
                lane.replica.clone(),
                lane.host.clone(),
                queued_at,
                responder,
            ),
            None => responder,
        };
        match copies {
            2.. => lane
                .replica
                .reply_when(Stage::Copied(copies), responder, result),
            _ => lane.reply_when(append.durability, responder, result),
        }
    }
}

/// Has the answer to what was just proposed carry its times.
fn timed(
    replica: Rc<Replica<LaneState>>,
    host: Rc<dyn Host>,
    queued_at: Duration,
    responder: Responder<Written>,
) -> Responder<Written> {
    let index = replica.proposed_index();
    Responder::calling(move |mut result: Result<Written, _>| {
        if let Ok(written) = &mut result {
            // Without a flush, the answer did not wait for this node's disk.
            let flush = replica.flush_span(index).unwrap_or(queued_at..queued_at);
            written.times = Some(LaneTimes {
                queued_at,
                issued: flush.start,
                durable: flush.end,
                settled: host.now(),
            });
        }
        responder.send(result);
    })
}

/// Proposes all of `batches` or none. The caller has checked that the lane runs.
pub fn check_and_propose(
    lane: &Lane,
    partition: PartitionId,
    batches: Vec<NewBatch>,
    scheduler: Option<&dyn Scheduler>,
) -> Result<Written, Error> {
    let is_indexed = lane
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
    admit_producers(lane, partition, &batches)?;
    if batches.len() > 1 {
        dry_run(lane.proposed_state().clone(), partition, &batches)?;
    }
    let mut written = Written {
        last_offset: Offset::ZERO,
        times: None,
        start_offset: lane
            .proposed_state()
            .partitions()
            .get(partition)?
            .extent
            .start,
    };
    for new in batches {
        let (verdict, records) =
            judge(&lane.proposed_state(), partition, &new.producer, new.count)?;
        let body = match verdict {
            Verdict::Duplicate { last_offset } => {
                lane.counters.duplicate_batches.add(1);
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
        if let Some((holding, scheduler)) = new.holding.zip(scheduler) {
            written.last_offset = scheduler.hold(holding, records, body)?;
            continue;
        }
        written.last_offset = (records.base_offset + records.count.into()).previous();
        let records = Records {
            unpacked_bytes: new.unpacked_bytes,
            event: new.event,
            ..records
        };
        lane.propose_records(records, body);
    }
    Ok(written)
}
