//! What a transaction's coordinator and its participants both use.

use std::sync::Arc;

use millrace_model::{LaneId, Offset, PartitionId, ProducerId, TopicId};
use serde::{Deserialize, Serialize};

use crate::definition::{Placement, Topic};
use crate::error::{Error, TxnError};
use crate::limits::ID_BYTES_MAX;
use crate::producers::Decision;

/// How long a Wire v2 transaction may stay open, unless its producer asks otherwise.
pub const TIMEOUT_MS_DEFAULT: i64 = 60_000;
/// The partitions and groups of one transaction.
pub const PARTICIPANTS_MAX: usize = 8192;

/// One instance of the producer that holds a transactional id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transactor {
    pub id: Arc<str>,
    /// Kafka's producer id, which every transactional batch carries.
    pub producer: ProducerId,
    pub epoch: i64,
}

/// Something that a transaction changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Participant {
    Partition {
        topic: TopicId,
        number: u32,
        lane: LaneId,
        id: PartitionId,
    },
    /// A group's offsets.
    Group { name: Arc<str>, lane: LaneId },
    /// Any other state of a lane.
    Lane(LaneId),
}

impl Participant {
    pub fn partition(topic: &Topic, number: i64) -> Result<Self, Error> {
        let Placement { id, lane } = topic.partition(number)?;
        Ok(Self::Partition {
            topic: topic.id,
            number: number as u32,
            lane,
            id,
        })
    }

    /// The lane that holds what is pending, and must be told the decision.
    pub fn lane(&self) -> LaneId {
        match self {
            Self::Partition { lane, .. } | Self::Group { lane, .. } | Self::Lane(lane) => *lane,
        }
    }
}

/// How much a transaction has written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteCounts {
    pub records: u64,
    pub offsets: u64,
}

impl std::iter::Sum for WriteCounts {
    fn sum<I: Iterator<Item = Self>>(usage: I) -> Self {
        usage.fold(Self::default(), |sum, one| Self {
            records: sum.records.saturating_add(one.records),
            offsets: sum.offsets.saturating_add(one.offsets),
        })
    }
}

/// How a read-committed consumer must treat a stored batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Visibility {
    Visible,
    /// Its transaction has not ended on this partition.
    Open,
    /// Its transaction, whose first record here is at this offset, was aborted.
    Aborted {
        first_offset: Offset,
    },
    /// It ends a transaction, and holds no data.
    Marker {
        decision: Decision,
        first_offset: Offset,
    },
    /// Its transaction ended so long ago that only the marker further on says how.
    Forgotten,
}

/// Refuses an id that no transaction may have.
pub fn check_id(id: &str) -> Result<(), Error> {
    match id.len() {
        1..=ID_BYTES_MAX => Ok(()),
        _ => Err(TxnError::InvalidId.into()),
    }
}

pub(super) fn check_limit(limit: &'static str, wanted: usize, maximum: usize) -> Result<(), Error> {
    match wanted > maximum {
        true => Err(Error::limit_exceeded(limit, maximum)),
        false => Ok(()),
    }
}
