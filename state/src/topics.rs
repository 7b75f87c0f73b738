//! The rules of topic administration: which changes are allowed, and the entry that makes each.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

use millrace_model::topic::is_valid_topic_name;
use millrace_model::{LaneId, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::access::Rule;
use crate::catalog::{Catalog, CatalogEntry, Intended};
use crate::definition::{Definition, Placement, Topic};
use crate::error::Error;
use crate::settings::{self, Given, kafka};
use crate::short_ids::ShortId;

/// The partition count of a topic that was created without one.
pub const PARTITIONS_DEFAULT: u32 = 4;
/// Clients of both protocols treat this topic as the broker's own.
pub const RESERVED_NAME: &str = "__consumer_offsets";

/// Whether a definition may find its topic there already.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expect {
    Absent,
    Present,
    Either,
}

/// A change that a client asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TopicChange {
    /// Creates the topic, or patches it: what is not named keeps its value.
    Define {
        expect: Expect,
        partitions: Option<u32>,
        settings: Vec<(String, String)>,
    },
    /// Replaces every partition with an empty one.
    Truncate {
        revision: Option<u64>,
        /// The topic's id. With it, a retry cannot truncate a re-created topic.
        instance: Option<TopicId>,
    },
    Delete,
    /// Adds one [`Rule`] to the topic's policy, or takes it away.
    Access {
        rule: Rule,
        holds: bool,
    },
}

/// An allowed change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// `None` if the topic is as asked already.
    pub entry: Option<CatalogEntry>,
    /// The topic after the change, or as it was before a deletion.
    pub topic: Arc<Topic>,
}

impl Plan {
    /// Its entry as part of a batch.
    pub fn intended(&self) -> Option<Intended> {
        Some(match self.entry.as_ref()? {
            CatalogEntry::Delete { name } => Intended::Delete(name.clone()),
            _ => Intended::Define(self.topic.clone()),
        })
    }

    fn define(definition: Definition) -> Result<Self, Error> {
        Ok(Self {
            topic: Arc::new(Topic::new(definition.clone())?),
            entry: Some(CatalogEntry::Define(definition)),
        })
    }

    fn keep(topic: &Arc<Topic>) -> Result<Self, Error> {
        Ok(Self {
            entry: None,
            topic: topic.clone(),
        })
    }
}

impl Catalog {
    /// Checks `change` to topic `name`, in a store that may hold `partitions_max` partitions.
    pub fn plan(
        &self,
        name: &str,
        change: &TopicChange,
        partitions_max: u32,
    ) -> Result<Plan, Error> {
        if !is_valid_topic_name(name) {
            return Err(Error::InvalidTopicName);
        }
        if name == RESERVED_NAME {
            return Err(Error::ReservedTopic { topic: name.into() });
        }
        match change {
            TopicChange::Define {
                expect,
                partitions,
                settings,
            } => {
                let old = match (self.topic(name), expect) {
                    (Ok(_), Expect::Absent) => {
                        return Err(Error::TopicExists { topic: name.into() });
                    }
                    (Err(error), Expect::Present) => return Err(error),
                    (old, _) => old.ok(),
                };
                self.plan_definition(name, old, *partitions, settings, partitions_max)
            }
            TopicChange::Truncate { revision, instance } => {
                self.plan_truncation(self.topic(name)?, *revision, *instance)
            }
            TopicChange::Access { rule, holds } => {
                let old = self.topic(name)?;
                let changes = old.settings.changes_for(rule, *holds)?;
                self.plan_definition(name, Some(old), None, &changes, partitions_max)
            }
            TopicChange::Delete => Ok(Plan {
                entry: Some(CatalogEntry::Delete { name: name.into() }),
                topic: self.topic(name)?.clone(),
            }),
        }
    }

    fn plan_definition(
        &self,
        name: &str,
        old: Option<&Arc<Topic>>,
        partitions: Option<u32>,
        changes: &[(String, String)],
        partitions_max: u32,
    ) -> Result<Plan, Error> {
        let mut definition =
            old.map_or_else(|| self.new_definition(name), |old| old.definition.clone());
        // Setting the replication factor that the topic already shows is no change, whatever it was
        // created with.
        let shown = (
            "replication_factor".into(),
            self.cluster().copies().to_string(),
        );
        let changes = changes.iter().filter(|it| old.is_none() || **it != shown);
        let changes = Vec::from_iter(changes.cloned());
        definition.given = settings::patch(&definition.given, &changes, old.is_some())?.into();
        settings::check_access_lists(&definition.given, &changes)?;
        (self.cluster()).check_protocol(kafka::protocol(&definition.given))?;
        self.check_copies(&definition.given, old.map(|old| &*old.given))?;

        let existing = definition.partitions.len() as u32;
        let wanted = partitions.unwrap_or(if existing == 0 {
            PARTITIONS_DEFAULT
        } else {
            existing
        });
        if wanted < existing.max(1) {
            return Err(Error::TooFewPartitions {
                minimum: existing.max(1),
            });
        }
        let added = wanted - existing;
        // A key's partition follows from the count, so its stream would start again elsewhere.
        if added > 0 && old.is_some_and(|old| old.settings.event_sourcing) {
            return Err(Error::ImmutableSetting {
                setting: "partitions".into(),
            });
        }
        self.check_partition_limit(added, partitions_max)?;
        let lanes = self.least_loaded_lanes().take(added as usize);
        definition.partitions.extend(self.place_on(lanes));

        let Some(old) = old else {
            return Plan::define(definition);
        };
        if definition == old.definition {
            return Plan::keep(old);
        }
        // A setting given with its default value is stored, but does not raise the revision.
        if added > 0 || settings::Settings::from_given(&definition.given)? != *old.settings {
            definition.revision += 1;
        }
        Plan::define(definition)
    }

    fn plan_truncation(
        &self,
        topic: &Arc<Topic>,
        revision: Option<u64>,
        instance: Option<TopicId>,
    ) -> Result<Plan, Error> {
        let expected = revision.unwrap_or(topic.revision);
        if instance == Some(topic.id) && topic.truncated_revision == Some(expected) {
            return Plan::keep(topic);
        }
        if expected != topic.revision || instance.is_some_and(|id| id != topic.id) {
            return Err(Error::RevisionConflict {
                topic: topic.name.clone(),
                expected,
            });
        }
        let lanes = topic.partitions.iter().map(|place| place.lane);
        Plan::define(Definition {
            revision: topic.revision + 1,
            lifecycle_epoch: topic.lifecycle_epoch + 1,
            truncated_revision: Some(topic.revision),
            partitions: self.place_on(lanes).collect(),
            ..topic.definition.clone()
        })
    }

    /// Refuses if `added` more partitions would take the store past `partitions_max`.
    pub(crate) fn check_partition_limit(
        &self,
        added: u32,
        partitions_max: u32,
    ) -> Result<(), Error> {
        if added > partitions_max.saturating_sub(self.counters.loads.iter().sum()) {
            let maximum = partitions_max as usize;
            return Err(Error::limit_exceeded("broker.max_partitions", maximum));
        }
        Ok(())
    }

    /// Checks new demands for more copies than the cluster keeps.
    fn check_copies(&self, given: &Given, old: Option<&Given>) -> Result<(), Error> {
        let cluster = self.cluster();
        let exceeds = |name: &str, kept: usize| {
            let is_new = |asked: &&String| old.and_then(|old| old.get(name)) != Some(*asked);
            let asked = given.get(name).filter(is_new);
            asked.is_some_and(|asked| asked.parse().is_ok_and(|copies: usize| copies > kept))
        };
        // A single node takes any replication factor, so that scripts for clusters run on it.
        let factor = cluster.replication_factor;
        if factor > 0 && exceeds("replication_factor", factor.into()) {
            let reason = format!("it can be at most {factor}, the copies that are kept here");
            return Err(settings::invalid("replication_factor", reason));
        }
        // An older node would wait forever for more replicas than exist.
        match exceeds("min_in_sync_replicas", cluster.copies()) {
            true => cluster.check_protocol(kafka::PROTOCOL),
            false => Ok(()),
        }
    }

    /// The copies that a replicated write to `topic` waits for, if that is more than a majority.
    pub fn copies_min(&self, topic: &Topic) -> u16 {
        let copies = self.cluster().copies() as u16;
        topic.settings.min_in_sync_replicas.min(copies)
    }

    /// The value in effect of one of [`settings::NAMES`]. `inherited` is the broker's retention.
    pub fn show(&self, topic: &Topic, name: &str, inherited: Option<Duration>) -> String {
        match name {
            "replication_factor" => self.cluster().copies().to_string(),
            "min_in_sync_replicas" => self.copies_min(topic).to_string(),
            _ => topic.settings.show(name, inherited),
        }
    }

    /// Gives a topic empty partitions in place of those on lanes that a forced recovery gave up.
    pub fn plan_replacement(&self) -> Option<CatalogEntry> {
        let mut loads = (0..).map(LaneId).zip(&self.counters.loads);
        loads.find(|(lane, load)| **load > 0 && self.cluster().plan(*lane).is_none())?;
        let is_lost = |place: &Placement| self.cluster().plan(place.lane).is_none();
        let topic = self
            .topics()
            .find(|topic| topic.partitions.iter().any(is_lost))?;
        let mut definition = topic.definition.clone();
        let lost = definition
            .partitions
            .iter_mut()
            .filter(|place| is_lost(place));
        lost.zip(self.place_on(self.least_loaded_lanes()))
            .for_each(|(old, new)| *old = new);
        definition.revision += 1;
        Some(CatalogEntry::Define(definition))
    }

    pub(crate) fn new_definition(&self, name: &str) -> Definition {
        Definition {
            id: TopicId(self.counters.topic_id_max.0 + 1),
            name: name.into(),
            revision: 1,
            lifecycle_epoch: 1,
            truncated_revision: None,
            partitions: Vec::new(),
            given: Arc::default(),
            dead_letters_of: None,
        }
    }

    /// New partitions, one on each of `lanes`.
    pub(crate) fn place_on(
        &self,
        lanes: impl Iterator<Item = LaneId>,
    ) -> impl Iterator<Item = Placement> {
        let is_free = |id: &u64| self.partition_by_short_id(ShortId::of(*id)).is_none();
        let ids = (self.counters.partition_id_max.0 + 1..)
            .filter(is_free)
            .map(PartitionId);
        ids.zip(lanes).map(|(id, lane)| Placement { id, lane })
    }

    /// The lane for each new partition in turn.
    pub(crate) fn least_loaded_lanes(&self) -> impl Iterator<Item = LaneId> {
        let load = |lane: LaneId| Reverse((self.counters.loads[lane.0 as usize], lane));
        let mut lanes: BinaryHeap<_> = self.lanes().map(load).collect();
        std::iter::from_fn(move || {
            let Reverse((load, lane)) = &mut *lanes.peek_mut()?;
            *load += 1;
            Some(*lane)
        })
    }
}
