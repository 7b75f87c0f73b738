//! Who wrote a batch, and the key under which a lane remembers that producer.

use millrace_model::{Offset, PartitionId, ProducerId};
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher13;

/// Kafka's sequences wrap to 0 here.
pub(super) const KAFKA_SEQUENCES: u64 = 1 << 31;

/// How a transaction ends. It is final once its coordinator has committed the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    Abort,
    Commit,
}

/// Who wrote a batch, with the sequence number of its first record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Producer<Name> {
    Anonymous,
    /// A Wire v2 producer. Readers are told its name whether or not it is idempotent.
    Named {
        name: Name,
        epoch: i64,
        sequence: u64,
        idempotent: bool,
    },
    /// An idempotent Kafka producer.
    Numbered {
        id: ProducerId,
        epoch: i16,
        sequence: u32,
    },
    /// A Kafka producer inside a transaction.
    Transactional {
        id: ProducerId,
        epoch: i16,
        sequence: u32,
    },
    /// A Wire v2 producer inside a transaction. `name` is its transactional id.
    NamedTransactional {
        name: Name,
        id: ProducerId,
        epoch: i64,
        sequence: u64,
    },
    /// The broker, ending the transaction whose first record here is at `first_offset`.
    Marker {
        name: Name,
        id: ProducerId,
        epoch: i64,
        decision: Decision,
        first_offset: Offset,
    },
}

impl<Name: AsRef<str>> Producer<Name> {
    /// The same producer with its name held another way.
    pub fn map<'a, Other>(&'a self, convert: impl FnOnce(&'a str) -> Other) -> Producer<Other> {
        match *self {
            Self::Anonymous => Producer::Anonymous,
            Self::Numbered {
                id,
                epoch,
                sequence,
            } => Producer::Numbered {
                id,
                epoch,
                sequence,
            },
            Self::Named {
                ref name,
                epoch,
                sequence,
                idempotent,
            } => Producer::Named {
                name: convert(name.as_ref()),
                epoch,
                sequence,
                idempotent,
            },
            Self::Transactional {
                id,
                epoch,
                sequence,
            } => Producer::Transactional {
                id,
                epoch,
                sequence,
            },
            Self::NamedTransactional {
                ref name,
                id,
                epoch,
                sequence,
            } => Producer::NamedTransactional {
                name: convert(name.as_ref()),
                id,
                epoch,
                sequence,
            },
            Self::Marker {
                ref name,
                id,
                epoch,
                decision,
                first_offset,
            } => Producer::Marker {
                name: convert(name.as_ref()),
                id,
                epoch,
                decision,
                first_offset,
            },
        }
    }

    /// The producer id of the transaction that the batch is part of, or ends.
    pub fn transaction(&self) -> Option<ProducerId> {
        match *self {
            Self::Transactional { id, .. }
            | Self::NamedTransactional { id, .. }
            | Self::Marker { id, .. } => Some(id),
            _ => None,
        }
    }

    /// Whether a lane may keep a history of its batches.
    pub fn is_remembered(&self) -> bool {
        matches!(
            self,
            Self::Named {
                idempotent: true,
                ..
            } | Self::Numbered { .. }
                | Self::Transactional { .. }
        )
    }

    /// `None` if this producer's batches are appended unchecked.
    pub(crate) fn batch_sequence(&self) -> Option<BatchSequence> {
        let (key, epoch, sequence) = match *self {
            Self::Named {
                ref name,
                epoch,
                sequence,
                idempotent: true,
            } if sequence > 0 && !name.as_ref().is_empty() => {
                let hash = SipHasher13::new().hash(name.as_ref().as_bytes());
                (ProducerKey::Named(hash.h1, hash.h2), epoch, sequence)
            }
            Self::Numbered {
                id,
                epoch,
                sequence,
            }
            | Self::Transactional {
                id,
                epoch,
                sequence,
            } => (ProducerKey::Numbered(id), epoch.into(), sequence.into()),
            _ => return None,
        };
        Some(BatchSequence {
            key,
            epoch,
            sequence,
        })
    }
}

/// A name is kept as its 128-bit hash, so that its length costs nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum ProducerKey {
    Named(u64, u64),
    Numbered(ProducerId),
}

impl ProducerKey {
    /// This producer's bits in a partition's filter of forgotten ones.
    pub(super) fn filter_bits(self) -> u64 {
        let (first, second) = match self {
            Self::Named(first, second) => (first, second),
            Self::Numbered(ProducerId(id)) => (id as u64, id as u64 / 64),
        };
        1 << (first % 64) | 1 << (second % 64)
    }

    pub(super) fn is_kafka(self) -> bool {
        matches!(self, Self::Numbered(_))
    }

    pub(super) fn first_sequence(self) -> u64 {
        match self {
            Self::Named(..) => 1,
            Self::Numbered(_) => 0,
        }
    }

    pub(super) fn wrap(self, sequence: u64) -> u64 {
        match self {
            Self::Named(..) => sequence,
            Self::Numbered(_) => sequence % KAFKA_SEQUENCES,
        }
    }
}

/// An idempotent batch's producer, epoch and first sequence number.
#[derive(Clone, Copy)]
pub(crate) struct BatchSequence {
    pub(super) key: ProducerKey,
    pub(super) epoch: i64,
    pub(super) sequence: u64,
}

/// An idempotent batch that has been stored.
#[derive(Clone, Copy)]
pub(crate) struct Write {
    pub partition: PartitionId,
    pub batch_sequence: BatchSequence,
    /// Of its first record. For a batch of timers it is the first timer's id.
    pub offset: Offset,
    pub count: u32,
}

/// What to do with a batch that passed its check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Append it, less its first `duplicates` records.
    Append { duplicates: u32 },
    /// All of it is stored already.
    Duplicate { last_offset: Offset },
}
