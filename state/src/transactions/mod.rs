//! Transactions, for every protocol.
//!
//! ```text
//! coordinator   on the id's slot: epochs, the participants, and the decision
//! participants  on each lane that a transaction touches: what is pending there
//! aborted       which records of a lane readers must pass over
//! ```
//!
//! - The coordinator numbers each transaction, and records a participant before its first change.
//! - A lane takes changes only from a transaction that is open there, and never opens a number
//!   that it has closed.
//! - The decision is one entry. Markers are repeated until every participant has confirmed them.

mod aborted;
mod coordinator;
mod participants;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use aborted::{ABORTS_MAX, Aborts, Horizon};
pub use coordinator::{
    Coordinator, CoordinatorStep, IDS_MAX, Init, Phase, Revocation, Transaction,
};
pub use participants::{Enlistment, Member, Open, ParticipantStep, Participants, Staged};

use crate::{Error, LaneId, Placement, Topic, TopicId};

/// The longest transactional id, in bytes.
pub const ID_BYTES_MAX: usize = millrace_model::PRODUCER_ID_BYTES_MAX;
/// How long a Wire v2 transaction may stay open, unless its producer asks otherwise.
pub const TIMEOUT_MS_DEFAULT: i64 = 60_000;
/// The partitions and groups of one transaction.
pub const PARTICIPANTS_MAX: usize = 8192;

/// One life of the producer that holds a transactional id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transactor {
    pub id: Arc<str>,
    /// Kafka's producer id, which every transactional batch carries.
    pub producer: i64,
    pub epoch: i64,
}

/// How a transaction ends. It is final once its coordinator has committed the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    Abort,
    Commit,
}

/// Something that a transaction changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Participant {
    Partition {
        topic: TopicId,
        number: u32,
        lane: LaneId,
        id: crate::PartitionId,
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
pub struct Tally {
    pub records: u64,
    pub offsets: u64,
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(usage: I) -> Self {
        usage.fold(Self::default(), |sum, one| Self {
            records: sum.records.saturating_add(one.records),
            offsets: sum.offsets.saturating_add(one.offsets),
        })
    }
}

/// What a stored batch is to a reader of committed records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    Visible,
    /// Its transaction has not ended on this partition.
    Open,
    /// Its transaction, whose first record here is at this offset, was aborted.
    Aborted {
        first_offset: u64,
    },
    /// It ends a transaction, and holds no data.
    Marker {
        decision: Decision,
        first_offset: u64,
    },
    /// Its transaction ended so long ago that only the marker further on says how.
    Forgotten,
}

/// Why a transaction's request was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum TxnError {
    #[error("a transactional id is 1 to {ID_BYTES_MAX} bytes")]
    InvalidId,
    #[error("a transaction's timeout is at least 1 ms, and at most broker.max_transaction_timeout")]
    InvalidTimeout,
    #[error("the transactional id is not known")]
    NotFound,
    #[error("the producer id does not belong to the transactional id")]
    UnknownProducer,
    /// Another producer has taken the id. This one must stop.
    #[error("epoch {requested} is not the current one, {current}")]
    Fenced { current: i64, requested: i64 },
    /// Initialise the producer again.
    #[error("the transaction timed out, or an operator aborted it")]
    Revoked,
    #[error("no transaction is open")]
    NotOpen,
    #[error("the partition or group is not part of an open transaction")]
    NotEnlisted,
    /// Wire v2 has one transaction in each epoch.
    #[error("epoch {epoch} has had its transaction")]
    EpochUsed { epoch: i64 },
    /// Retry.
    #[error("the previous transaction is still being completed")]
    Concurrent,
    #[error("the transaction was aborted")]
    Aborted,
    #[error("the transaction is committed")]
    Committed,
    #[error("the transaction is being committed")]
    Committing,
    #[error("a transaction's offsets are of one group, member and generation")]
    MixedOffsets,
    /// Retry.
    #[error("a transaction that is ending holds offsets of the group")]
    UnstableOffsets,
    /// Retry on a new connection.
    #[error("the producer has since ended a transaction on a newer connection")]
    LateEnd,
}

/// Refuses an id that no transaction may have.
pub fn check_id(id: &str) -> Result<(), Error> {
    match id.len() {
        1..=ID_BYTES_MAX => Ok(()),
        _ => Err(TxnError::InvalidId.into()),
    }
}

fn check_limit(limit: &'static str, wanted: usize, maximum: usize) -> Result<(), Error> {
    match wanted > maximum {
        true => Err(Error::limit_exceeded(limit, maximum)),
        false => Ok(()),
    }
}

/// A row of a checkpoint.
#[derive(Serialize, Deserialize)]
pub(crate) enum Row {
    Coordinated(Arc<str>, Arc<Transaction>),
    Open(i64, Arc<Open>),
    Closed(i64, participants::Closed),
    Abort(aborted::Abort),
    Horizon(crate::PartitionId, Horizon),
}

impl Row {
    pub(crate) fn restore(
        self,
        coordinator: &mut Coordinator,
        participants: &mut Participants,
    ) -> Result<(), crate::codec::DecodeError> {
        match self {
            Self::Coordinated(id, transaction) => coordinator.restore(id, transaction),
            Self::Open(producer, open) => participants.restore(producer, open)?,
            Self::Closed(producer, closed) => participants.remember(producer, closed),
            Self::Abort(abort) => participants.aborts.restore(abort),
            Self::Horizon(id, horizon) => participants.aborts.restore_horizon(id, horizon),
        }
        Ok(())
    }
}
