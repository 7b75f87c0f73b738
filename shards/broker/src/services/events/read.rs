//! Reading a stream on its lane's leader. Every answer waits for that node to prove that it still
//! leads, so none is older than an append that was acknowledged before it was asked for.

use std::ops::RangeInclusive;
use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future::yield_now;
use millrace_io::KeyRow;
use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::Counter;
use millrace_state::Error;
use millrace_state::entry::{Change, Entry};
use millrace_state::partitions::Extent;
use serde::{Deserialize, Serialize};

use super::snapshots::{Snapshots, StoredSnapshot};
use super::stream::{EventStreamId, head_version};
use crate::lane::{Feature, Lane, answer_confirmed};
use crate::routing::LaneCall;
use crate::services::records::{Reader, Stored};

/// The most in one page, beyond its first event.
const PAGE_EVENTS_MAX: usize = 1024;
const PAGE_BYTES_MAX: usize = 1 << 20;
/// Retained events are counted this many rows at a time.
const COUNT_ROWS: usize = 4096;

/// Which of a stream's events to read.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EventSelection {
    pub from_version: u64,
    /// Inclusive. It may lie past the head.
    pub to_version: u64,
    pub events_max: usize,
    pub bytes_max: usize,
    /// Whether to start after the latest snapshot, if that is at or after `from_version`.
    pub uses_snapshot: bool,
}

/// The first few of the events that were asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EventPage {
    /// The stream's version.
    pub head: u64,
    pub snapshot: Option<StoredSnapshot>,
    /// Each with its version. Those that are no longer kept are passed over.
    entries: Vec<(u64, Bytes)>,
    /// Where the next page starts.
    pub next_version: u64,
}

impl EventPage {
    /// Takes the versions and their batches, of one record each. A second call gives none.
    pub fn events(&mut self) -> impl Iterator<Item = Result<(u64, Stored), Error>> + use<> {
        let entries = std::mem::take(&mut self.entries).into_iter();
        entries.map(|(version, data)| Ok((version, Stored::new(data, None)?)))
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct EventPosition {
    pub version: u64,
    pub offset: Offset,
}

/// What the key index has of a stream's events that are still kept.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RetainedEvents {
    /// The stream's version.
    pub head: u64,
    pub first: Option<EventPosition>,
    pub last: Option<EventPosition>,
    pub count: u64,
    /// Of the stream's partition.
    pub extent: Extent,
}

/// Asks for a stream's version, which is 0 before its first event.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadHeadVersion {
    pub stream: EventStreamId,
}

impl LaneCall for ReadHeadVersion {
    type Feature = EventReader;
    const OP: Op = Op(27);
    type Reply = u64;

    fn serve(self, feature: &Rc<EventReader>, responder: Responder<u64>) {
        answer_confirmed(feature, responder, async move |own| {
            head_version(&own.lane, self.stream).await
        });
    }
}

/// Reads one page, which may hold less than `selection` allows.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadEventPage {
    pub stream: EventStreamId,
    pub selection: EventSelection,
}

impl LaneCall for ReadEventPage {
    type Feature = EventReader;
    const OP: Op = Op(28);
    type Reply = EventPage;

    fn serve(self, feature: &Rc<EventReader>, responder: Responder<EventPage>) {
        answer_confirmed(feature, responder, async move |own| {
            own.read_page(self.stream, self.selection).await
        });
    }
}

/// Counts a stream's retained events from the key index alone, without reading them.
#[derive(Clone, Serialize, Deserialize)]
pub struct CountRetained {
    pub stream: EventStreamId,
}

impl LaneCall for CountRetained {
    type Feature = EventReader;
    const OP: Op = Op(29);
    type Reply = RetainedEvents;

    fn serve(self, feature: &Rc<EventReader>, responder: Responder<RetainedEvents>) {
        answer_confirmed(feature, responder, async move |own| {
            own.count_retained(self.stream).await
        });
    }
}

pub struct EventReader {
    lane: Rc<Lane>,
    reader: Rc<Reader>,
    pub(super) snapshots: Rc<Snapshots>,
    pub(super) reads: Counter,
}

impl Feature for EventReader {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl EventReader {
    pub(super) fn new(lane: Rc<Lane>, reader: Rc<Reader>, snapshots: Rc<Snapshots>) -> Self {
        Self {
            lane,
            reader,
            snapshots,
            reads: Counter::default(),
        }
    }

    /// The first `count` rows of `versions` whose events are still kept.
    async fn kept_rows(
        &self,
        stream: EventStreamId,
        versions: RangeInclusive<u64>,
        count: usize,
    ) -> Result<Vec<KeyRow>, Error> {
        let (mut from, to) = versions.into_inner();
        let start = self.lane.extent(stream.partition)?.start;
        let rows = async |versions, count| {
            let rows = self
                .lane
                .log()
                .key_rows(stream.partition.0, stream.key, versions, count);
            rows.await.map_err(Error::damaged)
        };
        let found = rows(from..=to, count).await?;
        if found.first().is_none_or(|row| row.offset >= start.0) {
            return Ok(found);
        }
        // Any number of rows may outlast their events for a while, and offsets rise with versions.
        let mut end = to.saturating_add(1);
        while from < end {
            let middle = from + (end - from) / 2;
            match rows(middle..=to, 1).await?.first() {
                Some(row) if row.offset < start.0 => from = row.order + 1,
                _ => end = middle,
            }
        }
        rows(from..=to, count).await
    }

    async fn read_page(
        &self,
        stream: EventStreamId,
        selection: EventSelection,
    ) -> Result<EventPage, Error> {
        self.reads.add(1);
        let snapshot = match selection.uses_snapshot {
            true => {
                self.snapshots
                    .latest(stream, selection.from_version)
                    .await?
            }
            false => None,
        };
        let after_snapshot = snapshot
            .as_ref()
            .map(|found| found.version.saturating_add(1));
        let from = after_snapshot.unwrap_or(selection.from_version);
        let head = head_version(&self.lane, stream).await?;
        let (to, count) = (
            selection.to_version.min(head),
            selection.events_max.min(PAGE_EVENTS_MAX),
        );
        let rows = self.kept_rows(stream, from..=to, count).await?;
        let offsets: Vec<u64> = rows.iter().map(|row| row.offset).collect();
        let bytes_max = selection.bytes_max.min(PAGE_BYTES_MAX);
        let (found, done) = self
            .reader
            .load_each(stream.partition.0, &offsets, bytes_max)
            .await?;
        let own = |data: &Bytes| {
            let Change::Records(records) = Entry::decode(data).ok()?.0.change else {
                return None;
            };
            // In place of an entry that has gone comes its neighbour, which may have no row here.
            let row =
                rows[..done].binary_search_by_key(&records.base_offset, |row| Offset(row.offset));
            let event = records.event.filter(|event| event.stream == stream.key);
            row.ok()
                .and(event)
                .map(|event| (event.version, data.clone()))
        };
        let next_version = match rows[..done].last() {
            _ if done == rows.len() && rows.len() < count => to.saturating_add(1).max(from),
            last => last.map_or(from, |row| row.order + 1),
        };
        Ok(EventPage {
            head,
            snapshot,
            entries: found.iter().filter_map(own).collect(),
            next_version,
        })
    }

    async fn count_retained(&self, stream: EventStreamId) -> Result<RetainedEvents, Error> {
        let mut retained = RetainedEvents {
            head: head_version(&self.lane, stream).await?,
            extent: self.lane.extent(stream.partition)?,
            ..RetainedEvents::default()
        };
        loop {
            let from = retained.last.map_or(1, |last| last.version + 1);
            let rows = self
                .kept_rows(stream, from..=retained.head, COUNT_ROWS)
                .await?;
            let place = |row: &KeyRow| EventPosition {
                version: row.order,
                offset: Offset(row.offset),
            };
            retained.first = retained.first.or(rows.first().map(place));
            retained.last = rows.last().map(place).or(retained.last);
            retained.count += rows.len() as u64;
            if rows.len() < COUNT_ROWS {
                return Ok(retained);
            }
            yield_now().await;
        }
    }
}
