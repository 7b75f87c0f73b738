//! Appending to an event-sourced partition.
//!
//! An event is checked against its stream's head and proposed in one step. If the head is not
//! cached the append parks, and so does every later one, which keeps their order. One task loads
//! the heads of a wave of parked appends together, and then runs them.

use std::rc::Rc;

use millrace_replication::replica::damaged;
use millrace_replication::{Responder, key_index};
use millrace_runtime::join_all;
use millrace_state::producers::Verdict;
use millrace_state::settings::Durability;
use millrace_state::streams::{Event, PlacedEvent, StreamError};
use millrace_state::{Error, PartitionId};

use super::EventStore;
use super::heads::{Head, Key};
use crate::lane::{Append, INDEXED_RECORDS_MAX, LaneListener, NewBatch, Written, count_records};
use crate::routing::AppendSink;

const WAVE_MAX: usize = 64;

/// The keys whose last rows decide whether `append` is taken.
fn keys_of(append: &Append) -> impl Iterator<Item = Key> {
    let events = append.batches.iter().filter_map(|batch| batch.event);
    let hashes = events.flat_map(|event| [Some(event.stream), event.identity.map(|own| own.id)]);
    hashes.flatten().map(|hash| (append.partition, hash))
}

/// Whether it may take far more memory than its bytes. A wave waits for room once, so it ends there.
fn is_heavy(append: &Append) -> bool {
    append.batches.iter().any(|batch| batch.holding.is_some())
        || count_records(&append.batches) > INDEXED_RECORDS_MAX / WAVE_MAX as u64
}

impl EventStore {
    fn write_event_sourced(&self, append: Append, responder: Responder<Written>) {
        let events = self;
        let is_cached = |key| events.heads.borrow().get(key).is_some();
        if events.parked.borrow().is_empty() && keys_of(&append).all(is_cached) {
            self.check_and_write(append, responder);
            events.heads.borrow_mut().shrink(self.lane.applied());
        } else if let Err(error) = self.lane.check_running() {
            responder.send(Err(error));
        } else {
            events.parked.borrow_mut().push_back((append, responder));
            events.has_parked.raise();
        }
    }

    pub async fn run_parked_appends(self: Rc<Self>) {
        loop {
            self.has_parked.take().await;
            while !self.parked.borrow().is_empty() {
                self.run_wave().await;
            }
        }
    }

    async fn run_wave(&self) {
        let (events, era) = (self, self.era.get());
        let count = {
            let parked = events.parked.borrow();
            let heavy = parked
                .iter()
                .take(WAVE_MAX)
                .position(|(append, _)| is_heavy(append));
            heavy.map_or(parked.len().min(WAVE_MAX), |at| at + 1)
        };
        let mut cold: Vec<Key> = (events.parked.borrow().iter().take(count))
            .flat_map(|(append, _)| keys_of(append))
            .filter(|key| events.heads.borrow().get(*key).is_none())
            .collect();
        cold.sort_unstable();
        cold.dedup();
        events.head_loads.add(cold.len() as u64);
        let load = |(partition, hash): &Key| self.lane.log().last_key_row(partition.0, *hash);
        let loaded = join_all(cold.iter().map(load)).await;
        self.lane.await_room().await;
        if events.era.get() != era {
            return;
        }
        let mut failures = Vec::new();
        for (key, row) in cold.into_iter().zip(loaded) {
            match row {
                Ok(row) => {
                    (events.heads.borrow_mut()).fill(key, row.map(Head::from).unwrap_or_default())
                }
                Err(error) => failures.push((key, damaged(error))),
            }
        }
        let wave: Vec<_> = events.parked.borrow_mut().drain(..count).collect();
        for (append, responder) in wave {
            let is_needed =
                |(failed, _): &&(Key, Error)| keys_of(&append).any(|key| key == *failed);
            match failures.iter().find(is_needed) {
                Some((_, error)) => responder.send(Err(error.clone())),
                None => self.check_and_write(append, responder),
            }
        }
        events.heads.borrow_mut().shrink(self.lane.applied());
    }

    /// Every key of `append` is cached.
    fn check_and_write(&self, mut append: Append, responder: Responder<Written>) {
        if let Err(error) = self.lane.check_running() {
            return responder.send(Err(error));
        }
        let partition = append.partition;
        let first = append.batches.first().filter(|_| append.batches.len() == 1);
        let verdict = match first.and_then(|batch| Some((batch, batch.event?))) {
            Some((batch, event)) => self.judge_event(partition, batch, event),
            None => Ok(None),
        };
        match verdict.transpose() {
            None => {
                let (before, has_event) = (
                    self.lane.replica.proposed_index(),
                    keys_of(&append).count() > 0,
                );
                append.is_event_sourced = false;
                self.appender.write(append, responder);
                let is_appended = has_event && self.lane.replica.proposed_index() > before;
                self.appended.add(is_appended.into());
            }
            Some(result) => {
                let is_conflict = matches!(result, Err(Error::Stream(_)));
                self.conflicts.add(is_conflict.into());
                self.lane
                    .reply_when(Durability::Replicated, responder, result);
            }
        }
    }

    /// Gives the first result if the event is a retry, and nothing if it is to be appended.
    fn judge_event(
        &self,
        partition: PartitionId,
        batch: &NewBatch,
        event: Event,
    ) -> Result<Option<Written>, Error> {
        let (proposed, heads) = (self.lane.proposed_state(), self.heads.borrow());
        let start_offset = proposed.partitions().get(partition)?.extent.start;
        let repeat = |last_offset| {
            Ok(Some(Written {
                last_offset,
                start_offset,
                times: None,
            }))
        };
        let head = |hash| heads.get((partition, hash)).expect("it was loaded");
        let (current, expected) = (head(event.stream).version, event.version);
        let reused = || Err(StreamError::IdentityConflict { current, expected }.into());
        if let Some(identity) = event.identity {
            let first = head(identity.id);
            if (first.version, first.content) == (expected, identity.content) {
                return repeat(first.offset);
            } else if first.version > 0 {
                return reused();
            }
        }
        let verdict = proposed.check_append(partition, &batch.producer.map(|name| name), 1)?;
        let transaction = batch.producer.transaction();
        let reservation = proposed.streams().reservation(partition, event.stream);
        let own = reservation.filter(|held| Some(held.producer) == transaction);
        // The ids of a transaction's events reach the index only when it commits.
        if let Some(identity) = own.and(event.identity)
            && let Some(first) = proposed.streams().reserved_with(partition, identity.id)
        {
            return match first.event == event {
                true => repeat(first.offset),
                false => reused(),
            };
        }
        if let Verdict::Duplicate { last_offset } = verdict {
            let is_repeat = own.is_some_and(|own| expected <= own.version);
            return if is_repeat {
                repeat(last_offset)
            } else {
                reused()
            };
        }
        if let Some(other) = reservation.filter(|_| own.is_none()) {
            let open = proposed.participants().get(other.producer);
            let transactional_id = open.map(|open| open.id.to_string()).unwrap_or_default();
            return Err(StreamError::Reserved { transactional_id }.into());
        }
        if transaction.is_some() {
            proposed.streams().check_room()?;
        }
        let current = own.map_or(current, |own| own.version);
        match current.checked_add(1) == Some(expected) {
            true => Ok(None),
            false => Err(StreamError::VersionConflict { current, expected }.into()),
        }
    }
}

impl LaneListener for EventStore {
    /// Keeps the cache level with an entry that has just been proposed.
    fn events_proposed(&self, events: &[PlacedEvent]) {
        for row in events.iter().copied().flat_map(key_index::event_rows) {
            let (key, mut heads) = ((PartitionId(row.stream), row.key), self.heads.borrow_mut());
            heads.set(key, row.into(), self.lane.replica.proposed_index());
        }
    }

    /// Drops the cache, which was ahead of what may ever be committed, and what waited on it.
    fn term_changed(&self) {
        let events = self;
        events.era.set(events.era.get() + 1);
        events.heads.borrow_mut().clear();
        for (_, responder) in events.parked.take() {
            responder.send(Err(Error::not_leader(self.lane.id)));
        }
    }
}

impl AppendSink for EventStore {
    fn write(&self, append: Append, responder: Responder<Written>) {
        match append.is_event_sourced {
            true => self.write_event_sourced(append, responder),
            false => self.appender.write(append, responder),
        }
    }
}
