//! Which event stream a key names, and what a topic of such streams refuses.

use millrace_model::batch::Batch;
use millrace_model::event::header;
use millrace_model::topic::partition_for_key;
use millrace_replication::inflate::{Inflater, steps};
use millrace_replication::{STORED_BYTES_MAX, key_index};
use millrace_state::streams::{Event, Identity, KeyHash, StreamError};
use millrace_state::{Error, PartitionId, Placement, Topic};
use serde::{Deserialize, Serialize};

use crate::lane::{Lane, NewBatch};

/// Where one event stream lives.
#[derive(Clone, Copy, Debug)]
pub struct EventStream {
    pub place: Placement,
    /// The partition's number in its topic.
    pub partition: u32,
    key: KeyHash,
}

impl EventStream {
    /// The stream with this key, which need have no events yet.
    pub fn of(topic: &Topic, key: &[u8]) -> Result<Self, Error> {
        check_event_sourcing(topic)?;
        let partition = partition_for_key(key, topic.partitions.len() as u32);
        Ok(Self {
            place: topic.partition(partition.into())?,
            partition,
            key: key_index::stream_key(key),
        })
    }

    pub fn id(&self) -> EventStreamId {
        EventStreamId {
            partition: self.place.id,
            key: self.key,
        }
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

/// An event stream, as its lane knows it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct EventStreamId {
    pub(super) partition: PartitionId,
    pub(super) key: KeyHash,
}

/// A stream's version by the key index, which is 0 before its first event.
pub(super) async fn head_version(lane: &Lane, stream: EventStreamId) -> Result<u64, Error> {
    let row = lane
        .log()
        .last_key_row(stream.partition.0, stream.key)
        .await;
    lane.extent(stream.partition)?;
    Ok(row.map_err(Error::damaged)?.map_or(0, |row| row.order))
}

pub fn check_event_sourcing(topic: &Topic) -> Result<(), Error> {
    match topic.settings.event_sourcing {
        true => Ok(()),
        false => Err(StreamError::NotEnabled {
            topic: topic.name.clone(),
        }
        .into()),
    }
}

/// Refuses records that are not events, if `topic` takes no others or they pose as events.
pub async fn check_published(
    inflater: &Inflater,
    topic: &Topic,
    batches: &[NewBatch],
) -> Result<(), Error> {
    let (is_version, steps) = (
        |name: &[u8]| name == header::AGGREGATE_VERSION,
        &mut steps(),
    );
    for new in batches.iter().filter(|new| new.event.is_none()) {
        if topic.settings.aggregate_replay {
            return Err(StreamError::AppendOnly.into());
        }
        let batch = Batch::parse(&new.bytes).map_err(Error::damaged)?;
        let plain = inflater
            .inflate_batch(&batch, STORED_BYTES_MAX)
            .await
            .map_err(Error::damaged)?;
        for record in batch.records_in(&plain).flatten() {
            if record
                .headers
                .narrow(is_version, steps)
                .await
                .any(|(name, _)| is_version(name))
            {
                return Err(StreamError::ForgedVersion.into());
            }
        }
    }
    Ok(())
}
