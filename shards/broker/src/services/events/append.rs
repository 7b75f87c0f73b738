//! Appending to an event-sourced partition.
//!
//! An event is checked against its stream's head and proposed in one step. If the head is not
//! cached the append parks, and so does every later one, which keeps their order. One task loads
//! the heads for several parked appends together, and then runs them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use millrace_model::ProducerId;
use millrace_replication::{Responder, key_index};
use millrace_runtime::{Counter, Signal, Task, join_all, pace};
use millrace_state::footprint::Kind;
use millrace_state::producers::Verdict;
use millrace_state::reserve::{Addition, Room};
use millrace_state::settings::Durability;
use millrace_state::streams::{
    Event, PlacedEvent, RESERVED_EVENT_BYTES, RESERVED_EVENTS_MAX, StreamError,
};
use millrace_state::{Error, PartitionId};

use super::heads::{Head, HeadKey, Heads};
use crate::lane::{
    Append, FairShare, Feature, INDEXED_RECORDS_MAX, Lane, LaneListener, NewBatch, Written,
    count_records,
};
use crate::routing::AppendSink;
use crate::services::records::Appender;

/// The parked appends whose heads are loaded together, in one round.
const ROUND_APPENDS_MAX: usize = 64;

/// The keys whose last rows decide whether `append` is taken.
fn head_keys(append: &Append) -> impl Iterator<Item = HeadKey> {
    let events = append.batches.iter().filter_map(|batch| batch.event);
    let hashes = events.flat_map(|event| [Some(event.stream), event.identity.map(|own| own.id)]);
    hashes.flatten().map(|hash| (append.partition, hash))
}

/// Whether it may take far more memory than its bytes. A round waits for room only once, so it ends
/// with such an append.
fn is_heavy(append: &Append) -> bool {
    Appender::may_be_long(append)
        || count_records(&append.batches) > INDEXED_RECORDS_MAX / ROUND_APPENDS_MAX as u64
}

/// Takes all of a lane's appends, and checks those of event-sourced topics before it passes them on.
pub struct EventAppender {
    lane: Rc<Lane>,
    /// By the producers and numbers of transactions.
    shares: FairShare<(ProducerId, u64)>,
    appender: Appender,
    pub(super) heads: RefCell<Heads>,
    /// Appends that wait for a head to be loaded, or behind one that does. Admission counts them.
    parked: RefCell<VecDeque<(Append, Responder<Written>)>>,
    has_parked: Signal,
    /// One that was parked is being written in steps, so later ones park.
    is_writing: Cell<bool>,
    /// Rises whenever the cache is emptied, which voids the loads under way.
    cache_generation: Cell<u64>,
    pub(super) appended: Counter,
    pub(super) conflicts: Counter,
    pub(super) head_loads: Counter,
}

impl Feature for EventAppender {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl EventAppender {
    pub(super) fn attach(lane: &Rc<Lane>, appender: Appender) -> Rc<Self> {
        let events = Rc::new(Self {
            lane: lane.clone(),
            appender,
            heads: RefCell::new(Heads::new(lane.log().memory_bytes() / 32)),
            parked: RefCell::default(),
            shares: FairShare::new("events in open transactions"),
            has_parked: Signal::default(),
            is_writing: Cell::new(false),
            cache_generation: Cell::new(0),
            appended: Counter::default(),
            conflicts: Counter::default(),
            head_loads: Counter::default(),
        });
        lane.listen(&events);
        lane.spawn(events.clone().run_parked_appends());
        events
    }

    fn write_event_sourced(
        &self,
        append: Append,
        responder: Responder<Written>,
    ) -> Option<Task<()>> {
        let is_cached = |key| self.heads.borrow().get(key).is_some();
        if self.parked.borrow().is_empty()
            && !self.is_writing.get()
            && head_keys(&append).all(is_cached)
        {
            let rest = self.check_and_write(append, responder);
            self.heads.borrow_mut().shrink(self.lane.applied());
            return rest;
        } else if let Err(error) = self.lane.check_running() {
            responder.send(Err(error));
        } else {
            self.parked.borrow_mut().push_back((append, responder));
            self.has_parked.raise();
        }
        None
    }

    async fn run_parked_appends(self: Rc<Self>) {
        loop {
            self.has_parked.take().await;
            while !self.parked.borrow().is_empty() {
                self.run_round().await;
            }
        }
    }

    async fn run_round(&self) {
        let generation = self.cache_generation.get();
        let count = {
            let parked = self.parked.borrow();
            let heavy = parked
                .iter()
                .take(ROUND_APPENDS_MAX)
                .position(|(append, _)| is_heavy(append));
            heavy.map_or(parked.len().min(ROUND_APPENDS_MAX), |at| at + 1)
        };
        let mut uncached: Vec<HeadKey> = (self.parked.borrow().iter().take(count))
            .flat_map(|(append, _)| head_keys(append))
            .filter(|key| self.heads.borrow().get(*key).is_none())
            .collect();
        uncached.sort_unstable();
        uncached.dedup();
        self.head_loads.add(uncached.len() as u64);
        let load = |(partition, hash): &HeadKey| self.lane.log().last_key_row(partition.0, *hash);
        let loaded = join_all(uncached.iter().map(load)).await;
        self.lane.await_room().await;
        if self.cache_generation.get() != generation {
            return;
        }
        let mut failures = Vec::new();
        for (key, row) in uncached.into_iter().zip(loaded) {
            match row {
                Ok(row) => {
                    (self.heads.borrow_mut()).fill(key, row.map(Head::from).unwrap_or_default())
                }
                Err(error) => failures.push((key, Error::damaged(error))),
            }
        }
        let round: Vec<_> = self.parked.borrow_mut().drain(..count).collect();
        let mut rest = None;
        for (append, responder) in round {
            let is_needed =
                |(failed, _): &&(HeadKey, Error)| head_keys(&append).any(|key| key == *failed);
            match failures.iter().find(is_needed) {
                Some((_, error)) => responder.send(Err(error.clone())),
                None => rest = self.check_and_write(append, responder),
            }
        }
        self.heads.borrow_mut().shrink(self.lane.applied());
        // Only the last of a round can be long.
        if let Some(rest) = rest {
            self.is_writing.set(true);
            rest.await;
            self.is_writing.set(false);
        }
        pace().await;
    }

    /// Every key of `append` is cached.
    fn check_and_write(
        &self,
        mut append: Append,
        responder: Responder<Written>,
    ) -> Option<Task<()>> {
        if let Err(error) = self.lane.check_running() {
            responder.send(Err(error));
            return None;
        }
        let partition = append.partition;
        let first = append.batches.first().filter(|_| append.batches.len() == 1);
        let verdict = match first.and_then(|batch| Some((batch, batch.event?))) {
            Some((batch, event)) => {
                self.check_event(partition, batch, event, append.caller.name.as_deref())
            }
            None => Ok(None),
        };
        match verdict.transpose() {
            None => {
                let (before, has_event) = (
                    self.lane.replica.proposed_index(),
                    head_keys(&append).count() > 0,
                );
                append.is_event_sourced = false;
                let rest = self.appender.write(append, responder);
                let is_appended = has_event && self.lane.replica.proposed_index() > before;
                self.appended.add(is_appended.into());
                rest
            }
            Some(result) => {
                let is_conflict = matches!(result, Err(Error::Stream(_)));
                self.conflicts.add(is_conflict.into());
                self.lane
                    .reply_when(Durability::Replicated, responder, result);
                None
            }
        }
    }

    /// Gives the first result if the event is a retry, and nothing if it is to be appended.
    fn check_event(
        &self,
        partition: PartitionId,
        batch: &NewBatch,
        event: Event,
        user: Option<&str>,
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
        let own = reservation.filter(|it| Some(it.producer) == transaction);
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
            proposed.streams().check_capacity()?;
            self.lane
                .check_room(Kind::Transactions, RESERVED_EVENT_BYTES)?;
        }
        let current = own.map_or(current, |own| own.version);
        match current.checked_add(1) == Some(expected) {
            true => transaction
                .map_or(Ok(()), |producer| self.admit(user, producer))
                .map(|()| None),
            false => Err(StreamError::VersionConflict { current, expected }.into()),
        }
    }

    /// Refuses a transaction's event that would leave other users too little room for theirs.
    fn admit(&self, user: Option<&str>, producer: ProducerId) -> Result<(), Error> {
        let (lane, proposed) = (&self.lane, self.lane.proposed_state());
        let number = |producer| Some(proposed.participants().get(producer)?.number);
        let table = Room::of(proposed.streams().reserved_count(), RESERVED_EVENTS_MAX);
        let addition = Addition {
            key: (producer, number(producer).unwrap_or_default()),
            units: 1,
            room: lane.tighter_room(table, Kind::Transactions, RESERVED_EVENT_BYTES),
        };
        let is_open = |key: &(ProducerId, u64)| number(key.0) == Some(key.1);
        (self.shares.admit(&lane.context, user, addition, is_open))
            .inspect_err(|error| lane.context.limits.note_error(error))
    }
}

impl LaneListener for EventAppender {
    /// Keeps the cache level with an entry that has just been proposed.
    fn events_proposed(&self, events: &[PlacedEvent]) {
        for row in events.iter().copied().flat_map(key_index::event_rows) {
            let (key, mut heads) = ((PartitionId(row.stream), row.key), self.heads.borrow_mut());
            heads.set(key, row.into(), self.lane.replica.proposed_index());
        }
    }

    /// Drops the cache, which was ahead of what may ever be committed, and what waited on it.
    fn term_changed(&self) {
        self.cache_generation.update(|generation| generation + 1);
        self.heads.borrow_mut().clear();
        for (_, responder) in self.parked.take() {
            responder.send(Err(Error::not_leader(self.lane.id)));
        }
    }
}

impl AppendSink for EventAppender {
    fn write(&self, append: Append, responder: Responder<Written>) -> Option<Task<()>> {
        match append.is_event_sourced {
            true => self.write_event_sourced(append, responder),
            false => self.appender.write(append, responder),
        }
    }
}
