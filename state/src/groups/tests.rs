//! Groups and offsets within a lane's state, through its entries.

use std::collections::BTreeMap;

use millrace_model::Offset;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::catalog::CatalogEntry;
use crate::entry::{Change, Entry};
use crate::offsets::{self, Commit, OffsetChange};
use crate::topics::{Expect, TopicChange};
use crate::{Catalog, LaneId, LaneState, PartitionId, Topic};

/// A catalog and its one lane.
struct World {
    catalog: Catalog,
    lane: LaneState,
}

impl World {
    fn new() -> Self {
        let mut catalog = Catalog::default();
        catalog
            .apply(CatalogEntry::Cluster(crate::cluster::tests::founded(&[1])))
            .unwrap();
        Self {
            catalog,
            lane: LaneState::default(),
        }
    }

    fn apply(&mut self, change: Change<'_>) {
        let time_ms = self.lane.time_ms() + 1;
        let stored = Entry { time_ms, change }.encode(Vec::new());
        self.lane.apply(&Entry::decode(&stored).unwrap().0, 0);
    }

    fn change_topic(&mut self, name: &str, change: TopicChange) {
        let plan = self.catalog.plan(name, &change, 100_000);
        if let Some(entry) = plan.ok().and_then(|plan| plan.entry) {
            self.catalog.apply(entry).unwrap();
            let change = self.catalog.partition_changes_for(LaneId(0)).next();
            let pieces = Vec::from_iter(change.unwrap().pieces(2));
            let (last, rest) = pieces.split_last().unwrap();
            rest.iter()
                .for_each(|piece| self.apply(Change::PartitionPiece(piece.clone())));
            self.apply(Change::PartitionChange(last.clone()));
            self.catalog.apply(CatalogEntry::Confirm).unwrap();
        }
    }

    fn define(&mut self, name: &str, partitions: u32) {
        let change = TopicChange::Define {
            expect: Expect::Either,
            partitions: Some(partitions),
            settings: Vec::new(),
        };
        self.change_topic(name, change);
    }

    fn commit(&mut self, group: &str, commit: Commit) -> Result<(), Error> {
        let commits = vec![commit];
        let allowed = self.lane.offsets().check_commit(group, &commits);
        let change = OffsetChange::Commit(commits);
        allowed.map(|()| self.apply(Change::Offsets { group, change }))
    }

    /// Changes a group that reads every topic.
    fn edit(&mut self, group: &str, edit: impl FnOnce(&mut Group)) {
        let known = self.lane.groups().get(group).map(|old| Group::clone(old));
        let mut state = known.unwrap_or(Group::new(Subscription::Pattern("*".into()), 0));
        let topics: Vec<&Topic> = self.catalog.topics().map(|topic| &**topic).collect();
        state.follow(&topics, self.catalog.sequence(), 0);
        edit(&mut state);
        let old = self.lane.groups().get(group).ok();
        match old.and_then(|old| state.change_from(old)) {
            Some(change) => self.apply(Change::GroupMembers { group, change }),
            None => self.apply(Change::Group {
                group,
                state: state.clone().into(),
            }),
        }
        assert_eq!(**self.lane.groups().get(group).unwrap(), state);
    }

    fn restored(&self) -> LaneState {
        let mut restored = LaneState::default();
        for chunk in self.lane.clone().into_chunks() {
            restored.restore(&chunk).unwrap();
        }
        restored
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    #[test]
    fn any_history_keeps_exactly_the_live_commits_and_survives_a_checkpoint(
        steps in prop::collection::vec((0..12, 0..3_usize, 0..3_usize, 0..6_u32), 0..80),
    ) {
        let mut world = World::new();
        let mut model: BTreeMap<(&str, PartitionId), u64> = BTreeMap::new();
        // Commits made out before later topic changes, as a slow request's would be.
        let mut drafts: Vec<Commit> = Vec::new();
        for (offset, (action, topic, group, number)) in (0..).zip(steps) {
            let (topic, group) = (["a", "b", "c"][topic], ["g", "g1", "h"][group]);
            match action {
                0 | 1 => world.define(topic, number + 1),
                2 => world.change_topic(topic, match number % 2 {
                    0 => TopicChange::Delete,
                    _ => TopicChange::Truncate { revision: None, instance: None },
                }),
                3 | 4 => drafts.extend(world.catalog.topic(topic).ok().and_then(|topic| {
                    Commit::new(topic, number.into(), Offset(1000 - offset)).ok()
                })),
                5 | 6 => if let Some(commit) = drafts.pop() {
                    model.insert((group, commit.partition), commit.offset.0);
                    let change = OffsetChange::Commit(vec![commit]);
                    world.apply(Change::Offsets { group, change });
                },
                7 | 8 => world.edit(group, |state| drop(state.join("m", number.into(), 0))),
                9 => world.edit(group, |state| {
                    state.leave(|id| id.ends_with(&number.to_string()), 0);
                }),
                10 => {
                    let partition = PartitionId(number.into());
                    model.remove(&(group, partition));
                    let change = OffsetChange::Delete(vec![partition]);
                    world.apply(Change::Offsets { group, change });
                }
                _ => {
                    model.retain(|(name, _), _| *name != group);
                    world.apply(Change::DeleteGroup { group });
                }
            }
            model.retain(|(_, id), _| world.lane.partitions().get(*id).is_ok());

            let offsets = world.lane.offsets();
            let stored = offsets.iter().map(|(name, one)| ((&**name, one.partition), one.offset.0));
            prop_assert_eq!(&stored.collect::<BTreeMap<_, _>>(), &model);
            let mut names: Vec<&str> = model.keys().map(|(name, _)| *name).collect();
            names.dedup();
            prop_assert_eq!(offsets.groups().collect::<Vec<_>>(), names);
            prop_assert_eq!(world.lane.group_count(), std::collections::BTreeSet::from_iter(world.lane.groups_used_ms()).len());
            for (_, group) in world.lane.groups().live() {
                let partitions: usize = group.sources().iter().map(Source::partitions).sum();
                prop_assert_eq!(group.assignments().concat().len(), partitions);
            }
        }
        prop_assert_eq!(world.restored(), world.lane);
    }
}

#[test]
fn a_full_table_refuses_new_commits_and_still_moves_old_ones() {
    let mut world = World::new();
    world.define("t", 1);
    let commit = Commit {
        metadata: "m".repeat(offsets::METADATA_BYTES_MAX).into(),
        ..Commit::new(world.catalog.topic("t").unwrap(), 0, Offset(1)).unwrap()
    };
    let stored = (0..)
        .take_while(|number| {
            world
                .commit(&format!("{number:05}"), commit.clone())
                .is_ok()
        })
        .count();
    assert!(stored * offsets::METADATA_BYTES_MAX <= offsets::TABLE_BYTES_MAX);
    assert_eq!(world.lane.offsets().count(), stored);

    let refused = world.commit("other", commit.clone());
    assert!(matches!(refused, Err(Error::LimitExceeded { .. })));
    world.commit("00000", commit.clone()).unwrap();
    world.apply(Change::DeleteGroup { group: "00001" });
    world.commit("other", commit).unwrap();
}

#[test]
fn a_commit_made_out_before_a_deletion_is_refused_after_it_and_after_a_checkpoint() {
    let mut world = World::new();
    world.define("t", 2);
    let commit = Commit::new(world.catalog.topic("t").unwrap(), 1, Offset(7)).unwrap();
    world.change_topic("t", TopicChange::Delete);
    world.lane = world.restored();
    assert_eq!(world.commit("g", commit), Err(Error::PartitionRetired));
}

#[test]
fn an_older_catalog_does_not_take_added_partitions_back() {
    let mut world = World::new();
    world.define("t", 1);
    let old = world.catalog.clone();
    world.define("t", 3);
    world.edit("g", |group| drop(group.join("m", 0, 0)));
    world.catalog = old;
    world.edit("g", |_| {});
    let group = world.lane.groups().get("g").unwrap();
    assert_eq!((group.generation(), group.assignments()[0].len()), (1, 3));
}

#[test]
fn a_full_group_has_distinct_ids_and_refuses_one_more() {
    let mut group = Group::new(Subscription::Topic("t".into()), 0);
    for random in (0..MEMBERS_MAX as u64).map(|count| 9_999 + count / 2 * 2) {
        group.join("m", random, 0).unwrap();
    }
    assert_eq!(group.members()[..2], ["m-9999", "m-0000"]);
    let distinct: OrdSet<String> = group.members().iter().cloned().collect();
    assert_eq!(distinct.len(), MEMBERS_MAX);
    let refused = group.join("m", 0, 0);
    assert!(matches!(refused, Err(Error::LimitExceeded { .. })));
}

#[test]
fn a_kafka_group_whose_record_is_dropped_keeps_the_time_at_which_it_was_left() {
    let mut world = World::new();
    world.apply(Change::Upgrade);
    world.define("t", 1);
    let commit = Commit::new(world.catalog.topic("t").unwrap(), 0, Offset::ZERO).unwrap();
    world.commit("0", commit).unwrap();
    let left_ms = world.lane.time_ms() + 1;
    for number in 0..=crate::kafka_groups::EMPTY_GROUPS_MAX {
        let (group, record) = (number.to_string().into(), Arc::default());
        world.apply(Change::KafkaGroup { group, record });
    }
    assert!(world.lane.kafka_groups().get("0").is_none());
    assert_eq!(
        world.lane.group_count(),
        crate::kafka_groups::EMPTY_GROUPS_MAX + 1
    );
    assert_eq!(world.restored().group_used_ms("0"), Some(left_ms));
    assert!(
        world
            .lane
            .groups_used_ms()
            .any(|used| used == (left_ms, "0"))
    );
}

#[test]
fn a_join_logs_what_it_changes_however_large_the_group() {
    let mut world = World::new();
    world.define("t", 2000);
    for random in 0..200 {
        world.edit("g", |group| drop(group.join("member", random, 0)));
    }
    let old = world.lane.groups().get("g").unwrap();
    let mut new = Group::clone(old);
    new.join("member", 200, 0).unwrap();
    let change = Change::GroupMembers {
        group: "g",
        change: new.change_from(old).unwrap(),
    };
    assert!(Entry { time_ms: 0, change }.encode(Vec::new()).len() < 128);
}

#[test]
fn pending_intents_survive_a_checkpoint_and_show_only_as_they_are_confirmed() {
    let mut catalog = World::new().catalog;
    let define = TopicChange::Define {
        expect: Expect::Absent,
        partitions: Some(2),
        settings: Vec::new(),
    };
    for name in ["a", "b", "c"] {
        let intended = catalog.plan(name, &define, 6).unwrap().intended().unwrap();
        let stored = CatalogEntry::Intend(vec![intended]).encode();
        catalog
            .apply(CatalogEntry::decode(&stored).unwrap())
            .unwrap();
    }
    assert!(catalog.plan("d", &define, 6).is_err());
    assert_eq!((catalog.topics().len(), catalog.sequence()), (0, 0));
    catalog.apply(CatalogEntry::ConfirmMany(2)).unwrap();
    assert_eq!((catalog.topics().len(), catalog.sequence()), (2, 2));
    assert!(catalog.changed_since(0).unwrap().eq(["a", "b"]));
    let mut restored = Catalog::default();
    catalog
        .clone()
        .into_chunks()
        .for_each(|chunk| restored.restore(&chunk).unwrap());
    assert_eq!(restored, catalog);
    assert!(restored.changed_since(0).is_none());
    assert!(
        restored
            .partition_changes_for(LaneId(0))
            .map(|it| it.sequence)
            .eq([3])
    );
}
