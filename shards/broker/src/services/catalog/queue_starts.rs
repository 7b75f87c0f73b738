//! Has the lanes store where a new queue group starts.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_model::{Offset, PartitionId, QueueGroupId};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::join_all;
use millrace_state::entry::Change;
use millrace_state::queues::{QUEUE_VERBS_PROTOCOL, QueueId};
use millrace_state::{Error, LaneId, Topic};
use serde::{Deserialize, Serialize};

use crate::lane::Lane;
use crate::routing::{LaneCall, Router};

/// In one step of a lane.
const STEP_QUEUES_MAX: usize = 128;

/// Begins those of the group's queues that have had no entry, such as an operator's reset.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StartQueues {
    group: QueueGroupId,
    starts: Vec<(PartitionId, Offset)>,
}

impl LaneCall for StartQueues {
    const OP: Op = Op(205);
    type Feature = Lane;
    type Reply = ();

    fn serve(self, lane: &Rc<Lane>, responder: Responder<()>) {
        lane.step(responder, || {
            let (catalog, group) = (lane.context.catalog(), self.group);
            // This node's catalog may be behind its caller's.
            if catalog.cluster().protocol() < QUEUE_VERBS_PROTOCOL {
                return Err(Error::NotReady);
            }
            // The call is late, from a controller that was replaced.
            if (catalog.queue_groups().get(group)).is_some_and(|it| it.is_ordered.is_some()) {
                return Ok(());
            }
            for (partition, offset) in self.starts {
                let queue = QueueId { partition, group };
                if !lane.proposed_state().queues().contains(queue) {
                    lane.propose(Change::ResetQueue { queue, offset }, Vec::new());
                }
            }
            Ok(())
        });
    }
}

/// A partition that `topic` has gained or replaced since `starts` were found is read whole.
pub(super) async fn start_queues(
    router: &Router,
    topic: &Topic,
    group: QueueGroupId,
    starts: &[(PartitionId, Offset)],
) -> Result<(), Error> {
    let offsets = BTreeMap::from_iter(starts.iter().copied());
    let mut by_lane: BTreeMap<LaneId, Vec<_>> = BTreeMap::new();
    for place in &topic.partitions {
        if let Some(&offset) = offsets.get(&place.id) {
            (by_lane.entry(place.lane).or_default()).push((place.id, offset));
        }
    }
    let asked = by_lane.iter().map(async |(lane, starts)| {
        for starts in starts.chunks(STEP_QUEUES_MAX).map(Vec::from) {
            router.ask(*lane, StartQueues { group, starts }).await?;
        }
        Ok(())
    });
    join_all(asked).await.into_iter().collect()
}
