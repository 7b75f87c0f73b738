//! The event store: streams of versioned events, each in the partition that its key hashes to.
//!
//! An event is an ordinary record whose entry names its stream and version. The log's key index
//! finds it again; the leader caches recent heads, and checks each append against them.

mod append;
mod heads;
mod read;
mod snapshots;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use millrace_model::batch::Batch;
use millrace_model::event::header;
use millrace_model::topic::partition_for_key;
use millrace_replication::replica::damaged;
use millrace_replication::{Responder, STORED_BYTES_MAX, key_index};
use millrace_runtime::{Counter, Metric, Signal};
use millrace_state::streams::{Event, Identity, KeyHash, StreamError};
use millrace_state::{Error, Placement, Topic};

use super::records::{Appender, Reader};
use crate::lane::{Append, Feature, Lane, NewBatch, Written};
use crate::routing::Handler;

pub use self::read::{EventPage, Proof, Selection};
pub use self::read::{ProveStream, ReadStream, StreamVersion};
pub use self::snapshots::SaveSnapshot;
pub use self::snapshots::StoredSnapshot;

/// Saves of snapshots that a lane has in flight.
const SAVES_MAX: usize = 64;

/// Where one stream lives.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub place: Placement,
    /// The partition's number in its topic.
    pub number: u32,
    key: KeyHash,
}

impl Stream {
    /// The stream with this key, which need have no events yet.
    pub fn of(topic: &Topic, key: &[u8]) -> Result<Self, Error> {
        if !topic.settings.event_sourcing {
            let topic = topic.name.clone();
            return Err(StreamError::NotEnabled { topic }.into());
        }
        let number = partition_for_key(key, topic.partitions.len() as u32);
        Ok(Self {
            place: topic.partition(number.into())?,
            number,
            key: key_index::stream_key(key),
        })
    }

    /// For [`NewBatch::event`], on a batch of one record.
    pub fn event(&self, version: u64, identity: Option<Identity>) -> Event {
        Event {
            stream: self.key,
            version,
            identity,
        }
    }
}

/// Refuses records that are not events, if `topic` takes no others or they pose as events.
pub fn check_published(topic: &Topic, batches: &[NewBatch]) -> Result<(), Error> {
    for new in batches.iter().filter(|new| new.event.is_none()) {
        if topic.settings.aggregate_replay {
            return Err(StreamError::AppendOnly.into());
        }
        let records = Batch::parse(&new.bytes).and_then(|batch| batch.records(STORED_BYTES_MAX));
        let records = records.map_err(damaged)?;
        let mut headers = records.iter().flatten().flat_map(|record| record.headers);
        if headers.any(|(name, _)| name == header::AGGREGATE_VERSION) {
            return Err(StreamError::ForgedVersion.into());
        }
    }
    Ok(())
}

/// What a lane's leader keeps for its streams.
pub struct EventStore {
    lane: Rc<Lane>,
    reader: Rc<Reader>,
    appender: Rc<Appender>,
    heads: RefCell<heads::Heads>,
    /// Appends that wait for a head to be loaded, or behind one that does. Admission counts them.
    parked: RefCell<VecDeque<(Append, Responder<Written>)>>,
    has_parked: Signal,
    /// Rises whenever the cache is emptied, which voids the loads under way.
    era: Cell<u64>,
    saving: [snapshots::Saving; SAVES_MAX],
    appended: Counter,
    conflicts: Counter,
    head_loads: Counter,
    reads: Counter,
    snapshots: Counter,
}

impl EventStore {
    /// Adds the feature to a lane that has opened.
    pub fn attach(lane: &Rc<Lane>, reader: Rc<Reader>, appender: Rc<Appender>) -> Rc<Self> {
        let log_bytes = lane.log().memory_bytes();
        let store = Rc::new(Self {
            lane: lane.clone(),
            reader,
            appender,
            heads: RefCell::new(heads::Heads::new(log_bytes / 16)),
            parked: RefCell::default(),
            has_parked: Signal::default(),
            era: Cell::new(0),
            saving: std::array::from_fn(|_| Default::default()),
            appended: Counter::default(),
            conflicts: Counter::default(),
            head_loads: Counter::default(),
            reads: Counter::default(),
            snapshots: Counter::default(),
        });
        lane.listen(&store);
        lane.spawn(store.clone().run_parked_appends());
        store
    }
}

#[rustfmt::skip]
pub fn metrics(events: &EventStore) -> Vec<Metric> {
    let (lane, log) = (&events.lane, events.lane.log().stats());
    vec![
        Metric::counter("stream_appends", "Events appended to streams", events.appended.get()),
        Metric::counter("stream_conflicts", "Events refused for their version or identity", events.conflicts.get()),
        Metric::counter("stream_reads", "Pages of events read from streams", events.reads.get()),
        Metric::counter("stream_snapshots", "Snapshots of streams saved", events.snapshots.get()),
        Metric::counter("stream_head_loads", "Heads and event ids that an append did not find in the cache", events.head_loads.get()),
        Metric::gauge("stream_heads_cached", "Heads and event ids in the cache", events.heads.borrow().len() as u64),
        Metric::gauge("stream_reserved_events", "Events of open transactions", lane.state().streams().reserved_count() as u64),
        Metric::gauge("key_index_runs", "Files of the key index", log.key_runs),
        Metric::counter("key_index_block_reads", "Blocks of the key index read from disk for look-ups", log.key_block_reads),
        Metric::counter("key_searches", "Partitions searched for a key", lane.counters.key_searches.get()),
        Metric::counter("key_scanned_bytes", "Bytes that searches for a key read for want of an index", lane.counters.key_scanned_bytes.get()),
    ]
}

impl Feature for EventStore {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<StreamVersion>(),
        Handler::of::<ReadStream>(),
        Handler::of::<ProveStream>(),
        Handler::of::<SaveSnapshot>(),
    ]
}
