//! Long polls, parked as data until records arrive.
//!
//! A waiter holds no reply bytes. It leaves exactly once: woken by data or by the deletion of a
//! partition, at its deadline, or cancelled by its connection. A connection has one waiter on a
//! lane at a time, so the connection limit bounds the queue.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use futures_lite::future::or;
use millrace_model::{Offset, QueueGroupId};
use millrace_replication::{Answer, Responder};
use millrace_runtime::{Host, Signal};
use millrace_state::{NodeId, PartitionId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// Names something that a shard has parked on a lane, so that it can take it back.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Ticket {
    pub node: NodeId,
    pub shard: usize,
    pub number: u64,
}

struct Waiter {
    /// Each partition, with the offset whose arrival ends the wait.
    wanted: Vec<(PartitionId, Offset)>,
    deadline: Duration,
    responder: Responder<()>,
}

#[derive(Default)]
struct PollTable {
    waiters: FxHashMap<Ticket, Waiter>,
    by_offset: BTreeSet<(PartitionId, Offset, Ticket)>,
    by_deadline: BTreeSet<(Duration, Ticket)>,
}

impl PollTable {
    pub fn count(&self) -> usize {
        self.waiters.len()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    pub fn park(
        &mut self,
        ticket: Ticket,
        wanted: Vec<(PartitionId, Offset)>,
        deadline: Duration,
        responder: Responder<()>,
    ) {
        let keys = wanted.iter().map(|&(id, offset)| (id, offset, ticket));
        self.by_offset.extend(keys);
        self.by_deadline.insert((deadline, ticket));
        let waiter = Waiter {
            wanted,
            deadline,
            responder,
        };
        self.waiters.insert(ticket, waiter);
    }

    /// Answers one waiter, if it is still here.
    pub fn wake(&mut self, ticket: Ticket) {
        let Some(waiter) = self.waiters.remove(&ticket) else {
            return;
        };
        for (partition, offset) in waiter.wanted {
            self.by_offset.remove(&(partition, offset, ticket));
        }
        self.by_deadline.remove(&(waiter.deadline, ticket));
        waiter.responder.send(Ok(()));
    }

    /// Answers those that wait for `last_offset` of `partition`, or an earlier one.
    pub fn wake_through(&mut self, partition: PartitionId, last_offset: Offset) {
        let first = (partition, Offset::ZERO, Ticket::default());
        while let Some(&(id, offset, ticket)) = self.by_offset.range(first..).next()
            && id == partition
            && offset <= last_offset
        {
            self.wake(ticket);
        }
    }

    /// Answers those whose deadline is `now` or earlier.
    pub fn expire(&mut self, now: Duration) {
        while let Some(&(deadline, ticket)) = self.by_deadline.first()
            && deadline <= now
        {
            self.wake(ticket);
        }
    }
}

/// How long the timer sleeps when nothing is waiting.
const TIMER_IDLE: Duration = Duration::from_secs(60);

/// One lane's long polls, and the timer that ends them.
#[derive(Default)]
pub struct LongPolls {
    table: RefCell<PollTable>,
    /// The polls that also wait for a change to a queue group.
    queue_watches: RefCell<BTreeSet<(QueueGroupId, Ticket)>>,
    timer_due: Cell<Duration>,
    timer_moved: Signal,
}

impl LongPolls {
    pub fn count(&self) -> usize {
        self.table.borrow().count()
    }

    pub(super) fn park(
        &self,
        ticket: Ticket,
        wanted: Vec<(PartitionId, Offset)>,
        deadline: Duration,
        responder: Responder<()>,
    ) {
        self.table
            .borrow_mut()
            .park(ticket, wanted, deadline, responder);
        if deadline < self.timer_due.get() {
            self.timer_moved.raise();
        }
    }

    pub fn wake(&self, ticket: Ticket) {
        self.table.borrow_mut().wake(ticket);
    }

    pub fn wake_through(&self, partition: PartitionId, last_offset: Offset) {
        self.table.borrow_mut().wake_through(partition, last_offset);
    }

    pub(super) fn wake_all(&self) {
        self.table.borrow_mut().expire(Duration::MAX);
    }

    /// Until `answer` comes, a change to `group` also wakes the poll with this ticket.
    pub async fn watch_queues(&self, group: QueueGroupId, ticket: Ticket, answer: Answer<()>) {
        self.queue_watches.borrow_mut().insert((group, ticket));
        drop(answer.await);
        self.queue_watches.borrow_mut().remove(&(group, ticket));
    }

    pub fn wake_queue_watches(&self, group: QueueGroupId) {
        let watches = self.queue_watches.borrow();
        let from_group = watches.range((group, Ticket::default())..);
        from_group
            .take_while(|watch| watch.0 == group)
            .for_each(|watch| self.wake(watch.1));
    }

    pub fn wake_all_queue_watches(&self) {
        self.queue_watches
            .borrow()
            .iter()
            .for_each(|watch| self.wake(watch.1));
    }

    /// One timer serves every poll. It is set again only for an earlier deadline, so a reader that
    /// is woken and waits again, over and over, seldom touches it.
    pub(super) async fn expire_on_time(&self, host: &dyn Host) {
        loop {
            let now = host.now();
            self.table.borrow_mut().expire(now);
            let due = self
                .table
                .borrow()
                .next_deadline()
                .unwrap_or(now + TIMER_IDLE);
            self.timer_due.set(due);
            or(self.timer_moved.take(), host.sleep(due - now)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_leaves_once_by_data_or_deadline_and_leaves_nothing_behind() {
        let mut deferred = PollTable::default();
        let mut park = |number, wanted: &[(u64, u64)], seconds| {
            let (responder, answer) = Responder::local();
            let wanted = wanted.iter().map(|&(id, at)| (PartitionId(id), Offset(at)));
            let (ticket, deadline) = (
                Ticket {
                    node: NodeId(1),
                    shard: 0,
                    number,
                },
                Duration::from_secs(seconds),
            );
            deferred.park(ticket, wanted.collect(), deadline, responder);
            answer
        };
        let both = park(1, &[(1, 5), (2, 0)], 9);
        let later = park(2, &[(1, 6)], 3);

        deferred.wake_through(PartitionId(1), Offset(5));
        assert!(both.is_ready() && !later.is_ready());
        deferred.expire(Duration::from_secs(2));
        assert!(!later.is_ready());
        deferred.expire(Duration::from_secs(3));
        assert!(later.is_ready());
        assert!(deferred.by_offset.is_empty() && deferred.next_deadline().is_none());
    }
}
