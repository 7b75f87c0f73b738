//! Appending records to a lane: the checks of room, copies and idempotence, and offsets.

use std::rc::Rc;

use millrace_model::Offset;
use millrace_model::batch::{Batch, BatchError};
use millrace_model::compression::Codec;
use millrace_model::steps::STEP_BYTES;
use millrace_replication::inflate::steps;
use millrace_replication::replica::Stage;
use millrace_replication::{Responder, STORED_BYTES_MAX, Settled};
use millrace_runtime::{Task, pace};
use millrace_state::access::AccessError;
use millrace_state::entry::{Change, Entry, Records};
use millrace_state::producers::{Producer, Verdict};
use millrace_state::settings::Durability;
use millrace_state::transactions::may_act_as;
use millrace_state::{Error, LaneState, Outcome, PartitionId};

use super::producers::{admit_producers, admit_to_reserve};
use crate::lane::{
    Append, Holding, INDEXED_RECORDS_MAX, Lane, LaneTimes, NewBatch, Written, count_records,
};

/// An append of more batches is checked, and then proposed, this many at a time.
const STEP_BATCHES: usize = 64;
/// Or after this many, it waits for the lane if that has no room.
const UNPAUSED_BATCHES_MAX: usize = 16 * STEP_BATCHES;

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
    state: &mut LaneState,
    partition: PartitionId,
    batches: &[NewBatch],
) -> Result<(), Error> {
    for new in batches {
        let (verdict, records) = judge(state, partition, &new.producer, new.count)?;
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

/// A Kafka batch names its producer and not its transactional id, which only the lane is sure of.
fn check_owner(lane: &Lane, append: &Append) -> Result<(), Error> {
    for new in &append.batches {
        if let Producer::Transactional { id, .. } = new.producer
            && let Some(open) = lane.proposed_state().participants().get(id)
            && !may_act_as(id, &open.id, append.caller.name.as_deref())
        {
            return Err(AccessError::OthersTransaction.into());
        }
    }
    Ok(())
}

/// Stores the records of a batch that are to be delivered later.
pub trait Scheduler {
    /// Proposes a batch that has just passed [`check_alone`]. Returns its last offset, or with
    /// [`Holding::All`] its last id.
    fn hold(
        self: Rc<Self>,
        partition: PartitionId,
        holding: Holding,
        new: NewBatch,
    ) -> Task<Result<Offset, Error>>;
}

#[derive(Clone)]
pub struct Appender {
    lane: Rc<Lane>,
    scheduler: Rc<dyn Scheduler>,
}

impl Appender {
    pub fn new(lane: Rc<Lane>, scheduler: Rc<dyn Scheduler>) -> Self {
        Self { lane, scheduler }
    }

    /// Whether an append can take more than a step.
    pub fn may_be_long(append: &Append) -> bool {
        let is_large = |new: &NewBatch| {
            new.bytes.len() > STEP_BYTES
                || Batch::parse(&new.bytes).is_ok_and(|it| it.codec() != Codec::None)
        };
        // A retry that overlaps what is stored is rewritten.
        let may_overlap =
            |new: &NewBatch| new.count > 1 && matches!(new.producer, Producer::Named { .. });
        append.batches.len() > STEP_BATCHES
            || append
                .batches
                .iter()
                .any(|new| new.holding.is_some() || (may_overlap(new) && is_large(new)))
    }

    /// Appends, and answers at the append's durability. See [`AppendSink::write`](crate::routing::AppendSink::write).
    pub fn write(&self, mut append: Append, responder: Responder<Written>) -> Option<Task<()>> {
        let lane = &self.lane;
        if let Err(error) = lane
            .check_writable()
            .and_then(|()| admit_to_reserve(lane, &append))
            .and_then(|()| lane.check_in_sync(copies(&append)))
            .and_then(|()| check_owner(lane, &append))
        {
            lane.counters.refused_appends.add(1);
            responder.send(Err(error));
            return None;
        }
        if Self::may_be_long(&append) {
            return Some(Box::pin(self.clone().write_in_steps(append, responder)));
        }
        let batches = std::mem::take(&mut append.batches);
        self.answer(
            &append,
            responder,
            check_and_propose(lane, append.partition, batches),
        );
        None
    }

    fn answer(
        &self,
        append: &Append,
        responder: Responder<Written>,
        mut result: Result<Written, Error>,
    ) {
        let lane = &self.lane;
        if result.is_err() {
            lane.counters.refused_appends.add(1);
        }
        if let (Ok(written), Some(queued_at)) = (&mut result, append.queued_at) {
            written.times = Some(LaneTimes {
                queued_at,
                issued: queued_at,
                durable: queued_at,
                settled: lane.host.recent(),
            });
        }
        let stage = match append.durability {
            Durability::Accepted => return responder.send(result),
            Durability::Persisted => Stage::Persisted,
            Durability::Replicated => Stage::Copied(copies(append)),
        };
        lane.replica
            .reply_stamped_when(stage, responder, result, stamp);
    }

    async fn write_in_steps(self, mut append: Append, responder: Responder<Written>) {
        let (term, batches) = (
            self.lane.replica.term(),
            std::mem::take(&mut append.batches),
        );
        let mut result = self.propose_in_steps(append.partition, batches, term).await;
        // That error has the append sent again, which keeps its order only if the later ones get it too.
        if result == Err(Error::not_leader(self.lane.id)) && self.lane.resumes(term).await {
            let outcome = Outcome::NotAccepted;
            result = Err(Error::Timeout { outcome });
        }
        match (self.lane.check_term(term), result) {
            (Err(_), Err(error)) => responder.send(Err(error)),
            (_, result) => self.answer(&append, responder, result),
        }
    }

    /// It returns with no await after its last proposal.
    async fn propose_in_steps(
        &self,
        partition: PartitionId,
        mut batches: Vec<NewBatch>,
        term: u64,
    ) -> Result<Written, Error> {
        let lane = &*self.lane;
        for (at, new) in (1..).zip(&mut batches) {
            drop_stored(lane, partition, new, term).await?;
            if at % STEP_BATCHES == 0 {
                pace().await;
            }
        }
        lane.check_term(term)?;
        if let Some(holding) = batches[0].holding {
            let new = batches.remove(0);
            let last_offset = match check_alone(lane, partition, &new)?.0 {
                Verdict::Duplicate { last_offset } => {
                    lane.counters.duplicate_batches.add(1);
                    last_offset
                }
                Verdict::Append { .. } => {
                    self.scheduler.clone().hold(partition, holding, new).await?
                }
            };
            let start_offset = lane
                .proposed_state()
                .partitions()
                .get(partition)?
                .extent
                .start;
            return Ok(Written {
                last_offset,
                start_offset,
                times: None,
            });
        }
        if batches.len() <= STEP_BATCHES {
            return check_and_propose(lane, partition, batches);
        }
        admit(lane, partition, &batches)?;
        let mut state = lane.proposed_state().clone();
        for some in batches.chunks(STEP_BATCHES) {
            dry_run(&mut state, partition, some)?;
            pace().await;
        }
        drop(state);
        lane.check_term(term)?;
        let (mut rest, mut count) = (batches.into_iter(), 0);
        let mut written =
            check_and_propose(lane, partition, rest.by_ref().take(STEP_BATCHES).collect())?;
        while rest.len() > 0 {
            count += STEP_BATCHES;
            let more = async {
                if count.is_multiple_of(UNPAUSED_BATCHES_MAX) && lane.replica.has_backpressure() {
                    lane.caught_up().await?;
                }
                pace().await;
                lane.check_term(term)?;
                check_and_propose(lane, partition, rest.by_ref().take(STEP_BATCHES).collect())
            };
            // As after a crash, the first of its batches may be stored.
            written = more.await.map_err(|_| Error::Timeout {
                outcome: Outcome::Unknown,
            })?;
        }
        Ok(written)
    }
}

fn copies(append: &Append) -> usize {
    match append.durability {
        Durability::Replicated => append.copies_min.into(),
        _ => 1,
    }
}

/// Takes off a retry's first records, if they are stored already.
async fn drop_stored(
    lane: &Lane,
    partition: PartitionId,
    new: &mut NewBatch,
    term: u64,
) -> Result<(), Error> {
    loop {
        lane.check_term(term)?;
        let verdict = judge(&lane.proposed_state(), partition, &new.producer, new.count)
            .map(|(verdict, _)| verdict);
        let (
            Ok(Verdict::Append {
                duplicates: duplicates @ 1..,
            }),
            Producer::Named { sequence, .. },
        ) = (verdict, &mut new.producer)
        else {
            return Ok(());
        };
        let rest = async {
            let batch = Batch::parse(&new.bytes)?;
            let plain = lane
                .context
                .inflater
                .inflate_batch(&batch, STORED_BYTES_MAX)
                .await?;
            batch.drop_first_in(&plain, duplicates, &mut steps()).await
        };
        new.bytes = rest.await.map_err(unreadable)?;
        *sequence += u64::from(duplicates);
        new.count -= duplicates;
    }
}

fn unreadable(error: BatchError) -> Error {
    Error::StorageFailed {
        reason: error.to_string(),
        outcome: Outcome::Unknown,
    }
}

/// Checks that the lane has room for the rows and the producers of `batches`.
fn admit(lane: &Lane, partition: PartitionId, batches: &[NewBatch]) -> Result<(), Error> {
    let is_indexed = lane
        .proposed_state()
        .partitions()
        .get(partition)?
        .indexed_from
        .is_some();
    if is_indexed && count_records(batches) > INDEXED_RECORDS_MAX {
        return Err(Error::LimitExceeded {
            limit: "the records of one append to a topic with index_keys".into(),
            maximum: INDEXED_RECORDS_MAX,
        });
    }
    admit_producers(lane, partition, batches)
}

/// Every check of a batch that is alone in its append. The caller has checked that the lane runs.
pub fn check_alone<'a>(
    lane: &Lane,
    partition: PartitionId,
    new: &'a NewBatch,
) -> Result<(Verdict, Records<'a>), Error> {
    admit(lane, partition, std::slice::from_ref(new))?;
    judge(&lane.proposed_state(), partition, &new.producer, new.count)
}

/// Completes the times of an append that is timed.
fn stamp(written: &mut Written, settled: Settled) {
    if let Some(times) = &mut written.times {
        // Without a flush, the answer did not wait for this node's disk.
        if let Some(flush) = settled.flush {
            (times.issued, times.durable) = (flush.start, flush.end);
        }
        times.settled = settled.at;
    }
}

/// Proposes all of `batches` or none. The caller has checked that the lane runs.
pub fn check_and_propose(
    lane: &Lane,
    partition: PartitionId,
    batches: Vec<NewBatch>,
) -> Result<Written, Error> {
    admit(lane, partition, &batches)?;
    if batches.len() > 1 {
        dry_run(&mut lane.proposed_state().clone(), partition, &batches)?;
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
                .map_err(unreadable)?,
        };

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
