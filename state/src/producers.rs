//! Idempotent publishing: what a lane remembers of each producer on each partition.
//!
//! - At most [`PRODUCERS_MAX`] pairs of producer and partition; past that the idlest is dropped.
//! - For each pair, where its last [`RUNS_MAX`] unbroken runs of records lie.

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher13;

use crate::transactions::Decision;
use crate::{Error, PartitionId};

/// The pairs of producer and partition that one lane remembers.
pub const PRODUCERS_MAX: usize = 131_072;
/// Batches that follow each other in both sequence and offset count as one run.
pub const RUNS_MAX: usize = 16;
/// One entry forgets no more than this, to keep applying it short.
const EXPIRIES_MAX: usize = 256;
/// Ages are kept this coarsely, so that most appends leave the order by age alone.
const AGE_STEP_MS: i64 = 1000;
/// Kafka's sequences wrap to 0 here.
const KAFKA_SEQUENCES: u64 = 1 << 31;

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
        id: i64,
        epoch: i16,
        sequence: u32,
    },
    /// A Kafka producer inside a transaction.
    Transactional {
        id: i64,
        epoch: i16,
        sequence: u32,
    },
    /// A Wire v2 producer inside a transaction. `name` is its transactional id.
    NamedTransactional {
        name: Name,
        id: i64,
        epoch: i64,
        sequence: u64,
    },
    /// The broker, ending the transaction whose first record here is at `first_offset`.
    Marker {
        name: Name,
        id: i64,
        epoch: i64,
        decision: Decision,
        first_offset: u64,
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
    pub fn transaction(&self) -> Option<i64> {
        match *self {
            Self::Transactional { id, .. }
            | Self::NamedTransactional { id, .. }
            | Self::Marker { id, .. } => Some(id),
            _ => None,
        }
    }

    /// `None` if this producer's batches are appended unchecked.
    pub(crate) fn claim(&self) -> Option<Claim> {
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
        Some(Claim {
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
    Numbered(i64),
}

impl ProducerKey {
    /// This producer's bits in a partition's filter of forgotten ones. Kafka needs none: it lets
    /// any unknown producer start anywhere.
    pub(crate) fn filter_bits(self) -> u64 {
        match self {
            Self::Named(first, second) => 1 << (first % 64) | 1 << (second % 64),
            Self::Numbered(_) => 0,
        }
    }

    fn first_sequence(self) -> u64 {
        match self {
            Self::Named(..) => 1,
            Self::Numbered(_) => 0,
        }
    }

    fn wrap(self, sequence: u64) -> u64 {
        match self {
            Self::Named(..) => sequence,
            Self::Numbered(_) => sequence % KAFKA_SEQUENCES,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Claim {
    key: ProducerKey,
    epoch: i64,
    sequence: u64,
}

/// What to do with a batch that passed its check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Append it, less its first `duplicates` records.
    Append { duplicates: u32 },
    /// All of it is stored already.
    Duplicate { last_offset: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Run {
    sequence: u64,
    offset: u64,
    count: u32,
}

/// One producer's recent writes to one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub epoch: i64,
    /// When it last wrote, rounded down to a second.
    pub written_ms: i64,
    /// The sequence that its next batch must start with.
    pub next_sequence: u64,
    runs: Vec<Run>,
}

impl History {
    fn offset_of(&self, key: ProducerKey, sequence: u64) -> Option<u64> {
        self.runs.iter().rev().find_map(|run| {
            let position = key.wrap(sequence.wrapping_sub(run.sequence));
            (position < run.count.into()).then(|| run.offset.saturating_add(position))
        })
    }

    fn judge(&self, claim: Claim, count: u32) -> Result<Verdict, Error> {
        let Claim { key, sequence, .. } = claim;
        if sequence == self.next_sequence {
            return Ok(Verdict::Append { duplicates: 0 });
        }
        let last = key.wrap(sequence.saturating_add(u64::from(count).saturating_sub(1)));
        if let Some(last_offset) = self.offset_of(key, last) {
            return Ok(Verdict::Duplicate { last_offset });
        }
        // Wire v2 judges record by record; a Kafka batch is all or nothing.
        match key {
            ProducerKey::Named(..) if last < self.next_sequence => {
                Err(Error::DuplicateOffsetUnknown { sequence: last })
            }
            ProducerKey::Named(..) if sequence < self.next_sequence => Ok(Verdict::Append {
                duplicates: (self.next_sequence - sequence) as u32,
            }),
            _ => Err(Error::SequenceGap {
                expected: self.next_sequence,
                got: sequence,
            }),
        }
    }

    fn extend(&mut self, claim: Claim, offset: u64, count: u32) {
        if claim.epoch != self.epoch {
            self.epoch = claim.epoch;
            self.runs.clear();
        }
        match self.runs.last_mut() {
            // A run stays well short of a wrap, or one sequence would name two of its records.
            Some(run)
                if claim.sequence == self.next_sequence
                    && run.offset.checked_add(run.count.into()) == Some(offset)
                    && u64::from(run.count) + u64::from(count) < KAFKA_SEQUENCES / 4 =>
            {
                run.count += count;
            }
            _ => {
                if self.runs.len() >= RUNS_MAX {
                    self.runs.remove(0);
                }
                self.runs.push(Run {
                    sequence: claim.sequence,
                    offset,
                    count,
                });
            }
        }
        self.next_sequence = claim.key.wrap(claim.sequence.saturating_add(count.into()));
    }
}

pub(crate) type Pair = (PartitionId, ProducerKey);

/// The idempotent producers of a lane.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Producers {
    pub(crate) by_pair: OrdMap<Pair, History>,
    by_age: OrdSet<(i64, Pair)>,
}

impl Producers {
    /// How many pairs of producer and partition are remembered.
    pub fn count(&self) -> usize {
        self.by_pair.len()
    }

    /// Whether `ExpireProducers { before_ms }` would forget any.
    pub fn any_idle_since(&self, before_ms: i64) -> bool {
        let idlest = self.by_age.get_min();
        idlest.is_some_and(|(written_ms, _)| written_ms.saturating_add(AGE_STEP_MS) <= before_ms)
    }

    /// The Kafka producers of a partition, by id.
    pub fn numbered(&self, partition: PartitionId) -> impl Iterator<Item = (i64, &History)> {
        self.of(partition)
            .filter_map(|((_, key), history)| match key {
                ProducerKey::Numbered(id) => Some((*id, history)),
                ProducerKey::Named(..) => None,
            })
    }

    fn of(&self, partition: PartitionId) -> impl Iterator<Item = (&Pair, &History)> {
        let first = (partition, ProducerKey::Named(0, 0));
        let last = (partition, ProducerKey::Numbered(i64::MAX));
        self.by_pair.range(first..=last)
    }

    /// `forgotten` is the partition's filter of producers whose state was dropped.
    pub(crate) fn check(
        &self,
        partition: PartitionId,
        forgotten: u64,
        claim: Claim,
        count: u32,
    ) -> Result<Verdict, Error> {
        let bits = claim.key.filter_bits();
        match self.by_pair.get(&(partition, claim.key)) {
            Some(history) if claim.epoch == history.epoch => history.judge(claim, count),
            Some(history) if claim.epoch < history.epoch => Err(Error::StaleProducerEpoch {
                current: history.epoch,
                got: claim.epoch,
            }),
            None if forgotten & bits == bits => Ok(Verdict::Append { duplicates: 0 }),
            _ if claim.sequence == claim.key.first_sequence() => {
                Ok(Verdict::Append { duplicates: 0 })
            }
            _ => Err(Error::SequenceGap {
                expected: claim.key.first_sequence(),
                got: claim.sequence,
            }),
        }
    }

    /// Notes an appended batch. Returns the pair that was dropped to make room, if any.
    pub(crate) fn record(
        &mut self,
        partition: PartitionId,
        claim: Claim,
        (offset, count): (u64, u32),
        time_ms: i64,
    ) -> Option<Pair> {
        let pair = (partition, claim.key);
        let written_ms = time_ms - time_ms % AGE_STEP_MS;
        if let Some(history) = self.by_pair.get_mut(&pair) {
            history.extend(claim, offset, count);
            if history.written_ms != written_ms {
                self.by_age.remove(&(history.written_ms, pair));
                self.by_age.insert((written_ms, pair));
                history.written_ms = written_ms;
            }
            return None;
        }
        let full = self.count() >= PRODUCERS_MAX;
        let dropped = full.then(|| self.drop_idlest()).flatten();
        let mut history = History {
            epoch: claim.epoch,
            written_ms,
            next_sequence: claim.sequence,
            runs: Vec::with_capacity(1),
        };
        history.extend(claim, offset, count);
        self.insert(pair, history);
        dropped
    }

    pub(crate) fn insert(&mut self, pair: Pair, history: History) {
        self.by_age.insert((history.written_ms, pair));
        self.by_pair.insert(pair, history);
    }

    pub(crate) fn expire(&mut self, before_ms: i64) -> Vec<Pair> {
        std::iter::from_fn(|| self.any_idle_since(before_ms).then(|| self.drop_idlest())?)
            .take(EXPIRIES_MAX)
            .collect()
    }

    pub(crate) fn forget(&mut self, count: u32) -> Vec<Pair> {
        let count = (count as usize).min(EXPIRIES_MAX);
        std::iter::from_fn(|| self.drop_idlest())
            .take(count)
            .collect()
    }

    pub(crate) fn retire(&mut self, partition: PartitionId) {
        let retired: Vec<(i64, Pair)> = self
            .of(partition)
            .map(|(pair, history)| (history.written_ms, *pair))
            .collect();
        for aged in retired {
            self.by_pair.remove(&aged.1);
            self.by_age.remove(&aged);
        }
    }

    fn drop_idlest(&mut self) -> Option<Pair> {
        let (_, pair) = self.by_age.remove_min()?;
        self.by_pair.remove(&pair);
        Some(pair)
    }
}
