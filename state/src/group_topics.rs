//! The two topics in which RocketMQ's consumers keep a group's failed messages.
//!
//! Both hold copies, so both are dead-letter topics of every topic that a copy has come from: a reader
//! needs the right to all of those. A source is added before its first copy is written, and stays.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_model::topic::is_valid_topic_name;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, CatalogEntry};
use crate::definition::{Definition, SOURCE_SEPARATOR, Topic};
use crate::error::{Error, QueueError};
use crate::limits::DEAD_LETTER_TOPICS_KEY;
use crate::offsets::check_group_name;
use crate::settings::AuthPolicy;

/// The first protocol in which a dead-letter topic can have several sources.
pub const PROTOCOL: u16 = 3;
pub const SOURCES_MAX: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupTopic {
    /// `%RETRY%group`.
    Retries,
    /// `%DLQ%group`.
    DeadLetters,
}

impl GroupTopic {
    fn prefix(self) -> &'static str {
        match self {
            Self::Retries => ".RETRY.",
            Self::DeadLetters => ".DLQ.",
        }
    }

    /// As it is stored. It is invalid unless RocketMQ would allow the group's name.
    pub fn name(self, group: &str) -> String {
        self.prefix().chars().chain(respelled(group)).collect()
    }

    /// The group whose topic of this kind has this stored name.
    pub fn group_of(self, topic: &str) -> Option<String> {
        Some(respelled(topic.strip_prefix(self.prefix())?).collect())
    }
}

/// From RocketMQ's alphabet to that of topics, or back.
fn respelled(name: &str) -> impl Iterator<Item = char> {
    name.chars().map(|letter| match letter {
        '%' => '.',
        '.' => '%',
        '|' => '=',
        '=' => '|',
        other => other,
    })
}

/// A need for one of a group's topics, and the limits that it must keep to.
#[derive(Clone, Copy, Debug)]
pub struct GroupTopicRequest<'a> {
    pub kind: GroupTopic,
    pub group: &'a str,
    /// The topic that a copy is about to come from.
    pub source: &'a Topic,
    /// The user whose limit a new topic counts against, if any.
    pub owner: Option<&'a Arc<str>>,
    pub owned_topics_max: usize,
    pub partitions_max: u32,
}

impl Catalog {
    /// The group's topic, if it is ready for copies from `source`.
    pub fn group_topic(
        &self,
        kind: GroupTopic,
        group: &str,
        source: &Topic,
    ) -> Option<&Arc<Topic>> {
        let topic = self.topic(&kind.name(group)).ok()?;
        let (_, served) = topic.dead_letters_of.as_ref()?;
        let mut needed = self.guards_of(source, group);
        needed.remove(&*topic.name);
        topic.sources().for_each(|name| _ = needed.remove(name));
        (served == group && needed.is_empty()).then_some(topic)
    }

    /// The entry after which [`Catalog::group_topic`] finds the topic, unless it does already.
    pub fn plan_group_topic(
        &self,
        request: GroupTopicRequest<'_>,
    ) -> Result<Option<CatalogEntry>, Error> {
        let GroupTopicRequest {
            kind,
            group,
            source,
            ..
        } = request;
        check_group_name(group)?;
        self.cluster().check_protocol(PROTOCOL)?;
        if self.group_topic(kind, group, source).is_some() {
            return Ok(None);
        }
        let name = kind.name(group);
        if let Ok(old) = self.topic(&name) {
            let mut definition = self.with_source(old.definition.clone(), group, source)?;
            definition.revision += 1;
            return Ok(Some(CatalogEntry::Define(definition)));
        }
        if !is_valid_topic_name(&name) {
            return Err(Error::InvalidTopicName);
        }
        self.check_partition_limit(1, request.partitions_max)?;
        let mut definition = self.with_source(self.new_definition(&name), group, source)?;
        definition.partitions = self.place_on(self.least_loaded_lanes().take(1)).collect();
        if kind == GroupTopic::DeadLetters {
            Arc::make_mut(&mut definition.given).insert("retention".into(), "forever".into());
        }
        Ok(Some(match request.owner {
            Some(user) if self.topics_owned_by(user) >= request.owned_topics_max => {
                let maximum = request.owned_topics_max;
                return Err(Error::limit_exceeded(DEAD_LETTER_TOPICS_KEY, maximum));
            }
            Some(user) => CatalogEntry::DefineForUser {
                definition,
                user: user.clone(),
            },
            None => CatalogEntry::Define(definition),
        }))
    }

    /// Makes `definition` a dead-letter topic of `group` for `source` too. An ordinary topic of the
    /// group's name is taken over, since operators make those ahead of time.
    pub(crate) fn with_source(
        &self,
        mut definition: Definition,
        group: &str,
        source: &Topic,
    ) -> Result<Definition, Error> {
        if (definition.dead_letters_of.as_ref()).is_some_and(|(_, served)| served != group) {
            let (topic, is_taken) = (definition.name, true);
            return Err(QueueError::DeadLetterTopic { topic, is_taken }.into());
        }
        let mut sources = self.guards_of(source, group);
        sources.extend(definition.sources());
        sources.remove(&*definition.name);
        if sources.len() > SOURCES_MAX {
            let limit = "the topics whose messages one group retries";
            return Err(Error::limit_exceeded(limit, SOURCES_MAX));
        }
        let sources = Vec::from_iter(sources).join(SOURCE_SEPARATOR);
        definition.dead_letters_of = Some((sources, group.into()));
        Ok(definition)
    }

    /// The names of the topics whose rights guard the records of `source`.
    fn guards_of<'a>(&'a self, source: &'a Topic, group: &str) -> BTreeSet<&'a str> {
        let mut names = BTreeSet::from_iter(self.source_chain(source).flat_map(|it| it.sources()));
        // A reader of the group's dead letters need not be let into its retries too. But their policy
        // may be all that is left of a deleted source's.
        let is_only_a_stage = source.name == GroupTopic::Retries.name(group)
            && source.dead_letters_of.is_some()
            && source.settings.auth_policy == AuthPolicy::Open;
        names.extend((!is_only_a_stage).then_some(&*source.name));
        names
    }
}

#[cfg(test)]
mod tests {
    use millrace_model::{LaneId, PartitionId};

    use super::*;
    use crate::cluster::Cluster;
    use crate::cluster::tests::info;
    use crate::definition::Placement;
    use crate::error::Operation;
    use crate::queue_plan::QueueGroupRequest;
    use crate::queues::GroupChange;

    const USERS: [&str; 3] = ["ann", "bob", "eve"];

    fn commit(catalog: &mut Catalog, entry: CatalogEntry) {
        catalog.apply(entry).unwrap();
        catalog.apply(CatalogEntry::Confirm).unwrap();
    }

    /// Topic `i` is for all users but `USERS[i]`.
    fn catalog() -> Catalog {
        let (mut catalog, mut cluster) = (Catalog::default(), Cluster::default());
        let mut node = info(1, 1);
        node.protocol = PROTOCOL;
        cluster.register(&node);
        cluster.grow(1);
        catalog.apply(CatalogEntry::Cluster(cluster)).unwrap();
        for (at, barred) in USERS.into_iter().enumerate() {
            let mut topic = catalog.new_definition(&at.to_string());
            topic.partitions.push(Placement {
                id: PartitionId(at as u64 + 1),
                lane: LaneId(0),
            });
            let readers = Vec::from_iter(USERS.into_iter().filter(|it| *it != barred));
            let given = Arc::make_mut(&mut topic.given);
            given.insert("auth_policy".into(), "acl".into());
            given.insert("read_acl".into(), readers.join(","));
            commit(&mut catalog, CatalogEntry::Define(topic));
        }
        catalog
    }

    fn prepare(catalog: &mut Catalog, kind: GroupTopic, group: &str, source: &str) {
        let source = catalog.topic(source).unwrap().clone();
        let request = GroupTopicRequest {
            kind,
            group,
            source: &source,
            owner: None,
            owned_topics_max: 0,
            partitions_max: 100,
        };
        if let Some(entry) = catalog.plan_group_topic(request).unwrap() {
            commit(catalog, entry);
        }
        assert!(catalog.group_topic(kind, group, &source).is_some());
    }

    #[test]
    fn no_chain_of_copies_and_deletions_opens_a_record_to_one_who_could_not_read_it() {
        for seed in 0..300 {
            let (mut rng, mut catalog) = (fastrand::Rng::with_seed(seed), catalog());
            // Each topic, and who is barred from some record in it.
            let mut barred = std::collections::BTreeMap::from_iter(
                (0..USERS.len()).map(|at| (at.to_string(), BTreeSet::from([USERS[at]]))),
            );
            for _ in 0..12 {
                let Some(source) = rng.choice(barred.keys()).cloned() else {
                    break;
                };
                if rng.u8(..5) == 0 {
                    barred.remove(&source);
                    commit(&mut catalog, CatalogEntry::Delete { name: source });
                } else {
                    let kind = [GroupTopic::Retries, GroupTopic::DeadLetters][rng.usize(..2)];
                    let group = ["g", "ns%h"][rng.usize(..2)];
                    prepare(&mut catalog, kind, group, &source);
                    let copied = barred[&source].clone();
                    barred.entry(kind.name(group)).or_default().extend(copied);
                }
                for (name, users) in &barred {
                    let topic = catalog.topic(name).unwrap();
                    for user in users {
                        let read = catalog.authorize(topic, Operation::Read, Some(user));
                        assert!(read.is_err(), "seed {seed}: {user} reads {name}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_queue_group_and_send_backs_share_a_dead_letter_topic_whichever_made_it() {
        let settings = vec![("dead_letter_topic".into(), ".DLQ.g".into())];
        let request = QueueGroupRequest {
            topic: "0",
            group: "g",
            change: &GroupChange::Configure {
                filter: None,
                settings,
            },
            owner: None,
            owned_topics_max: 0,
            partitions_max: 100,
        };
        for is_queue_first in [false, true] {
            let mut catalog = catalog();
            if !is_queue_first {
                prepare(&mut catalog, GroupTopic::DeadLetters, "g", "1");
            }
            let plan = catalog.plan_queue_group(request, [0; 3]).unwrap();
            (plan.entries.into_iter()).for_each(|entry| commit(&mut catalog, entry));
            prepare(&mut catalog, GroupTopic::DeadLetters, "g", "1");
            let topic = catalog.dead_letter_topic(&plan.group).unwrap();
            assert_eq!(Vec::from_iter(topic.sources()), ["0", "1"]);
            assert!((catalog.dead_letter_partition(&plan.group, 0, LaneId(0))).is_some());
        }
    }
}
