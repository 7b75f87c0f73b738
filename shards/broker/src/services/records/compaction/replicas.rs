//! How far every replica of a lane has compacted. Any of them may lead next, so a tombstone's time
//! waits for the slowest, and for one that is down.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_replication::cluster::{Channel, Op, Traffic, encode};
use millrace_runtime::join_all;
use millrace_state::{Error, LaneId, PartitionId, ReplicaId};
use serde::{Deserialize, Serialize};

use super::review::Review;
use crate::lane::Lane;
use crate::routing::{Call, Router};

const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// Asks any replica of a lane how far it has compacted these partitions.
#[derive(Clone, Serialize, Deserialize)]
pub struct CleanOffsets(Vec<PartitionId>);

impl Call for CleanOffsets {
    const OP: Op = Op(39);
    type Reply = (ReplicaId, Vec<Offset>);

    fn serve(self, shard: &Rc<Router>, id: LaneId, responder: Responder<Self::Reply>) {
        let lane = shard.feature::<Lane>(id);
        responder.send(lane.ok_or(Error::not_leader(id)).map(|lane| {
            let offsets = self.0.iter().map(|id| clean_offset(&lane, *id));
            (lane.replica.id, offsets.collect())
        }));
    }
}

/// Below this offset, this replica serves no record that compaction is to remove.
pub fn clean_offset(lane: &Lane, id: PartitionId) -> Offset {
    let start = lane.extent(id).map_or(Offset::ZERO, |extent| extent.start);
    Offset(lane.log().progress(id.0).clean_offset).max(start)
}

/// For each partition, an offset below which every replica has compacted it.
pub async fn clean_everywhere(lane: &Lane, reviews: &[Review]) -> Vec<Offset> {
    let mut everywhere = Vec::new();
    // The places in `reviews` of those that have news, and how far this replica has got.
    let mut asked = Vec::new();
    for (at, review) in reviews.iter().enumerate() {
        let compacted = review.compacted();
        let own = clean_offset(lane, review.id).min(compacted.end.offset);
        everywhere.push(compacted.finished_end());
        asked.extend((own > compacted.finished_end()).then_some((at, own)));
    }
    if asked.is_empty() {
        return everywhere;
    }
    let call = CleanOffsets(asked.iter().map(|(at, _)| reviews[*at].id).collect());
    let members = lane.replica.membership();
    let others = (members.voters.iter().chain(&members.learners))
        .filter(|member| **member != lane.replica.id);
    for offsets in join_all(others.map(|member| ask(lane, *member, &call))).await {
        let Some(offsets) = offsets else {
            return everywhere;
        };
        for ((_, least), offset) in asked.iter_mut().zip(offsets) {
            *least = offset.min(*least);
        }
    }
    for (at, least) in asked {
        everywhere[at] = everywhere[at].max(least);
    }
    everywhere
}

async fn ask(lane: &Lane, member: ReplicaId, call: &CleanOffsets) -> Option<Vec<Offset>> {
    lane.context.cluster_status().status(member.node())?;
    let channel = Channel {
        group: lane.id,
        traffic: Traffic::Calls,
    };
    let to = (member.node(), channel);
    let answer = (lane.context).call(to, CleanOffsets::OP, vec![encode(call)], REPLY_TIMEOUT);
    let ((replica, offsets), _): ((ReplicaId, Vec<Offset>), _) = answer.await.ok()?;
    (replica == member && offsets.len() == call.0.len()).then_some(offsets)
}
