//! The catalog entries that create or change a queue group and its dead-letter topic.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_model::topic::is_valid_topic_name;
use millrace_model::{LaneId, QueueGroupId};

use crate::catalog::{Catalog, CatalogEntry};
use crate::definition::{Definition, Placement, Topic};
use crate::error::{Error, GroupError, QueueError};
use crate::group_topics::{self, GroupTopic};
pub use crate::limits::DEAD_LETTER_TOPICS_KEY;
use crate::offsets::check_group_name;
use crate::queues::{GroupChange, QueueGroup, QueueSettings, ROCKETMQ_GROUPS_MAX, RocketMqChange};
use crate::topics::RESERVED_NAME;

/// Pairs of group and topic, in the whole store.
pub const QUEUE_GROUPS_MAX: usize = 10_000;

/// A change to one group on one topic, and the limits that it must keep to.
#[derive(Clone, Copy, Debug)]
pub struct QueueGroupRequest<'a> {
    pub topic: &'a str,
    pub group: &'a str,
    pub change: &'a GroupChange,
    /// The user whose limit a new dead-letter topic counts against, if any.
    pub owner: Option<&'a Arc<str>>,
    pub owned_topics_max: usize,
    pub partitions_max: u32,
}

/// An allowed change.
#[derive(Clone, Debug)]
pub struct QueuePlan {
    /// To commit in order, each once the one before it is confirmed.
    pub entries: Vec<CatalogEntry>,
    pub group: Arc<QueueGroup>,
}

impl Catalog {
    /// The group's dead-letter topic, unless that was deleted.
    pub fn dead_letter_topic(&self, group: &QueueGroup) -> Option<&Arc<Topic>> {
        let source = self.topic_by_id(group.topic)?;
        let topic = self.topic(&group.settings.dead_letter_topic).ok()?;
        let (_, of_group) = topic.dead_letters_of.as_ref()?;
        (topic.sources().any(|name| name == source.name) && *of_group == group.name)
            .then_some(topic)
    }

    /// Where dead letters go from partition `number` on `lane`: to the partition of that number
    /// or, if someone has put that elsewhere, to another on the lane.
    pub fn dead_letter_partition(
        &self,
        group: &QueueGroup,
        number: u32,
        lane: LaneId,
    ) -> Option<Placement> {
        let places = &self.dead_letter_topic(group)?.partitions;
        let mut choices = places.get(number as usize).into_iter().chain(places);
        choices.find(|place| place.lane == lane).copied()
    }

    /// Checks a change to a group. A new group takes its id and its secret from `random`.
    pub fn plan_queue_group(
        &self,
        request: QueueGroupRequest<'_>,
        random: [u64; 3],
    ) -> Result<QueuePlan, Error> {
        let QueueGroupRequest {
            topic,
            group: name,
            change,
            owner,
            owned_topics_max,
            partitions_max,
        } = request;
        check_group_name(name)?;
        let topic = self.topic(topic)?;
        let old = self.queue_groups().find(topic.id, name);
        let mut group = match (old, change) {
            (Some(old), _) => QueueGroup::clone(old),
            (None, GroupChange::RestoreDeadLetterTopic) => return Err(GroupError::NotFound.into()),
            (None, _) => self.new_queue_group(topic, name, random)?,
        };
        let mut subscribed_ms = None;
        match change {
            GroupChange::Join {
                subscription,
                is_abandoned,
                ..
            } => {
                let (groups, filter) = (self.queue_groups(), &subscription.filter);
                if let Some(rocketmq) = subscription.rocketmq {
                    if *is_abandoned || groups.is_newer(&group, subscription) {
                        (group.filter, subscribed_ms) = (None, Some(rocketmq.since_ms));
                    }
                    self.name_dead_letters_for_rocketmq(topic, &mut group, rocketmq.is_guest);
                }
                let is_ordered = groups.order_for(&group, subscription);
                group.admits(filter, is_ordered)?;
                group.filter.get_or_insert_with(|| filter.clone());
                group.is_ordered = Some(is_ordered);
            }
            GroupChange::Subscribe { filter, is_ordered } => {
                group.admits(filter, *is_ordered)?;
                group.filter.get_or_insert_with(|| filter.clone());
                group.is_ordered = Some(*is_ordered);
            }
            GroupChange::Configure { filter, settings } => {
                group.filter = filter.clone().or(group.filter);
                for (name, value) in settings {
                    group.settings.set(name, value)?;
                }
            }
            GroupChange::RestoreDeadLetterTopic => {}
        }
        let id_of = |group: &QueueGroup| Some(self.dead_letter_topic(group)?.id);
        let (before, current) = (old.and_then(|old| id_of(old)), id_of(&group));
        if before != current {
            let former = &mut group.former_dead_letter_topics;
            former.extend(before);
            former.retain(|id| Some(*id) != current && self.topic_by_id(*id).is_some());
        }
        let mut entries = Vec::new();
        if let Some(definition) = self.plan_dead_letters(topic, &group, partitions_max)? {
            entries.push(match owner.filter(|_| current.is_none()) {
                // A group that exists is never refused its dead-letter topic.
                Some(user) if old.is_none() && self.topics_owned_by(user) >= owned_topics_max => {
                    return Err(Error::limit_exceeded(
                        DEAD_LETTER_TOPICS_KEY,
                        owned_topics_max,
                    ));
                }
                Some(user) => CatalogEntry::DefineForUser {
                    definition,
                    user: user.clone(),
                },
                None => CatalogEntry::Define(definition),
            });
        }
        let group = Arc::new(group);
        if old != Some(&group) {
            entries.push(match subscribed_ms {
                Some(since_ms) => CatalogEntry::SubscribedQueueGroup(group.clone(), since_ms),
                None => CatalogEntry::QueueGroup(group.clone()),
            });
        }
        Ok(QueuePlan { entries, group })
    }

    /// RocketMQ has one dead-letter topic for a group, `%DLQ%group`. It goes to the first topic that
    /// needs it, unless the group has had a POP there, or an operator has named another.
    fn name_dead_letters_for_rocketmq(
        &self,
        source: &Topic,
        group: &mut QueueGroup,
        is_guest: bool,
    ) {
        let usual = |group: &str| QueueSettings::new(&source.name, group).dead_letter_topic;
        if group.is_ordered.is_some() || group.settings.dead_letter_topic != usual(&group.name) {
            return;
        }
        let shared = GroupTopic::DeadLetters.name(&group.name);
        let mut others = self.queue_groups().named(&group.name);
        let served = self
            .topic(&shared)
            .ok()
            .and_then(|it| it.dead_letters_of.as_ref());
        let is_free = is_valid_topic_name(&shared)
            && shared != source.name
            && served.is_none_or(|(_, served)| *served == group.name)
            && others.all(|other| other.settings.dead_letter_topic != shared);
        // As in the shared name, a namespace's `%` must become a dot.
        let name = group.name.replace('%', ".").replace('|', "=");
        group.settings.dead_letter_topic = match is_free {
            true => shared,
            false if is_guest => format!("{name}.{}.dlq", source.name),
            false => usual(&name),
        };
    }

    /// Checks a change to what RocketMQ keeps for a group's name.
    pub fn plan_rocketmq_group(
        &self,
        name: &str,
        change: RocketMqChange,
    ) -> Result<CatalogEntry, Error> {
        check_group_name(name)?;
        let (groups, exists) = (self.queue_groups(), |id| self.topic_by_id(id).is_some());
        let old = groups.rocketmq(name).cloned();
        if old.is_none() && groups.rocketmq_count() >= ROCKETMQ_GROUPS_MAX {
            return Err(Error::limit_exceeded(
                "RocketMQ groups",
                ROCKETMQ_GROUPS_MAX,
            ));
        }
        Ok(CatalogEntry::RocketMqGroup {
            name: name.into(),
            group: old.unwrap_or_default().changed(change, exists)?,
            applies: matches!(change, RocketMqChange::Settings(_)),
        })
    }

    pub(crate) fn topics_owned_by(&self, user: &Arc<str>) -> usize {
        self.dead_letter_owners
            .values()
            .filter(|owner| *owner == user)
            .count()
    }

    fn new_queue_group(
        &self,
        topic: &Topic,
        name: &str,
        random: [u64; 3],
    ) -> Result<QueueGroup, Error> {
        let groups = self.queue_groups();
        if groups.by_id.len() >= QUEUE_GROUPS_MAX {
            return Err(Error::limit_exceeded("queue groups", QUEUE_GROUPS_MAX));
        }
        let mut group = QueueGroup {
            id: QueueGroupId(((groups.id_max.0 >> 32) + 1) << 32 | random[0] >> 32),
            name: name.into(),
            topic: topic.id,
            filter: None,
            is_ordered: None,
            settings: QueueSettings::new(&topic.name, name),
            former_dead_letter_topics: Vec::new(),
            secret: (random[1], random[2]),
        };
        if let Some(settings) = groups.rocketmq(name).and_then(|it| it.settings) {
            settings.apply_to(&mut group, None);
        }
        Ok(group)
    }

    /// Gives the group a dead-letter partition beside each of `source`'s, unless it has them.
    fn plan_dead_letters(
        &self,
        source: &Topic,
        group: &QueueGroup,
        partitions_max: u32,
    ) -> Result<Option<Definition>, Error> {
        let name = &group.settings.dead_letter_topic;
        let is_reserved = name == RESERVED_NAME || GroupTopic::Retries.group_of(name).is_some();
        let is_taken = self.topic(name).is_ok() || is_reserved;
        // Send-backs may have made it.
        let is_joined = self.dead_letter_topic(group).is_none()
            && is_taken
            && *name == GroupTopic::DeadLetters.name(&group.name);
        let mut definition = match self.dead_letter_topic(group) {
            Some(topic) => topic.definition.clone(),
            None if is_joined => {
                self.cluster().check_protocol(group_topics::PROTOCOL)?;
                let shared = self.topic(name)?.definition.clone();
                self.with_source(shared, &group.name, source)?
            }
            None if is_taken || !is_valid_topic_name(name) => {
                let topic = name.chars().take(256).collect();
                return Err(QueueError::DeadLetterTopic { topic, is_taken }.into());
            }
            None => {
                let mut new = self.new_definition(name);
                new.dead_letters_of = Some((source.name.clone(), group.name.clone()));
                // The dead-letter topic starts with its source's access policy.
                new.given = source.given.clone();
                Arc::make_mut(&mut new.given)
                    .retain(|name, _| matches!(&**name, "auth_policy" | "read_acl" | "write_acl"));
                Arc::make_mut(&mut new.given).insert("retention".into(), "forever".into());
                new
            }
        };
        let existing = definition.partitions.len();
        let lanes = || source.partitions.iter().map(|place| place.lane);
        let mut added = Vec::from_iter(lanes().skip(existing));
        let mut covered = BTreeSet::from_iter(definition.partitions.iter().map(|at| at.lane));
        covered.extend(&added);
        added.extend(lanes().filter(|lane| covered.insert(*lane)));
        if added.is_empty() && !is_joined {
            return Ok(None);
        }
        self.check_partition_limit(added.len() as u32, partitions_max)?;
        let places = self.place_on(added.into_iter());
        definition.partitions.extend(places);
        definition.revision += u64::from(existing > 0);
        Ok(Some(definition))
    }
}

#[cfg(test)]
mod tests {
    use millrace_model::PartitionId;

    use super::*;
    use crate::filter::Filter;
    use crate::queues::{GroupSettings, RocketMqSubscription, Subscription};

    fn subscribe(catalog: &mut Catalog, group: &str) -> Result<(), Error> {
        let request = QueueGroupRequest {
            topic: "t",
            group,
            change: &GroupChange::Subscribe {
                filter: Filter::default(),
                is_ordered: false,
            },
            owner: Some(&"ann".into()),
            owned_topics_max: 1,
            partitions_max: 100,
        };
        for entry in catalog.plan_queue_group(request, [0; 3])?.entries {
            commit(catalog, entry);
        }
        Ok(())
    }

    fn commit(catalog: &mut Catalog, entry: CatalogEntry) {
        catalog
            .apply(CatalogEntry::decode(&entry.encode()).unwrap())
            .unwrap();
        catalog.apply(CatalogEntry::Confirm).unwrap();
    }

    fn join(
        catalog: &mut Catalog,
        topic: &str,
        tag: &str,
        since_ms: i64,
    ) -> Result<Arc<QueueGroup>, Error> {
        let change = &GroupChange::Join {
            subscription: Subscription {
                filter: Filter::parse(Some(tag), None)?,
                is_ordered: false,
                rocketmq: Some(RocketMqSubscription {
                    since_ms,
                    is_guest: false,
                }),
            },
            starts: Vec::new(),
            is_abandoned: false,
        };
        let request = QueueGroupRequest {
            topic,
            group: "ns%g",
            change,
            owner: None,
            owned_topics_max: 0,
            partitions_max: 100,
        };
        let plan = catalog.plan_queue_group(request, [0; 3])?;
        (plan.entries.into_iter()).for_each(|entry| commit(catalog, entry));
        Ok(plan.group)
    }

    #[test]
    fn a_rocketmq_groups_settings_and_newest_filter_hold_through_a_checkpoint_until_it_is_deleted()
    {
        let mut catalog = Catalog::default();
        for (id, name) in [(1, "t"), (100, "u")] {
            let mut topic = catalog.new_definition(name);
            topic.partitions.push(Placement {
                id: PartitionId(id),
                lane: LaneId(0),
            });
            commit(&mut catalog, CatalogEntry::Define(topic));
        }
        let set = |catalog: &mut Catalog, is_fifo, retries_max| {
            let change = RocketMqChange::Settings(GroupSettings {
                is_fifo,
                retries_max,
            });
            let entry = catalog.plan_rocketmq_group("ns%g", change).unwrap();
            commit(catalog, entry);
        };
        let brief = |it: &Arc<QueueGroup>| (it.is_ordered, it.settings.attempts);
        set(&mut catalog, true, 2);
        let first = join(&mut catalog, "t", "a", 5).unwrap();
        assert_eq!(brief(&first), (Some(true), 3));
        assert_eq!(first.settings.dead_letter_topic, ".DLQ.ns.g");

        let mut restored = Catalog::default();
        (catalog.clone().into_chunks()).for_each(|chunk| restored.restore(&chunk).unwrap());
        assert_eq!(restored.queue_groups(), catalog.queue_groups());
        let catalog = &mut restored;
        assert!(join(catalog, "t", "b", 4).is_err());
        assert_eq!(join(catalog, "t", "b", 6).unwrap().id, first.id);
        let second = join(catalog, "u", "a", 0).unwrap();
        assert_eq!(second.settings.dead_letter_topic, "u.ns.g.dlq");
        set(catalog, false, 0);
        let all = Vec::from_iter(catalog.queue_groups().iter().map(brief));
        assert_eq!(all, [(Some(false), 1); 2]);

        commit(catalog, CatalogEntry::DeleteQueueGroups("ns%g".into()));
        let groups = catalog.queue_groups();
        assert_eq!((groups.bytes, groups.subscribed_ms.len()), (0, 0));
        assert_eq!(
            brief(&join(catalog, "t", "c", 0).unwrap()),
            (Some(false), 17)
        );
    }

    #[test]
    fn a_dead_letter_topic_counts_against_its_user_through_a_checkpoint_until_it_is_deleted() {
        let mut catalog = Catalog::default();
        let mut topic = catalog.new_definition("t");
        topic.partitions.push(Placement {
            id: PartitionId(1),
            lane: LaneId(0),
        });
        commit(&mut catalog, CatalogEntry::Define(topic));
        subscribe(&mut catalog, "a").unwrap();

        let mut restored = Catalog::default();
        catalog
            .into_chunks()
            .for_each(|chunk| restored.restore(&chunk).unwrap());
        let refusal = Error::limit_exceeded(DEAD_LETTER_TOPICS_KEY, 1_usize);
        assert_eq!(subscribe(&mut restored, "b"), Err(refusal));

        let name = "t.a.dlq".into();
        commit(&mut restored, CatalogEntry::Delete { name });
        subscribe(&mut restored, "b").unwrap();
    }
}
