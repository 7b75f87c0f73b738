//! One Wire v2 group: what it reads, who is in it, and who owns what.
//!
//! - While it has members, each of its partitions has exactly one owner.
//! - Whatever changes members or owners raises the generation.

use millrace_model::TopicId;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;
use wildmatch::WildMatch;

use super::assign::balance;
use crate::definition::Topic;
use crate::error::{Error, GroupError};
use crate::offsets::Commit;
use crate::partitions::PartitionChange;

/// The most members of one group.
pub const MEMBERS_MAX: usize = 1000;
/// A member's id starts with at most this much of the name that it joined with.
const NAME_BYTES_MAX: usize = 200;
const SUFFIXES: u64 = 10_000;
/// What a group, a member or a topic takes in memory beside its name.
const ITEM_BYTES: usize = 96;

/// A hash of a member's id, so that a fetch need not copy the id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MemberHash(u64);

impl MemberHash {
    pub fn of(id: &str) -> Self {
        Self(SipHasher13::new().hash(id.as_bytes()))
    }
}

/// The topics that a group reads, by name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Subscription {
    Topic(String),
    /// Sorted, and distinct.
    Topics(Vec<String>),
    /// With `*` for any text and `?` for one character.
    Pattern(String),
}

impl Subscription {
    /// The names that it spells out.
    pub fn names(&self) -> &[String] {
        match self {
            Self::Topic(name) => std::slice::from_ref(name),
            Self::Topics(names) => names,
            Self::Pattern(_) => &[],
        }
    }

    /// A test of whether it covers a topic.
    pub fn matcher(&self) -> impl Fn(&str) -> bool {
        let pattern = match self {
            Self::Pattern(pattern) => Some(WildMatch::new(pattern)),
            _ => None,
        };
        move |topic| match &pattern {
            Some(pattern) => pattern.matches(topic),
            None => self.names().iter().any(|name| name == topic),
        }
    }

    /// The refusal of a request that asks for `actual` instead.
    pub fn mismatch(&self, actual: impl ToString) -> Error {
        Error::Group(GroupError::TopicNotAssigned {
            expected: self.to_string(),
            actual: actual.to_string(),
        })
    }
}

impl std::fmt::Display for Subscription {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Pattern(pattern) => formatter.write_str(pattern),
            _ => formatter.write_str(&self.names().join(",")),
        }
    }
}

/// A topic that a subscription covers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub topic: TopicId,
    pub name: String,
    /// For each partition, its owner's index in the members.
    owners: Vec<Option<u16>>,
}

impl Source {
    pub fn partitions(&self) -> usize {
        self.owners.len()
    }
}

/// The durable state of a Wire v2 group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    subscription: Subscription,
    /// In the order of their names.
    sources: Vec<Source>,
    /// The sequence of the catalog that `sources` came from. Older catalogs are ignored.
    catalog_sequence: u64,
    /// In the order in which they joined.
    members: Vec<String>,
    generation: u64,
    rebalanced_ms: i64,
}

impl Group {
    /// A group with no members, and no sources yet.
    pub fn new(subscription: Subscription, time_ms: i64) -> Self {
        Self {
            subscription,
            sources: Vec::new(),
            catalog_sequence: 0,
            members: Vec::new(),
            generation: 0,
            rebalanced_ms: time_ms,
        }
    }

    pub fn subscription(&self) -> &Subscription {
        &self.subscription
    }

    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    pub fn members(&self) -> &[String] {
        &self.members
    }

    /// 0 until the first join.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// When the generation last rose.
    pub fn rebalanced_ms(&self) -> i64 {
        self.rebalanced_ms
    }

    pub fn has_member(&self, member: MemberHash) -> bool {
        self.members.iter().any(|id| MemberHash::of(id) == member)
    }

    /// The index of `member` in the members.
    pub fn member_index(&self, member: &str) -> Result<usize, Error> {
        let place = self.members.iter().position(|id| id == member);
        Ok(place.ok_or(GroupError::MemberNotFound)?)
    }

    /// Each member's topics and partition numbers, in the members' order.
    pub fn assignments(&self) -> Vec<Vec<(&str, u32)>> {
        let mut assignments = vec![Vec::new(); self.members.len()];
        for source in &self.sources {
            for (number, owner) in (0..).zip(&source.owners) {
                if let Some(own) = owner.and_then(|at| assignments.get_mut(usize::from(at))) {
                    own.push((source.name.as_str(), number));
                }
            }
        }
        assignments
    }

    /// Only a request to a group of several topics may name none.
    pub fn check_topic(&self, topic: Option<&str>) -> Result<(), Error> {
        match (topic, &self.subscription) {
            (None, Subscription::Topic(_)) => Err(GroupError::TopicRequired.into()),
            (Some(topic), own) if !own.matcher()(topic) => Err(own.mismatch(topic)),
            _ => Ok(()),
        }
    }

    pub fn check_generation(&self, requested: u64) -> Result<(), Error> {
        let current = self.generation;
        match requested == current {
            true => Ok(()),
            false => Err(GroupError::GenerationMismatch { current, requested }.into()),
        }
    }

    /// Whether the member at `place` owns the partition of `commit`.
    pub fn check_owner(&self, place: usize, commit: &Commit) -> Result<(), Error> {
        let source = self.sources.iter().find(|one| one.topic == commit.topic);
        let owner = source.and_then(|source| *source.owners.get(commit.number as usize)?);
        let partition = commit.number;
        match owner.map(usize::from) == Some(place) {
            true => Ok(()),
            false => Err(GroupError::NotOwner { partition }.into()),
        }
    }

    /// Makes a group that has no members read other topics.
    pub fn resubscribe(&mut self, subscription: Subscription) -> Result<(), Error> {
        if subscription != self.subscription {
            if !self.members.is_empty() {
                return Err(self.subscription.mismatch(subscription));
            }
            self.subscription = subscription;
            self.sources.clear();
            self.catalog_sequence = 0;
        }
        Ok(())
    }

    /// Whether `topics`, the subscribed topics in the catalog of this sequence, are newer than the
    /// group's sources.
    pub fn is_behind(&self, topics: &[&Topic], catalog_sequence: u64) -> bool {
        let known = self.sources.iter().map(|one| (one.topic, one.partitions()));
        let given = topics.iter().map(|one| (one.id, one.partitions.len()));
        catalog_sequence >= self.catalog_sequence && !known.eq(given)
    }

    /// Replaces the sources with `topics`, which are sorted by name, if they are newer.
    pub fn follow(&mut self, topics: &[&Topic], catalog_sequence: u64, time_ms: i64) {
        if !self.is_behind(topics, catalog_sequence) {
            return;
        }
        let old = std::mem::take(&mut self.sources);
        for topic in topics {
            let known = old.binary_search_by(|source| source.name.cmp(&topic.name));
            let mut owners = known.map_or(Vec::new(), |at| old[at].owners.clone());
            owners.resize(topic.partitions.len(), None);
            self.sources.push(Source {
                topic: topic.id,
                name: topic.name.clone(),
                owners,
            });
        }
        self.catalog_sequence = catalog_sequence;
        if !self.members.is_empty() {
            self.rebalance(time_ms);
        }
    }

    /// Adds a member whose id is `name` and four digits taken from `random`. Returns its place.
    pub fn join(&mut self, name: &str, random: u64, time_ms: i64) -> Result<usize, Error> {
        let name = &name[..name.floor_char_boundary(NAME_BYTES_MAX)];
        let suffixes = (random % SUFFIXES..).map(|suffix| suffix % SUFFIXES);
        let mut ids = suffixes.map(|suffix| format!("{name}-{suffix:04}"));
        let id = ids.find(|id| !self.members.contains(id));
        let Some(id) = id.filter(|_| self.members.len() < MEMBERS_MAX) else {
            return Err(Error::limit_exceeded("the members of a group", MEMBERS_MAX));
        };
        self.members.push(id);
        self.rebalance(time_ms);
        Ok(self.members.len() - 1)
    }

    /// Removes the members for which `leaves` holds, in one generation.
    pub fn leave(&mut self, leaves: impl Fn(&str) -> bool, time_ms: i64) {
        let mut staying = 0..;
        let next_place = |id: &String| (!leaves(id)).then(|| staying.next()).flatten();
        let places: Vec<Option<u16>> = self.members.iter().map(next_place).collect();
        if places.contains(&None) {
            self.members.retain(|id| !leaves(id));
            for owner in self.sources.iter_mut().flat_map(|one| &mut one.owners) {
                *owner = owner.and_then(|place| *places.get(usize::from(place))?);
            }
            self.rebalance(time_ms);
        }
    }

    /// The group without the topic that `change` deletes or truncates. No other partition moves, so
    /// replay does not depend on the assignor.
    pub fn without(&self, change: &PartitionChange, time_ms: i64) -> Self {
        let mut group = self.clone();
        group.sources.retain(|source| source.topic != change.topic);
        group.catalog_sequence = group.catalog_sequence.max(change.sequence);
        if !group.members.is_empty() {
            group.generation += 1;
            group.rebalanced_ms = time_ms;
        }
        group
    }

    /// Whether it has no members, and every topic that it names is gone.
    pub(super) fn is_obsolete(&self) -> bool {
        self.members.is_empty() && self.sources.is_empty() && !self.subscription.names().is_empty()
    }

    /// About the memory that it takes.
    pub(super) fn bytes(&self) -> usize {
        let names = self.members.iter().chain(self.subscription.names());
        let source = |one: &Source| ITEM_BYTES + one.name.len() + size_of_val(&one.owners[..]);
        let pattern = match &self.subscription {
            Subscription::Pattern(pattern) => pattern.len(),
            _ => 0,
        };
        (2 * ITEM_BYTES + pattern)
            + names.map(|name| ITEM_BYTES + name.len()).sum::<usize>()
            + self.sources.iter().map(source).sum::<usize>()
    }

    fn rebalance(&mut self, time_ms: i64) {
        self.generation += 1;
        self.rebalanced_ms = time_ms;
        if self.members.is_empty() {
            return;
        }
        // By number first, so that a member who gives partitions up gives some of every topic.
        let numbered = self.sources.iter_mut().map(|one| one.owners.iter_mut());
        let mut slots: Vec<_> = numbered.flat_map(Iterator::enumerate).collect();
        slots.sort_by_key(|(number, _)| *number);
        let mut owners: Vec<Option<u16>> = slots.iter().map(|(_, owner)| **owner).collect();
        balance(&mut owners, self.members.len());
        for ((_, slot), owner) in slots.into_iter().zip(owners) {
            *slot = owner;
        }
    }
}
