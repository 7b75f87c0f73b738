//! Keeps one user from taking all the topics or partitions that the cluster may have.

use millrace_replication::cluster::Context;
use millrace_state::reserve::{Addition, Room};
use millrace_state::{Catalog, Error, Topic, TopicId};

use crate::lane::{FairShare, Principal};

/// A topic, as a change left it. The id of a change that fails goes to the next new topic.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Made {
    id: TopicId,
    name: String,
    partitions: usize,
}

pub(super) struct TopicShares {
    topics: FairShare<Made>,
    partitions: FairShare<Made>,
}

impl TopicShares {
    pub fn new() -> Self {
        Self {
            topics: FairShare::new("topics"),
            partitions: FairShare::new("partitions"),
        }
    }

    /// Checks a change that makes `new` of a topic, in a `catalog` that has yet to get it.
    pub fn admit(
        &self,
        context: &Context,
        catalog: &Catalog,
        caller: &Principal,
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
            (share.admit(context, caller.name.as_deref(), addition, is_there))
                .inspect_err(|error| context.limits.note_error(error))
        };
        let room = Room::of(catalog.topics().len(), options.topics_max);
        admit(&self.topics, usize::from(old.is_none()), room)?;
        let added =
            (new.partitions.len()).saturating_sub(old.map_or(0, |old| old.partitions.len()));
        let room = Room::of(catalog.partition_count(), options.partitions_max as usize);
        admit(&self.partitions, added, room)
    }
}
