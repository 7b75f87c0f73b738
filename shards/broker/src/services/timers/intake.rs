//! Taking timers in: checking a published batch's headers, and storing it as entries that each hold
//! records with one due time.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_model::batch::{self, Batch, BatchBuilder, Record, Retained};
use millrace_model::compression::Codec;
use millrace_model::steps::Steps;
use millrace_model::timer::When;
use millrace_model::{Offset, Outcome};
use millrace_replication::STORED_BYTES_MAX;
use millrace_replication::cluster::Context;
use millrace_replication::inflate::{Inflated, steps};
use millrace_runtime::{MutexGuard, Task};
use millrace_state::clock::NewTimers;
use millrace_state::entry::{Change, Records};
use millrace_state::footprint::Kind;
use millrace_state::held::{HeldChange, HeldStep, SCHEDULE_BYTES, TimerKey};
use millrace_state::producers::Verdict;
use millrace_state::{Error, PartitionId, Topic};

use super::due_timers::TimerBatch;
use super::feature::Timers;
use crate::lane::{Holding, NewBatch};
use crate::services::records::{Scheduler, check_alone};

/// An entry's timers are read together, to fire them or to recall one.
pub const ENTRY_TIMERS_MAX: u32 = 256;
const ENTRY_BYTES: usize = 32 << 10;
/// Proposing an entry takes as long as copying this much.
const ENTRY_COST_BYTES: usize = 2048;
/// A batch with timers is stored uncompressed, so it may expand no further.
const EXPANDED_BYTES_MAX: usize = 8 << 20;
const BATCH_RECORDS_MAX: u32 = 65_536;
/// A lane takes one larger batch at a time, and a larger entry is read back from the log to be fired.
const SMALL_BYTES_MAX: usize = 256 << 10;
/// How long a large batch waits for a busy log, whose room other producers may keep taking.
const ROOM_WAIT_MAX: Duration = Duration::from_millis(100);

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
async fn check_headers(
    batch: &Batch<'_>,
    plain: &[u8],
    holding: Holding,
    now_ms: i64,
) -> Result<NewTimers, Error> {
    let (mut asked, steps) = (NewTimers::default(), &mut steps());
    for record in batch.records_in(plain) {
        let when = When::in_steps(record.map_err(Error::invalid_delay)?.headers, steps).await?;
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

/// Checks the timers that an accepted batch asks for. If there are any, it is marked for its
/// lane. It stays compressed while it waits, since admission has counted only those bytes.
pub async fn find_timers(
    context: &Context,
    new: &mut NewBatch,
    topic: &Topic,
    holding: Holding,
) -> Result<(), Error> {
    let batch = Batch::parse(&new.bytes).map_err(Error::invalid_delay)?;
    let frame_bytes = context.options.wire_sizes(&topic.settings).batch_bytes_max;
    let plain = context
        .inflater
        .inflate_batch(&batch, 4 * frame_bytes)
        .await;
    let plain = plain.map_err(Error::invalid_delay)?;
    let now_ms = context.host.wall_ms();
    let asked = check_headers(&batch, &plain, holding, now_ms).await?;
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

/// The timers of one batch on their way into the log. Until the batch is accepted they would be
/// passed over, so none of the partition's that are due as late may fire.
struct Intake<'a> {
    timers: &'a Timers,
    partition: PartitionId,
    term: u64,
    generation: u64,
    now_ms: i64,
    first_id: u64,
    next_id: u64,
    /// The next entry, and when it is due.
    open: Option<(i64, BatchBuilder)>,
}

impl<'a> Intake<'a> {
    /// The caller has checked that the lane runs.
    fn begin(timers: &'a Timers, partition: PartitionId, asked: NewTimers) -> Result<Self, Error> {
        let lane = &timers.lane;
        if lane
            .proposed_state()
            .held()
            .timers
            .schedule(partition)
            .is_none()
        {
            lane.check_room(Kind::Topics, SCHEDULE_BYTES)?;
        }
        let taken_ms = lane.clock.take_timers_ms(asked, || {
            timers.intakes.get() > 0 || lane.proposed_state().held().timers.any_pending()
        });
        let first_id = lane
            .proposed_state()
            .held()
            .timers
            .first_id(partition, taken_ms)?;
        timers.intakes.update(|count| count + 1);
        let mut due_timers = timers.due_timers.borrow_mut();
        due_timers.set_fence(partition, Some(When::After(0).due_ms(first_id)));
        Ok(Self {
            timers,
            partition,
            term: lane.replica.term(),
            generation: due_timers.generation,
            now_ms: lane.clock.firing_ms(),
            first_id,
            next_id: first_id,
            open: None,
        })
    }

    /// Proposes the timers among `plain`, and says of each record whether it is one.
    async fn store(
        &mut self,
        batch: &Batch<'_>,
        plain: &[u8],
        holding: Holding,
    ) -> Result<Vec<bool>, Error> {
        let (mut is_timer, now_ms, steps) = (Vec::new(), self.now_ms, &mut steps());
        for record in batch.records_in(plain) {
            let record = record.map_err(Error::invalid_delay)?;
            let is_delayed =
                |when: &When| holding == Holding::All || when.delay_ms(now_ms) != Ok(0);
            let when = When::in_steps(record.headers.clone(), steps)
                .await?
                .filter(is_delayed);
            is_timer.push(when.is_some());
            let Some(due_ms) = when.map(|when| when.due_ms(self.first_id)) else {
                continue;
            };
            let has_room = |(due, open): &(i64, BatchBuilder)| {
                *due == due_ms && open.count() < ENTRY_TIMERS_MAX && open.size() < ENTRY_BYTES
            };
            if !self.open.as_ref().is_some_and(has_room) {
                self.propose_open()?;
                steps.count(ENTRY_COST_BYTES).await;
            }
            let new = || {
                (
                    due_ms,
                    BatchBuilder::with_capacity(record.encoded_bytes() + 32),
                )
            };
            self.open
                .get_or_insert_with(new)
                .1
                .push_record(&record, steps)
                .await;
        }
        self.propose_open()?;
        Ok(is_timer)
    }

    fn propose_open(&mut self) -> Result<(), Error> {
        let Some((due_ms, builder)) = self.open.take() else {
            return Ok(());
        };
        let (timers, partition) = (self.timers, self.partition);
        timers.lane.check_term(self.term)?;
        timers.lane.proposed_state().partitions().get(partition)?;
        let (count, body) = (builder.count(), builder.finish());
        let key = TimerKey::of_timers(due_ms, self.next_id + u64::from(count) - 1);
        let copy = || TimerBatch(body.clone().into());
        let has_room = timers.has_room_for_due_timers() && body.len() <= SMALL_BYTES_MAX;
        (timers.due_timers.borrow_mut()).add(partition, key, self.now_ms, has_room.then_some(copy));
        let hold = HeldChange::Hold {
            partition,
            due_ms,
            first_id: self.next_id,
            count,
            opens_batch: self.next_id == self.first_id,
        };
        timers.lane.propose(Change::Held(hold), body);
        self.next_id += u64::from(count);
        Ok(())
    }
}

impl Drop for Intake<'_> {
    fn drop(&mut self) {
        self.timers.intakes.update(|count| count - 1);
        let mut due_timers = self.timers.due_timers.borrow_mut();
        if due_timers.generation == self.generation {
            due_timers.set_fence(self.partition, None);
        }
        drop(due_timers);
        self.timers.wake_if_sooner();
    }
}

impl Timers {
    /// The records of `batch`. A large one also gets the lane's turn for those, and some room in its log.
    async fn expand<'a>(
        &self,
        batch: &Batch<'a>,
    ) -> Result<(Inflated<'a>, Option<MutexGuard>), Error> {
        let (lane, mut turn) = (&self.lane, None);
        let mut is_large =
            batch.count() > ENTRY_TIMERS_MAX || batch.bytes().len() > SMALL_BYTES_MAX;
        loop {
            if is_large {
                turn = Some(self.taking_large.lock().await);
                if !lane.takes_append() {
                    lane.caught_up().await?;
                    or(lane.await_room(), lane.host.sleep(ROOM_WAIT_MAX)).await;
                }
            }
            let plain = lane
                .context
                .inflater
                .inflate_batch(batch, STORED_BYTES_MAX)
                .await;
            let plain = plain.map_err(Error::invalid_delay)?;
            if is_large || plain.len() <= SMALL_BYTES_MAX {
                return Ok((plain, turn));
            }
            is_large = true;
        }
    }

    async fn take(
        &self,
        partition: PartitionId,
        holding: Holding,
        mut new: NewBatch,
    ) -> Result<Offset, Error> {
        let (lane, sent) = (&*self.lane, std::mem::take(&mut new.bytes));
        let term = lane.replica.term();
        self.check_clock()?;
        let batch = Batch::parse(&sent).map_err(Error::invalid_delay)?;
        let (plain, _turn) = self.expand(&batch).await?;
        let latest_ms = lane.host.wall_ms().max(lane.clock.firing_ms());
        let asked = check_headers(&batch, &plain, holding, latest_ms).await?;
        lane.check_term(term)?;
        let mut intake = Intake::begin(self, partition, asked)?;
        let mut is_timer = intake.store(&batch, &plain, holding).await?.into_iter();
        let rest = match holding {
            Holding::All => Ok(Retained::Nothing),
            Holding::Marked => {
                let keep = async |_: &Record<'_>, _: &mut Steps| is_timer.next() == Some(false);
                batch
                    .retain_in(&plain, Codec::None, keep, &mut steps())
                    .await
            }
        };
        let rest = rest.map_err(Error::invalid_delay)?;
        drop(plain);

        // Timers may have fired meanwhile, and taken offsets. If it fails now, its own never fire.
        lane.check_term(term)?;
        let (Verdict::Append { duplicates: 0 }, records) = check_alone(lane, partition, &new)?
        else {
            return Err(Error::Timeout {
                outcome: Outcome::NotAccepted,
            });
        };
        let (first_id, count) = (intake.first_id, intake.next_id - intake.first_id);
        let last_delta = u64::from(records.count) - 1;
        self.scheduled.add(count);
        if holding == Holding::All {
            let accept = HeldChange::Accept {
                partition,
                first_id,
                count: records.count,
                producer: records.producer,
            };
            lane.propose(Change::Held(accept), Vec::new());
            return Ok(Offset(first_id + last_delta));
        }
        let mut rest = match rest {
            Retained::All => sent,
            Retained::Some(rest) => rest,
            Retained::Nothing => batch::empty(0..last_delta + 1),
        };
        batch::set_base_offset(&mut rest, records.base_offset.0);
        batch::set_leader_epoch(&mut rest, lane.leader_epoch(partition));
        lane.counters
            .appended_records
            .add(u64::from(records.count).saturating_sub(count));
        lane.counters.appended_bytes.add(rest.len() as u64);
        let held = (count > 0).then_some(HeldStep::Accepts);
        lane.propose(Change::Records(Records { held, ..records }), rest);
        Ok(records.base_offset + last_delta)
    }
}

impl Scheduler for Timers {
    fn hold(
        self: Rc<Self>,
        partition: PartitionId,
        holding: Holding,
        new: NewBatch,
    ) -> Task<Result<Offset, Error>> {
        Box::pin(async move { self.take(partition, holding, new).await })
    }
}
