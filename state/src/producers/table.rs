//! The histories of a lane's producers, by partition and by age.

use millrace_model::{Offset, PartitionId, ProducerId};

use super::history::{History, run_bytes};
use super::producer::{BatchSequence, Producer, ProducerKey, Verdict, Write};
use crate::error::Error;
use crate::partitions::{Partition, Partitions};
use crate::table::Table;

/// A producer or a transactional id that was used within this time is never evicted.
pub const ACTIVE_MS: i64 = 5 * 60 * 1000;
/// Until its upgrade, a lane with this many pairs drops the idlest for each new one.
pub const PAIRS_MAX_BEFORE_UPGRADE: usize = 131_072;
/// One entry forgets no more pairs than this, to keep applying it short.
pub const FORGOTTEN_AT_ONCE: usize = 256;
/// Write times are rounded to this, so that most appends need not update the index by age.
const AGE_STEP_MS: i64 = 1000;

pub(crate) type Pair = (PartitionId, ProducerKey);

/// Names one producer on one partition.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PairKey(Pair);

/// What a new pair takes in memory, at most.
pub const PAIR_BYTES: usize = Table::<Pair, History>::ROW_BYTES
    + Table::<(i64, Pair), ()>::ROW_BYTES
    + Table::<ProducerKey, u32>::ROW_BYTES
    + run_bytes(false, 1);

/// The idempotent producers of a lane.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Producers {
    pub(crate) by_pair: Table<Pair, History>,
    by_age: Table<(i64, Pair), ()>,
    /// How many pairs each producer has.
    pair_counts: Table<ProducerKey, u32>,
    run_bytes: usize,
    /// Set by the lane's upgrade, to its newest partition then. The filters of that one and those
    /// before it may lack Kafka producers.
    pub(crate) upgraded_after: Option<PartitionId>,
}

impl Producers {
    /// How many pairs of producer and partition are remembered.
    pub fn count(&self) -> usize {
        self.by_pair.len()
    }

    /// How many producers are remembered, on any partition.
    pub fn distinct_count(&self) -> usize {
        self.pair_counts.len()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.by_pair.bytes() + self.by_age.bytes() + self.pair_counts.bytes() + self.run_bytes
    }

    pub(crate) fn dismantle(self) -> impl Iterator<Item = ()> {
        (self.by_pair.dismantle())
            .chain(self.by_age.dismantle())
            .chain(self.pair_counts.dismantle())
    }

    /// What batches of these producers would add to [`Self::distinct_count`] and [`Self::count`].
    pub fn growth<'a, Name: AsRef<str> + 'a>(
        &self,
        partition: PartitionId,
        producers: impl Iterator<Item = &'a Producer<Name>>,
    ) -> (usize, usize) {
        let keys = producers.filter_map(|producer| Some(producer.batch_sequence()?.key));
        let mut new = Vec::from_iter(keys.filter(|key| !self.has((partition, *key))));
        new.sort_unstable();
        new.dedup();
        let unknown = new.iter().filter(|key| !self.pair_counts.contains_key(key));
        (unknown.count(), new.len())
    }

    /// The first pair that batches of these producers would add.
    pub fn first_new<'a, Name: AsRef<str> + 'a>(
        &self,
        partition: PartitionId,
        producers: impl Iterator<Item = &'a Producer<Name>>,
    ) -> Option<PairKey> {
        let mut pairs = producers.filter_map(|it| Some((partition, it.batch_sequence()?.key)));
        pairs.find(|pair| !self.has(*pair)).map(PairKey)
    }

    pub fn remembers(&self, pair: PairKey) -> bool {
        self.has(pair.0)
    }

    /// Refuses a later batch of a producer that `partition` does not know.
    pub fn check_begun(
        &self,
        partition: PartitionId,
        producer: &Producer<impl AsRef<str>>,
    ) -> Result<(), Error> {
        match producer.batch_sequence() {
            Some(BatchSequence { key, sequence, .. }) if !self.has((partition, key)) => {
                Err(Error::SequenceGap {
                    expected: key.first_sequence(),
                    got: sequence,
                })
            }
            _ => Ok(()),
        }
    }

    fn has(&self, pair: Pair) -> bool {
        self.by_pair.contains_key(&pair)
    }

    /// How many of the `most` idlest pairs have had no write since `before_ms`.
    pub fn idle_since(&self, before_ms: i64, most: usize) -> usize {
        let idlest = self.by_age.iter().take(most);
        let idle =
            idlest.take_while(|((at_ms, _), ())| at_ms.saturating_add(AGE_STEP_MS) <= before_ms);
        idle.count()
    }

    /// The Kafka producers of a partition, by id.
    pub fn numbered(&self, partition: PartitionId) -> impl Iterator<Item = (ProducerId, &History)> {
        self.of(partition)
            .filter_map(|((_, key), history)| match key {
                ProducerKey::Numbered(id) => Some((*id, history)),
                ProducerKey::Named(..) => None,
            })
    }

    pub(crate) fn of(&self, partition: PartitionId) -> impl Iterator<Item = (&Pair, &History)> {
        let first = (partition, ProducerKey::Named(0, 0));
        let last = (partition, ProducerKey::Numbered(ProducerId::MAX));
        self.by_pair.range(first..=last)
    }

    /// True for every producer that the partition has forgotten, and for some others.
    fn may_have_forgotten(&self, (id, key): Pair, partition: &Partition) -> bool {
        let bits = key.filter_bits();
        let is_unfiltered = key.is_kafka() && self.upgraded_after.is_none_or(|last| id <= last);
        (is_unfiltered && partition.extent.end > Offset::ZERO)
            || partition.forgotten_producers & bits == bits
    }

    /// `has_deletions` says whether the partition may have replaced one that knew the producer.
    pub(crate) fn check(
        &self,
        id: PartitionId,
        partition: &Partition,
        batch_sequence: BatchSequence,
        count: u32,
        has_deletions: bool,
    ) -> Result<Verdict, Error> {
        let (pair, got) = ((id, batch_sequence.key), batch_sequence.sequence);
        let expected = batch_sequence.key.first_sequence();
        let may_be_forgotten = || self.may_have_forgotten(pair, partition);
        match self.by_pair.get(&pair) {
            Some(history) if batch_sequence.epoch == history.epoch => {
                history.check(batch_sequence, count, may_be_forgotten)
            }
            Some(history) if batch_sequence.epoch < history.epoch => {
                Err(Error::StaleProducerEpoch {
                    current: history.epoch,
                    got: batch_sequence.epoch,
                })
            }
            _ if got == expected => Ok(Verdict::Append { duplicates: 0 }),
            None if may_be_forgotten() => Ok(Verdict::Append { duplicates: 0 }),
            // As in Kafka, whose clients do not all recover from a refusal.
            None if has_deletions && batch_sequence.key.is_kafka() => {
                Ok(Verdict::Append { duplicates: 0 })
            }
            _ => Err(Error::SequenceGap { expected, got }),
        }
    }

    /// Adds a stored batch to its producer's history.
    pub(crate) fn record(&mut self, write: Write, time_ms: i64, partitions: &mut Partitions) {
        let (pair, is_upgraded) = (
            (write.partition, write.batch_sequence.key),
            self.upgraded_after.is_some(),
        );
        let written_ms = time_ms - time_ms % AGE_STEP_MS;
        if let Some(history) = self.by_pair.get_mut(&pair) {
            self.run_bytes -= history.run_bytes(pair.1);
            history.extend(write, is_upgraded);
            self.run_bytes += history.run_bytes(pair.1);
            if history.written_ms != written_ms {
                self.by_age.remove(&(history.written_ms, pair));
                self.by_age.insert((written_ms, pair), ());
                history.written_ms = written_ms;
            }
            return;
        }
        if !is_upgraded && self.count() >= PAIRS_MAX_BEFORE_UPGRADE {
            self.forget(1, partitions);
        }
        let mut history = History::new(write.batch_sequence, written_ms);
        history.extend(write, is_upgraded);
        self.insert(pair, history);
    }

    pub(crate) fn insert(&mut self, pair: Pair, history: History) {
        self.remove(pair);
        match self.pair_counts.get_mut(&pair.1) {
            Some(count) => *count += 1,
            None => _ = self.pair_counts.insert(pair.1, 1),
        }
        self.run_bytes += history.run_bytes(pair.1);
        self.by_age.insert((history.written_ms, pair), ());
        self.by_pair.insert(pair, history);
        assert_eq!(self.by_pair.len(), self.by_age.len());
    }

    pub(crate) fn expire(&mut self, before_ms: i64, partitions: &mut Partitions) {
        self.forget(self.idle_since(before_ms, FORGOTTEN_AT_ONCE), partitions);
    }

    /// Drops the idlest pairs, and notes them in their partitions' filters.
    pub(crate) fn forget(&mut self, count: usize, partitions: &mut Partitions) {
        for _ in 0..count.min(FORGOTTEN_AT_ONCE) {
            let Some((&(_, pair @ (id, key)), ())) = self.by_age.first() else {
                return;
            };
            self.remove(pair);
            if (!key.is_kafka() || self.upgraded_after.is_some())
                && let Some(partition) = partitions.by_id.get_mut(&id)
            {
                partition.forgotten_producers |= key.filter_bits();
            }
        }
    }

    /// Drops up to `most` of a deleted partition's pairs, and returns how many.
    pub(crate) fn retire(&mut self, partition: PartitionId, most: usize) -> usize {
        let pairs = Vec::from_iter(self.of(partition).take(most).map(|(pair, _)| *pair));
        pairs.iter().for_each(|pair| self.remove(*pair));
        pairs.len()
    }

    fn remove(&mut self, pair: Pair) {
        let Some(history) = self.by_pair.remove(&pair) else {
            return;
        };
        self.by_age.remove(&(history.written_ms, pair));
        self.run_bytes -= history.run_bytes(pair.1);
        match self.pair_counts.get_mut(&pair.1) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.pair_counts.remove(&pair.1),
        }
    }
}
