//! Snapshots of streams. They lie in a compacted part of the log beside their partition, where no
//! consumer sees them and no retention removes them.

use std::cell::Cell;
use std::rc::Rc;

use futures_lite::future::or;
use millrace_model::batch::{self, Batch, BatchBuilder};
use millrace_replication::cluster::Op;
use millrace_replication::{Responder, key_index};
use millrace_runtime::{Counter, Mutex, MutexGuard};
use millrace_state::entry::{Change, Entry};
use millrace_state::settings::Durability;
use millrace_state::streams::{Snapshot, StreamError};
use millrace_state::{Error, Outcome};
use serde::{Deserialize, Serialize};

use super::stream::{EventStreamId, head_version};
use crate::lane::{Feature, Lane, answer_confirmed};
use crate::routing::LaneCall;
use crate::services::records::Reader;

/// Saves that a lane has in flight.
const SAVES_MAX: usize = 64;

/// A stream's state at one version, as its application wrote it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredSnapshot {
    pub version: u64,
    pub payload: String,
}

/// Saves of some streams take turns here, or an older snapshot could land on a newer.
#[derive(Default)]
struct SaveQueue {
    turn: Mutex,
    /// Of the last save's entry.
    last_index: Cell<u64>,
}

/// Makes this the stream's snapshot, unless it has one of a later version.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoreSnapshot {
    pub stream: EventStreamId,
    pub snapshot: StoredSnapshot,
}

impl LaneCall for StoreSnapshot {
    type Feature = Snapshots;
    const OP: Op = Op(30);
    type Reply = ();

    fn serve(self, feature: &Rc<Snapshots>, responder: Responder<()>) {
        answer_confirmed(feature, responder, async move |own| {
            own.save(self.stream, self.snapshot).await
        });
    }
}

pub struct Snapshots {
    lane: Rc<Lane>,
    reader: Rc<Reader>,
    queues: [SaveQueue; SAVES_MAX],
    pub(super) saved: Counter,
}

impl Feature for Snapshots {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl Snapshots {
    pub(super) fn new(lane: Rc<Lane>, reader: Rc<Reader>) -> Self {
        Self {
            lane,
            reader,
            queues: std::array::from_fn(|_| SaveQueue::default()),
            saved: Counter::default(),
        }
    }

    async fn save(&self, stream: EventStreamId, new: StoredSnapshot) -> Result<(), Error> {
        let (partition, version) = (stream.partition, new.version);
        let current = head_version(&self.lane, stream).await?;
        if version > current {
            return Err(StreamError::SnapshotAhead { version, current }.into());
        }
        let (queue, term) = (
            &self.queues[stream.key as usize % SAVES_MAX],
            self.lane.replica.term(),
        );
        let _turn = self.await_turn(queue).await?;
        let log_id = key_index::snapshot_stream(partition);
        let last = self.lane.log().last_key_row(log_id, stream.key).await;
        if last
            .map_err(Error::damaged)?
            .is_some_and(|row| row.value > version)
        {
            return Ok(());
        }
        self.lane.await_room().await;
        self.lane.check_writable()?;
        // Another leader may have saved a later one meanwhile.
        if self.lane.replica.term() != term {
            return Err(Error::not_leader(self.lane.id));
        }
        self.lane.proposed_state().partitions().get(partition)?;
        let number = self
            .lane
            .proposed_state()
            .streams()
            .next_snapshot(partition);
        let mut builder = BatchBuilder::with_capacity(new.payload.len() + 64);
        let key = stream.key.to_le_bytes();
        builder.push(
            self.lane.host.wall_ms(),
            Some(&key),
            Some(new.payload.as_bytes()),
            &[],
        );
        let mut body = builder.finish();
        batch::set_base_offset(&mut body, number);
        let snapshot = Snapshot {
            partition,
            number,
            stream: stream.key,
            version,
        };
        self.lane.propose(Change::Snapshot(snapshot), body);
        self.saved.add(1);
        queue.last_index.set(self.lane.replica.proposed_index());
        Ok(())
    }

    /// Returns once the key index has every save that had the turn before.
    async fn await_turn(&self, queue: &SaveQueue) -> Result<MutexGuard, Error> {
        let take = async {
            let turn = queue.turn.lock().await;
            if self.lane.applied() < queue.last_index.get() {
                let (responder, applied) = Responder::local();
                self.lane
                    .reply_when(Durability::Replicated, responder, Ok(()));
                applied.await?;
            }
            Ok(turn)
        };
        let give_up = async {
            self.lane
                .host
                .sleep(self.lane.options.request_timeout)
                .await;
            let outcome = Outcome::NotAccepted;
            Err(Error::Timeout { outcome })
        };
        or(take, give_up).await
    }

    /// The stream's snapshot, unless it has none or that is before `version_min`.
    pub(super) async fn latest(
        &self,
        stream: EventStreamId,
        version_min: u64,
    ) -> Result<Option<StoredSnapshot>, Error> {
        let (log_id, mut tried) = (key_index::snapshot_stream(stream.partition), None);
        loop {
            let row = self
                .lane
                .log()
                .last_key_row(log_id, stream.key)
                .await
                .map_err(Error::damaged)?;
            // The same row again names a snapshot that a repair gave up.
            let Some(row) = row.filter(|row| row.value >= version_min && Some(*row) != tried)
            else {
                return Ok(None);
            };
            let (found, _) = self.reader.load_each(log_id, &[row.offset], 0).await?;
            // It is missing if a newer one has let compaction remove it meanwhile.
            if let Some(data) = found.first()
                && let (entry, body) = Entry::decode(data).map_err(Error::damaged)?
                && matches!(entry.change, Change::Snapshot(own) if own.number == row.offset && own.stream == stream.key)
            {
                let records = Batch::parse(body).and_then(|batch| batch.records(0));
                let records = records.map_err(Error::damaged)?;
                let value = records.iter().flatten().find_map(|record| record.value);
                return Ok(Some(StoredSnapshot {
                    version: row.value,
                    payload: String::from_utf8_lossy(value.unwrap_or_default()).into_owned(),
                }));
            }
            tried = Some(row);
        }
    }
}
