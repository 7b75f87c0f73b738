//! Taking timers in: checking a published batch's headers, and storing it as entries that each hold
//! records with one due time.

use millrace_model::Offset;
use millrace_model::batch::{self, Batch, BatchBuilder, BatchError, Retained};
use millrace_model::compression::Codec;
use millrace_model::timer::When;
use millrace_replication::STORED_BYTES_MAX;
use millrace_replication::cluster::Context;
use millrace_replication::inflate::Inflater;
use millrace_state::clock::NewTimers;
use millrace_state::entry::{Change, Records};
use millrace_state::held::{HeldChange, HeldStep, TimerKey};
use millrace_state::{Error, PartitionId, Topic};

use super::due_timers::TimerBatch;
use super::feature::Timers;
use crate::lane::{Holding, NewBatch};
use crate::services::records::Scheduler;

/// An entry's timers are read together, to fire them or to recall one.
pub const ENTRY_TIMERS_MAX: u32 = 256;
const ENTRY_BYTES: usize = 32 << 10;
/// A batch with timers is split on its lane's core in one go, so it may expand no further.
const EXPANDED_BYTES_MAX: usize = 8 << 20;
const BATCH_RECORDS_MAX: u32 = 65_536;

fn check_schedulable(new: &NewBatch, expanded_bytes: usize, bytes_max: usize) -> Result<(), Error> {
    if new.producer.transaction().is_some() {
        return Err(Error::invalid_delay(
            "a transaction cannot hold a delayed record",
        ));
    }
    if new.count > BATCH_RECORDS_MAX {
        return Err(Error::LimitExceeded {
            limit: "the records of a batch with timers".into(),
            maximum: BATCH_RECORDS_MAX.into(),
        });
    }
    if expanded_bytes > bytes_max {
        return Err(Error::LimitExceeded {
            limit: "the expanded bytes of a batch with timers".into(),
            maximum: bytes_max as u64,
        });
    }
    Ok(())
}

/// Checks each record's headers, with delays from `now_ms`, and sums up what they ask for.
fn check_headers(
    batch: &Batch<'_>,
    plain: &[u8],
    holding: Holding,
    now_ms: i64,
) -> Result<NewTimers, Error> {
    let mut asked = NewTimers::default();
    for record in batch.records_in(plain) {
        let when = When::of(record.map_err(Error::invalid_delay)?.headers)?;
        when.map(|when| when.delay_ms(now_ms)).transpose()?;
        match when {
            Some(When::After(delay_ms)) => asked.delay_ms_max = asked.delay_ms_max.max(delay_ms),
            Some(When::At(at_ms)) => asked.date_ms_max = asked.date_ms_max.max(Some(at_ms)),
            None if holding == Holding::All => {
                return Err(Error::invalid_delay("a record has no header with its time"));
            }
            None => {}
        }
    }
    Ok(asked)
}

/// [`find_timers`] has bounded what it expands to.
fn expand(bytes: Vec<u8>) -> Result<Vec<u8>, BatchError> {
    let batch = Batch::parse(&bytes)?;
    match batch.codec() {
        Codec::None => Ok(bytes),
        _ => batch.recompress(Codec::None, STORED_BYTES_MAX),
    }
}

/// A batch taken apart.
struct Split {
    /// In the order of their ids, each with its due time.
    timers: Vec<(i64, BatchBuilder)>,
    /// For each record, whether it is a timer.
    is_timer: Vec<bool>,
}

fn split(batch: &Batch<'_>, holding: Holding, first_id: u64, now_ms: i64) -> Result<Split, Error> {
    let (mut timers, mut is_timer) = (Vec::<(i64, BatchBuilder)>::new(), Vec::new());
    for record in batch.records_in(batch.body()) {
        let record = record.map_err(Error::invalid_delay)?;
        let is_delayed = |when: &When| holding == Holding::All || when.delay_ms(now_ms) != Ok(0);
        let when = When::of(record.headers.clone())?.filter(is_delayed);
        is_timer.push(when.is_some());
        let Some(due_ms) = when.map(|when| when.due_ms(first_id)) else {
            continue;
        };
        let has_room = |(due, open): &(i64, BatchBuilder)| {
            *due == due_ms && open.count() < ENTRY_TIMERS_MAX && open.size() < ENTRY_BYTES
        };
        if !timers.last().is_some_and(has_room) {
            timers.push((due_ms, BatchBuilder::with_capacity(record.size() + 32)));
        }
        let last = timers.len() - 1;
        (timers[last].1).push_with(record.timestamp, record.key, record.value, record.headers);
    }
    Ok(Split { timers, is_timer })
}

/// Proposes the entries of one batch's timers, and returns how many timers there are.
fn store_timers(
    timers: &Timers,
    partition: PartitionId,
    first_id: u64,
    batches: Vec<(i64, BatchBuilder)>,
    now_ms: i64,
) -> u64 {
    let mut next_id = first_id;
    for (due_ms, builder) in batches {
        let (count, body) = (builder.count(), builder.finish());
        let key = TimerKey::of_timers(due_ms, next_id + u64::from(count) - 1);
        let copy = || TimerBatch(body.clone().into());
        let has_room = timers.has_room_for_due_timers();
        (timers.due_timers.borrow_mut()).add(partition, key, now_ms, has_room.then_some(copy));
        let hold = HeldChange::Hold {
            partition,
            due_ms,
            first_id: next_id,
            count,
            opens_batch: next_id == first_id,
        };
        timers.lane.propose(Change::Held(hold), body);
        next_id += u64::from(count);
    }
    timers.scheduled.add(next_id - first_id);
    timers.wake_if_sooner();
    next_id - first_id
}

/// Checks the timers that an accepted batch asks for. If there are any, it is marked for its
/// lane. It stays compressed while it waits, since admission has counted only those bytes.
pub async fn find_timers(
    context: &Context,
    inflater: &Inflater,
    new: &mut NewBatch,
    topic: &Topic,
    holding: Holding,
) -> Result<(), Error> {
    let batch = Batch::parse(&new.bytes).map_err(Error::invalid_delay)?;
    let frame_bytes = context.options.wire_sizes(&topic.settings).batch_bytes_max;
    let expanded = match batch.codec() {
        Codec::None => None,
        _ => Some(inflater.inflate_batch(&batch, 4 * frame_bytes).await),
    };
    let expanded = expanded.transpose().map_err(Error::invalid_delay)?;
    let plain = expanded.as_deref().unwrap_or(batch.body());
    let now_ms = context.host.wall_ms();
    let asked = check_headers(&batch, plain, holding, now_ms)?;
    let has_timers =
        holding == Holding::All || asked.delay_ms_max > 0 || asked.date_ms_max > Some(now_ms);
    // This node's clock may be ahead, so the lane judges a time that seems to have passed.
    if has_timers || asked.date_ms_max.is_some() {
        match check_schedulable(new, plain.len(), EXPANDED_BYTES_MAX.max(frame_bytes)) {
            Ok(()) => new.holding = Some(holding),
            Err(error) if has_timers => return Err(error),
            Err(_) => {}
        }
    }
    Ok(())
}

impl Scheduler for Timers {
    fn hold(&self, holding: Holding, records: Records<'_>, body: Vec<u8>) -> Result<Offset, Error> {
        self.check_clock()?;
        let body = expand(body).map_err(Error::invalid_delay)?;
        let batch = Batch::parse(&body).map_err(Error::invalid_delay)?;
        let latest_ms = self.lane.host.wall_ms().max(self.lane.clock.firing_ms());
        let taken_ms = self.lane.clock.take_timers_ms(
            check_headers(&batch, batch.body(), holding, latest_ms)?,
            || self.lane.proposed_state().held().timers.any_pending(),
        );
        let (partition, now_ms) = (records.partition, self.lane.clock.firing_ms());
        let first_id = self
            .lane
            .proposed_state()
            .held()
            .timers
            .first_id(partition, taken_ms)?;
        let Split { timers, is_timer } = split(&batch, holding, first_id, now_ms)?;
        let last_delta = u64::from(records.count) - 1;
        if holding == Holding::All {
            store_timers(self, partition, first_id, timers, now_ms);
            let accept = HeldChange::Accept {
                partition,
                first_id,
                count: records.count,
                producer: records.producer,
            };
            self.lane.propose(Change::Held(accept), Vec::new());
            return Ok(Offset(first_id + last_delta));
        }
        let mut is_timer = is_timer.into_iter();
        let rest = batch.retain(body.len(), |_| is_timer.next() == Some(false));
        let mut rest = match rest.map_err(Error::invalid_delay)? {
            Retained::All => body,
            Retained::Some(rest) => rest,
            Retained::Nothing => batch::empty(0..last_delta + 1),
        };
        batch::set_base_offset(&mut rest, records.base_offset.0);
        batch::set_leader_epoch(&mut rest, self.lane.leader_epoch(partition));
        let count = store_timers(self, partition, first_id, timers, now_ms);
        let kept = u64::from(records.count).saturating_sub(count);
        self.lane.counters.appended_records.add(kept);
        self.lane.counters.appended_bytes.add(rest.len() as u64);
        let held = (count > 0).then_some(HeldStep::Accepts);
        self.lane
            .propose(Change::Records(Records { held, ..records }), rest);
        Ok(records.base_offset + last_delta)
    }
}
