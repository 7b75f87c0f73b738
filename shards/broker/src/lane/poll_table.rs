//! A lane's parked polls, and the indexes that say which of them a record or the time concerns.
//!
//! A poll of a few partitions is indexed by partition and offset. A wider one takes a bit for each
//! partition, and any new record there concerns it.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_state::{NodeId, PartitionId};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// What a wide poll takes on its lane for each [`block_of`] its partitions.
pub const BLOCK_BYTES: usize = 40;

/// Names something that a shard has parked on a lane, so that it can take it back.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Ticket {
    pub node: NodeId,
    pub shard: usize,
    pub number: u64,
}

/// Numbers a lane's polls in their order of arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PollId(u64);

pub(super) enum Wanted {
    /// Each partition, with the offset whose arrival ends the wait.
    Offsets(Vec<(PartitionId, Offset)>),
    /// The blocks in which it has bits. [`PollTable::widen`] adds them.
    Blocks(Vec<u64>),
}

struct Waiter {
    ticket: Ticket,
    wanted: Wanted,
    deadline: Duration,
    responder: Responder<()>,
}

/// The wide polls of 64 consecutive partition ids.
#[derive(Default)]
struct Block {
    /// Has at least the bits of `polls`, so that a record for no poll costs no search.
    bits: u64,
    /// In the order of their ids.
    polls: VecDeque<(PollId, u64)>,
}

pub fn block_of(partition: PartitionId) -> u64 {
    partition.0 / 64
}

fn bit_of(partition: PartitionId) -> u64 {
    1 << (partition.0 % 64)
}

#[derive(Default)]
pub(super) struct PollTable {
    last: PollId,
    waiters: FxHashMap<PollId, Waiter>,
    by_ticket: FxHashMap<Ticket, PollId>,
    by_offset: BTreeSet<(PartitionId, Offset, PollId)>,
    by_block: FxHashMap<u64, Block>,
    by_deadline: BTreeSet<(Duration, PollId)>,
}

impl PollTable {
    pub fn count(&self) -> usize {
        self.waiters.len()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.by_deadline.first().map(|(deadline, _)| *deadline)
    }

    pub fn find(&self, ticket: Ticket) -> Option<PollId> {
        self.by_ticket.get(&ticket).copied()
    }

    pub fn park(
        &mut self,
        ticket: Ticket,
        wanted: Wanted,
        deadline: Duration,
        responder: Responder<()>,
    ) {
        self.last.0 += 1;
        let id = self.last;
        if let Wanted::Offsets(offsets) = &wanted {
            let keys = offsets.iter().map(|&(partition, at)| (partition, at, id));
            self.by_offset.extend(keys);
        }
        self.by_deadline.insert((deadline, id));
        self.by_ticket.insert(ticket, id);
        let waiter = Waiter {
            ticket,
            wanted,
            deadline,
            responder,
        };
        self.waiters.insert(id, waiter);
    }

    /// Adds partitions to a wide poll. Says whether it is still here.
    pub fn widen(&mut self, ticket: Ticket, partitions: impl Iterator<Item = PartitionId>) -> bool {
        let Some(id) = self.find(ticket) else {
            return false;
        };
        let Some(Wanted::Blocks(own)) = self.waiters.get_mut(&id).map(|it| &mut it.wanted) else {
            return false;
        };
        for partition in partitions {
            let block = self.by_block.entry(block_of(partition)).or_default();
            block.bits |= bit_of(partition);
            match block.polls.binary_search_by_key(&id, |poll| poll.0) {
                Ok(at) => block.polls[at].1 |= bit_of(partition),
                Err(at) => {
                    block.polls.insert(at, (id, bit_of(partition)));
                    own.push(block_of(partition));
                }
            }
        }
        true
    }

    /// Answers one poll, if it is still here.
    pub fn answer(&mut self, id: PollId) {
        let Some(waiter) = self.waiters.remove(&id) else {
            return;
        };
        match waiter.wanted {
            Wanted::Offsets(offsets) => {
                for (partition, offset) in offsets {
                    self.by_offset.remove(&(partition, offset, id));
                }
            }
            Wanted::Blocks(blocks) => blocks.into_iter().for_each(|it| self.leave_block(it, id)),
        }
        self.by_deadline.remove(&(waiter.deadline, id));
        self.by_ticket.remove(&waiter.ticket);
        waiter.responder.send(Ok(()));
    }

    fn leave_block(&mut self, block: u64, id: PollId) {
        let polls = &mut self.by_block.get_mut(&block).expect("it is there").polls;
        let at = polls.binary_search_by_key(&id, |poll| poll.0);
        polls.remove(at.expect("a poll is in each of its blocks"));
        if polls.is_empty() {
            self.by_block.remove(&block);
        } else if polls.capacity() > 4 * polls.len() {
            polls.shrink_to(2 * polls.len());
        }
    }

    /// Adds to `due` those that wait for `last_offset` of `partition`, or an earlier one. The next
    /// record there does not find them again.
    pub fn take_through(
        &mut self,
        partition: PartitionId,
        last_offset: Offset,
        due: &mut Vec<PollId>,
    ) {
        if self.waiters.is_empty() {
            return;
        }
        let keys = (partition, Offset::ZERO, PollId(0))..=(partition, last_offset, self.last);
        due.extend(self.by_offset.extract_if(keys, |_| true).map(|key| key.2));
        let bit = bit_of(partition);
        if let Some(block) = self.by_block.get_mut(&block_of(partition))
            && block.bits & bit != 0
        {
            block.bits = 0;
            for (id, bits) in &mut block.polls {
                if *bits & bit != 0 {
                    *bits = 0;
                    due.push(*id);
                }
                block.bits |= *bits;
            }
        }
    }

    /// Adds to `due` those whose deadline is `now` or earlier, once.
    pub fn take_expired(&mut self, now: Duration, due: &mut Vec<PollId>) {
        let expired = self.by_deadline.extract_if(..=(now, self.last), |_| true);
        due.extend(expired.map(|(_, id)| id));
    }

    /// Gives back the memory of a crowd that has left.
    pub fn shrink(&mut self) {
        if self.waiters.capacity() > 8 * self.waiters.len().max(128) {
            self.waiters.shrink_to_fit();
            self.by_ticket.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket(number: u64) -> Ticket {
        Ticket {
            number,
            ..Ticket::default()
        }
    }

    fn answer(table: &mut PollTable, take: impl FnOnce(&mut PollTable, &mut Vec<PollId>)) {
        let mut due = Vec::new();
        take(table, &mut due);
        due.into_iter().for_each(|id| table.answer(id));
    }

    #[test]
    fn a_waiter_leaves_once_by_data_or_deadline_and_leaves_nothing_behind() {
        let mut table = PollTable::default();
        let mut park = |number, wanted: &[(u64, u64)], seconds| {
            let (responder, answer) = Responder::local();
            let wanted = wanted.iter().map(|&(id, at)| (PartitionId(id), Offset(at)));
            let (wanted, deadline) = (
                Wanted::Offsets(wanted.collect()),
                Duration::from_secs(seconds),
            );
            table.park(ticket(number), wanted, deadline, responder);
            answer
        };
        let both = park(1, &[(1, 5), (2, 0)], 9);
        let later = park(2, &[(1, 6)], 3);

        answer(&mut table, |it, due| {
            it.take_through(PartitionId(1), Offset(5), due)
        });
        assert!(both.is_ready() && !later.is_ready());
        answer(&mut table, |it, due| {
            it.take_expired(Duration::from_secs(2), due)
        });
        assert!(!later.is_ready());
        answer(&mut table, |it, due| {
            it.take_expired(Duration::from_secs(3), due)
        });
        assert!(later.is_ready());
        assert!(table.by_offset.is_empty() && table.next_deadline().is_none());
    }

    #[test]
    fn a_wide_poll_takes_a_bit_for_a_partition_and_only_its_own_concern_it() {
        let mut table = PollTable::default();
        let [even, odd] = [0, 1].map(|first| {
            let (responder, answer) = Responder::local();
            let none = Wanted::Blocks(Vec::new());
            table.park(ticket(first), none, Duration::MAX, responder);
            assert!(table.widen(ticket(first), (first..6400).step_by(2).map(PartitionId)));
            answer
        });
        assert_eq!(table.by_block.len(), 100);
        for (partition, expected) in [(6400, [false; 2]), (71, [false, true]), (70, [true; 2])] {
            let partition = PartitionId(partition);
            answer(&mut table, |it, due| {
                it.take_through(partition, Offset(0), due)
            });
            assert_eq!([even.is_ready(), odd.is_ready()], expected);
        }
        assert!(table.by_block.is_empty() && table.by_ticket.is_empty());
    }
}
