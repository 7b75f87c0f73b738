//! One producer's latest writes to one partition, by which its retries are recognised.

use millrace_model::Offset;
use serde::{Deserialize, Serialize};

use super::producer::{BatchSequence, KAFKA_SEQUENCES, ProducerKey, Verdict, Write};
use crate::error::Error;
use crate::footprint::heap_bytes;

/// Batches that follow each other in both sequence and offset count as one run.
const RUNS_MAX: usize = 16;
/// As in Kafka, whose producers have no more in flight.
const KAFKA_BATCHES_MAX: usize = 5;
/// A Wire v2 producer is counted with at least this many, since its next runs cannot be refused.
const RUNS_COUNTED_MIN: usize = 8;
/// Set in the sequence of a run that is exactly one Kafka batch. Kafka's sequences leave it free.
/// Runs from before the lane's upgrade lack it, since they may join several batches.
const ONE_BATCH: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(4))]
struct Run {
    sequence: u64,
    offset: Offset,
    count: u32,
}

impl Run {
    /// The offset of `sequence`, and how many records of the run precede it.
    fn find(&self, key: ProducerKey, sequence: u64) -> Option<(Offset, u64)> {
        let position = match key.is_kafka() {
            true => key.wrap(sequence.wrapping_sub(self.sequence)),
            false => sequence.checked_sub(self.sequence)?,
        };
        (position < self.count.into()).then(|| (self.offset.saturating_add(position), position))
    }
}

/// One producer's recent writes to one partition. Its runs leave no sequence out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub epoch: i64,
    /// When it last wrote, rounded down to a second.
    pub written_ms: i64,
    /// The sequence that its next batch must start with.
    pub next_sequence: u64,
    runs: Vec<Run>,
}

/// The memory that is counted for this many of a producer's runs.
pub(super) const fn run_bytes(is_kafka: bool, count: usize) -> usize {
    let least = if is_kafka {
        KAFKA_BATCHES_MAX
    } else {
        RUNS_COUNTED_MIN
    };
    heap_bytes(size_of::<Run>() * if count > least { count } else { least })
}

impl History {
    pub(super) fn run_bytes(&self, key: ProducerKey) -> usize {
        run_bytes(key.is_kafka(), self.runs.len())
    }

    /// To be extended with the batch of `batch_sequence`.
    pub(super) fn new(batch_sequence: BatchSequence, written_ms: i64) -> Self {
        Self {
            epoch: batch_sequence.epoch,
            written_ms,
            next_sequence: batch_sequence.sequence,
            runs: Vec::with_capacity(1),
        }
    }

    /// Checks the sequence of a batch of this epoch. A producer that was forgotten may have resumed
    /// at any sequence, so nothing is then known of sequences before its first run.
    pub(super) fn check(
        &self,
        BatchSequence { key, sequence, .. }: BatchSequence,
        count: u32,
        may_be_forgotten: impl FnOnce() -> bool,
    ) -> Result<Verdict, Error> {
        if sequence == self.next_sequence {
            return Ok(Verdict::Append { duplicates: 0 });
        }
        let gap = Error::SequenceGap {
            expected: self.next_sequence,
            got: sequence,
        };
        let last_delta = u64::from(count).saturating_sub(1);
        let last = key.wrap(sequence.saturating_add(last_delta));
        let mut runs = self.runs.iter().rev();
        let found = runs.find_map(|run| Some((run, run.find(key, last)?)));
        // A Kafka batch is a duplicate only as a whole. Wire v2 checks record by record.
        if key.is_kafka() {
            let (run, (last_offset, position)) = found.ok_or_else(|| gap.clone())?;
            let is_repeat = match run.sequence & ONE_BATCH {
                0 => position >= last_delta,
                _ => position == last_delta && run.count == count,
            };
            return (is_repeat.then_some(Verdict::Duplicate { last_offset })).ok_or(gap);
        }
        let is_in_runs = (self.runs.first()).is_some_and(|run| run.sequence <= sequence);
        if sequence > self.next_sequence || (!is_in_runs && may_be_forgotten()) {
            return Err(gap);
        }
        match found {
            Some((_, (last_offset, _))) => Ok(Verdict::Duplicate { last_offset }),
            None if last < self.next_sequence => {
                Err(Error::DuplicateOffsetUnknown { sequence: last })
            }
            None => Ok(Verdict::Append {
                duplicates: (self.next_sequence - sequence) as u32,
            }),
        }
    }

    pub(super) fn extend(&mut self, write: Write, is_upgraded: bool) {
        let Write {
            batch_sequence,
            offset,
            count,
            ..
        } = write;
        if batch_sequence.epoch != self.epoch {
            self.epoch = batch_sequence.epoch;
            self.runs.clear();
        }
        let stands_alone = is_upgraded && batch_sequence.key.is_kafka();
        match self.runs.last_mut() {
            // A run stays well short of a wrap, or one sequence would name two of its records.
            Some(run)
                if !stands_alone
                    && batch_sequence.sequence == self.next_sequence
                    && run.offset.checked_add(run.count.into()) == Some(offset)
                    && u64::from(run.count) + u64::from(count) < KAFKA_SEQUENCES / 4 =>
            {
                run.count += count;
            }
            _ => {
                let (runs_max, sequence) = match stands_alone {
                    true => (KAFKA_BATCHES_MAX, batch_sequence.sequence | ONE_BATCH),
                    false => (RUNS_MAX, batch_sequence.sequence),
                };
                let excess = (self.runs.len() + 1).saturating_sub(runs_max);
                self.runs.drain(..excess);
                self.runs.reserve_exact(1);
                self.runs.push(Run {
                    sequence,
                    offset,
                    count,
                });
            }
        }
        self.next_sequence = batch_sequence
            .key
            .wrap(batch_sequence.sequence.saturating_add(count.into()));
    }
}
