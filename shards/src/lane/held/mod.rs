//! Held records on a lane: timers and half messages.
//!
//! ```text
//! keys      where their entries lie in the log's index, and which are live
//! intake    splitting a published batch into timers
//! agenda    the timers that are nearly due, in the leader's memory
//! firing    the task that reads those ahead and appends them on time
//! recall    withdrawing a timer
//! halves    preparing, settling and checking half messages
//! search    finding held records by key
//! figures   their metrics
//! ```

mod due_timers;
mod firing;
mod halves;
mod intake;
pub(crate) mod keys;
mod metrics;
mod recall;
mod search;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;
use millrace_runtime::{Counter, Signal, run_or_spawn};
use millrace_state::entry::{Entry, Records};
use millrace_state::held::Step;
use millrace_state::producers::Producer;
use millrace_state::settings::Durability;
use millrace_state::{Error, LaneId, PartitionId};

use super::{Lane, damaged};
use crate::Shard;
use crate::mesh::Responder;
use crate::replica::Stage;

pub use halves::{Checked, Listed, NewHalf};
pub(crate) use halves::{ListHalves, PrepareHalf, SettleHalf, TakeChecks};
pub use intake::Holding;
pub(crate) use metrics::samples;
pub(crate) use recall::Recall;
pub use search::{FoundHeld, HeldState};

/// What a lane keeps of held records beside its replicated state.
#[derive(Default)]
pub(super) struct Holder {
    due_timers: RefCell<due_timers::DueTimers>,
    /// Raised when the firing task may have work sooner than it planned.
    roused: Signal,
    /// When it plans to look again.
    wake_ms: Cell<i64>,
    loads: Cell<usize>,
    /// Of timers that have been appended and are not applied yet.
    firing_bytes: Cell<usize>,
    scheduled: Counter,
    fired: Counter,
    recalled: Counter,
    checks: Counter,
}

impl Shard {
    /// As [`Shard::answer_confirmed`], but a success also waits until it is on `copies` disks.
    fn answer_copied<T: Send + 'static>(
        &self,
        lane: LaneId,
        copies: usize,
        responder: Responder<T>,
        work: impl AsyncFnOnce(&Lane) -> Result<T, Error> + 'static,
    ) {
        self.with_lane(lane, responder, |lane, responder| {
            let lane: Rc<Lane> = lane.clone();
            run_or_spawn(&*self.host, async move {
                let result = work(&lane).await;
                let copies = if result.is_ok() { copies } else { 1 };
                lane.replica
                    .reply_when(Stage::Copied(copies), responder, result);
            });
        });
    }
}

impl Lane {
    /// A clock that is ahead would fire timers early, and make a partition's new ones late.
    fn check_clock(&self) -> Result<(), Error> {
        match self.is_clock_outvoted() {
            true => Err(Error::NotReady),
            false => Ok(()),
        }
    }

    /// Resolves once the log's index has every entry proposed so far.
    async fn caught_up(&self) -> Result<(), Error> {
        if !self.replica.has_unapplied() {
            return Ok(());
        }
        let (responder, answer) = Responder::local();
        self.reply_when(Durability::Replicated, responder, Ok(()));
        answer.await
    }

    /// Appends `count` records that were held, and returns the offset of the first.
    fn release(
        &self,
        partition: PartitionId,
        (body, count): (Vec<u8>, u32),
        step: Step,
    ) -> Result<u64, Error> {
        let base_offset = self
            .proposed_state()
            .partitions()
            .get(partition)?
            .extent
            .end;
        let records = Records {
            event: None,
            partition,
            base_offset,
            count,
            unpacked_bytes: None,
            producer: Producer::Anonymous,
            dead_letters: None,
            held: Some(step),
        };
        self.propose_records(records, body);
        Ok(base_offset)
    }
}

/// The body of a stored entry.
fn body_of(data: &Bytes) -> Result<Bytes, Error> {
    let (_, body) = Entry::decode(data).map_err(damaged)?;
    Ok(data.slice(..body.len()))
}
