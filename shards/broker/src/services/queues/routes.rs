//! Where a group's queues are. A route is worked out once for each catalog, so that a POP costs
//! nothing for the partitions of other lanes. The catalog's limits bound the routes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use millrace_model::QueueGroupId;
use millrace_replication::cluster::Context;
use millrace_state::queues::{QueueGroup, QueueId};
use millrace_state::{Catalog, Error, GroupError, LaneId, Topic};
use rustc_hash::FxHashMap;

use crate::lane::Lane;

pub struct QueueRoutes {
    context: Rc<Context>,
    catalog_version: Cell<u64>,
    by_group: RefCell<FxHashMap<QueueGroupId, Rc<QueueRoute>>>,
}

pub struct QueueRoute {
    pub group: Arc<QueueGroup>,
    pub topic: Arc<Topic>,
    lanes: BTreeMap<LaneId, LaneSources>,
    rotation: Cell<usize>,
}

#[derive(Default)]
struct LaneSources {
    sources: Vec<Source>,
    rotation: Cell<usize>,
}

/// A partition that a group reads: one of its topic's, or of its dead-letter topic's.
pub struct Source {
    pub topic_name: Arc<str>,
    pub number: u32,
    pub queue: QueueId,
    pub is_dead_letters: bool,
}

/// `items`, from one further on at each call, so that none is always served first.
fn rotated<T>(
    items: impl ExactSizeIterator<Item = T> + Clone,
    rotation: &Cell<usize>,
) -> impl Iterator<Item = T> {
    let first = rotation.replace(rotation.get().wrapping_add(1)) % items.len().max(1);
    items.clone().skip(first).chain(items.take(first))
}

impl QueueRoute {
    fn new(catalog: &Catalog, id: QueueGroupId, rotation: usize) -> Option<Self> {
        let group = catalog.queue_groups().get(id)?;
        let topic = catalog.topic_by_id(group.topic)?;
        let mut lanes: BTreeMap<LaneId, LaneSources> = BTreeMap::new();
        let former = group.former_dead_letter_topics.iter();
        let former = former.filter_map(|id| catalog.topic_by_id(*id));
        let dead_letters = catalog.dead_letter_topic(group).into_iter().chain(former);
        for read in std::iter::once(topic).chain(dead_letters) {
            let topic_name = Arc::<str>::from(&*read.name);
            for (number, place) in (0..).zip(&read.partitions) {
                let on_lane = lanes.entry(place.lane).or_default();
                on_lane.rotation.set(rotation);
                on_lane.sources.push(Source {
                    topic_name: topic_name.clone(),
                    number,
                    queue: QueueId {
                        partition: place.id,
                        group: id,
                    },
                    is_dead_letters: read.id != topic.id,
                });
            }
        }
        Some(Self {
            group: group.clone(),
            topic: topic.clone(),
            lanes,
            rotation: Cell::new(rotation),
        })
    }

    pub fn lanes(&self) -> impl Iterator<Item = LaneId> {
        self.lanes.keys().copied()
    }

    pub fn lanes_in_turn(&self) -> impl Iterator<Item = LaneId> {
        rotated(self.lanes.keys().copied(), &self.rotation)
    }

    /// With the dead-letter partitions.
    pub fn all_sources(&self, lane: LaneId) -> &[Source] {
        self.lanes
            .get(&lane)
            .map_or(&[], |on_lane| &on_lane.sources)
    }

    /// Those that the group reads on `lane`, which this node leads.
    pub fn sources(&self, lane: &Lane) -> impl Iterator<Item = &Source> {
        let sources = self.all_sources(lane.id).iter();
        sources.filter(move |source| source.is_read_on(lane))
    }

    pub fn sources_in_turn(&self, lane: &Lane) -> impl Iterator<Item = &Source> {
        let sources = Vec::from_iter(self.sources(lane));
        let rotation = self.lanes.get(&lane.id).map(|on_lane| &on_lane.rotation);
        rotated(sources.into_iter(), rotation.unwrap_or(&self.rotation))
    }
}

impl Source {
    /// A dead-letter partition is read only once it has been redriven.
    fn is_read_on(&self, lane: &Lane) -> bool {
        !self.is_dead_letters || lane.proposed_state().queues().contains(self.queue)
    }
}

impl QueueRoutes {
    pub fn new(context: Rc<Context>) -> Self {
        Self {
            context,
            catalog_version: Cell::new(0),
            by_group: RefCell::default(),
        }
    }

    pub fn get(&self, id: QueueGroupId) -> Result<Rc<QueueRoute>, Error> {
        let (catalog, mut by_group) = (self.context.catalog.borrow(), self.by_group.borrow_mut());
        if self.catalog_version.replace(catalog.version()) != catalog.version() {
            by_group.clear();
        }
        if let Some(route) = by_group.get(&id) {
            return Ok(route.clone());
        }
        let route = match QueueRoute::new(&catalog, id, self.context.host.random() as usize) {
            Some(route) => Rc::new(route),
            None if catalog.queue_groups().is_deleted(id) => {
                return Err(GroupError::NotFound.into());
            }
            None => return Err(Error::NotReady),
        };
        by_group.insert(id, route.clone());
        Ok(route)
    }
}
