//! The producer table against a model that keeps every stored batch for ever.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{Offset, ProducerId};

use super::*;
use crate::entry::{Change, Entry, Records};
use crate::held::HeldChange;
use crate::partitions::PartitionChange;
use crate::settings::Settings;
use crate::{Error, LaneState, PartitionId, TopicId};

const NAMES: [&str; 3] = ["a", "b", "c"];
/// The ids from the number of names up are Kafka's.
const PRODUCERS: usize = 6;

#[derive(Clone, Copy, Debug)]
struct Batch {
    partition: u64,
    producer: usize,
    epoch: i16,
    sequence: u64,
    count: u32,
}

impl Batch {
    fn is_kafka(&self) -> bool {
        self.producer >= NAMES.len()
    }

    fn first_sequence(&self) -> u64 {
        (!self.is_kafka()).into()
    }

    fn end(&self) -> u64 {
        self.sequence + u64::from(self.count)
    }

    fn origin(&self) -> Producer<&'static str> {
        match NAMES.get(self.producer) {
            Some(name) => Producer::Named {
                name,
                epoch: self.epoch.into(),
                sequence: self.sequence,
                idempotent: true,
            },
            None => Producer::Numbered {
                id: ProducerId(self.producer as i64),
                epoch: self.epoch,
                sequence: self.sequence as u32,
            },
        }
    }
}

#[derive(Default)]
struct Rig {
    state: LaneState,
    now_ms: i64,
    /// Every stored batch, with its first offset and whether the lane was upgraded by then.
    stored: Vec<(Batch, u64, bool)>,
    /// For each remembered pair, the places in `stored` of its batches in its current epoch.
    remembered: BTreeMap<(u64, usize), Vec<usize>>,
    /// The partitions that have forgotten any producer, or had records before the upgrade.
    forgetful: BTreeSet<u64>,
    forgotten: BTreeSet<(u64, usize)>,
}

impl Rig {
    fn apply(&mut self, change: Change<'_>) {
        let time_ms = self.now_ms;
        self.state.apply(&Entry { time_ms, change }, 0);
    }

    fn create(&mut self, partition: u64) {
        self.apply(Change::PartitionChange(PartitionChange {
            sequence: partition,
            topic: TopicId(partition),
            rules: Settings::default().rules(),
            partitions: vec![PartitionId(partition)],
            retired: Vec::new(),
        }));
    }

    fn judge(&self, batch: Batch) -> Result<Verdict, Error> {
        (self.state).check_append(PartitionId(batch.partition), &batch.origin(), batch.count)
    }

    /// Timers have ids in place of offsets.
    fn store(&mut self, batch: Batch, as_timers: bool) {
        let (partition, count) = (PartitionId(batch.partition), batch.count);
        let producer = batch.origin();
        let mut first = self.state.partitions().get(partition).unwrap().extent.end;
        let change = if as_timers {
            first = Offset(1_000_000 + 10 * self.stored.len() as u64);
            Change::Held(HeldChange::Accept {
                partition,
                first_id: first.0,
                count,
                producer,
            })
        } else {
            Change::Records(Records {
                partition,
                base_offset: first,
                count,
                unpacked_bytes: None,
                producer,
                dead_letters: None,
                held: None,
                event: None,
            })
        };
        self.apply(change);
        let own = self.remembered.entry((batch.partition, batch.producer));
        let own = own.or_default();
        own.retain(|at| self.stored[*at].0.epoch == batch.epoch);
        own.push(self.stored.len());
        self.stored.push((batch, first.0, self.state.is_upgraded()));
    }

    fn forget(&mut self, change: Change<'_>) {
        self.apply(change);
        self.remembered.retain(|pair, own| {
            let origin = self.stored[own[0]].0.origin();
            let is_known = (self.state.producers())
                .check_begun(PartitionId(pair.0), &origin)
                .is_ok();
            if !is_known {
                self.forgetful.insert(pair.0);
                self.forgotten.insert(*pair);
            }
            is_known
        });
    }

    fn of_epoch(&self, batch: Batch) -> impl Iterator<Item = &(Batch, u64, bool)> {
        let key = |it: &Batch| (it.partition, it.producer, it.epoch);
        (self.stored.iter()).filter(move |(it, ..)| key(it) == key(&batch))
    }

    fn offsets_of(&self, batch: Batch, sequence: u64) -> Vec<u64> {
        let own = self.of_epoch(batch);
        let holding = own.filter(|(it, ..)| (it.sequence..it.end()).contains(&sequence));
        Vec::from_iter(holding.map(|(it, first, _)| first + sequence - it.sequence))
    }

    /// Checks the verdict on `batch`, and returns what is to be stored of it.
    fn check(&self, batch: Batch) -> Option<Batch> {
        let pair = (batch.partition, batch.producer);
        let own = self.remembered.get(&pair).map_or(&[][..], |own| own);
        let last = own.last().map(|at| self.stored[*at].0);
        let is_first = batch.sequence == batch.first_sequence();
        let is_next = match last {
            Some(last) if last.epoch == batch.epoch => last.end() == batch.sequence,
            Some(last) => last.epoch < batch.epoch && is_first,
            None => is_first || self.forgotten.contains(&pair),
        };
        let key = |it: &Batch| (it.epoch, it.sequence, it.count);
        let mut recent = own.iter().rev().take(5);
        let is_retry = recent.any(|at| key(&self.stored[*at].0) == key(&batch));
        let are_stored =
            |end| (batch.sequence..end).all(|it| !self.offsets_of(batch, it).is_empty());
        let verdict = self.judge(batch);
        let what = format!("{verdict:?} for {batch:?}");
        assert!(
            !is_next || verdict == Ok(Verdict::Append { duplicates: 0 }),
            "{what}"
        );
        assert!(
            !is_retry || matches!(verdict, Ok(Verdict::Duplicate { .. })),
            "{what}"
        );
        match verdict {
            Ok(Verdict::Append { duplicates: 0 }) => {
                let may_be_forgotten = self.forgetful.contains(&batch.partition)
                    || (batch.is_kafka() && !self.state.is_upgraded());
                assert!(is_next || (last.is_none() && may_be_forgotten), "{what}");
                return Some(batch);
            }
            Ok(Verdict::Append { duplicates }) => {
                let sequence = batch.sequence + u64::from(duplicates);
                assert!(!batch.is_kafka() && are_stored(sequence), "{what}");
                assert_eq!(Some(sequence), last.map(|last| last.end()), "{what}");
                let count = batch.count - duplicates;
                return Some(Batch {
                    sequence,
                    count,
                    ..batch
                });
            }
            Ok(Verdict::Duplicate { last_offset }) => {
                let offsets = self.offsets_of(batch, batch.end() - 1);
                assert!(
                    are_stored(batch.end()) && offsets.contains(&last_offset.0),
                    "{what}"
                );
                let is_exact = own.iter().all(|at| self.stored[*at].2);
                assert!(!batch.is_kafka() || !is_exact || is_retry, "{what}");
            }
            Err(Error::DuplicateOffsetUnknown { .. }) => assert!(are_stored(batch.end()), "{what}"),
            Err(_) => {}
        }
        None
    }

    /// Mostly the producer's next batch or a retry, and sometimes anything.
    fn invent(&self, rng: &mut fastrand::Rng, partitions: u64) -> Batch {
        let mut batch = Batch {
            partition: rng.u64(1..=partitions),
            producer: rng.usize(..PRODUCERS),
            epoch: 0,
            sequence: 0,
            count: rng.u32(1..4),
        };
        let is_own = |it: &&Batch| (it.partition, it.producer) == (batch.partition, batch.producer);
        let own = Vec::from_iter(self.stored.iter().map(|it| &it.0).filter(is_own));
        let first = batch.first_sequence();
        (batch.epoch, batch.sequence) = own.last().map_or((0, first), |it| (it.epoch, it.end()));
        match rng.u32(..100) {
            ..15 if !own.is_empty() => return *own[own.len() - 1 - rng.usize(..own.len().min(7))],
            15..35 => batch.sequence = rng.u64(first..batch.sequence + 4),
            35..42 => batch.sequence += 2,
            42 => (batch.epoch, batch.sequence) = (batch.epoch + 1, first + rng.u64(..2)),
            43 => batch.epoch = (batch.epoch - 1).max(0),
            _ => {}
        }
        batch
    }
}

#[test]
fn success_or_duplicate_is_said_only_of_what_is_stored_and_always_of_a_retry() {
    for seed in 0..150 {
        println!("seed {seed}");
        let (mut rng, mut rig, mut partitions) =
            (fastrand::Rng::with_seed(seed), Rig::default(), 1);
        let (upgrade_step, forgetting) = ([0, 0, 100][seed as usize % 3], rng.u32(..12));
        rig.create(1);
        for step in 0..500 {
            rig.now_ms += rng.i64(0..500);
            if step == upgrade_step {
                rig.apply(Change::Upgrade);
                rig.forgetful.extend(1..=partitions);
            }
            match rng.u32(..300) {
                0 => {
                    partitions += 1;
                    rig.create(partitions);
                }
                1..4 => {
                    let mut restored = LaneState::default();
                    (rig.state.clone().into_chunks()).for_each(|it| restored.restore(&it).unwrap());
                    assert_eq!(restored.producers(), rig.state.producers());
                }
                roll if roll < 4 + forgetting => match rng.bool() {
                    true => rig.forget(Change::ForgetProducers { count: 2 }),
                    false => {
                        let before_ms = rig.now_ms - rng.i64(0..5000);
                        rig.forget(Change::ExpireProducers { before_ms });
                    }
                },
                _ => {
                    if let Some(new) = rig.check(rig.invent(&mut rng, partitions)) {
                        rig.store(new, !new.is_kafka() && rng.u32(..4) == 0);
                    }
                }
            }
            let distinct = BTreeSet::from_iter(rig.remembered.keys().map(|pair| pair.1));
            let table = rig.state.producers();
            assert_eq!(table.distinct_count(), distinct.len());
            assert_eq!(table.count(), rig.remembered.len());
        }
    }
}
