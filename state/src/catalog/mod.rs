//! Topics and their placement, as a fold over the catalog's own log.
//!
//! A topic change is first committed here as the intent, then applied on every lane, then
//! confirmed. Intents are carried out and confirmed in order. Those that are pending together are
//! for different topics, and are all definitions or all deletions. A deleted topic disappears with
//! the intent; a new definition appears only with the confirmation.

mod checkpoint;
mod policy;

use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use millrace_model::{LaneId, NodeId, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::access::{AclChange, Acls, UserEntry, Users};
use crate::cluster::{COORDINATOR_SLOTS, Cluster, LISTENERS_PROTOCOL, Listener};
use crate::codec::{self, DecodeError};
use crate::error::Error;
use crate::partitions::PartitionChange;
use crate::queues::{QUEUE_VERBS_PROTOCOL, QueueGroup, QueueGroups, RocketMqGroup};
use crate::quotas::{self, ClientQuotas, QuotaEntry};
use crate::settings::{AuthPolicy, kafka};
use crate::shared_settings::SharedSettings;
use crate::short_ids::{ShortId, ShortIds};

pub use crate::definition::{Definition, Placement, Topic};

/// Counters jump by this much after a forced recovery, because lanes may know ids and partition
/// changes that the surviving catalog never saw.
const RECOVERY_ID_GAP: u64 = 1 << 20;
const RECENT_CHANGES_MAX: usize = 4096;
/// The first protocol in which the catalog records who caused a dead-letter topic to be made.
pub const TOPIC_OWNER_PROTOCOL: u16 = 3;
/// The first in which several intents can be pending, and a lane can take one in pieces.
pub const BATCH_PROTOCOL: u16 = 3;
/// The first that has ACLs.
pub const ACL_PROTOCOL: u16 = 3;

/// One entry of the catalog's log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CatalogEntry {
    /// Replaces the nodes and the placement of lanes.
    Cluster(Cluster),
    /// Intends to create or replace a topic. Partitions that it no longer lists are deleted.
    Define(Definition),
    /// Intends to delete a topic.
    Delete { name: String },
    /// Every lane has carried out the intent.
    Confirm,
    /// Makes or replaces a queue group.
    QueueGroup(Arc<QueueGroup>),
    /// Deletes the queue groups of this name.
    DeleteQueueGroups(String),
    /// Changes the users.
    User(UserEntry),
    /// A backup of the store as it was at this time has been sent whole.
    Backup { taken_ms: i64 },
    /// As `Define`, for a new dead-letter topic that counts against a user's limit until it is
    /// deleted.
    DefineForUser {
        definition: Definition,
        user: Arc<str>,
    },
    /// Adds these to the pending intents.
    Intend(Vec<Intended>),
    /// Every lane has carried out this many of the oldest intents.
    ConfirmMany(u32),
    /// Replaces the `[[listeners]]` of a member.
    Listeners(NodeId, Arc<[Listener]>),
    /// Replaces the client quotas of these entities.
    Quotas(Vec<QuotaEntry>),
    /// Adds and removes ACLs.
    Acls(AclChange),
    /// As `QueueGroup`, for one whose filter is that of a RocketMQ subscription of this time.
    SubscribedQueueGroup(Arc<QueueGroup>, i64),
    /// Replaces what RocketMQ keeps for a group's name.
    RocketMqGroup {
        name: String,
        group: RocketMqGroup,
        /// Whether the queue groups of that name get its settings.
        applies: bool,
    },
}

/// One topic of a [`CatalogEntry::Intend`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intended {
    Define(Arc<Topic>),
    Delete(String),
}

impl CatalogEntry {
    /// What every node must speak before this is written: see [`Cluster::protocol`].
    pub fn protocol(&self) -> u16 {
        match self {
            Self::Define(definition) => kafka::protocol(&definition.given),
            Self::Cluster(_)
            | Self::Delete { .. }
            | Self::Confirm
            | Self::QueueGroup(_)
            | Self::DeleteQueueGroups(_) => 1,
            Self::User(entry) => entry.protocol(),
            Self::Backup { .. } => 2,
            Self::DefineForUser { .. } => TOPIC_OWNER_PROTOCOL,
            Self::Intend(_) | Self::ConfirmMany(_) => BATCH_PROTOCOL,
            Self::Listeners(..) => LISTENERS_PROTOCOL,
            Self::Quotas(_) => quotas::PROTOCOL,
            Self::Acls(_) => ACL_PROTOCOL,
            Self::SubscribedQueueGroup(..) | Self::RocketMqGroup { .. } => QUEUE_VERBS_PROTOCOL,
        }
    }

    /// What it intends a topic to become.
    pub fn definition(&self) -> Option<&Definition> {
        match self {
            Self::Define(definition) | Self::DefineForUser { definition, .. } => Some(definition),
            _ => None,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        codec::append(self, Vec::new())
    }

    pub fn decode(data: &[u8]) -> Result<Self, DecodeError> {
        Ok(postcard::from_bytes(data)?)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Intent {
    /// Its `partitions` are empty here, and are filled in for each lane.
    change: PartitionChange,
    /// What the topic becomes once every lane is ready for it. `None` for a deletion.
    definition: Option<Arc<Topic>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub(crate) topic_id_max: TopicId,
    pub(crate) partition_id_max: PartitionId,
    partition_change_sequence: u64,
    version: u64,
    access_version: u64,
    /// How many partitions each lane holds.
    pub(crate) loads: Vec<u32>,
}

impl Counters {
    /// Refuses counters that could overflow. Only a corrupt checkpoint has such values.
    fn check(&self) -> Result<(), DecodeError> {
        let ids = self.topic_id_max.0.max(self.partition_id_max.0);
        let is_sound = ids.max(self.partition_change_sequence).max(self.version) < u64::MAX / 2;
        is_sound.then_some(()).ok_or(DecodeError::Contradiction)
    }
}

/// The topics of the latest changes, by their sequences. It is not stored, so copies may differ.
#[derive(Clone, Debug, Default)]
struct RecentChanges(OrdMap<u64, Arc<str>>);

impl PartialEq for RecentChanges {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Every topic of the store. The partition limit bounds it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    pub(crate) counters: Counters,
    /// Not stored. Set on a node's copy while that may lag the cluster's, so that a topic which it
    /// lacks is not reported as absent.
    pub may_lag: bool,
    cluster: Arc<Cluster>,
    /// Only of members, and no list is empty.
    listeners: OrdMap<NodeId, Arc<[Listener]>>,
    /// By their sequences. The controller bounds how many it commits before it confirms them.
    intents: OrdMap<u64, Arc<Intent>>,
    by_name: OrdMap<Arc<str>, Arc<Topic>>,
    by_id: OrdMap<TopicId, Arc<Topic>>,
    /// Each dead-letter topic, after the name of each of its sources.
    by_source: OrdSet<(Arc<str>, TopicId)>,
    short_ids: ShortIds,
    recent: RecentChanges,
    settings: SharedSettings,
    topic_bytes: usize,
    queue_groups: QueueGroups,
    /// The user whose limit each dead-letter topic counts against, if any.
    pub(crate) dead_letter_owners: OrdMap<TopicId, Arc<str>>,
    users: Users,
    acls: Acls,
    last_backup_ms: Option<i64>,
    quotas: ClientQuotas,
}

impl Catalog {
    /// While [`Self::may_lag`] is set, an absent topic is [`Error::NotReady`], for a retry.
    pub fn topic(&self, name: &str) -> Result<&Arc<Topic>, Error> {
        self.by_name.get(name).ok_or_else(|| match self.may_lag {
            true => Error::NotReady,
            false => Error::TopicNotFound {
                topic: name.chars().take(256).collect(),
            },
        })
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.cluster
    }

    /// A node's `[[listeners]]`, as it last registered them.
    pub fn listeners(&self, node: NodeId) -> &[Listener] {
        self.listeners.get(&node).map_or(&[], |listeners| listeners)
    }

    pub fn queue_groups(&self) -> &QueueGroups {
        &self.queue_groups
    }

    pub fn users(&self) -> &Users {
        &self.users
    }

    pub fn quotas(&self) -> &ClientQuotas {
        &self.quotas
    }

    pub fn acls(&self) -> &Acls {
        &self.acls
    }

    /// The moment that the newest whole backup shows.
    pub fn last_backup_ms(&self) -> Option<i64> {
        self.last_backup_ms
    }

    /// Rises whenever a right may have been taken away, or a quota has changed.
    pub fn access_version(&self) -> u64 {
        self.counters.access_version
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.topic_bytes + self.settings.bytes + self.queue_groups.bytes + self.acls.bytes()
    }

    /// About how much more it would take after `entry`.
    pub fn growth(&self, entry: &CatalogEntry) -> usize {
        if let CatalogEntry::Acls(change) = entry {
            return change.growth();
        }
        if let CatalogEntry::RocketMqGroup { name, group, .. } = entry {
            let old = self
                .queue_groups
                .rocketmq(name)
                .map_or(0, |old| old.bytes());
            return group.bytes().saturating_sub(old);
        }
        if let CatalogEntry::QueueGroup(group) | CatalogEntry::SubscribedQueueGroup(group, _) =
            entry
        {
            let old = self.queue_groups.get(group.id).map_or(0, |old| old.bytes());
            return group.bytes().saturating_sub(old);
        }
        let Some(Ok(new)) = entry.definition().cloned().map(Topic::new) else {
            return 0;
        };
        let old = self.topic_by_id(new.id).map_or(0, |old| old.bytes());
        new.bytes().saturating_sub(old) + self.settings.growth(&new)
    }

    /// Rises with every entry.
    pub fn version(&self) -> u64 {
        self.counters.version
    }

    pub fn partition_count(&self) -> usize {
        self.counters.loads.iter().sum::<u32>() as usize
    }

    pub fn partition_count_on(&self, lane: LaneId) -> usize {
        (self.counters.loads.get(lane.0 as usize)).map_or(0, |load| *load as usize)
    }

    pub fn topic_by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.by_id.get(&id)
    }

    /// Its topic, and its number there.
    pub fn partition_by_short_id(&self, id: ShortId) -> Option<(&Arc<Topic>, u32)> {
        let (topic, number) = self.short_ids.find(id)?;
        Some((self.by_id.get(&topic)?, number))
    }

    /// In the order of their names.
    pub fn topics(&self) -> impl ExactSizeIterator<Item = &Arc<Topic>> {
        self.by_name.values()
    }

    /// Those whose names begin with `prefix`, in order.
    pub fn topics_with_prefix(&self, prefix: &str) -> impl Iterator<Item = &Arc<Topic>> {
        let rest = self
            .by_name
            .range::<_, str>((Bound::Included(prefix), Bound::Unbounded));
        rest.map_while(move |(name, topic)| name.starts_with(prefix).then_some(topic))
    }

    /// The names of the topics that have changed since the catalog had this sequence, unless that is
    /// too long ago.
    pub fn changed_since(&self, sequence: u64) -> Option<impl Iterator<Item = &str>> {
        let (first, last) = (sequence.saturating_add(1), self.sequence());
        self.recent
            .0
            .get_min()
            .filter(|(oldest, _)| *oldest <= first && first <= last)?;
        Some(self.recent.0.range(first..=last).map(|(_, name)| &**name))
    }

    /// The lanes, except those that a forced recovery gave up.
    pub fn lanes(&self) -> impl Iterator<Item = LaneId> + '_ {
        self.cluster.lane_ids()
    }

    /// Rises with each topic change, so it tells which of two catalogs is newer.
    pub fn sequence(&self) -> u64 {
        // A definition shows only once it is confirmed.
        let first = self.intents.get_min();
        let are_hidden = first.is_some_and(|(_, intent)| intent.definition.is_some());
        let hidden = if are_hidden { self.intents.len() } else { 0 };
        (self.counters.partition_change_sequence).saturating_sub(hidden as u64)
    }

    /// The lane that coordinates the group or transactional id with this name. A node may lead
    /// lanes before it has a catalog; it then gets [`LaneId::UNKNOWN`], so that it cannot mistake
    /// one of them for the coordinator.
    pub fn coordinator(&self, name: &str) -> LaneId {
        let hash = siphasher::sip::SipHasher13::new().hash(name.as_bytes());
        let slot = (hash % COORDINATOR_SLOTS as u64) as usize;
        let lane = self.cluster.slots.get(slot);
        lane.copied().unwrap_or(LaneId::UNKNOWN)
    }

    /// Whether a topic change is committed and not yet confirmed.
    pub fn has_intent(&self) -> bool {
        !self.intents.is_empty()
    }

    /// What `lane` must do before each pending intent is confirmed, in order.
    pub fn partition_changes_for(&self, lane: LaneId) -> impl Iterator<Item = PartitionChange> {
        self.intents.values().map(move |intent| {
            let places = intent.definition.iter().flat_map(|new| &new.partitions);
            let here = places.filter(|place| place.lane == lane);
            PartitionChange {
                partitions: here.map(|place| place.id).collect(),
                ..intent.change.clone()
            }
        })
    }

    /// The [`Topic::weight`] of each pending intent's definition, in order.
    pub fn intent_weights(&self) -> impl Iterator<Item = usize> {
        (self.intents.values())
            .map(|intent| intent.definition.as_ref().map_or(1, |new| new.weight()))
    }

    /// Folds in the next entry.
    pub fn apply(&mut self, entry: CatalogEntry) -> Result<(), DecodeError> {
        self.counters.check()?;
        self.counters.version += 1;
        match entry {
            CatalogEntry::Cluster(cluster) => {
                if cluster.written_off.len() > self.cluster.written_off.len() {
                    self.counters.topic_id_max.0 += RECOVERY_ID_GAP;
                    self.counters.partition_id_max.0 += RECOVERY_ID_GAP;
                    self.counters.partition_change_sequence += RECOVERY_ID_GAP;
                }
                self.counters.loads.resize(cluster.lanes.len(), 0);
                let is_member = |node| cluster.nodes.contains_key(&node);
                self.counters.access_version +=
                    u64::from(self.users.adopt_from_departed(is_member));
                for node in self.cluster.nodes.keys().filter(|node| !is_member(**node)) {
                    self.listeners.remove(node);
                }
                self.cluster = Arc::new(cluster);
            }
            CatalogEntry::Listeners(node, listeners) => {
                self.listeners.remove(&node);
                if !listeners.is_empty() && self.cluster.nodes.contains_key(&node) {
                    self.listeners.insert(node, listeners);
                }
            }
            CatalogEntry::Define(definition) => {
                self.intents.clear();
                self.intend_definition(Arc::new(Topic::new(definition)?));
            }
            CatalogEntry::DefineForUser { definition, user } => {
                self.intents.clear();
                self.dead_letter_owners.insert(definition.id, user);
                self.intend_definition(Arc::new(Topic::new(definition)?));
            }
            CatalogEntry::Delete { name } => {
                self.intents.clear();
                self.intend_deletion(&name)?;
            }
            CatalogEntry::Intend(changes) => {
                for change in changes {
                    match change {
                        Intended::Define(topic) => self.intend_definition(topic),
                        Intended::Delete(name) => self.intend_deletion(&name)?,
                    }
                }
            }
            CatalogEntry::QueueGroup(group) => self.queue_groups.put(group),
            CatalogEntry::SubscribedQueueGroup(group, since_ms) => {
                self.queue_groups.subscribed_ms.insert(group.id, since_ms);
                self.queue_groups.put(group);
            }
            CatalogEntry::RocketMqGroup {
                name,
                group,
                applies,
            } => self.queue_groups.put_rocketmq(name, group, applies),
            CatalogEntry::DeleteQueueGroups(name) => self.queue_groups.remove_named(&name),
            CatalogEntry::Quotas(entries) => {
                entries.into_iter().for_each(|it| self.quotas.apply(it));
                self.counters.access_version += 1;
            }
            CatalogEntry::Confirm => self.confirm(1),
            CatalogEntry::ConfirmMany(count) => self.confirm(count),
            CatalogEntry::Backup { taken_ms } => self.last_backup_ms = Some(taken_ms),
            CatalogEntry::Acls(change) => {
                change.removed.iter().for_each(|acl| self.acls.remove(acl));
                change.added.into_iter().for_each(|acl| self.acls.add(acl));
                self.counters.access_version += 1;
            }
            CatalogEntry::User(entry) => {
                self.users.apply(entry);
                self.counters.access_version += 1;
            }
        }
        Ok(())
    }

    fn intend_definition(&mut self, topic: Arc<Topic>) {
        let old = self.by_name.get(&*topic.name).cloned();
        let old = old.as_ref().map_or(&[][..], |old| &old.partitions);
        self.begin_change(&topic, old, Some(topic.clone()));
    }

    fn intend_deletion(&mut self, name: &str) -> Result<(), Error> {
        let Some(old) = self.by_name.get(name).cloned() else {
            return Ok(());
        };
        for definition in self.restrict_dead_letter_topics(&old) {
            self.insert(Arc::new(Topic::new(definition)?));
        }
        self.by_name.remove(name);
        self.by_id.remove(&old.id);
        self.unindex(&old);
        self.begin_change(&old, &old.partitions, None);
        self.queue_groups.remove_topic(old.id);
        self.dead_letter_owners.remove(&old.id);
        Ok(())
    }

    fn confirm(&mut self, count: u32) {
        for _ in 0..count {
            let Some((sequence, intent)) = self.intents.get_min().cloned() else {
                return;
            };
            self.intents.remove(&sequence);
            if let Some(topic) = &intent.definition {
                let is_restricted = topic.settings.auth_policy != AuthPolicy::Open;
                let old = self.by_id.get(&topic.id);
                let gains_source =
                    old.is_some_and(|it| it.dead_letters_of != topic.dead_letters_of);
                self.counters.access_version += u64::from(is_restricted || gains_source);
                self.insert(topic.clone());
            }
        }
    }

    fn begin_change(&mut self, topic: &Topic, old: &[Placement], definition: Option<Arc<Topic>>) {
        let counters = &mut self.counters;
        let new = definition.as_ref().map_or(&[][..], |new| &new.partitions);
        for (places, change) in [(old, -1), (new, 1)] {
            for place in places {
                counters.partition_id_max = counters.partition_id_max.max(place.id);
                if let Some(load) = counters.loads.get_mut(place.lane.0 as usize) {
                    *load = load.saturating_add_signed(change);
                }
            }
        }
        counters.topic_id_max = counters.topic_id_max.max(topic.id);
        counters.partition_change_sequence += 1;
        let replaced = |(number, place): &(usize, &Placement)| new.get(*number) != Some(place);
        let retired = old.iter().enumerate().filter(replaced);
        let intent = Intent {
            change: PartitionChange {
                sequence: counters.partition_change_sequence,
                topic: topic.id,
                rules: topic.settings.rules(),
                partitions: Vec::new(),
                retired: retired.map(|(_, place)| place.id).collect(),
            },
            definition,
        };
        let (sequence, recent) = (intent.change.sequence, &mut self.recent.0);
        recent.insert(sequence, topic.name.as_str().into());
        if let Some(&(oldest, _)) = recent
            .get_min()
            .filter(|_| recent.len() > RECENT_CHANGES_MAX)
        {
            recent.remove(&oldest);
        }
        self.intents.insert(sequence, Arc::new(intent));
    }

    fn insert(&mut self, mut topic: Arc<Topic>) {
        self.settings.add(&mut topic);
        self.topic_bytes += topic.bytes();
        self.by_name
            .insert(topic.name.as_str().into(), topic.clone());
        if let Some(old) = self.by_id.insert(topic.id, topic.clone()) {
            self.unindex(&old);
        }
        self.short_ids.add(&topic);
        self.topic_bytes += ShortIds::RUN_BYTES;
        for source in topic.sources() {
            self.by_source.insert((source.into(), topic.id));
        }
    }

    fn unindex(&mut self, topic: &Topic) {
        self.settings.remove(topic);
        self.topic_bytes -= topic.bytes() + ShortIds::RUN_BYTES;
        self.short_ids.remove(topic);
        for source in topic.sources() {
            self.by_source.remove(&(source.into(), topic.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_catalog_names_no_real_lane_as_a_coordinator() {
        assert_eq!(Catalog::default().coordinator("billing"), LaneId::UNKNOWN);
    }

    #[test]
    fn a_nodes_listeners_are_checkpointed_and_last_only_while_it_is_a_member() {
        use crate::cluster::{Address, ClientProtocol, tests::info};
        let (mut catalog, mut cluster) = (Catalog::default(), Cluster::default());
        (1..=2).for_each(|id| cluster.register(&info(id, 1)));
        catalog
            .apply(CatalogEntry::Cluster(cluster.clone()))
            .unwrap();
        let outside = Listener {
            name: "outside".into(),
            ..Listener::of_broker(ClientProtocol::Kafka, Address::default())
        };
        for id in 1..=3 {
            let entry = CatalogEntry::Listeners(NodeId(id), [outside.clone()].into());
            catalog
                .apply(CatalogEntry::decode(&entry.encode()).unwrap())
                .unwrap();
        }
        let counts = |catalog: &Catalog| [1, 2, 3].map(|id| catalog.listeners(NodeId(id)).len());
        assert_eq!(counts(&catalog), [1, 1, 0]);

        let mut restored = Catalog::default();
        (catalog.clone().into_chunks()).for_each(|chunk| restored.restore(&chunk).unwrap());
        assert_eq!(restored, catalog);
        cluster.forget(NodeId(2));
        restored.apply(CatalogEntry::Cluster(cluster)).unwrap();
        assert_eq!(counts(&restored), [1, 0, 0]);
    }

    #[test]
    fn a_forced_recovery_skips_the_ids_that_lanes_may_have_seen() {
        let (mut catalog, mut cluster) = (Catalog::default(), Cluster::default());
        cluster.written_off.insert(crate::ReplicaId(7));
        for _ in 0..2 {
            catalog
                .apply(CatalogEntry::Cluster(cluster.clone()))
                .unwrap();
            assert_eq!(catalog.sequence(), RECOVERY_ID_GAP);
            assert_eq!(catalog.counters.partition_id_max.0, RECOVERY_ID_GAP);
        }
    }
}
