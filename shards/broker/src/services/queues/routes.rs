//! Where a group's queues are. A route is worked out once for each catalog, so that a POP costs
//! nothing for the partitions of other lanes. The groups of a topic share what it says of that topic.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use millrace_model::QueueGroupId;
use millrace_replication::cluster::Context;
use millrace_state::queues::{QueueGroup, QueueId};
use millrace_state::{Catalog, Error, GroupError, LaneId, Topic, TopicId};
use rustc_hash::FxHashMap;

use crate::lane::Lane;

pub struct QueueRoutes {
    context: Rc<Context>,
    by_group: RefCell<FxHashMap<QueueGroupId, Rc<QueueRoute>>>,
    by_topic: RefCell<FxHashMap<TopicId, Weak<TopicLanes>>>,
    /// At this many entries, those of deleted groups and topics are dropped.
    sweep_at: Cell<usize>,
}

pub struct QueueRoute {
    pub group: Arc<QueueGroup>,
    pub topic: Arc<Topic>,
    catalog_version: u64,
    /// The group's topic, then its dead-letter topics.
    topics: Vec<Rc<TopicLanes>>,
    lanes: Vec<LaneId>,
    rotation: Cell<usize>,
    /// Whether one lane has lately had all that a POP from this shard wanted.
    pub has_backlog: Cell<bool>,
}

/// The numbers of a topic's partitions on each lane.
struct TopicLanes {
    topic: Arc<Topic>,
    name: Arc<str>,
    numbers: BTreeMap<LaneId, Vec<u32>>,
}

/// A partition that a group reads: one of its topic's, or of its dead-letter topic's.
pub struct Source<'a> {
    pub topic_name: &'a Arc<str>,
    pub number: u32,
    pub queue: QueueId,
    pub is_dead_letters: bool,
    /// Among the group's sources on its lane.
    pub position: u32,
}

impl TopicLanes {
    fn new(topic: &Arc<Topic>) -> Self {
        let mut numbers: BTreeMap<LaneId, Vec<u32>> = BTreeMap::new();
        for (number, place) in (0..).zip(&topic.partitions) {
            numbers.entry(place.lane).or_default().push(number);
        }
        Self {
            topic: topic.clone(),
            name: topic.name.as_str().into(),
            numbers,
        }
    }

    fn on(&self, lane: LaneId) -> &[u32] {
        self.numbers.get(&lane).map_or(&[], Vec::as_slice)
    }
}

impl QueueRoute {
    pub fn lanes(&self) -> impl Iterator<Item = LaneId> {
        self.lanes.iter().copied()
    }

    /// From further on at each call, so that none is always served first.
    pub fn lanes_in_turn(&self) -> Vec<LaneId> {
        let (mut lanes, turn) = (self.lanes.clone(), self.rotation.get());
        self.rotation.set(turn.wrapping_add(1));
        lanes.rotate_left(turn % self.lanes.len().max(1));
        lanes
    }

    /// With the dead-letter partitions.
    pub fn source_count(&self, lane: LaneId) -> usize {
        self.topics.iter().map(|topic| topic.on(lane).len()).sum()
    }

    /// With the dead-letter partitions.
    pub fn all_sources(&self, lane: LaneId) -> impl Iterator<Item = Source<'_>> {
        (0..self.source_count(lane) as u32).map(move |position| self.source(lane, position))
    }

    /// `position` is below [`QueueRoute::source_count`].
    pub fn source(&self, lane: LaneId, position: u32) -> Source<'_> {
        let mut left = position as usize;
        for read in &self.topics {
            let numbers = read.on(lane);
            if let Some(&number) = numbers.get(left) {
                return Source {
                    topic_name: &read.name,
                    number,
                    queue: QueueId {
                        partition: read.topic.partitions[number as usize].id,
                        group: self.group.id,
                    },
                    is_dead_letters: read.topic.id != self.topic.id,
                    position,
                };
            }
            left -= numbers.len();
        }
        unreachable!("a position comes from a route with the same sources")
    }

    pub fn has_same_sources(&self, other: &Self) -> bool {
        self.topics
            .iter()
            .map(Rc::as_ptr)
            .eq(other.topics.iter().map(Rc::as_ptr))
    }
}

impl Source<'_> {
    /// A dead-letter partition is read only once it has been redriven.
    pub fn is_read_on(&self, lane: &Lane) -> bool {
        !self.is_dead_letters || lane.proposed_state().queues().contains(self.queue)
    }
}

impl QueueRoutes {
    pub fn new(context: Rc<Context>) -> Self {
        Self {
            context,
            by_group: RefCell::default(),
            by_topic: RefCell::default(),
            sweep_at: Cell::new(0),
        }
    }

    pub fn get(&self, id: QueueGroupId) -> Result<Rc<QueueRoute>, Error> {
        let (catalog, mut by_group) = (self.context.catalog.borrow(), self.by_group.borrow_mut());
        if let Some(route) = by_group
            .get(&id)
            .filter(|it| it.catalog_version == catalog.version())
        {
            return Ok(route.clone());
        }
        let Some(route) = self.work_out(&catalog, id).map(Rc::new) else {
            by_group.remove(&id);
            return Err(match catalog.queue_groups().is_deleted(id) {
                true => GroupError::NotFound.into(),
                false => Error::NotReady,
            });
        };
        by_group.insert(id, route.clone());
        let mut by_topic = self.by_topic.borrow_mut();
        if by_group.len() + by_topic.len() > self.sweep_at.get() {
            by_group.retain(|id, _| !catalog.queue_groups().is_deleted(*id));
            by_topic.retain(|_, lanes| lanes.strong_count() > 0);
            self.sweep_at
                .set(16 + (by_group.len() + by_topic.len()) * 5 / 4);
        }
        Ok(route)
    }

    fn work_out(&self, catalog: &Catalog, id: QueueGroupId) -> Option<QueueRoute> {
        let group = catalog.queue_groups().get(id)?;
        let topic = catalog.topic_by_id(group.topic)?;
        let former = group.former_dead_letter_topics.iter();
        let former = former.filter_map(|id| catalog.topic_by_id(*id));
        let dead_letters = catalog.dead_letter_topic(group).into_iter().chain(former);
        let topics = Vec::from_iter(
            std::iter::once(topic)
                .chain(dead_letters)
                .map(|read| self.lanes_of(read)),
        );
        let lanes =
            BTreeSet::from_iter(topics.iter().flat_map(|read| read.numbers.keys().copied()));
        Some(QueueRoute {
            group: group.clone(),
            topic: topic.clone(),
            catalog_version: catalog.version(),
            lanes: Vec::from_iter(lanes),
            topics,
            rotation: Cell::new(self.context.host.random() as usize),
            has_backlog: Cell::new(false),
        })
    }

    fn lanes_of(&self, topic: &Arc<Topic>) -> Rc<TopicLanes> {
        let mut by_topic = self.by_topic.borrow_mut();
        let known = by_topic.get(&topic.id).and_then(Weak::upgrade);
        known
            .filter(|it| Arc::ptr_eq(&it.topic, topic))
            .unwrap_or_else(|| {
                let lanes = Rc::new(TopicLanes::new(topic));
                by_topic.insert(topic.id, Rc::downgrade(&lanes));
                lanes
            })
    }
}
