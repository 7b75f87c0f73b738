//! Reading a stream on its lane's leader. Every answer waits for that node to prove that it still
//! leads, so none is older than an append that was acknowledged before it was asked for.

use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future::yield_now;
use millrace_io::KeyRow;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_replication::replica::damaged;
use millrace_state::entry::{Change, Entry};
use millrace_state::partitions::Extent;
use millrace_state::streams::KeyHash;
use millrace_state::{Error, PartitionId};
use serde::{Deserialize, Serialize};

use super::{EventStore, StoredSnapshot, Stream};
use crate::lane::answer_confirmed;
use crate::routing::{LaneCall, Router};
use crate::services::records::Stored;

/// The most in one page, beyond its first event.
const PAGE_EVENTS_MAX: usize = 1024;
const PAGE_BYTES_MAX: usize = 1 << 20;
/// A proof counts this many rows at a time.
const PROOF_ROWS: usize = 4096;

/// Which of a stream's events to read.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Selection {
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
    entries: Vec<(u64, Vec<u8>)>,
    /// Where the next page starts.
    pub next_version: u64,
}

impl EventPage {
    /// Takes the versions and their batches, of one record each. A second call gives none.
    pub fn events(&mut self) -> impl Iterator<Item = Result<(u64, Stored), Error>> + use<> {
        let entries = std::mem::take(&mut self.entries).into_iter();
        entries.map(|(version, data)| Ok((version, Stored::new(data.into(), None)?)))
    }
}

/// What the key index has of a stream's events that are still kept.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Proof {
    pub head: u64,
    /// A version and its offset.
    pub first: Option<(u64, u64)>,
    pub last: Option<(u64, u64)>,
    pub count: u64,
    pub extent: Extent,
}

/// A stream, as its lane knows it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Local {
    pub partition: PartitionId,
    pub key: KeyHash,
}

impl Stream {
    pub fn local(&self) -> Local {
        Local {
            partition: self.place.id,
            key: self.key,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StreamVersion(Local);

impl LaneCall for StreamVersion {
    type Feature = EventStore;
    const OP: Op = Op(27);
    type Reply = u64;

    fn serve(self, feature: &Rc<EventStore>, responder: Responder<u64>) {
        answer_confirmed(feature, responder, async move |own| own.head(self.0).await);
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ReadStream(Local, Selection);

impl LaneCall for ReadStream {
    type Feature = EventStore;
    const OP: Op = Op(28);
    type Reply = EventPage;

    fn serve(self, feature: &Rc<EventStore>, responder: Responder<EventPage>) {
        answer_confirmed(feature, responder, async move |own| {
            own.read_stream(self.0, self.1).await
        });
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ProveStream(Local);

impl LaneCall for ProveStream {
    type Feature = EventStore;
    const OP: Op = Op(29);
    type Reply = Proof;

    fn serve(self, feature: &Rc<EventStore>, responder: Responder<Proof>) {
        answer_confirmed(feature, responder, async move |own| own.prove(self.0).await);
    }
}

impl Router {
    /// A stream's version, which is 0 before its first event.
    pub async fn stream_version(self: &Rc<Self>, stream: Stream) -> Result<u64, Error> {
        let call = StreamVersion(stream.local());
        self.ask(stream.place.lane, call).await
    }

    /// One page, which may hold less than `selection` allows. Go on from its `next_version`.
    pub async fn read_stream(
        self: &Rc<Self>,
        stream: Stream,
        selection: Selection,
    ) -> Result<EventPage, Error> {
        let call = ReadStream(stream.local(), selection);
        self.ask(stream.place.lane, call).await
    }

    /// Counts a stream's kept events from the key index alone, without reading them.
    pub async fn prove_stream(self: &Rc<Self>, stream: Stream) -> Result<Proof, Error> {
        let call = ProveStream(stream.local());
        self.ask(stream.place.lane, call).await
    }
}

impl EventStore {
    pub async fn head(&self, stream: Local) -> Result<u64, Error> {
        let row = self
            .lane
            .log()
            .last_key_row(stream.partition.0, stream.key)
            .await;
        self.lane.extent(stream.partition)?;
        Ok(row.map_err(damaged)?.map_or(0, |row| row.order))
    }

    /// The first `count` rows of versions `from..=to` whose events are still kept.
    async fn kept_rows(
        &self,
        stream: Local,
        (mut from, to): (u64, u64),
        count: usize,
    ) -> Result<Vec<KeyRow>, Error> {
        let start = self.lane.extent(stream.partition)?.start;
        let rows = async |versions, count| {
            let rows = self
                .lane
                .log()
                .key_rows(stream.partition.0, stream.key, versions, count);
            rows.await.map_err(damaged)
        };
        let found = rows(from..=to, count).await?;
        if found.first().is_none_or(|row| row.offset >= start) {
            return Ok(found);
        }
        // Any number of rows may outlast their events for a while, and offsets rise with versions.
        let mut end = to.saturating_add(1);
        while from < end {
            let middle = from + (end - from) / 2;
            match rows(middle..=to, 1).await?.first() {
                Some(row) if row.offset < start => from = row.order + 1,
                _ => end = middle,
            }
        }
        rows(from..=to, count).await
    }

    async fn read_stream(&self, stream: Local, selection: Selection) -> Result<EventPage, Error> {
        self.reads.add(1);
        let snapshot = match selection.uses_snapshot {
            true => self.latest_snapshot(stream, selection.from_version).await?,
            false => None,
        };
        let after_snapshot = snapshot
            .as_ref()
            .map(|found| found.version.saturating_add(1));
        let from = after_snapshot.unwrap_or(selection.from_version);
        let head = self.head(stream).await?;
        let (to, count) = (
            selection.to_version.min(head),
            selection.events_max.min(PAGE_EVENTS_MAX),
        );
        let rows = self.kept_rows(stream, (from, to), count).await?;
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
            let row = rows[..done].binary_search_by_key(&records.base_offset, |row| row.offset);
            let event = records.event.filter(|event| event.stream == stream.key);
            row.ok()
                .and(event)
                .map(|event| (event.version, data.to_vec()))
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

    async fn prove(&self, stream: Local) -> Result<Proof, Error> {
        let mut proof = Proof {
            head: self.head(stream).await?,
            extent: self.lane.extent(stream.partition)?,
            ..Proof::default()
        };
        loop {
            let from = proof.last.map_or(1, |(version, _)| version + 1);
            let rows = self
                .kept_rows(stream, (from, proof.head), PROOF_ROWS)
                .await?;
            let place = |row: &KeyRow| (row.order, row.offset);
            proof.first = proof.first.or(rows.first().map(place));
            proof.last = rows.last().map(place).or(proof.last);
            proof.count += rows.len() as u64;
            if rows.len() < PROOF_ROWS {
                return Ok(proof);
            }
            yield_now().await;
        }
    }
}
