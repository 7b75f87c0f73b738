//! Short ids of partitions, for RocketMQ's message ids, which have no room for whole ones.
//!
//! A new partition gets an id whose short form no other has.

use imbl::OrdMap;
use millrace_model::{PartitionId, TopicId};

use crate::definition::Topic;
use crate::footprint::map_row_bytes;

/// The low bits of a [`PartitionId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShortId(u32);

impl ShortId {
    pub const BITS: u32 = 22;

    pub fn of(number: u64) -> Self {
        Self((number % (1 << Self::BITS)) as u32)
    }

    pub fn get(self) -> u32 {
        self.0
    }
}

/// Partitions of one topic whose short ids follow each other. Most topics are one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    topic: TopicId,
    first_number: u32,
    count: u32,
}

type Key = (ShortId, PartitionId);

/// Every partition's short id, by the first of its run. It is not stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ShortIds(OrdMap<Key, Run>);

fn runs(topic: &Topic) -> impl Iterator<Item = (Key, Run)> {
    let mut next_number = 0;
    let runs =
        (topic.partitions).chunk_by(|a, b| ShortId::of(a.id.0).0 + 1 == ShortId::of(b.id.0).0);
    runs.map(move |places| {
        let (first, count) = (places[0].id, places.len() as u32);
        let run = Run {
            topic: topic.id,
            first_number: next_number,
            count,
        };
        next_number += count;
        ((ShortId::of(first.0), first), run)
    })
}

impl ShortIds {
    pub const RUN_BYTES: usize = map_row_bytes::<Key, Run>();

    pub fn add(&mut self, topic: &Topic) {
        self.0.extend(runs(topic));
    }

    pub fn remove(&mut self, topic: &Topic) {
        runs(topic).for_each(|(key, _)| _ = self.0.remove(&key));
    }

    /// The topic, and the partition's number in it.
    pub fn find(&self, id: ShortId) -> Option<(TopicId, u32)> {
        let ((first, _), run) = self.0.get_prev(&(id, PartitionId(u64::MAX)))?;
        let at = id.0 - first.0;
        (at < run.count).then(|| (run.topic, run.first_number + at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{Catalog, CatalogEntry};
    use crate::cluster::{Cluster, tests::info};
    use crate::topics::{Expect, TopicChange};

    #[test]
    fn every_partition_is_found_by_its_short_id_while_ids_wrap_around() {
        let (mut catalog, mut cluster) = (Catalog::default(), Cluster::default());
        cluster.register(&info(1, 1));
        cluster.grow(1);
        catalog.apply(CatalogEntry::Cluster(cluster)).unwrap();
        let mut rng = fastrand::Rng::with_seed(3);
        for step in 0..600 {
            if step % 20 == 0 {
                let last = &mut catalog.counters.partition_id_max.0;
                *last = (*last + 9).next_multiple_of(1 << ShortId::BITS) - rng.u64(1..9);
            }
            let change = match rng.u8(..6) {
                0 => TopicChange::Delete,
                1 => TopicChange::Truncate {
                    revision: None,
                    instance: None,
                },
                _ => TopicChange::Define {
                    expect: Expect::Either,
                    partitions: Some(rng.u32(1..9)),
                    settings: Vec::new(),
                },
            };
            let plan = catalog.plan(&format!("t{}", rng.u8(..12)), &change, 1000);
            if let Some(entry) = plan.ok().and_then(|plan| plan.entry) {
                catalog.apply(entry).unwrap();
                catalog.apply(CatalogEntry::Confirm).unwrap();
            }
            for topic in catalog.topics() {
                for (number, place) in (0..).zip(&topic.partitions) {
                    let found = catalog.partition_by_short_id(ShortId::of(place.id.0));
                    assert_eq!(found, Some((topic, number)), "step {step}");
                }
            }
        }
        assert!(catalog.partition_count() > 20);
    }
}
