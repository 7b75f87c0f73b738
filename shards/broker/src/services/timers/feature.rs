//! What a lane keeps of its timers beside its replicated state.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_runtime::{Counter, Mutex, Signal};
use millrace_state::{Error, TopicId};

use super::due_timers::DueTimers;
use crate::lane::{Feature, Lane, LaneListener};
use crate::services::records::Reader;

const DUE_TIMERS_BYTES_MAX: usize = 8 << 20;

pub struct Timers {
    pub(super) lane: Rc<Lane>,
    pub(super) reader: Rc<Reader>,
    pub(super) due_timers: RefCell<DueTimers>,
    /// Raised when the firing task may have work sooner than it planned.
    pub(super) wakeup: Signal,
    /// When the firing task plans to look again.
    pub(super) wake_ms: Cell<i64>,
    /// Reads of the log that are under way.
    pub(super) loads: Cell<usize>,
    /// Of timers that have been appended and are not applied yet.
    pub(super) firing_bytes: Cell<usize>,
    /// The batches whose timers are being stored, and are not pending yet.
    pub(super) intakes: Cell<usize>,
    /// Held while a large batch is taken apart.
    pub(super) taking_large: Mutex,
    /// The pending timers of each topic, as last counted for the metrics.
    pub(super) by_topic: RefCell<BTreeMap<TopicId, u64>>,
    pub(super) is_counting: Cell<bool>,
    pub(super) scheduled: Counter,
    pub(super) fired: Counter,
    pub(super) recalled: Counter,
}

impl Timers {
    pub(super) fn new(lane: Rc<Lane>, reader: Rc<Reader>) -> Self {
        Self {
            lane,
            reader,
            due_timers: RefCell::default(),
            wakeup: Signal::default(),
            wake_ms: Cell::new(0),
            loads: Cell::new(0),
            firing_bytes: Cell::new(0),
            intakes: Cell::new(0),
            taking_large: Mutex::default(),
            by_topic: RefCell::default(),
            is_counting: Cell::new(false),
            scheduled: Counter::default(),
            fired: Counter::default(),
            recalled: Counter::default(),
        }
    }

    /// A clock that is ahead would fire timers early, and make a partition's new ones late.
    pub(super) fn check_clock(&self) -> Result<(), Error> {
        match self.lane.clock.is_clock_outvoted() {
            true => Err(Error::NotReady),
            false => Ok(()),
        }
    }

    pub(super) fn has_room_for_due_timers(&self) -> bool {
        self.due_timers.borrow().bytes
            < (self.lane.log().memory_bytes() / 32).min(DUE_TIMERS_BYTES_MAX)
    }

    /// Wakes the firing task if it has work before it plans to look again.
    pub(super) fn wake_if_sooner(&self) {
        let due_timers = self.due_timers.borrow();
        let mut times = due_timers
            .next_fire()
            .into_iter()
            .chain(due_timers.next_load());
        if times.any(|(at_ms, _)| at_ms < self.wake_ms.get()) {
            self.wakeup.raise();
        }
    }
}

impl Feature for Timers {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl LaneListener for Timers {
    fn term_changed(&self) {
        let proposed = self.lane.proposed_state();
        (self.due_timers.borrow_mut()).reset(proposed.held().timers.clone());
        self.wakeup.raise();
    }
}
