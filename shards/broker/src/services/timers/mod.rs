//! Held records on a lane: timers and half messages.
//!
//! ```text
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
mod metrics;
mod recall;
mod search;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;
use millrace_replication::replica::damaged;
use millrace_runtime::{Counter, Signal};
use millrace_state::entry::{Entry, Records};
use millrace_state::held::Step;
use millrace_state::producers::Producer;
use millrace_state::{Error, PartitionId};

use super::records::Reader;
use crate::lane::{Feature, Lane, LaneListener};
use crate::routing::Handler;

pub use halves::{Checked, Listed, NewHalf};
pub use halves::{ListHalves, PrepareHalf, SettleHalf, TakeChecks};
pub use intake::find_timers;
pub use metrics::samples;
pub use recall::Recall;
pub use search::{FoundHeld, HeldState};

/// What a lane keeps of held records beside its replicated state.
pub struct Timers {
    lane: Rc<Lane>,
    reader: Rc<Reader>,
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

impl Timers {
    /// A clock that is ahead would fire timers early, and make a partition's new ones late.
    fn check_clock(&self) -> Result<(), Error> {
        match self.lane.clock.is_clock_outvoted() {
            true => Err(Error::NotReady),
            false => Ok(()),
        }
    }

    /// Appends `count` records that were held, and returns the offset of the first.
    fn release(
        &self,
        partition: PartitionId,
        (body, count): (Vec<u8>, u32),
        step: Step,
    ) -> Result<u64, Error> {
        let base_offset = self
            .lane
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
        self.lane.propose_records(records, body);
        Ok(base_offset)
    }
}

/// The body of a stored entry.
fn body_of(data: &Bytes) -> Result<Bytes, Error> {
    let (_, body) = Entry::decode(data).map_err(damaged)?;
    Ok(data.slice(..body.len()))
}

impl Feature for Timers {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl LaneListener for Timers {
    fn term_changed(&self) {
        self.reset_timers();
    }
}

/// Adds the feature to a lane that has opened.
pub fn attach(lane: &Rc<Lane>, reader: Rc<Reader>) -> Rc<Timers> {
    let timers = Rc::new(Timers {
        lane: lane.clone(),
        reader,
        due_timers: Default::default(),
        roused: Default::default(),
        wake_ms: Default::default(),
        loads: Default::default(),
        firing_bytes: Default::default(),
        scheduled: Default::default(),
        fired: Default::default(),
        recalled: Default::default(),
        checks: Default::default(),
    });
    lane.listen(&timers);
    lane.spawn(timers.clone().fire_timers());
    timers
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<Recall>(),
        Handler::of::<PrepareHalf>(),
        Handler::of::<SettleHalf>(),
        Handler::of::<TakeChecks>(),
        Handler::of::<ListHalves>(),
    ]
}
