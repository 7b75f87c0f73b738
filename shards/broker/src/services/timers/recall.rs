//! Recalling a timer. It wins if its entry comes before the one that would fire the timer.

use std::rc::Rc;

use millrace_model::batch::Batch;
use millrace_replication::cluster::Op;
use millrace_replication::replica::damaged;
use millrace_replication::{Responder, held_index};
use millrace_state::entry::Change;
use millrace_state::held::{HeldChange, HeldError, HeldId, RECALLS_REMEMBERED, TimerKey};
use millrace_state::{Error, Placement};
use serde::{Deserialize, Serialize};

use super::intake::ENTRY_TIMERS_MAX;
use super::{Timers, body_of};
use crate::lane::answer_confirmed;
use crate::routing::{LaneCall, Router};

#[derive(Clone, Serialize, Deserialize)]
pub struct Recall {
    timer: HeldId,
    due_ms: i64,
}

impl LaneCall for Recall {
    type Feature = Timers;
    const OP: Op = Op(22);
    type Reply = bool;

    fn serve(self, feature: &Rc<Timers>, responder: Responder<bool>) {
        answer_confirmed(feature, responder, async move |own| own.recall(self).await);
    }
}

impl Router {
    /// Withdraws a timer. True means that it never fires, and is also the answer to a repeat.
    /// False means that it has fired. If the lane no longer knows which, it fails.
    pub async fn recall(
        self: &Rc<Self>,
        place: Placement,
        due_ms: i64,
        id: u64,
    ) -> Result<bool, Error> {
        let timer = (place.id, id);
        self.ask(place.lane, Recall { timer, due_ms }).await
    }
}

/// What the log has of a timer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stored {
    Nothing,
    Timer,
    Recall,
}

impl Timers {
    async fn recall(&self, Recall { timer, due_ms }: Recall) -> Result<bool, Error> {
        let ((partition, id), slot) = (timer, TimerKey::of_recall(due_ms, timer.1));
        let mut is_caught_up = false;
        loop {
            self.lane.state().partitions().get(partition)?;
            let recalls_indexed = self.lane.state().held().timers.recall_count();
            let has_timers = self
                .lane
                .state()
                .held()
                .timers
                .schedule(partition)
                .is_some();
            let stored = match has_timers && slot.due_ms() == due_ms {
                true => self.look_up(timer, slot).await?,
                false => Stored::Nothing,
            };
            self.lane.check_running()?;
            let may_be_stale = {
                let proposed = self.lane.proposed_state();
                let timers = &proposed.held().timers;
                let schedule = timers.schedule(partition).ok_or(HeldError::TimerNotFound)?;
                let has_passed = slot <= schedule.fired;
                match stored {
                    Stored::Recall => return Ok(true),
                    Stored::Nothing if !has_passed && is_caught_up => {
                        return Err(HeldError::TimerNotFound.into());
                    }
                    Stored::Nothing if !has_passed => true,
                    _ if timers.was_recalled(timer) => return Ok(true),
                    _ if has_passed && timers.may_have_forgotten(id) => {
                        return Err(HeldError::TimerNotFound.into());
                    }
                    _ if has_passed => return Ok(false),
                    _ if !schedule.is_accepted(id) => return Err(HeldError::TimerNotFound.into()),
                    // A recall that the look-up missed must still be among those remembered.
                    _ => timers.recall_count() - recalls_indexed > RECALLS_REMEMBERED as u64,
                }
            };
            if !may_be_stale {
                break;
            }
            self.lane.caught_up().await?;
            is_caught_up = true;
        }
        self.due_timers.borrow_mut().add_recall(partition, slot);
        self.recalled.add(1);
        self.lane.propose(
            Change::Held(HeldChange::Recall { timer, due_ms }),
            Vec::new(),
        );
        Ok(true)
    }

    /// Reads on from the place of the timer's recall, past its neighbours' recalls, to its entry.
    async fn look_up(&self, (partition, id): HeldId, slot: TimerKey) -> Result<Stored, Error> {
        let key = |slot| held_index::of_slot(partition, slot);
        let last = TimerKey::of_timers(slot.due_ms(), id.saturating_add(ENTRY_TIMERS_MAX.into()));
        let _turn = self.reader.disk_turn().await;
        let (mut from, last) = (key(slot), key(last));
        loop {
            // A scan that may read nothing finds the next key from the index alone.
            let peeked = self.lane.log().scan(from..=last, (0, 0), 0).await;
            let Some(next) = peeked.map_err(damaged)?.next else {
                return Ok(Stored::Nothing);
            };
            let found = held_index::slot_at(next);
            if found == slot {
                return Ok(Stored::Recall);
            }
            if found.is_recall() {
                from = key(found.next());
                continue;
            }
            let scanned = self.lane.log().scan(next..=next, next, 0).await;
            let Some((_, data)) = scanned.map_err(damaged)?.entries.pop() else {
                return Ok(Stored::Nothing);
            };
            let count = Batch::parse(&body_of(&data)?).map_err(damaged)?.count();
            return Ok(match found.ids(count).contains(&id) {
                true => Stored::Timer,
                false => Stored::Nothing,
            });
        }
    }
}
