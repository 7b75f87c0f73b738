//! The histories of a lane's producers, by partition and by age.

use imbl::{OrdMap, OrdSet};

use super::{Claim, History, Producer, ProducerKey, Verdict};
use crate::partitions::{Partition, Partitions};
use crate::{Error, PartitionId};

/// No limit makes a lane forget a producer or a transactional id that was used this lately.
pub const ACTIVE_MS: i64 = 5 * 60 * 1000;
/// Until its upgrade, a lane with this many pairs drops the idlest for each new one.
pub const PAIRS_MAX_BEFORE_UPGRADE: usize = 131_072;
/// One entry forgets no more pairs than this, to keep applying it short.
pub const FORGOTTEN_AT_ONCE: usize = 256;
/// Ages are kept this coarsely, so that most appends leave the order by age alone.
const AGE_STEP_MS: i64 = 1000;

pub(crate) type Pair = (PartitionId, ProducerKey);

/// The idempotent producers of a lane.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Producers {
    pub(crate) by_pair: OrdMap<Pair, History>,
    by_age: OrdSet<(i64, Pair)>,
    /// How many pairs each producer has.
    pair_counts: OrdMap<ProducerKey, u32>,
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

    /// What batches of these producers would add to [`Self::distinct_count`] and [`Self::count`].
    pub fn growth<'a, Name: AsRef<str> + 'a>(
        &self,
        partition: PartitionId,
        producers: impl Iterator<Item = &'a Producer<Name>>,
    ) -> (usize, usize) {
        let keys = producers.filter_map(|producer| Some(producer.claim()?.key));
        let mut new = Vec::from_iter(keys.filter(|key| !self.has((partition, *key))));
        new.sort_unstable();
        new.dedup();
        let unknown = new
            .iter()
            .filter(|key| !self.pair_counts.contains_key(*key));
        (unknown.count(), new.len())
    }

    /// Refuses a later batch of a producer that `partition` does not know.
    pub fn check_begun(
        &self,
        partition: PartitionId,
        producer: &Producer<impl AsRef<str>>,
    ) -> Result<(), Error> {
        match producer.claim() {
            Some(Claim { key, sequence, .. }) if !self.has((partition, key)) => {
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
        let idle = idlest.take_while(|(at_ms, _)| at_ms.saturating_add(AGE_STEP_MS) <= before_ms);
        idle.count()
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

    /// Never false of a producer that the partition has forgotten.
    fn may_have_forgotten(&self, (id, key): Pair, partition: &Partition) -> bool {
        let bits = key.filter_bits();
        let is_unfiltered = key.is_kafka() && self.upgraded_after.is_none_or(|last| id <= last);
        (is_unfiltered && partition.extent.end > 0) || partition.forgotten_producers & bits == bits
    }

    /// `has_deletions` says whether the partition may have replaced one that knew the producer.
    pub(crate) fn check(
        &self,
        (id, partition): (PartitionId, &Partition),
        claim: Claim,
        count: u32,
        has_deletions: bool,
    ) -> Result<Verdict, Error> {
        let (pair, got) = ((id, claim.key), claim.sequence);
        let expected = claim.key.first_sequence();
        let may_be_forgotten = || self.may_have_forgotten(pair, partition);
        match self.by_pair.get(&pair) {
            Some(history) if claim.epoch == history.epoch => {
                history.judge(claim, count, may_be_forgotten)
            }
            Some(history) if claim.epoch < history.epoch => Err(Error::StaleProducerEpoch {
                current: history.epoch,
                got: claim.epoch,
            }),
            _ if got == expected => Ok(Verdict::Append { duplicates: 0 }),
            None if may_be_forgotten() => Ok(Verdict::Append { duplicates: 0 }),
            // As in Kafka, whose clients do not all recover from a refusal.
            None if has_deletions && claim.key.is_kafka() => Ok(Verdict::Append { duplicates: 0 }),
            _ => Err(Error::SequenceGap { expected, got }),
        }
    }

    /// Notes an appended batch, by its first offset and its count.
    pub(crate) fn record(
        &mut self,
        (partition, claim): (PartitionId, Claim),
        offsets: (u64, u32),
        time_ms: i64,
        partitions: &mut Partitions,
    ) {
        let (pair, is_upgraded) = ((partition, claim.key), self.upgraded_after.is_some());
        let written_ms = time_ms - time_ms % AGE_STEP_MS;
        if let Some(history) = self.by_pair.get_mut(&pair) {
            history.extend(claim, offsets, is_upgraded);
            if history.written_ms != written_ms {
                self.by_age.remove(&(history.written_ms, pair));
                self.by_age.insert((written_ms, pair));
                history.written_ms = written_ms;
            }
            return;
        }
        if !is_upgraded && self.count() >= PAIRS_MAX_BEFORE_UPGRADE {
            self.forget(1, partitions);
        }
        let mut history = History::new(claim, written_ms);
        history.extend(claim, offsets, is_upgraded);
        self.insert(pair, history);
    }

    pub(crate) fn insert(&mut self, pair: Pair, history: History) {
        self.remove(pair);
        *self.pair_counts.entry(pair.1).or_default() += 1;
        self.by_age.insert((history.written_ms, pair));
        self.by_pair.insert(pair, history);
    }

    pub(crate) fn expire(&mut self, before_ms: i64, partitions: &mut Partitions) {
        self.forget(self.idle_since(before_ms, FORGOTTEN_AT_ONCE), partitions);
    }

    /// Drops the idlest pairs, and notes them in their partitions' filters.
    pub(crate) fn forget(&mut self, count: usize, partitions: &mut Partitions) {
        for _ in 0..count.min(FORGOTTEN_AT_ONCE) {
            let Some(&(_, pair @ (id, key))) = self.by_age.get_min() else {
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

    pub(crate) fn retire(&mut self, partition: PartitionId) {
        for pair in Vec::from_iter(self.of(partition).map(|(pair, _)| *pair)) {
            self.remove(pair);
        }
    }

    fn remove(&mut self, pair: Pair) {
        let Some(history) = self.by_pair.remove(&pair) else {
            return;
        };
        self.by_age.remove(&(history.written_ms, pair));
        if let Some(count @ 2..) = self.pair_counts.remove(&pair.1) {
            self.pair_counts.insert(pair.1, count - 1);
        }
    }
}
