//! Long polls, parked as data until records arrive.
//!
//! A waiter holds no reply bytes. It leaves exactly once: woken by data or by the deletion of a
//! partition, at its deadline, or cancelled by its connection. A connection has one waiter on a
//! lane at a time, so the connection limit bounds the queue.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_state::PartitionId;
use rustc_hash::FxHashMap;

use crate::mesh::Responder;

/// Names something that a shard has parked on a lane, so that it can take it back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ticket {
    pub shard: usize,
    pub number: u64,
}

struct Waiter {
    /// Each partition, with the offset whose arrival ends the wait.
    wanted: Vec<(PartitionId, u64)>,
    deadline: Duration,
    responder: Responder<()>,
}

#[derive(Default)]
pub(crate) struct Deferred {
    waiters: FxHashMap<Ticket, Waiter>,
    by_offset: BTreeSet<(PartitionId, u64, Ticket)>,
    by_deadline: BTreeSet<(Duration, Ticket)>,
}

impl Deferred {
    pub fn count(&self) -> usize {
        self.waiters.len()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    pub fn park(
        &mut self,
        ticket: Ticket,
        wanted: Vec<(PartitionId, u64)>,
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
    pub fn wake_through(&mut self, partition: PartitionId, last_offset: u64) {
        let first = (partition, 0, Ticket::default());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_leaves_once_by_data_or_deadline_and_leaves_nothing_behind() {
        let mut deferred = Deferred::default();
        let mut park = |number, wanted: &[(u64, u64)], seconds| {
            let (responder, answer) = Responder::local();
            let wanted = wanted.iter().map(|&(id, at)| (PartitionId(id), at));
            let (ticket, deadline) = (Ticket { shard: 0, number }, Duration::from_secs(seconds));
            deferred.park(ticket, wanted.collect(), deadline, responder);
            answer
        };
        let both = park(1, &[(1, 5), (2, 0)], 9);
        let later = park(2, &[(1, 6)], 3);

        deferred.wake_through(PartitionId(1), 5);
        assert!(both.is_ready() && !later.is_ready());
        deferred.expire(Duration::from_secs(2));
        assert!(!later.is_ready());
        deferred.expire(Duration::from_secs(3));
        assert!(later.is_ready());
        assert!(deferred.by_offset.is_empty() && deferred.next_deadline().is_none());
    }
}
