//! The entries of a lane's log.
//!
//! An entry is `body | fields | u32 length of the fields`. The fields trail so that a record batch
//! becomes an entry in the buffer that it was built in, without a copy.

use std::sync::Arc;

use millrace_model::{Offset, PartitionId, ProducerId};
use serde::{Deserialize, Serialize};

use crate::clock::Clock;
use crate::codec::{self, DecodeError};
use crate::compaction::Compacted;
use crate::filter::Filter;
use crate::groups::{Group, MemberChange};
use crate::held::{HeldChange, HeldStep};
use crate::kafka_groups;
use crate::offsets::OffsetChange;
use crate::partitions::{PartitionChange, Trim};
use crate::producers::Producer;
use crate::queues::{DeadLettering, QueueChange, QueueId};
use crate::streams::{Event, Snapshot};
use crate::transactions::{CoordinatorStep, ParticipantStep};

/// What one entry does to a lane.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change<'a> {
    /// Appends the record batch that is the entry's body.
    #[serde(borrow)]
    Records(Records<'a>),
    /// Carries out this lane's part of a topic change.
    PartitionChange(PartitionChange),
    /// Moves the start of partitions forward.
    Trim(Vec<Trim>),
    /// Forgets some of the producers that last wrote before this time, and some of the decisions
    /// on half messages that are as old.
    ExpireProducers { before_ms: i64 },
    /// Stores or deletes some of a group's commits.
    Offsets {
        group: &'a str,
        change: OffsetChange,
    },
    /// Forgets a group of any protocol, and its commits.
    DeleteGroup { group: &'a str },
    /// Replaces a Kafka group's generation.
    KafkaGroup {
        group: Arc<str>,
        record: Arc<kafka_groups::Record>,
    },
    /// Replaces a Wire v2 group's subscription, members and assignment.
    Group { group: &'a str, state: Arc<Group> },
    /// Grants, renews or settles leases in one queue.
    Queue(QueueChange),
    /// Changes a transactional id that this lane coordinates.
    Coordinator {
        id: &'a str,
        /// In lane time.
        wall_ms: i64,
        step: CoordinatorStep,
    },
    /// Changes what a producer's transaction has pending on this lane.
    Participant {
        producer: ProducerId,
        step: ParticipantStep,
    },
    /// Stores or settles a timer or a half message, without appending it.
    #[serde(borrow)]
    Held(HeldChange<'a>),
    /// Replaces an event stream's snapshot with the entry's body.
    Snapshot(Snapshot),
    /// Forgets up to this many of the idlest producers.
    ForgetProducers { count: u32 },
    /// Changes how later entries apply, in ways that protocol 2 lacks: a new producer evicts none,
    /// Kafka's batches are remembered one by one, and so are its forgotten producers and the time
    /// at which a group lost its members. An entry drops only so many aborts.
    Upgrade,
    /// Sets the filter that a Wire v2 group's members must read through.
    GroupFilter { group: &'a str, filter: Filter },
    /// Makes a queue go on from `offset`, with nothing leased, and voids its receipts.
    ResetQueue { queue: QueueId, offset: Offset },
    /// Replaces what the lane knows of the true time.
    Clock(Arc<Clock>),
    /// Replaces what has been decided of these partitions' compaction.
    Compact(Vec<(PartitionId, Compacted)>),
    /// Some of the partitions of a `PartitionChange`, which follows with the rest.
    PartitionPiece(PartitionChange),
    /// Changes a Wire v2 group's members, and moves partitions between them.
    GroupMembers {
        group: &'a str,
        change: MemberChange,
    },
    /// Gives a group's locks on these partitions to one consumer, or with `None` frees them.
    Locks {
        group: &'a str,
        #[serde(borrow)]
        owner: Option<&'a str>,
        partitions: Vec<PartitionId>,
    },
}

impl Change<'_> {
    /// What every node must speak before this is written: see [`crate::cluster::Cluster::protocol`].
    pub fn protocol(&self) -> u16 {
        match self {
            Self::Queue(change) => change.protocol(),
            Self::Records(_)
            | Self::PartitionChange(_)
            | Self::Trim(_)
            | Self::ExpireProducers { .. }
            | Self::Offsets { .. }
            | Self::DeleteGroup { .. }
            | Self::KafkaGroup { .. }
            | Self::Group { .. }
            | Self::Coordinator { .. }
            | Self::Participant { .. }
            | Self::Held(_)
            | Self::Snapshot(_)
            | Self::ForgetProducers { .. } => 1,
            Self::Upgrade
            | Self::GroupFilter { .. }
            | Self::ResetQueue { .. }
            | Self::Clock(_)
            | Self::Compact(_)
            | Self::PartitionPiece(_)
            | Self::Locks { .. }
            | Self::GroupMembers { .. } => 3,
        }
    }
}

/// The place and origin of a record batch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Records<'a> {
    pub partition: PartitionId,
    pub base_offset: Offset,
    /// The offsets that the batch takes. Compaction may later remove some of its records.
    pub count: u32,
    /// Set if the broker compressed the batch, to its size before that. Readers get it unpacked.
    pub unpacked_bytes: Option<u32>,
    #[serde(borrow)]
    pub producer: Producer<&'a str>,
    /// Set if the records are dead letters, to the messages that they were.
    pub dead_letters: Option<DeadLettering>,
    /// Set if it settles held records.
    pub held: Option<HeldStep>,
    /// Set if the batch is one event of a stream.
    pub event: Option<Event>,
}

/// A change and the lane's time when it was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry<'a> {
    pub time_ms: i64,
    #[serde(borrow)]
    pub change: Change<'a>,
}

impl<'a> Entry<'a> {
    /// Turns `body` into this entry's stored bytes.
    pub fn encode(&self, body: Vec<u8>) -> Vec<u8> {
        let body_bytes = body.len();
        let mut data = codec::append(self, body);
        let field_bytes = (data.len() - body_bytes) as u32;
        data.extend_from_slice(&field_bytes.to_le_bytes());
        data
    }

    /// Splits stored bytes into the entry and its body.
    pub fn decode(data: &'a [u8]) -> Result<(Self, &'a [u8]), DecodeError> {
        let (rest, length) = data.split_last_chunk().ok_or(DecodeError::Truncated)?;
        let body_bytes = rest
            .len()
            .checked_sub(u32::from_le_bytes(*length) as usize)
            .ok_or(DecodeError::Truncated)?;
        let (body, fields) = rest.split_at(body_bytes);
        Ok((postcard::from_bytes(fields)?, body))
    }
}
