//! Recalling a timer. It wins if its entry comes before the one that would fire the timer.

use std::rc::Rc;

use millrace_model::batch::Batch;
use millrace_replication::cluster::Op;
use millrace_replication::{Responder, held_index};
use millrace_state::Error;
use millrace_state::entry::Change;
use millrace_state::held::{HeldChange, HeldError, HeldId, RECALLS_REMEMBERED, TimerKey};
use serde::{Deserialize, Serialize};

use super::feature::Timers;
use super::intake::ENTRY_TIMERS_MAX;
use crate::lane::answer_confirmed;
use crate::routing::LaneCall;
use crate::services::pending::body_of;

/// Withdraws a timer. True means that it never fires, and is also the answer to a repeat.
/// False means that it has fired. If the lane no longer knows which, it fails.
#[derive(Clone, Serialize, Deserialize)]
pub struct Recall {
    pub timer: HeldId,
    pub due_ms: i64,
}

impl LaneCall for Recall {
    type Feature = Timers;
    const OP: Op = Op(22);
    type Reply = bool;

    fn serve(self, feature: &Rc<Timers>, responder: Responder<bool>) {
        answer_confirmed(feature, responder, async move |own| recall(own, self).await);
    }
}

/// What the log has of a timer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InLog {
    Nothing,
    Timer,
    Recall,
}

async fn recall(timers: &Timers, Recall { timer, due_ms }: Recall) -> Result<bool, Error> {
    let ((partition, id), key) = (timer, TimerKey::of_recall(due_ms, timer.1));
    let mut is_caught_up = false;
    loop {
        timers.lane.state().partitions().get(partition)?;
        let recalls_indexed = timers.lane.state().held().timers.recall_count();
        let has_timers = timers
            .lane
            .state()
            .held()
            .timers
            .schedule(partition)
            .is_some();
        let stored = match has_timers && key.due_ms() == due_ms {
            true => look_up(timers, timer, key).await?,
            false => InLog::Nothing,
        };
        timers.lane.check_running()?;
        let may_be_stale = {
            let proposed = timers.lane.proposed_state();
            let state = &proposed.held().timers;
            let schedule = state.schedule(partition).ok_or(HeldError::TimerNotFound)?;
            let has_passed = key <= schedule.fired;
            match stored {
                InLog::Recall => return Ok(true),
                InLog::Nothing if !has_passed && is_caught_up => {
                    return Err(HeldError::TimerNotFound.into());
                }
                InLog::Nothing if !has_passed => true,
                _ if state.was_recalled(timer) => return Ok(true),
                _ if has_passed && state.may_have_forgotten(id) => {
                    return Err(HeldError::TimerNotFound.into());
                }
                _ if has_passed => return Ok(false),
                _ if !schedule.is_accepted(id) => return Err(HeldError::TimerNotFound.into()),
                // A recall that the look-up missed must still be among those remembered.
                _ => state.recall_count() - recalls_indexed > RECALLS_REMEMBERED as u64,
            }
        };
        if !may_be_stale {
            break;
        }
        timers.lane.caught_up().await?;
        is_caught_up = true;
    }
    timers.due_timers.borrow_mut().add_recall(partition, key);
    timers.recalled.add(1);
    timers.lane.propose(
        Change::Held(HeldChange::Recall { timer, due_ms }),
        Vec::new(),
    );
    Ok(true)
}

/// Reads on from the place of the timer's recall, past its neighbours' recalls, to its entry.
async fn look_up(timers: &Timers, (partition, id): HeldId, key: TimerKey) -> Result<InLog, Error> {
    let index_key = |key| held_index::of_timer(partition, key);
    let last = TimerKey::of_timers(key.due_ms(), id.saturating_add(ENTRY_TIMERS_MAX.into()));
    let _turn = timers.reader.disk_turn().await;
    let (mut from, last) = (index_key(key), index_key(last));
    loop {
        // A scan that may read nothing finds the next key from the index alone.
        let peeked = timers.lane.log().scan(from..=last, (0, 0), 0).await;
        let Some(next) = peeked.map_err(Error::damaged)?.next else {
            return Ok(InLog::Nothing);
        };
        let found = held_index::timer_at(next);
        if found == key {
            return Ok(InLog::Recall);
        }
        if found.is_recall() {
            from = index_key(found.next());
            continue;
        }
        let scanned = timers.lane.log().scan(next..=next, next, 0).await;
        let Some((_, data)) = scanned.map_err(Error::damaged)?.entries.pop() else {
            return Ok(InLog::Nothing);
        };
        let count = Batch::parse(&body_of(&data)?)
            .map_err(Error::damaged)?
            .count();
        return Ok(match found.ids(count).contains(&id) {
            true => InLog::Timer,
            false => InLog::Nothing,
        });
    }
}
