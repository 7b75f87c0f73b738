//! One Wire v2 group: what it reads, who is in it, and who owns what.
//!
//! - While it has members, each of its partitions has exactly one owner.
//! - Whatever changes members or owners raises the generation.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use millrace_model::TopicId;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::assign::balance;
use super::sources::{ITEM_BYTES, Source, Sources};
use super::subscription::Subscription;
use crate::definition::Topic;
use crate::error::{Error, GroupError};
use crate::offsets::Commit;
use crate::partitions::PartitionChange;

/// The most members of one group.
pub const MEMBERS_MAX: usize = 1000;
/// A member's id starts with at most this much of the name that it joined with.
const NAME_BYTES_MAX: usize = 200;
const SUFFIXES: u64 = 10_000;

/// A hash of a member's id, so that a fetch need not copy the id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MemberHash(u64);

impl MemberHash {
    pub fn of(id: &str) -> Self {
        Self(SipHasher13::new().hash(id.as_bytes()))
    }
}

/// The durable state of a Wire v2 group.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Stored<'static>")]
pub struct Group {
    subscription: Arc<Subscription>,
    sources: Arc<Sources>,
    /// For each partition of the sources in turn, its owner's index in the members.
    owners: Vec<Option<u16>>,
    /// The sequence of the catalog that `sources` came from. Older catalogs are ignored.
    catalog_sequence: u64,
    /// In the order in which they joined.
    members: Vec<String>,
    generation: u64,
    rebalanced_ms: i64,
}

/// A source as it is stored: its topic, its name and its partitions' owners.
type StoredSource<'a> = (TopicId, Cow<'a, str>, Cow<'a, [Option<u16>]>);

#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    subscription: Arc<Subscription>,
    sources: Vec<StoredSource<'a>>,
    catalog_sequence: u64,
    members: Cow<'a, [String]>,
    generation: u64,
    rebalanced_ms: i64,
}

impl Serialize for Group {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let sources = self
            .sources()
            .iter()
            .map(|one| (one.topic, Cow::from(&one.name), self.owners_of(one).into()));
        let stored = Stored {
            subscription: self.subscription.clone(),
            sources: sources.collect(),
            catalog_sequence: self.catalog_sequence,
            members: Cow::from(&self.members),
            generation: self.generation,
            rebalanced_ms: self.rebalanced_ms,
        };
        stored.serialize(serializer)
    }
}

impl From<Stored<'_>> for Group {
    fn from(stored: Stored<'_>) -> Self {
        let (mut sources, mut owners) = (Sources::default(), Vec::new());
        for (topic, name, own) in stored.sources {
            sources.push(topic, name.into_owned(), own.len());
            owners.extend_from_slice(&own);
        }
        sources.all.shrink_to_fit();
        owners.shrink_to_fit();
        Self {
            subscription: stored.subscription,
            sources: Arc::new(sources),
            owners,
            catalog_sequence: stored.catalog_sequence,
            members: stored.members.into_owned(),
            generation: stored.generation,
            rebalanced_ms: stored.rebalanced_ms,
        }
    }
}

/// How a generation differs from the one before, when their topics are the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberChange {
    /// The indexes of the members that left, rising.
    left: Vec<u16>,
    joined: Vec<String>,
    /// The places of the partitions that moved, in runs, each with its new owner.
    moved: Vec<(Range<u32>, Option<u16>)>,
    generation: u64,
    rebalanced_ms: i64,
}

impl Group {
    /// A group with no members, and no sources yet.
    pub fn new(subscription: Subscription, time_ms: i64) -> Self {
        Self {
            subscription: Arc::new(subscription),
            sources: Arc::default(),
            owners: Vec::new(),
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
        &self.sources.all
    }

    fn owners_of(&self, source: &Source) -> &[Option<u16>] {
        &self.owners[source.places.clone()]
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
        for source in self.sources() {
            for (number, owner) in (0..).zip(self.owners_of(source)) {
                if let Some(own) = owner.and_then(|at| assignments.get_mut(usize::from(at))) {
                    own.push((source.name.as_str(), number));
                }
            }
        }
        assignments
    }

    /// The topics and partition numbers of the member at `place`.
    pub fn assignment(&self, place: usize) -> Vec<(Arc<str>, u32)> {
        let mut assignment = Vec::new();
        for source in self.sources() {
            let (mut name, owners) = (None, (0..).zip(self.owners_of(source)));
            for (number, _) in owners.filter(|(_, owner)| owner.map(usize::from) == Some(place)) {
                let name = name.get_or_insert_with(|| Arc::<str>::from(&*source.name));
                assignment.push((name.clone(), number));
            }
        }
        assignment
    }

    /// Only a request to a group of several topics may name none.
    pub fn check_topic(&self, topic: Option<&str>) -> Result<(), Error> {
        match (topic, self.subscription()) {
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

    /// Whether the member at `place` owns the partition of every commit.
    pub fn check_owner(&self, place: usize, commits: &[Commit]) -> Result<(), Error> {
        for of_topic in commits.chunk_by(|one, next| one.topic == next.topic) {
            let source = self
                .sources()
                .iter()
                .find(|one| one.topic == of_topic[0].topic);
            let owners = source.map_or(&[][..], |source| self.owners_of(source));
            for &Commit {
                number: partition, ..
            } in of_topic
            {
                if owners
                    .get(partition as usize)
                    .and_then(|owner| owner.map(usize::from))
                    != Some(place)
                {
                    return Err(GroupError::NotOwner { partition }.into());
                }
            }
        }
        Ok(())
    }

    /// Makes a group that has no members read other topics.
    pub fn resubscribe(&mut self, subscription: Subscription) -> Result<(), Error> {
        if subscription != *self.subscription {
            if !self.members.is_empty() {
                return Err(self.subscription.mismatch(subscription));
            }
            self.subscription = Arc::new(subscription);
            (self.sources, self.owners) = Default::default();
            self.catalog_sequence = 0;
        }
        Ok(())
    }

    /// Whether `topics`, the subscribed topics in the catalog of this sequence, are newer than the
    /// group's sources.
    pub fn is_behind(&self, topics: &[&Topic], catalog_sequence: u64) -> bool {
        let known = self
            .sources()
            .iter()
            .map(|one| (one.topic, one.partitions()));
        let given = topics.iter().map(|one| (one.id, one.partitions.len()));
        catalog_sequence >= self.catalog_sequence && !known.eq(given)
    }

    /// Replaces the sources with `topics`, which are sorted by name, if they are newer.
    pub fn follow(&mut self, topics: &[&Topic], catalog_sequence: u64, time_ms: i64) {
        if !self.is_behind(topics, catalog_sequence) {
            return;
        }
        let (mut sources, mut owners) = (Sources::default(), Vec::new());
        sources.all.reserve_exact(topics.len());
        let mut old = self.sources().iter().peekable();
        for topic in topics {
            while old.next_if(|source| source.name < topic.name).is_some() {}
            let end = owners.len() + topic.partitions.len();
            if let Some(source) = old.next_if(|source| source.name == topic.name) {
                owners.extend_from_slice(self.owners_of(source));
            }
            owners.resize(end, None);
            sources.push(topic.id, topic.name.clone(), topic.partitions.len());
        }
        (self.sources, self.owners) = (Arc::new(sources), owners);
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
        let left = (0..)
            .zip(&self.members)
            .filter(|(_, id)| leaves(id))
            .map(|(place, _)| place);
        let left = Vec::from_iter(left);
        if !left.is_empty() {
            self.remove_members(&left);
            self.rebalance(time_ms);
        }
    }

    /// Leaves their partitions without an owner. `left` is sorted.
    fn remove_members(&mut self, left: &[u16]) {
        if left.is_empty() {
            return;
        }
        let mut staying = 0..=u16::MAX;
        let next_place = |place| {
            left.binary_search(&(place as u16))
                .err()
                .and_then(|_| staying.next())
        };
        let places: Vec<Option<u16>> = (0..self.members.len()).map(next_place).collect();
        let mut stays = places.iter().map(Option::is_some);
        self.members.retain(|_| stays.next() == Some(true));
        for owner in &mut self.owners {
            *owner = owner.and_then(|place| *places.get(usize::from(place))?);
        }
    }

    /// What makes this of `old`, if it is a copy of that in which only members have come or gone.
    pub fn change_from(&self, old: &Self) -> Option<MemberChange> {
        if !Arc::ptr_eq(&self.sources, &old.sources) {
            return None;
        }
        let mut members = self.members.iter().peekable();
        let left = (0..)
            .zip(&old.members)
            .filter(|(_, id)| members.next_if_eq(id).is_none());
        let left = Vec::from_iter(left.map(|(place, _)| place));
        let mut base = old.clone();
        base.remove_members(&left);
        let mut moved: Vec<(Range<u32>, _)> = Vec::new();
        for (place, (before, &after)) in (0..).zip(base.owners.iter().zip(&self.owners)) {
            match moved.last_mut() {
                Some((run, owner)) if run.end == place && *owner == after => run.end += 1,
                _ if *before != after => moved.push((place..place + 1, after)),
                _ => {}
            }
        }
        Some(MemberChange {
            left,
            joined: members.cloned().collect(),
            moved,
            generation: self.generation,
            rebalanced_ms: self.rebalanced_ms,
        })
    }

    pub(super) fn changed(&self, change: &MemberChange) -> Self {
        let mut group = self.clone();
        group.remove_members(&change.left);
        group.members.extend_from_slice(&change.joined);
        for (run, owner) in &change.moved {
            let places = run.start as usize..run.end as usize;
            group
                .owners
                .get_mut(places)
                .unwrap_or_default()
                .fill(*owner);
        }
        (group.generation, group.rebalanced_ms) = (change.generation, change.rebalanced_ms);
        group
    }

    /// The group without the topic that `change` deletes or truncates. No other partition moves, so
    /// replay does not depend on the assignor.
    pub fn without(&self, change: &PartitionChange, time_ms: i64) -> Self {
        let mut group = self.clone();
        let (mut sources, mut owners) = (Sources::default(), Vec::new());
        for source in self
            .sources()
            .iter()
            .filter(|source| source.topic != change.topic)
        {
            sources.push(source.topic, source.name.clone(), source.partitions());
            owners.extend_from_slice(self.owners_of(source));
        }
        (group.sources, group.owners) = (Arc::new(sources), owners);
        group.catalog_sequence = group.catalog_sequence.max(change.sequence);
        if !group.members.is_empty() {
            group.generation += 1;
            group.rebalanced_ms = time_ms;
        }
        group
    }

    /// Whether it has no members, and every topic that it names is gone.
    pub(super) fn is_obsolete(&self) -> bool {
        self.members.is_empty()
            && self.sources().is_empty()
            && !self.subscription.names().is_empty()
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        let names = self.members.iter().chain(self.subscription.names());

        let pattern = match self.subscription() {
            Subscription::Pattern(pattern) => pattern.len(),
            _ => 0,
        };
        (2 * ITEM_BYTES + pattern)
            + names.map(|name| ITEM_BYTES + name.len()).sum::<usize>()
            + self.sources.bytes
            + size_of_val(&self.owners[..])
    }

    fn rebalance(&mut self, time_ms: i64) {
        self.generation += 1;
        self.rebalanced_ms = time_ms;
        if self.members.is_empty() {
            return;
        }
        if self.sources().len() == 1 {
            return balance(&mut self.owners, self.members.len());
        }
        // By number first, so that a member who gives partitions up gives some of every topic.
        let places = self.sources.places_by_number();
        let mut owners = Vec::from_iter(places.iter().map(|&place| self.owners[place]));
        balance(&mut owners, self.members.len());
        for (place, owner) in places.into_iter().zip(owners) {
            self.owners[place] = owner;
        }
    }
}
