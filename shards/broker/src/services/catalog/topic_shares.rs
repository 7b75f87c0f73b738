//! Keeps one user from taking all the topics, partitions or queue groups that the cluster may have, or
//! all their memory.

use millrace_model::QueueGroupId;
use millrace_replication::cluster::Context;
use millrace_state::footprint::Kind;
use millrace_state::queue_plan::QUEUE_GROUPS_MAX;
use millrace_state::queues::{QueueGroup, ROCKETMQ_GROUPS_MAX};
use millrace_state::reserve::{Addition, Room};
use millrace_state::{Catalog, Error, Topic, TopicId};

use crate::lane::FairShare;

/// A topic, as a change left it. The id of a change that fails goes to the next new topic.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Made {
    id: TopicId,
    name: String,
    partitions: usize,
}

/// What takes memory in the catalog.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Row {
    Topic(TopicId, String),
    QueueGroup(QueueGroupId),
}

pub(super) struct TopicShares {
    topics: FairShare<Made>,
    partitions: FairShare<Made>,
    queue_groups: FairShare<QueueGroupId>,
    rocketmq_groups: FairShare<String>,
    memory: FairShare<Row>,
}

impl TopicShares {
    pub fn new() -> Self {
        Self {
            topics: FairShare::new("topics"),
            partitions: FairShare::new("partitions"),
            queue_groups: FairShare::new("queue groups"),
            rocketmq_groups: FairShare::new("RocketMQ groups"),
            memory: FairShare::new("bytes of topics and queue groups"),
        }
    }

    /// Checks a change that makes `new` of a topic, in a `catalog` that has yet to get it.
    pub fn admit(
        &self,
        context: &Context,
        catalog: &Catalog,
        user: Option<&str>,
        new: &Topic,
    ) -> Result<(), Error> {
        let (options, old) = (&context.options, catalog.topic_by_id(new.id));
        let is_there = |made: &Made| {
            let topic = catalog.topic_by_id(made.id);
            topic.is_some_and(|it| it.name == made.name && it.partitions.len() >= made.partitions)
        };
        let admit = |share: &FairShare<Made>, units, room| {
            let key = Made {
                id: new.id,
                name: new.name.clone(),
                partitions: new.partitions.len(),
            };
            let addition = Addition { key, units, room };
            (share.admit(context, user, addition, is_there))
                .inspect_err(|error| context.limits.note_error(error))
        };
        let room = Room::of(catalog.topics().len(), options.topics_max);
        admit(&self.topics, usize::from(old.is_none()), room)?;
        let added =
            (new.partitions.len()).saturating_sub(old.map_or(0, |old| old.partitions.len()));
        let room = Room::of(catalog.partition_count(), options.partitions_max as usize);
        admit(&self.partitions, added, room)?;

        let mut bytes = new.bytes().saturating_sub(old.map_or(0, |old| old.bytes()));
        // Settings count though another topic has the same, since that one may go or change.
        if !new.given.is_empty() && old.is_none_or(|old| old.given != new.given) {
            bytes += new.settings_bytes();
        }
        let memory = &context.state_memory;
        let (units, mut free) = (
            memory.part_of(catalog, added, bytes),
            memory.topic_room(catalog),
        );
        // A full shard can still have its topics' settings changed.
        if old.is_some() && added == 0 && free < units as isize {
            free += memory.floor_bytes() as isize;
        }
        let row = Row::Topic(new.id, new.name.clone());
        self.admit_bytes(context, catalog, user, row, (units, free))
    }

    /// As [`Self::admit`], for a queue group.
    pub fn admit_queue_group(
        &self,
        context: &Context,
        catalog: &Catalog,
        user: Option<&str>,
        new: &QueueGroup,
    ) -> Result<(), Error> {
        let (groups, memory) = (catalog.queue_groups(), &context.state_memory);
        let old = groups.get(new.id);
        let addition = Addition {
            key: new.id,
            units: usize::from(old.is_none()),
            room: Room::of(groups.count(), QUEUE_GROUPS_MAX),
        };
        (self
            .queue_groups
            .admit(context, user, addition, |id| groups.get(*id).is_some()))
        .inspect_err(|error| context.limits.note_error(error))?;
        let bytes = new.bytes().saturating_sub(old.map_or(0, |old| old.bytes()));
        let (units, free) = (
            memory.part_of(catalog, 0, bytes),
            memory.topic_room(catalog),
        );
        self.admit_bytes(
            context,
            catalog,
            user,
            Row::QueueGroup(new.id),
            (units, free),
        )
    }

    /// As [`Self::admit`], for what RocketMQ keeps for a group's name.
    pub fn admit_rocketmq_group(
        &self,
        context: &Context,
        catalog: &Catalog,
        user: Option<&str>,
        name: &str,
    ) -> Result<(), Error> {
        let groups = catalog.queue_groups();
        let addition = Addition {
            key: name.to_owned(),
            units: usize::from(groups.rocketmq(name).is_none()),
            room: Room::of(groups.rocketmq_count(), ROCKETMQ_GROUPS_MAX),
        };
        let is_there = |name: &String| groups.rocketmq(name).is_some();
        (self
            .rocketmq_groups
            .admit(context, user, addition, is_there))
        .inspect_err(|error| context.limits.note_error(error))
    }

    fn admit_bytes(
        &self,
        context: &Context,
        catalog: &Catalog,
        user: Option<&str>,
        key: Row,
        (units, free): (usize, isize),
    ) -> Result<(), Error> {
        let memory = &context.state_memory;
        let left = |row: &Row| match row {
            Row::Topic(id, name) => {
                let topic = catalog.topic_by_id(*id).filter(|it| it.name == *name);
                topic.map_or(0, |it| {
                    memory.part_of(
                        catalog,
                        it.partitions.len(),
                        it.bytes() + it.settings_bytes(),
                    )
                })
            }
            Row::QueueGroup(id) => {
                let group = catalog.queue_groups().get(*id);
                group.map_or(0, |it| memory.part_of(catalog, 0, it.bytes()))
            }
        };
        let room = Room {
            used: memory.used(catalog)[Kind::Topics],
            free: free.max(0) as usize,
        };
        (self
            .memory
            .admit_growth(context, user, Addition { key, units, room }, left))
        .inspect_err(|error| context.limits.note_error(error))
    }
}
