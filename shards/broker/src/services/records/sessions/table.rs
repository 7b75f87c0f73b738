//! A session's partitions: where each is to be read from, and what its client has been told of it.
//! It is plain data, so that it can move to another shard with its connection.
//!
//! A row that the client wants is either queued, to be looked at by the next fetch, or watched by
//! its lane. One that it has given up stays, since consumers soon ask for the same ones again.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_model::Offset;
use millrace_runtime::{pace, pace_nth};
use millrace_state::{LaneId, Placement};
use rustc_hash::FxHashMap;

use super::watch::Bounds;
use crate::lane::{Isolation, Watched};
use crate::routing::EpochMismatch;

/// A session with no rows, and the request that waits with it.
const SESSION_BYTES: usize = 4 << 10;
/// A row, its places in the index and the lists, and its watch on a lane.
const ROW_BYTES: usize = 256;
/// A topic's places in the index and the list, and its handle or error during a read.
const TOPIC_BYTES: usize = 512;
/// How many rows are passed between two looks at the clock, where each takes a few nanoseconds.
const STEP_ROWS: usize = 1024;

/// A topic as the client names it. It need not exist.
#[derive(Clone, Debug)]
pub enum TopicName {
    Text(Arc<str>),
    Uuid(u128),
}

/// Where to read one partition of a session from, and how much.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionFrom {
    pub offset: Offset,
    pub bytes_max: u32,
    /// The leader epoch that the client believes in, or -1.
    pub leader_epoch: i32,
}

/// What the running fetch has found for a row.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// It has nothing to read.
    Idle,
    /// The number of its page.
    Read(u32),
    /// Its topic or its partition is missing, or is not the caller's to read.
    Refused,
    WrongEpoch(EpochMismatch),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Neither of the others, which only a row that is not wanted may be.
    Off,
    Queued,
    Watched,
}

pub struct Row {
    pub topic: u32,
    pub number: i32,
    pub from: SessionFrom,
    /// Where it was last found.
    pub place: Option<Placement>,
    pub bounds: Bounds,
    pub outcome: Outcome,
    /// It is wanted if this is the table's `listing`.
    listing: u64,
    state: State,
    /// Whether `place` and `bounds` are from a read whose checks still hold.
    is_checked: bool,
    is_unreported: bool,
}

#[derive(Default)]
pub struct Table {
    /// 0 if the client does not know of the session.
    pub id: u32,
    /// Of the next request.
    pub epoch: u32,
    pub owner: Option<Arc<str>>,
    pub has_uuids: bool,
    /// The catalog's access version and the isolation under which the rows were checked.
    checked_under: Option<(u64, Isolation)>,
    topics: Vec<TopicName>,
    by_text: BTreeMap<Arc<str>, u32>,
    by_uuid: BTreeMap<u128, u32>,
    topic_bytes: usize,
    /// The length of the longest topic name.
    pub name_bytes_max: usize,
    rows: Vec<Row>,
    by_number: BTreeMap<(u32, i32), u32>,
    /// The row that was last looked up.
    last: usize,
    wanted: usize,
    /// Counts the requests that named every partition.
    listing: u64,
    /// If the running request is one of those, its rows in its order.
    listed: Option<Vec<u32>>,
    /// Those that have waited longest come first.
    queue: Vec<u32>,
    unreported: Vec<u32>,
    /// The bytes that watched rows have gained for reading.
    pub grown_bytes: u64,
}

impl Table {
    #[inline]
    pub fn bytes(&self) -> usize {
        SESSION_BYTES + ROW_BYTES * self.rows.len() + self.topic_bytes
    }

    /// How many partitions the client wants.
    pub fn wanted(&self) -> usize {
        self.wanted
    }

    /// Whether most of its rows or topics are not wanted.
    pub fn is_sparse(&self) -> bool {
        self.rows.len().max(self.topics.len()) > 4 * self.wanted + STEP_ROWS
    }

    #[inline]
    pub fn row(&self, row: u32) -> &Row {
        &self.rows[row as usize]
    }

    /// With one topic it touches no row, which a long listing would have to fetch from memory.
    #[inline]
    pub fn have_same_topic(&self, one: u32, other: u32) -> bool {
        self.topics.len() == 1 || self.row(one).topic == self.row(other).topic
    }

    pub fn topic_name(&self, topic: u32) -> &TopicName {
        &self.topics[topic as usize]
    }

    /// Begins a request, whose reply reports only what changes from now on.
    pub async fn begin(&mut self) {
        for some in self.unreported.chunks(STEP_ROWS) {
            (some.iter()).for_each(|&row| self.rows[row as usize].is_unreported = false);
            if some.len() == STEP_ROWS {
                pace().await;
            }
        }
        self.unreported.clear();
        self.listed = None;
    }

    /// Begins a request that names every partition, in the order in which to serve them.
    pub async fn begin_listing(&mut self) {
        self.begin().await;
        for (at, row) in self.queue.drain(..).enumerate() {
            self.rows[row as usize].state = State::Off;
            pace_nth(at).await;
        }
        self.listed = Some(Vec::with_capacity(self.wanted));
        (self.listing, self.wanted) = (self.listing + 1, 0);
    }

    pub fn topic_with_text(&mut self, text: &str) -> u32 {
        if let Some(topic) = self.by_text.get(text) {
            return *topic;
        }
        let (text, topic) = (Arc::<str>::from(text), self.topics.len() as u32);
        self.topic_bytes += TOPIC_BYTES + 2 * text.len();
        self.name_bytes_max = self.name_bytes_max.max(text.len());
        self.topics.push(TopicName::Text(text.clone()));
        self.by_text.insert(text, topic);
        topic
    }

    pub fn topic_with_uuid(&mut self, uuid: u128) -> u32 {
        *self.by_uuid.entry(uuid).or_insert_with(|| {
            self.topic_bytes += TOPIC_BYTES;
            self.topics.push(TopicName::Uuid(uuid));
            self.topics.len() as u32 - 1
        })
    }

    /// A client that lists its partitions again mostly keeps their order, and only rotates them.
    #[inline]
    fn find(&mut self, topic: u32, number: i32) -> Option<usize> {
        let next = self.rows.get(self.last + 1);
        self.last = match next.is_some_and(|row| (row.topic, row.number) == (topic, number)) {
            true => self.last + 1,
            false => *self.by_number.get(&(topic, number))? as usize,
        };
        Some(self.last)
    }

    #[cold]
    fn insert(&mut self, topic: u32, number: i32, from: SessionFrom) -> usize {
        let at = self.rows.len();
        if at == self.rows.capacity() {
            self.rows.reserve_exact(at / 4 + 4);
        }
        self.rows.push(Row {
            topic,
            number,
            from,
            place: None,
            bounds: Bounds::UNKNOWN,
            outcome: Outcome::Idle,
            listing: 0,
            state: State::Off,
            is_checked: false,
            is_unreported: false,
        });
        self.by_number.insert((topic, number), at as u32);
        at
    }

    /// Adds or changes a partition. False if a listing names it twice.
    #[inline]
    pub fn put(&mut self, topic: u32, number: i32, from: SessionFrom) -> bool {
        let at = (self.find(topic, number)).unwrap_or_else(|| self.insert(topic, number, from));
        let row = &mut self.rows[at];
        let was_wanted = std::mem::replace(&mut row.listing, self.listing) == self.listing;
        self.wanted += usize::from(!was_wanted);
        if row.from != from || row.state == State::Off {
            row.is_checked &= row.from.leader_epoch == from.leader_epoch;
            row.from = from;
            self.enqueue(at as u32);
        }
        match &mut self.listed {
            Some(_) if was_wanted => return false,
            Some(listed) => listed.push(at as u32),
            None if was_wanted => {}
            None => self.report(at as u32),
        }
        true
    }

    pub fn forget(&mut self, topic: u32, number: i32) {
        if let Some(at) = self.find(topic, number) {
            let listing = std::mem::take(&mut self.rows[at].listing);
            self.wanted -= usize::from(listing == self.listing);
        }
    }

    fn enqueue(&mut self, row: u32) {
        if std::mem::replace(&mut self.rows[row as usize].state, State::Queued) != State::Queued {
            self.queue.push(row);
        }
    }

    /// Has the running request's reply name this row.
    pub fn report(&mut self, row: u32) {
        if !std::mem::replace(&mut self.rows[row as usize].is_unreported, true) {
            self.unreported.push(row);
        }
    }

    /// Has every row checked and read anew, if the rights or the isolation may have changed.
    pub async fn check_under(&mut self, access_version: u64, isolation: Isolation) {
        let now = Some((access_version, isolation));
        if std::mem::replace(&mut self.checked_under, now) != now {
            self.distrust(None).await;
        }
    }

    /// For a table whose watches are gone.
    pub(super) fn forget_checks(&mut self) {
        self.checked_under = None;
    }

    /// Has the rows of one lane, or of all, checked and read anew.
    pub(super) async fn distrust(&mut self, lane: Option<LaneId>) {
        for at in 0..self.rows.len() {
            let row = &mut self.rows[at];
            if lane.is_none() || row.place.map(|place| place.lane) == lane {
                row.is_checked = false;
                self.enqueue(at as u32);
            }
            pace_nth(at).await;
        }
    }

    /// Takes a lane's word that a partition has changed, or with no `bounds` that it is gone.
    pub(super) fn note_ready(
        &mut self,
        (partition, at): Watched,
        bounds: Option<Bounds>,
        isolation: Isolation,
    ) {
        let row = &mut self.rows[at as usize];
        // The watch may be older than the row's state. A queued row is looked at in any case.
        if row.state != State::Watched || row.place.is_none_or(|place| place.id != partition) {
            return;
        }
        match bounds {
            Some(new) => {
                let (old, was_readable) = (row.bounds, row.bounds.readable_end(isolation));
                let grown = match new.readable_end(isolation) == was_readable {
                    true => 0,
                    // What an open transaction held back was never counted.
                    false if was_readable < old.end => u64::MAX,
                    false => new.end_bytes.saturating_sub(old.end_bytes),
                };
                if row.listing == self.listing {
                    self.grown_bytes = self.grown_bytes.saturating_add(grown);
                }
                self.note_bounds(at, new);
            }
            None => row.is_checked = false,
        }
        self.enqueue(at);
    }

    fn note_bounds(&mut self, row: u32, bounds: Bounds) {
        if std::mem::replace(&mut self.rows[row as usize].bounds, bounds) != bounds {
            self.report(row);
        }
    }

    /// Leaves in the queue the rows that must be read, and gives the others to `watch`. If it
    /// `holds_back`, so that more records may gather, rows that have some are watched too.
    pub(super) async fn sort(
        &mut self,
        isolation: Isolation,
        holds_back: bool,
        mut watch: impl FnMut(Placement, u32, Bounds),
    ) {
        let mut kept = 0;
        for at in 0..self.queue.len() {
            let row = &mut self.rows[self.queue[at] as usize];
            let first_idle = match holds_back {
                true => row.bounds.start,
                false => row.bounds.readable_end(isolation),
            };
            let is_idle =
                row.is_checked && (first_idle..=row.bounds.end).contains(&row.from.offset);
            row.outcome = Outcome::Idle;
            if row.listing != self.listing {
                row.state = State::Off;
            } else if let Some(place) = row.place.filter(|_| is_idle) {
                row.state = State::Watched;
                watch(place, self.queue[at], row.bounds);
            } else {
                self.queue[kept] = self.queue[at];
                kept += 1;
            }
            pace_nth(at).await;
        }
        self.queue.truncate(kept);
    }

    /// Queues the rows that were held back.
    pub async fn release(&mut self) {
        for at in 0..self.unreported.len() {
            self.enqueue(self.unreported[at]);
            pace_nth(at).await;
        }
    }

    /// After a sort, the rows to read.
    pub fn queue(&self) -> &[u32] {
        &self.queue
    }

    /// Puts a listing's queue in the listing's order, by which its client shares replies fairly.
    pub async fn order_queue(&mut self) {
        let Some(listed) = self.listed.as_ref().filter(|_| self.queue.len() > 1) else {
            return;
        };
        self.queue.clear();
        for some in listed.chunks(STEP_ROWS) {
            let is_queued = |row: &&u32| self.rows[**row as usize].state == State::Queued;
            self.queue.extend(some.iter().filter(is_queued));
            pace().await;
        }
    }

    /// Notes where a queued row is being read, or why it is not.
    pub fn note_plan(&mut self, at: u32, outcome: Outcome, place: Option<Placement>) {
        let row = &mut self.rows[at as usize];
        (row.outcome, row.place) = (outcome, place.or(row.place));
    }

    /// Notes the bounds that a read has found. Without any it failed, and is reported every time.
    pub fn note_read(&mut self, row: u32, bounds: Option<Bounds>) {
        self.rows[row as usize].is_checked = bounds.is_some();
        self.note_bounds(row, bounds.unwrap_or(Bounds::UNKNOWN));
        if bounds.is_none() {
            self.report(row);
        }
    }

    /// Moves a row past records that its filter refused.
    pub fn skip_to(&mut self, row: u32, offset: Offset) {
        self.rows[row as usize].from.offset = offset;
    }

    /// Moves the rows whose pages had records to the back, so that the others have their turn.
    pub fn rotate(&mut self, has_records: impl Fn(u32) -> bool) {
        let is_served = |row: &mut u32| matches!(self.rows[*row as usize].outcome, Outcome::Read(page) if has_records(page));
        if self.queue.len() > 1 {
            let served = Vec::from_iter(self.queue.extract_if(.., is_served));
            self.queue.extend(served);
        }
    }

    /// Ends the changes of the running request.
    pub fn drop_unwanted_reports(&mut self) {
        self.unreported.retain(|&row| {
            let row = &mut self.rows[row as usize];
            row.is_unreported = row.listing == self.listing;
            row.is_unreported
        });
    }

    /// The rows that the running request's reply names.
    pub fn reported(&self) -> &[u32] {
        self.listed.as_ref().unwrap_or(&self.unreported)
    }

    pub(super) fn watched_by_lane(&self) -> FxHashMap<LaneId, Vec<Watched>> {
        let mut watched = FxHashMap::<_, Vec<_>>::default();
        for (at, row) in (0..).zip(&self.rows) {
            if let Some(place) = row.place {
                watched.entry(place.lane).or_default().push((place.id, at));
            }
        }
        watched
    }
}
