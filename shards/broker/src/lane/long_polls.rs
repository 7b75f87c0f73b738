//! Long polls, parked as data until records arrive, and woken a few at a time.
//!
//! A poll holds no reply bytes. It leaves exactly once: woken by data or by the deletion of a
//! partition, at its deadline, or cancelled by its connection.
//!
//! The polls that one event wakes are a crowd. Its first few are answered at once. A task answers
//! the rest, taking the crowds in turn, so that a large one delays no other.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_model::{Offset, QueueGroupId};
use millrace_replication::Responder;
use millrace_runtime::{Host, Signal, is_slice_spent};
use millrace_state::PartitionId;

use super::poll_table::{PollId, PollTable, Ticket, Wanted};
use super::ready_sets::ReadySets;

/// How long the timer sleeps when nothing is waiting.
const TIMER_IDLE: Duration = Duration::from_secs(60);
/// How many of a crowd are answered before the next crowd has its turn.
const TURN_POLLS: usize = 4;
/// How many are answered before those that were woken get to run.
const ROUND_POLLS: usize = 32;

#[derive(Default)]
struct Polls {
    table: PollTable,
    crowds: VecDeque<std::vec::IntoIter<PollId>>,
    /// The crowd that is being gathered. Its memory is used again if it is answered at once.
    due: Vec<PollId>,
    /// Since the task's last round.
    answered_at_once: usize,
    has_task: bool,
}

impl Polls {
    /// Says whether any are left.
    fn answer_round(&mut self) -> bool {
        self.answered_at_once = 0;
        let mut answered = 0;
        while let Some(mut crowd) = self.crowds.pop_front() {
            for id in crowd.by_ref().take(TURN_POLLS) {
                self.table.answer(id);
                answered += 1;
            }
            if crowd.len() > 0 {
                self.crowds.push_back(crowd);
            }
            if answered >= ROUND_POLLS || is_slice_spent() {
                break;
            }
        }
        self.has_task = !self.crowds.is_empty();
        if !self.has_task {
            self.table.shrink();
        }
        self.has_task
    }
}

/// One lane's long polls, and the timer that ends them.
pub struct LongPolls {
    host: Rc<dyn Host>,
    polls: Rc<RefCell<Polls>>,
    /// A poll with the ticket of a set is woken when that set gains a partition.
    pub ready_sets: RefCell<ReadySets>,
    /// The polls that also wait for a change to a queue group, and whether there has been one.
    queue_watches: RefCell<BTreeMap<(QueueGroupId, Ticket), bool>>,
    timer_due: Cell<Duration>,
    timer_moved: Signal,
}

/// While this lives, a change to a queue group wakes the poll with its ticket.
pub struct QueueWatch<'a> {
    polls: &'a LongPolls,
    key: (QueueGroupId, Ticket),
}

impl QueueWatch<'_> {
    /// Whether the group has changed already, so that the poll must not be parked.
    pub fn has_changed(&self) -> bool {
        self.polls.queue_watches.borrow()[&self.key]
    }
}

impl Drop for QueueWatch<'_> {
    fn drop(&mut self) {
        self.polls.queue_watches.borrow_mut().remove(&self.key);
    }
}

impl LongPolls {
    pub(super) fn new(host: Rc<dyn Host>) -> Self {
        Self {
            host,
            polls: Rc::default(),
            ready_sets: RefCell::default(),
            queue_watches: RefCell::default(),
            timer_due: Cell::default(),
            timer_moved: Signal::default(),
        }
    }

    pub fn count(&self) -> usize {
        self.polls.borrow().table.count()
    }

    pub(super) fn park(
        &self,
        ticket: Ticket,
        wanted: Wanted,
        deadline: Duration,
        responder: Responder<()>,
    ) {
        (self.polls.borrow_mut().table).park(ticket, wanted, deadline, responder);
        if deadline < self.timer_due.get() {
            self.timer_moved.raise();
        }
    }

    /// See [`PollTable::widen`].
    pub(super) fn widen(&self, ticket: Ticket, more: impl Iterator<Item = PartitionId>) -> bool {
        self.polls.borrow_mut().table.widen(ticket, more)
    }

    /// Answers one poll at once.
    pub fn wake(&self, ticket: Ticket) {
        let table = &mut self.polls.borrow_mut().table;
        if let Some(id) = table.find(ticket) {
            table.answer(id);
        }
    }

    pub fn wake_through(&self, partition: PartitionId, last_offset: Offset) {
        self.wake_crowd(|table, due| {
            table.take_through(partition, last_offset, due);
            self.fire_watches(partition, table, due);
        });
    }

    /// A new start gives a plain poll nothing to read, but a session has to report it.
    pub(super) fn wake_trimmed(&self, applied: u64) {
        let next = || self.ready_sets.borrow_mut().take_trimmed(applied);
        while let Some(partition) = next() {
            self.wake_crowd(|table, due| self.fire_watches(partition, table, due));
        }
    }

    fn fire_watches(&self, partition: PartitionId, table: &PollTable, due: &mut Vec<PollId>) {
        (self.ready_sets.borrow_mut()).fire(partition, |ticket| due.extend(table.find(ticket)));
    }

    /// Parks a poll that only its ready set, its deadline or the term's end wakes.
    pub fn await_ready_set(&self, ticket: Ticket, deadline: Duration, responder: Responder<()>) {
        self.park(ticket, Wanted::Offsets(Vec::new()), deadline, responder);
    }

    pub(super) fn wake_all(&self) {
        self.ready_sets.take();
        (self.queue_watches.borrow_mut().values_mut()).for_each(|changed| *changed = true);
        self.wake_crowd(|table, due| table.take_expired(Duration::MAX, due));
    }

    fn wake_crowd(&self, gather: impl FnOnce(&mut PollTable, &mut Vec<PollId>)) {
        let polls = &mut *self.polls.borrow_mut();
        gather(&mut polls.table, &mut polls.due);
        let at_once = (polls.due.len().min(TURN_POLLS)).min(ROUND_POLLS - polls.answered_at_once);
        polls.answered_at_once += at_once;
        (polls.due.drain(..at_once)).for_each(|id| polls.table.answer(id));
        if polls.due.is_empty() {
            return;
        }
        let crowd = std::mem::take(&mut polls.due);
        polls.crowds.push_back(crowd.into_iter());
        if !std::mem::replace(&mut polls.has_task, true) {
            // It outlives a replica that is retired.
            let polls = self.polls.clone();
            self.host.spawn(Box::pin(async move {
                while polls.borrow_mut().answer_round() {
                    yield_now().await;
                }
            }));
        }
    }

    pub fn watch_queues(&self, group: QueueGroupId, ticket: Ticket) -> QueueWatch<'_> {
        let key = (group, ticket);
        self.queue_watches.borrow_mut().insert(key, false);
        QueueWatch { polls: self, key }
    }

    pub fn wake_queue_watches(&self, group: QueueGroupId) {
        let mut watches = self.queue_watches.borrow_mut();
        let from_group = watches.range_mut((group, Ticket::default())..);
        self.wake_watches(from_group.take_while(|(key, _)| key.0 == group));
    }

    pub fn wake_all_queue_watches(&self) {
        self.wake_watches(self.queue_watches.borrow_mut().iter_mut());
    }

    fn wake_watches<'a>(
        &self,
        watches: impl Iterator<Item = (&'a (QueueGroupId, Ticket), &'a mut bool)>,
    ) {
        self.wake_crowd(|table, due| {
            for (&(_, ticket), has_changed) in watches {
                if !std::mem::replace(has_changed, true) {
                    due.extend(table.find(ticket));
                }
            }
        });
    }

    /// One timer serves every poll. It is set again only for an earlier deadline, so a reader that
    /// is woken and waits again, over and over, seldom touches it.
    pub(super) async fn expire_on_time(&self) {
        loop {
            let now = self.host.now();
            self.wake_crowd(|table, due| table.take_expired(now, due));
            let next = self.polls.borrow().table.next_deadline();
            let due = next.unwrap_or(now + TIMER_IDLE);
            self.timer_due.set(due);
            or(self.timer_moved.take(), self.host.sleep(due - now)).await;
        }
    }
}
