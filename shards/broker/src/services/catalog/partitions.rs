//! A lane's part of topic changes.
//!
//! One entry could do all of a change, but would take as long as the topic is wide and its readers
//! are many. So the leader does most of it ahead, in small entries that are safe to repeat.

use std::rc::Rc;
use std::sync::Arc;

use millrace_model::{Offset, PartitionId};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::pace;
use millrace_state::Error;
use millrace_state::catalog::BATCH_PROTOCOL;
use millrace_state::entry::Change;
use millrace_state::offsets::OffsetChange;
use millrace_state::partitions::PartitionChange;
use millrace_state::settings::Durability;
use serde::{Deserialize, Serialize};

use crate::lane::Lane;
use crate::routing::LaneCall;

/// The most partitions that one entry makes, and the most that it deletes.
const PIECE_PARTITIONS: usize = 256;

/// One change, for a cluster that has no batches yet.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangePartitions(pub PartitionChange);

impl LaneCall for ChangePartitions {
    const OP: Op = Op(5);
    type Feature = Lane;
    type Reply = ();

    fn serve(self, lane: &Rc<Lane>, responder: Responder<()>) {
        ChangeManyPartitions([self.0].into()).serve(lane, responder);
    }
}

/// In the order of their sequences.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangeManyPartitions(pub Arc<[PartitionChange]>);

impl LaneCall for ChangeManyPartitions {
    const OP: Op = Op(141);
    type Feature = Lane;
    type Reply = ();

    fn serve(self, lane: &Rc<Lane>, responder: Responder<()>) {
        let own = lane.clone();
        lane.host.spawn(Box::pin(async move {
            responder.send(change_all(&own, &self.0).await)
        }));
    }
}

async fn change_all(lane: &Lane, changes: &[PartitionChange]) -> Result<(), Error> {
    let term = lane.replica.term();
    lane.upgrade();
    for change in changes {
        propose(lane, term, change).await?;
    }
    lane.pace_in(term).await?;
    let (responder, answer) = Responder::local();
    lane.reply_when(Durability::Replicated, responder, Ok(()));
    let replicated = answer.await;
    for partition in changes.iter().flat_map(|change| &change.retired) {
        lane.polls.wake_through(*partition, Offset::MAX);
        pace().await;
    }
    replicated
}

async fn propose(lane: &Lane, term: u64, change: &PartitionChange) -> Result<(), Error> {
    let has_pieces = lane.context.catalog().cluster().protocol() >= BATCH_PROTOCOL;
    let mut pieces = change.pieces(if has_pieces {
        PIECE_PARTITIONS
    } else {
        usize::MAX
    });
    while let Some(piece) = pieces.next() {
        let is_last = pieces.len() == 0;
        delete_commits(lane, term, &piece.retired).await?;

        if is_last && !piece.retired.is_empty() {
            detach_groups(lane, term, change).await?;
        }
        lane.pace_in(term).await?;
        let is_new = || lane.proposed_state().partition_change_sequence() < change.sequence;
        while has_pieces && is_new() && lane.proposed_state().exceeds_piece(&piece.retired) {
            let retired = PartitionChange {
                partitions: Vec::new(),
                ..piece.clone()
            };
            lane.propose(Change::PartitionPiece(retired), Vec::new());
            lane.pace_in(term).await?;
        }
        let entry = match is_last {
            true => Change::PartitionChange(piece),
            false => Change::PartitionPiece(piece),
        };
        lane.propose(entry, Vec::new());
    }
    Ok(())
}

/// Deletes all but one of the commits in each partition. That one goes with the partition, as do
/// any that are made meanwhile.
async fn delete_commits(lane: &Lane, term: u64, retired: &[PartitionId]) -> Result<(), Error> {
    for &partition in retired {
        let count_max = lane.proposed_state().offsets().groups().len();
        for _ in 0..count_max {
            lane.pace_in(term).await?;
            let second = lane
                .proposed_state()
                .offsets()
                .groups_in(partition)
                .nth(1)
                .cloned();
            let Some(group) = &second else {
                break;
            };
            let change = OffsetChange::Delete(vec![partition]);
            lane.propose(Change::Offsets { group, change }, Vec::new());
        }
    }
    Ok(())
}

/// Likewise takes the topic from all but one of the Wire v2 groups that read it.
async fn detach_groups(lane: &Lane, term: u64, change: &PartitionChange) -> Result<(), Error> {
    let count_max = lane.proposed_state().groups().names().len();
    for _ in 0..count_max {
        lane.pace_in(term).await?;
        let proposed = lane.proposed_state();
        // After a truncation the groups read the topic again, and a late repeat must leave them.
        let is_repeat = proposed.partition_change_sequence() >= change.sequence;
        let second = proposed.groups().reading(change.topic).nth(1);
        let Some((name, group)) = second.filter(|_| !is_repeat) else {
            break;
        };
        let (group, state) = (
            &name.clone(),
            Arc::new(group.without(change, lane.clock.stamp_ms())),
        );
        drop(proposed);
        lane.propose(Change::Group { group, state }, Vec::new());
    }
    Ok(())
}
